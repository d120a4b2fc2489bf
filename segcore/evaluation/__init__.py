"""Scores a model on labeled images: sample selection, metrics, confidence intervals and the HTML page."""
