"""Runs trained models on arrays and image files, and exports them to ONNX."""
