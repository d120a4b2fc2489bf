"""Detects a source's layout, and pairs its images with their labels and splits."""
