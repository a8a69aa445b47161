"""Handlers that turn one TensorFlow op into ONNX, one family a file. `registry` lists them."""
