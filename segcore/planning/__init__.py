"""Resolves the user's settings into a ``Job``. The entry point is ``planner.Planner``."""
