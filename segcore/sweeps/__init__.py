"""Sweeps: the search space, the trials and their execution, the statistics and the report."""
