"""The flow behind the `convert` command and the functions of `tf2onnx_ctpad.convert`."""
