"""Reading, indexing, editing and writing ONNX graphs. What one op needs comes in as a `Dialect`."""
