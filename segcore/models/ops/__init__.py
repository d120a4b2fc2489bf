"""Custom autograd functions that speed up training on a CPU."""
