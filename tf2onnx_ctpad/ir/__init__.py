"""Reading, indexing, editing and writing ONNX graphs.

We edit protobufs directly, since onnx-ir and onnxscript do not install beside TensorFlow 2.15 to 2.17. Shapes that a
file stores are ignored wherever they can be inferred, since they go stale. The `ctpad_` in our nodes' names means
nothing to the code, since other tools rename nodes.
"""
