"""Error messages for ops that cannot be converted. Advice is given only if it can work."""

from __future__ import annotations

import re
from collections import defaultdict

import onnx
from onnx import ModelProto

from tf2onnx_ctpad.ir.nodes import STANDARD_DOMAINS, all_nodes, label, standard_opset
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph

_OUT_OF_SCOPE = {
    "Xla": "XLA's own ops have no ONNX form. For a model from JAX, export to ONNX from JAX itself",
    "(Batch)?Matrix(Inverse|Solve|Triangular)": "ONNX cannot invert a matrix. Compute the inverse outside the model",
    "(TFL_)?(Mfcc|AudioSpectrogram)": "Compute these features with tf.signal's stft and mel matrix, which convert",
    "Dilation2D": "ONNX has no morphology. With a flat structuring element, use max pooling",
}


def unsupported_ops(model: ModelProto) -> dict[str, str]:
    """Return the first node of each non-ONNX op. Stock copies unknown ops into the model, and reports success."""
    users = defaultdict(list)
    for node in all_nodes(model):
        if node.domain in STANDARD_DOMAINS:
            users[node.op_type].append(label(node))
    return {op: names[0] for op, names in sorted(users.items()) if not _is_onnx_op(op, standard_opset(model))}


def _is_onnx_op(op_type: str, opset: int) -> bool:
    try:
        onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return False
    return True


def keras_layer_of(node: str, frozen: FrozenGraph) -> str | None:
    """Describe the innermost Keras layer among the node's scopes. TensorFlow numbers a scope that it enters twice."""
    for scope in reversed(node.split("/")[:-1]):
        for name in (scope, re.sub(r"_\d+$", "", scope)):
            if name in frozen.layers:
                return f"the {frozen.layers[name]} layer {name!r}"
    return None


def describe(unknown: dict[str, str], opset: int, frozen: FrozenGraph) -> str:
    places = {
        op: ", in ".join(filter(None, (f"node {node!r}", keras_layer_of(node, frozen)))) for op, node in unknown.items()
    }
    listed = ", ".join(f"{op} ({place})" for op, place in places.items())
    return f"tf2onnx cannot convert these ops at opset {opset}: {listed}"


def advice(unknown: dict[str, str]) -> str:
    if any(op.startswith("StatelessRandom") for op in unknown):
        return "A random op with a fixed seed converts only at a fixed size. Pin the shape, or use a SeedGenerator"
    if "TensorStridedSliceUpdate" in unknown:
        return "That is an assignment to a slice. Concatenate the new value, and assign the variable whole"
    if reasons := [reason for pattern, reason in _OUT_OF_SCOPE.items() if any(re.match(pattern, op) for op in unknown)]:
        return ". ".join(reasons)
    advice = "No opset helps. Build that part from other ops, or move it out of the model"
    if any(op.startswith("TFL_") for op in unknown):
        return advice
    return f"{advice}. If your runtime has a kernel of its own for it, keep it with --custom-ops {','.join(unknown)}"
