"""Tensor sizes as expressions, for TensorFlow's graphs and ONNX's alike. `engine.py` is the entry point."""
