"""Reads files, archives, text and images."""
