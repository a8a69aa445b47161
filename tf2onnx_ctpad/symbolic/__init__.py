"""Tensor sizes as expressions, for TensorFlow's graphs and ONNX's alike."""
