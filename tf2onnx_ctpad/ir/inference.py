"""Shapes that can be trusted, inferred from the graph's inputs without touching its weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from tf2onnx_ctpad.ir.misinferred import inexact_scales, is_misinferred
from tf2onnx_ctpad.ir.nodes import (
    STANDARD_DOMAINS,
    Body,
    Shape,
    attribute,
    bodies,
    is_op,
    is_transposed_convolution,
    nodes_in,
    subgraphs,
)
from tf2onnx_ctpad.shapes.traits import SINGLE_OP_DOMAINS

_SHAPE_SIZED = 64  # Inference reads only tensors that describe shapes, and those are this small.
_NO_SCHEMA = "not.inferred"  # Nothing is inferred from the nodes of this domain.
_UNKNOWN_SCALES = "ctpad/unknown scales"  # With these, a Resize still gets its rank and its type.


def shape_of(value_type: TypeProto | None) -> Shape | None:
    if value_type is None or not value_type.tensor_type.HasField("shape"):
        return None
    dims = value_type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims)


def types_in(graph: GraphProto) -> dict[str, TypeProto]:
    types = {value.name: value.type for field in (graph.value_info, graph.output, graph.input) for value in field}
    for tensor in graph.initializer:
        types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types


def infer(
    model: ModelProto,
    body: Body,
    input_types: Iterable[TypeProto | None] = (),
    pinned: Mapping[str, Sequence[int]] | None = None,
) -> GraphProto:
    """Return a copy of `body` without its weights, annotated with inferred types.

    A function takes `input_types`. With `pinned`, a graph's inputs get those shapes, and shape arithmetic is followed.
    """
    twin = ModelProto(ir_version=max(model.ir_version, 8))
    if isinstance(body, GraphProto):
        twin.opset_import.extend(model.opset_import)
        twin.graph.CopyFrom(_twin_graph(body, inputs_override=model.ir_version >= 4))
        for value in twin.graph.input:
            if pinned and value.name in pinned:
                value.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, pinned[value.name])
                )
    else:
        twin.opset_import.extend(body.opset_import)
        twin.graph.node.extend(_twin_node(node, {}) for node in body.node)
        for name, value_type in zip(body.input, input_types, strict=False):
            twin.graph.input.append(ValueInfoProto(name=name, type=value_type))
    twin.graph.input.append(onnx.helper.make_tensor_value_info(_UNKNOWN_SCALES, TensorProto.FLOAT, None))
    imported = {item.domain for item in twin.opset_import}
    for domain, version in {**SINGLE_OP_DOMAINS, _NO_SCHEMA: 1}.items():
        if domain not in imported:
            twin.opset_import.add(domain=domain, version=version)
    for function in model.functions:
        copy = twin.functions.add()
        copy.CopyFrom(function)
        if function.domain not in SINGLE_OP_DOMAINS:
            del copy.node[:]
            copy.node.extend(_twin_node(node, {}) for node in function.node)
            copy.opset_import.add(domain=_NO_SCHEMA, version=1)
    while True:
        try:
            inferred = onnx.shape_inference.infer_shapes(twin, data_prop=bool(pinned)).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
            return twin.graph  # Every caller copes with unknown shapes.
        types = {name: value for body in bodies(inferred) for name, value in types_in(cast(GraphProto, body)).items()}
        if not any(
            amend(twin.graph, types)
            for amend in (_distrust_wrong_ranks, _distrust_loop_variables, _declare_loop_results)
        ):
            return inferred


def _distrust_wrong_ranks(twin: GraphProto, types: Mapping[str, TypeProto]) -> bool:
    """Mark the nodes at which inference gave up halfway, and return whether there are any."""
    found = False
    for node in (node for node in nodes_in(twin) if is_transposed_convolution(node)):
        result, source = (shape_of(types.get(names[0])) for names in (node.output, node.input))
        if result is not None and source is not None and len(result) != len(source):
            node.domain = _NO_SCHEMA
            found = True
    return found


def _distrust_loop_variables(twin: GraphProto, types: Mapping[str, TypeProto]) -> bool:
    """Drop each declared size of a loop's variable that its first or next value lacks. Return whether any was."""
    found = False
    for node in (node for node in nodes_in(twin) if is_op(node, "Loop")):
        body = attribute(node, "body")
        for first, variable, following in zip(node.input[2:], body.input[2:], body.output[1:], strict=False):
            shapes = [shape_of(types.get(name)) or () for name in (first, following.name)]
            for axis, dim in enumerate(variable.type.tensor_type.shape.dim):
                if dim.HasField("dim_value") and any(shape[axis : axis + 1] != (dim.dim_value,) for shape in shapes):
                    dim.Clear()
                    found = True
    return found


def _declare_loop_results(twin: GraphProto, types: Mapping[str, TypeProto]) -> bool:
    """Give a variable's last value the shape that inference leaves out. Return whether any was new."""
    found = False
    for graph in cast(list[GraphProto], list(bodies(twin))):
        for node in (node for node in graph.node if is_op(node, "Loop")):
            body, declared = (
                attribute(node, "body"),
                {value.name: value for value in (*graph.value_info, *graph.output)},
            )
            for first, variable, following, last in zip(
                node.input[2:], body.input[2:], body.output[1:], node.output, strict=False
            ):
                shapes = [shape_of(item) for item in (types.get(first), variable.type, types.get(following.name))]
                has_one_rank = None not in shapes and len({len(shape or ()) for shape in shapes}) == 1
                if last and has_one_rank and (last not in declared or shape_of(declared[last].type) is None):
                    (declared.get(last) or graph.value_info.add(name=last)).type.CopyFrom(variable.type)
                    found = True
    return found


def _twin_graph(graph: GraphProto, inputs_override: bool = True) -> GraphProto:
    twin = GraphProto(name=graph.name, input=graph.input)
    fed = {value.name for value in graph.input} if inputs_override else set()
    twin.initializer.extend(_weightless(tensor) for tensor in graph.initializer if tensor.name not in fed)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {node.output[0]: tensor for node in graph.node if (tensor := _constant_of(node)) is not None}
    twin.node.extend(_twin_node(node, stored) for node in graph.node)
    # Stored sizes go stale when someone edits a model's inputs. Where nothing can infer it, only the rank is trusted.
    inferable = (*STANDARD_DOMAINS, *SINGLE_OP_DOMAINS)
    opaque = {name for node in graph.node if node.domain not in inferable for name in node.output}
    for source, target in ((graph.value_info, twin.value_info), (graph.output, twin.output)):
        for value in source:
            target.append(value)
            if value.name in opaque:
                for dim in target[-1].type.tensor_type.shape.dim:
                    dim.Clear()
            elif value.type.HasField("tensor_type"):
                target[-1].type.tensor_type.ClearField("shape")
    return twin


def _constant_of(node: NodeProto) -> TensorProto | None:
    if not is_op(node, "Constant") or len(node.attribute) != 1:
        return None
    (item,) = node.attribute
    if item.ints or item.floats:
        return onnx.numpy_helper.from_array(np.array(item.ints or item.floats))
    return item.t if item.HasField("t") else None


def _twin_node(node: NodeProto, stored: dict[str, TensorProto]) -> NodeProto:
    if is_op(node, "Constant") and len(node.attribute) == 1 and node.attribute[0].HasField("t"):
        return onnx.helper.make_node("Constant", [], node.output, value=_weightless(node.attribute[0].t))
    twin = NodeProto()
    twin.CopyFrom(node)
    for (_, original), (_, graph) in zip(subgraphs(node), subgraphs(twin), strict=True):
        graph.CopyFrom(_twin_graph(original))
    if is_misinferred(node, stored):
        twin.domain = _NO_SCHEMA
    elif scales := inexact_scales(node, stored):
        twin.input[:] = [_UNKNOWN_SCALES if name == scales else name for name in node.input]
    return twin


def _weightless(tensor: TensorProto) -> TensorProto:
    if tensor.data_location != TensorProto.EXTERNAL and math.prod(tensor.dims) <= _SHAPE_SIZED:
        return tensor
    return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
