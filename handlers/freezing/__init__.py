"""Turning a loaded TensorFlow model into the graph that tf2onnx converts."""
