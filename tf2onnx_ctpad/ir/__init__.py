"""Reading, indexing, editing and writing ONNX graphs."""
