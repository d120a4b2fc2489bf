"""Decodes mask files and shapes into class indices."""
