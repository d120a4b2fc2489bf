"""The training loop and its components. The same code runs in one process and on each Ray worker."""
