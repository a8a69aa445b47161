"""Pinning an input's shape before the graph is simplified, so that no arithmetic on that shape remains."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError, summary, warn
from tf2onnx_ctpad.ir.nodes import Shape
from tf2onnx_ctpad_handlers import Graph
from tf2onnx_ctpad_handlers.freezing import graph_defs, grappler
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph, match_input, spellings_of, tflite_links

Shapes = dict[str, Shape]
_MOST_RUN_ELEMENTS = 1 << 20  # This limit and the next apply to one input.
_MOST_PLANNED_ELEMENTS = 1 << 24  # TFLite reserves memory for every tensor, also where we only ask for their shapes.
# For each TFLite op, these are the operands whose values decide its result's shape.
_SIZE_OPERANDS = {
    **dict.fromkeys(("WHERE", "UNIQUE", "RANGE", "WHILE", "IF", "SEGMENT_SUM", "SPARSE_TO_DENSE"), slice(None)),
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "BROADCAST_ARGS"), slice(None)),
    **dict.fromkeys(
        ("RESHAPE", "SLICE", "STRIDED_SLICE", "TILE", "BROADCAST_TO", "SPLIT_V", "TOPK_V2"), slice(1, None)
    ),
    **dict.fromkeys(("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "EXPAND_DIMS"), slice(1, None)),
    **dict.fromkeys(
        ("PAD", "PADV2", "MIRROR_PAD", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "ONE_HOT"), slice(1, 2)
    ),
    **dict.fromkeys(
        ("FILL", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"), slice(1)
    ),
    **dict.fromkeys(("SCATTER_ND", "UNSORTED_SEGMENT_SUM"), slice(2, 3)),
}


def _by_tensor(frozen: FrozenGraph, given: Mapping[str, Sequence[int | None]]) -> Shapes:
    """Key the `given` shapes by tensor name. Like stock tf2onnx, accept the name of an inner tensor too."""
    nodes = {node.name for node in frozen.graph_def.node} if frozen.graph_def else set()
    public = {name.removesuffix(":0") for name in frozen.renames.values()}
    shapes = {}
    for name, shape in given.items():
        is_tensor = ":" in name and graph_defs.node_of(name) in nodes - public
        tensor = name if is_tensor or frozen.inputs is None else frozen.input_named(name)
        shapes[tensor] = _as_shape(shape)
    return shapes


def _as_shape(sizes: Sequence[int | None]) -> Shape:
    if not all(size is None or (isinstance(size, int | np.integer) and size) for size in sizes):
        raise CtpadError(f"a pinned shape takes sizes above 0, and -1 for an axis that stays open, not {sizes!r}")
    return tuple(None if size is None or size < 0 else int(size) for size in sizes)


def pinned_shape(name: str, declared: Any, sizes: Sequence[int | None]) -> Any:
    """Return the `declared` TensorShape merged with the pinned `sizes`, or raise if they conflict."""
    shape = _as_shape(sizes)
    if not declared.is_compatible_with(shape):
        raise CtpadError(f"the input {name!r} has the shape {declared}, so it cannot be pinned to {list(shape)}")
    pairs = zip(declared or (), shape, strict=False)
    if fixed := [f"axis {axis} stays {size}" for axis, (size, pin) in enumerate(pairs) if size and pin is None]:
        warn(
            f"a -1 frees nothing in the input {name!r}, which was saved at a fixed size: {', '.join(fixed)}. "
            "For a Keras model, --any-size frees it"
        )
    return declared.merge_with(shape)


def pinned(frozen: FrozenGraph, given: Mapping[str, Sequence[int | None]]) -> tuple[FrozenGraph, Shapes]:
    """Return the graph with its placeholders pinned to the `given` shapes, and the shapes that name other tensors."""
    shapes = _by_tensor(frozen, given)
    if frozen.graph_def is None or not shapes:
        return frozen, shapes
    io_tensors = frozen.io_tensors
    graph_def = graph_defs.pruned(frozen.graph_def, io_tensors)
    for node in graph_def.node:
        if node.op == "Placeholder" and (tensor := f"{node.name}:0") in shapes:
            declared = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
            shape = pinned_shape(frozen.renames.get(tensor, tensor), declared, shapes.pop(tensor))
            graph_defs.become_placeholder(node, node.attr["dtype"].type, shape)
    try:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
    except ValueError as error:
        raise CtpadError(f"the model does not take the pinned shape: {summary(error)}") from error
    for node in graph_def.node:  # Grappler would fold neither Shape nodes nor what is computed from them.
        shape = graph.get_operation_by_name(node.name).inputs[0].shape if node.op == "Shape" else None
        if shape is not None and shape.is_fully_defined():
            dtype = tf.as_dtype(node.attr["out_type"].type or tf.int32).as_numpy_dtype
            graph_defs.become_constant(node, np.array(shape.as_list(), dtype))
    weights = dict(frozen.values.weights)
    graph_def = grappler.simplified(graph_def, weights, io_tensors)
    return replace(frozen, graph_def=graph_def, values=replace(frozen.values, weights=weights)), shapes


def tflite_inputs(graph: Graph, given: Mapping[str, Sequence[int | None]]) -> Shapes:
    spellings = {node.output[0]: spellings_of(node.output[0]) for node in graph.inputs}
    return {match_input(name, spellings): _as_shape(shape) for name, shape in given.items()}


def pin_tflite(graph: Graph, path: str, shapes: Mapping[str, Shape]) -> None:
    """Give every tensor the shape that TFLite's interpreter finds, if the inputs' shapes are all known."""
    merged = {}
    is_as_declared = True
    for node in graph.inputs:
        name = node.output[0]
        declared = tf.TensorShape([None if size < 0 else size for size in graph.get_shape(name)])
        shape = tf.TensorShape(shapes.get(name, declared))
        is_as_declared &= declared.is_compatible_with(shape)
        # TFLite can resize an input that is declared fixed, and many models are meant to be used so.
        merged[name] = shape if shape.is_fully_defined() else pinned_shape(name, declared, tuple(shape))
        graph.set_shape(name, [-1 if size is None else size for size in merged[name]])
    if not all(shape.is_fully_defined() for shape in merged.values()):
        return
    links = tflite_links(path)
    elements = max(shape.num_elements() for shape in merged.values())
    must_run = any(op == "SHAPE" for op, _, _ in links)  # Sizes that the model computes are known only in a run.
    if elements > (_MOST_RUN_ELEMENTS if must_run else _MOST_PLANNED_ELEMENTS):
        if is_as_declared:  # The other tensors' declared shapes then hold.
            return
        raise CtpadError("the pinned shape is too large for TFLite to resize this model to. Export it at dynamic sizes")
    unsure = _sized_by_values(links, set(merged))
    for name, shape in _tflite_shapes(path, merged, must_run).items():
        for tensor in (name, f"{name}_dequant", f"{name}_prequant"):  # tf2onnx adds these to quantized tensors.
            node = graph.get_node_by_output(tensor)
            if node is not None and not node.is_const() and name not in unsure:
                graph.set_shape(tensor, shape)


def _sized_by_values(links: list[tuple[str, list[str], list[str]]], inputs: set[str]) -> set[str]:
    """Return the tensors whose shapes can depend on the values of `inputs`, so that one run proves nothing of them."""
    varying = set(inputs)
    unsure: set[str] = set()
    for op, reads, results in links:
        sizes = reads[_SIZE_OPERANDS.get(op, slice(0))]
        if not unsure.isdisjoint(reads) or not varying.isdisjoint(sizes):
            unsure.update(results)
            varying.update(results)
        elif op != "SHAPE" and not varying.isdisjoint(reads):
            varying.update(results)
    return unsure


def _tflite_shapes(path: str, shapes: dict[str, Any], must_run: bool) -> dict[str, list[int]]:
    try:
        kernels = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES  # A delegate hides its tensors.
        interpreter = tf.lite.Interpreter(model_path=path, experimental_op_resolver_type=kernels)
        inputs = [item for item in interpreter.get_input_details() if item["name"] in shapes]
        for item in inputs:
            interpreter.resize_tensor_input(item["index"], shapes[item["name"]].as_list())
        interpreter.allocate_tensors()
        if must_run:
            for item in inputs:
                interpreter.set_tensor(item["index"], np.ones(shapes[item["name"]].as_list(), item["dtype"]))
            interpreter.invoke()
    except (RuntimeError, ValueError) as error:
        raise CtpadError(f"TFLite cannot run the model at the pinned shape: {summary(error)}") from error
    return {item["name"]: item["shape"].tolist() for item in interpreter.get_tensor_details()}
