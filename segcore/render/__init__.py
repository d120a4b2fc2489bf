"""Presents results: terminal output, charts, label visualizations, HTML pages and notebook displays."""
