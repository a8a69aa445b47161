"""All the code that touches tf2onnx's internals. It installs as `tf2onnx_ctpad_handlers`, and is not public API.

tf2onnx has no plugins. A `.pth` file, which is inert unless the command line names `tf2onnx.convert` and `ctpad:`,
registers us in its command. Each patched function's signature is checked first, and a conversion without our opset is
left as stock has it. A guard looks up the call stack for `extra_opset`, since stock freezes a model before it passes
that on. tf2onnx swallows errors from its handlers, so ours are raised from the patches, which share one
`state.Conversion`.

Idioms are matched before any node is converted, while the size arithmetic is still TensorFlow's. TensorFlow is run only
to read the weights of an op that is known to be linear, such as a resize. Stock's optimisers are off, but for those of
quantized ops and of an Einsum with a diagonal, since our passes do their work in linear time. Large weights enter no
protobuf until the end: they are placeholders, and then references into a `WeightStore`.
"""

from typing import Any

# tf2onnx has no type annotations, so these names only say what a value is.
Graph = Any
Node = Any
