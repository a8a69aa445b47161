"""What happens to an ONNX model in `convert` and `fix`. `pipeline` lists the passes, and each has a file."""
