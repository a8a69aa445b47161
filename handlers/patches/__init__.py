"""Every change that we make to tf2onnx itself. `table` lists them."""
