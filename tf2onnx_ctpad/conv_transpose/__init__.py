"""The transposed convolution: its geometry, how a layer is read, and the strategies that rewrite it.

Where onnxruntime departs from the specification, we follow onnxruntime: SAME with a kernel shorter than the stride
gives the full result. Negative pads are read as written, but in tf2onnx's files the whole extension goes to the far
end, as in TensorFlow. We never pad a layer's input to move its window, since OpenVINO returns the wrong shape for that.
`onnx.reference` is no oracle here: it is wrong for groups and for `output_shape`.
"""
