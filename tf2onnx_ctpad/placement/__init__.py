"""What onnxruntime's CUDA provider does with a model."""
