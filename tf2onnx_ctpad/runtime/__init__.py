"""onnxruntime sessions, timing, and what any engine must offer."""
