"""cuDNN's recurrent op, which Keras traces wherever TensorFlow sees a GPU.

CudnnRNNV3(x, h, c, all weights in one vector, Fill(batch, length))  ->  LSTM(x, W, R, B, , h, c)
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from tf2onnx_ctpad.ir.nodes import edited
from tf2onnx_ctpad.shapes.operation import Operation, Sizes
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.freezing.cudnn import GATES, OPS
from tf2onnx_ctpad_handlers.idioms.whole_sequences import has_whole_lengths
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom
from tf2onnx_ctpad_handlers.ops.op import Op

# cuDNN has its gates in the order i, f, c, o and r, z, h. ONNX wants i, o, f, c and z, r, h.
_ORDERS = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}


@dataclass(frozen=True)
class _Layer:
    mode: str
    is_time_major: bool
    is_bidirectional: bool


def _pattern(context: Context, node: Node) -> None:
    mode, direction = node.get_attr_value("rnn_mode", b"lstm"), node.get_attr_value("direction")
    layer = _Layer(mode.decode(), bool(node.get_attr_value("time_major", 1)), direction == b"bidirectional")
    time_axis = 0 if layer.is_time_major else 1
    is_whole = len(node.input) < 5 or has_whole_lengths(context, node.input[4], node.input[0], time_axis)
    context.replace(node, node.input[: 4 if is_whole else 5], layer)


def _emit(op: Op, layer: _Layer) -> None:
    build, mode = op.build, layer.mode
    perm = [0, 1, 2] if layer.is_time_major else [1, 0, 2]
    parameters, state = op.constant(3), op.shape(1) or (None,) * 3
    width, units = (op.shape() or (None,))[-1], state[-1]
    if parameters is None or not width or not units or op.dtype() == TensorProto.DOUBLE:
        op.refuse("needs constant weights, fixed numbers of features and units, and float32 or float16")
    count = GATES.get(mode, 0) * units
    if layer.is_bidirectional or not count or parameters.size != count * (width + units + 2):
        op.refuse("is converted only as one LSTM or GRU layer in one direction, as Keras makes it")
    parts = np.split(parameters, np.cumsum([count * width, count * units, count]))
    kernel, recurrent_kernel, *biases = (part.reshape(GATES[mode], units, -1)[_ORDERS[mode]] for part in parts)
    weights = [
        kernel.reshape(1, count, width),
        recurrent_kernel.reshape(1, count, units),
        np.stack(biases).reshape(1, -1),
    ]
    states = [build.transpose(name, perm) for name in op.inputs[1 : 3 if mode == "lstm" else 2]]
    lengths = op.inputs[4] if len(op.inputs) > 4 else ""
    inputs = [build.transpose(op.inputs[0], perm), *map(build.constant, weights), lengths, *states]
    sequence, *last = (build.name("out") for _ in range(1 + len(states)))
    node = helper.make_node(mode.upper(), inputs, [sequence, *last], op.node.name, hidden_size=units)
    build.nodes.append(edited(node, linear_before_reset=1 if mode == "gru" else None))
    op.finish(*(build.transpose(name, perm) for name in (build.squeeze(sequence, [1]), *last)))


def _shape(op: Operation, layer: _Layer) -> Sizes:
    return [*op.shape()[:2], op.shape(1)[-1]]


IDIOM = Idiom("cuDNN layer", OPS, _pattern, _emit, _shape)
