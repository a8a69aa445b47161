"""The TFLite ops that tf2onnx cannot turn into TensorFlow's by itself."""

from __future__ import annotations

import struct
from pathlib import Path

import numpy as np
from tf2onnx.tflite.Model import Model

from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.matching.graphs import add_constant
from tf2onnx_ctpad_handlers.state import Conversion

_MEDIAPIPE = "TFL_Convolution2DTransposeBias"
_PADDINGS = {1: "SAME", 2: "VALID"}  # TfLitePadding


def respell(graph: Graph, conversion: Conversion) -> None:
    for node in list(graph.get_nodes()):
        if node.type == _MEDIAPIPE:
            assert conversion.tflite_path is not None
            _from_mediapipe(graph, node, conversion.tflite_path)
        if node.get_attr_value("fused_activation_function") == b"RELU_N1_TO_1":
            _separate_clip(graph, node)
        is_flattening = node.type == "TFL_FULLY_CONNECTED" and not node.get_attr_value("keep_num_dims")
        if is_flattening and graph.get_rank(node.input[0]) != 2:
            _flatten_input(graph, node)


def _flatten_input(graph: Graph, node: Node) -> None:
    """FULLY_CONNECTED(x) becomes FULLY_CONNECTED(Reshape(x)). Where stock adds that Reshape, it drops the bias."""
    width = graph.get_shape(node.input[1])[-1]
    if width < 1:
        raise LayerError(node.name, "this FULLY_CONNECTED flattens its input, so its weights need a fixed shape")
    target = add_constant(node, np.array([-1, width], np.int64))
    types = {"shapes": [[-1, width]], "dtypes": [graph.get_dtype(node.input[0])]}
    flat = graph.make_node("Reshape", [node.input[0], target], **types)
    graph.replace_input(node, node.input[0], flat.output[0], 0)


def _separate_clip(graph: Graph, node: Node) -> None:
    """Op(x, RELU_N1_TO_1) becomes ClipByValue(Op(x), -1, 1), since tf2onnx refuses that fused activation."""
    node.set_attr("fused_activation_function", "NONE")
    limits = [add_constant(node, np.array(limit, np.float32)) for limit in (-1, 1)]
    types = {"shapes": node.output_shapes, "dtypes": node.output_dtypes}
    clip = graph.make_node("ClipByValue", [node.output[0], *limits], skip_conversion=False, **types)
    graph.insert_node_on_output(clip, node.output[0])


def _from_mediapipe(graph: Graph, node: Node, path: str) -> None:
    options = _custom_options(path, node.name.removesuffix("_prequant"))
    padding, stride_width, stride_height = struct.unpack_from("<3i", options.ljust(12, b"\0"))
    if padding not in _PADDINGS or len(node.input) != 3:
        raise LayerError(node.name, "its options are not those of MediaPipe's Convolution2DTransposeBias")
    shape = graph.get_shape(node.output[0])
    if not shape or min(shape[1:]) < 1:
        raise LayerError(node.name, "MediaPipe's Convolution2DTransposeBias needs a static output size")
    data, weights, bias = node.input
    sizes = add_constant(node, np.array(shape, np.int32))
    filters = graph.make_node("Transpose", [weights], {"perm": [1, 2, 0, 3]})
    graph.replace_inputs(node, [sizes, filters.output[0], data, bias])
    node.type = "Conv2DBackpropInput"
    node.attr.clear()
    node.set_attr("padding", _PADDINGS[padding])
    node.set_attr("strides", [1, stride_height, stride_width, 1])
    node.set_attr("data_format", "NHWC")


def _custom_options(path: str, output: str) -> bytes:
    """Read the op's options from the file again. They are a raw C struct, which tf2onnx drops."""
    model = Model.GetRootAsModel(Path(path).read_bytes(), 0)
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
            if not operator.CustomOptionsIsNone() and subgraph.Tensors(operator.Outputs(0)).Name().decode() == output:
                return bytes(operator.CustomOptionsAsNumpy().tobytes())
    return b""
