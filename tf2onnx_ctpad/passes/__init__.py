"""What happens to an ONNX model in `convert` and `fix`. `tf2onnx_ctpad.pipeline` lists the passes in order."""
