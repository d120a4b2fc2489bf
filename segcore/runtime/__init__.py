"""Utilities for the current process: device selection, memory, threads and environment variables."""
