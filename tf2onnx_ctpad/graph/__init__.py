"""Reading, indexing, editing and writing ONNX graphs. Nothing here knows about padding."""
