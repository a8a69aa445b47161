"""Removing the Transposes, and the Unsqueeze and Squeeze of 1D layers, that tf2onnx leaves between layers.

    Conv(Transpose(Relu(Transpose(Conv(x)))))  ->  Conv(Relu(Conv(x)))

Layout nodes become views. Each rule below runs one family of ops on the tensor under its input's view, and returns
False if it cannot. Views that meet cancel, and the others are built where a node without a rule needs them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tf2onnx_ctpad.ir.nodes import (
    STANDARD_DOMAINS,
    Array,
    attribute,
    edited,
    is_kind,
    is_op,
    label,
    optional_input,
    reads,
    subgraphs,
    traits_of,
)
from tf2onnx_ctpad.ir.operands import integers
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.passes.layout.views import View, Views
from tf2onnx_ctpad.shapes.traits import LAYOUT, Kind


def cancel_transposes(root: Scope, job: Job) -> None:
    for scope in root.scopes():
        _simplify(scope)


def _simplify(scope: Scope) -> None:
    views = Views(scope)
    for node in scope.nodes:
        if is_op(node, "Constant"):
            continue
        views.begin(node, label(node))
        rule = _RULES.get(traits_of(node).kind) if node.domain in STANDARD_DOMAINS else None
        if not (rule and rule(views, node)):
            if any(subgraphs(node)):
                for name in reads(node):
                    views.publish(name)
            views.build.nodes.append(edited(node, map(views.actual, list(node.input))))
        for name in node.output:
            if name in scope.outputs:
                views.publish(name)
    # Moving a view past a fork can multiply it, so the result is kept only if it is better.
    if _cost([new for _, build in views.edits for new in build.nodes]) < _cost(scope.nodes):
        views.apply()


def _cost(nodes: list[NodeProto]) -> tuple[int, int]:
    """Return the number of layout nodes, and then how early they come. A late one lets a bias fold into its layer."""
    # A later pass moves layout nodes back before a DequantizeLinear, so that does not count.
    is_layout = [
        is_kind(node, *LAYOUT) for node in nodes if not is_op(node, "Constant", "DequantizeLinear", "Identity")
    ]
    behind = itertools.accumulate(not flag for flag in reversed(is_layout))
    earliness = sum(count for count, flag in zip(behind, reversed(is_layout), strict=True) if flag)
    flat_layers = sum(is_op(node, "ConvTranspose") and len(attribute(node, "strides", ())) == 1 for node in nodes)
    return sum(is_layout) - flat_layers, earliness


def _transpose(views: Views, node: NodeProto) -> bool:
    perm = attribute(node, "perm")
    view = views.view(node.input[0], len(perm)) if perm else None
    if view:
        views.pending[node.output[0]] = view.select(perm)
    return view is not None


def _unsqueeze(views: Views, node: NodeProto) -> bool:
    view = views.view(node.input[0])
    axes = integers(views.scope, node, "axes", 1)
    if view is None or not axes:
        return False
    rank = len(view.axes) + len(axes)
    kept = iter(view.axes)
    added = {axis % rank for axis in axes}
    views.pending[node.output[0]] = View(view.base, tuple(None if i in added else next(kept) for i in range(rank)))
    return True


def _squeeze(views: Views, node: NodeProto) -> bool:
    view = views.pending.get(node.input[0])
    axes = integers(views.scope, node, "axes", 1)
    if view is None or not axes:
        return False
    axes = [axis % len(view.axes) for axis in axes]
    real = [axis for index in axes if (axis := view.axes[index]) is not None]
    base = views.build.squeeze(view.base, sorted(real))
    views.pending[node.output[0]] = View(base, view.after_dropping(axes))
    return True


def _lead(views: Views, names: list[str]) -> View | None:
    candidates = (view for name in names if (view := views.pending.get(name)) and not view.is_plain)
    return min(candidates, key=lambda view: len(view.units), default=None)


def _operands_like(views: Views, node: NodeProto, names: list[str], lead: View) -> list[str] | None:
    """Return `names` in the layout of `lead`'s base, if that takes no more Transposes than the node's own layout."""
    plans: list[str | View | Array] = []
    moves = 0
    for name in names:
        view = views.view(name) if name else None
        if not name or (view and not view.axes):
            plans.append(name if view is None else view)  # It is omitted, or a scalar.
        elif (constant := views.scope.constant(name)) is not None and (moved := lead.to_base(constant)) is not None:
            plans.append(moved)
        elif view and len(view.axes) == len(lead.axes) and set(view.units) >= set(lead.units):
            wanted = view.select(lead.order)
            moves += not views.is_free(wanted.without(wanted.units)) and wanted.base not in views.scope.inputs
            plans.append(wanted)
        else:
            return None
    if moves > 1 or (moves and not _is_transposed_later(views.scope, node)):
        return None
    return [_realised(views, plan) for plan in plans]


def _is_transposed_later(scope: Scope, node: NodeProto, steps: int = 4) -> bool:
    readers = scope.consumers(node.output[0]) if steps else ()
    return any(
        is_op(reader, "Transpose")
        or (is_kind(reader, Kind.ELEMENTWISE) and _is_transposed_later(scope, reader, steps - 1))
        for reader in readers
    )


def _realised(views: Views, plan: str | View | Array) -> str:
    if isinstance(plan, str):
        return plan
    return views.realise(plan) if isinstance(plan, View) else views.build.constant(plan)


def _elementwise(views: Views, node: NodeProto) -> bool:
    lead = _lead(views, list(node.input))
    count = 1 if node.op_type == "Clip" else len(node.input)  # Its limits must stay scalars.
    inputs = _operands_like(views, node, list(node.input[:count]), lead) if lead else None
    if lead and inputs:
        views.run_on_base(node, [*inputs, *map(views.actual, node.input[count:])], lead.axes)
    return bool(inputs)


def _concat(views: Views, node: NodeProto) -> bool:
    lead = _lead(views, list(node.input))
    axis = lead.axes[attribute(node, "axis")] if lead else None
    inputs = _operands_like(views, node, list(node.input), lead) if lead and axis is not None else None
    if lead and inputs:
        views.run_on_base(node, inputs, lead.axes, axis=axis)
    return bool(inputs)


def _along_axis(views: Views, node: NodeProto) -> bool:
    """Move an op that keeps the rank and works along one axis."""
    view = _lead(views, [node.input[0]])
    is_softmax = is_kind(node, Kind.SOFTMAX)
    if view is None or (is_softmax and views.scope.opset < 13):  # Before opset 13, Softmax flattens its input.
        return False
    if node.op_type == "Gather" and len(views.scope.shape(node.input[1]) or ()) != 1:
        return False
    axis = view.axes[attribute(node, "axis", -1 if is_softmax else 0)]
    if axis is not None:
        views.run_on_base(node, [view.base, *map(views.actual, node.input[1:])], view.axes, axis=axis)
    return axis is not None


def _quantizer(views: Views, node: NodeProto) -> bool:
    view = _lead(views, [node.input[0]])
    if view is None or views.scope.shape(node.input[1]) not in ((), (1,)):
        return False
    views.run_on_base(node, [view.base, *map(views.actual, node.input[1:])], view.axes, axis=None)
    return True


def _with_list(views: Views, node: NodeProto, view: View, name: str, index: int, values: list[int]) -> bool:
    """Run `node` on the base, with a new list for the operand that is the attribute `name` or the input `index`."""
    inputs = [view.base, *map(views.actual, node.input[1:])]
    if optional_input(node, index):
        dtype = helper.tensor_dtype_to_np_dtype(views.scope.dtype(node.input[index]) or TensorProto.INT64)
        inputs[index] = views.build.constant(np.array(values, dtype))  # A Slice's lists must all have one type.
        views.run_on_base(node, inputs, view.axes)
    else:
        views.run_on_base(node, inputs, view.axes, **{name: values})
    return True


def _slice(views: Views, node: NodeProto) -> bool:
    view = _lead(views, [node.input[0]])
    axes = integers(views.scope, node, "axes", 3)
    if view is None or axes is None:
        return False
    if not axes and len(node.input) > 1:  # Then the first axes are sliced.
        count = (views.scope.shape(node.input[1]) or (None,))[0]
        mapped = view.base_axes(range(count)) if count else None
        dtype = views.scope.dtype(node.input[1])
        if mapped is None or not dtype:
            return False
        listed = views.build.constant(np.array(mapped, helper.tensor_dtype_to_np_dtype(dtype)))
        inputs = [view.base, *map(views.actual, node.input[1:3]), listed, *map(views.actual, node.input[4:])]
        views.run_on_base(node, inputs, view.axes)
        return True
    mapped = view.base_axes(axes or range(len(attribute(node, "starts"))))
    return mapped is not None and _with_list(views, node, view, "axes", 3, mapped)


def _reduction(views: Views, node: NodeProto) -> bool:
    view = _lead(views, [node.input[0]])
    axes = integers(views.scope, node, "axes", 1)
    mapped = view.base_axes(axes) if view and axes else None
    if view is None or not axes or mapped is None or _begins_layer_normalisation(views.scope, node, axes):
        return False
    return _with_list(views, node, _reduced(view, node, axes), "axes", 1, sorted(mapped))


def _begins_layer_normalisation(scope: Scope, node: NodeProto, axes: list[int]) -> bool:
    """Return whether this is a layer normalisation's mean, which runtimes fuse only over the last axes."""
    centring = scope.sole_consumer(node.output[0])
    if centring is None or not is_op(node, "ReduceMean") or not is_op(centring, "Sub") or max(axes) != -1:
        return False
    return centring.input[0] == node.input[0] and axes == list(range(-len(axes), 0))


def _arg_reduction(views: Views, node: NodeProto) -> bool:
    view = _lead(views, [node.input[0]])
    axis = attribute(node, "axis", 0)
    if view is None or view.axes[axis] is None:
        return False
    views.run_on_base(node, [view.base], _reduced(view, node, [axis]).axes, axis=view.axes[axis])
    return True


def _reduced(view: View, node: NodeProto, axes: list[int]) -> View:
    if attribute(node, "keepdims", 1):
        return view
    return View(view.base, view.after_dropping([axis % len(view.axes) for axis in axes]))


def _tile(views: Views, node: NodeProto) -> bool:
    view = _lead(views, [node.input[0]])
    repeats = integers(views.scope, node, "repeats", 1)
    if view is None or not repeats or any(repeats[index] != 1 for index in view.units):
        return False
    return _with_list(views, node, view, "repeats", 1, [repeats[index] for index in view.order])


def _pad(views: Views, node: NodeProto) -> bool:
    view = _lead(views, [node.input[0]])
    pads = integers(views.scope, node, "pads", 1)
    if view is None or not pads or optional_input(node, 3):
        return False
    sides = (0, len(view.axes))
    if any(pads[side + index] for side in sides for index in view.units):
        return False
    return _with_list(views, node, view, "pads", 1, [pads[side + index] for side in sides for index in view.order])


def _shape(views: Views, node: NodeProto) -> bool:
    view = _lead(views, [node.input[0]])
    if view is None or node.attribute:
        return False
    build = views.build
    sizes = build.op("Shape", view.base)
    if view.units:
        sizes = build.op("Concat", sizes, build.integers([1]), axis=0)
    build.op("Gather", sizes, build.integers(len(view.order) if axis is None else axis for axis in view.axes))
    build.finish(node.output[0])
    return True


def _drop_unit_axis(views: Views, node: NodeProto) -> bool:
    """Turn a 2D convolution, pooling or normalisation of an input with an added axis into a 1D one."""
    scope = views.scope
    view = views.pending.get(node.input[0])
    if view is None or len(view.axes) != 4 or len(node.output) != 1 or view.units not in ([2], [3], [1, 2], [1, 3]):
        return False
    unit = view.units[-1] - 2
    other = 1 - unit
    has_weights = is_op(node, "Conv", "ConvTranspose")
    kernel = (scope.shape(node.input[1]) or ())[2:] if has_weights else attribute(node, "kernel_shape", (1, 1))
    pads = attribute(node, "pads", [0] * 4)
    extras = attribute(node, "output_padding", [0, 0])
    if len(kernel) != 2 or kernel[unit] != 1 or pads[unit] or pads[unit + 2] or attribute(node, "output_shape"):
        return False
    if extras[unit] or (has_weights and is_op(scope.producer(node.input[1]), "DequantizeLinear")):
        return False

    inputs = [views.realise(view.without([unit + 2])), "", *map(views.actual, node.input[2:])][: len(node.input)]
    if has_weights:
        inputs[1] = _without_axis(views, node.input[1], unit + 2)
    elif len(inputs) > 1:
        inputs[1] = views.actual(node.input[1])
    lists = ("kernel_shape", "strides", "dilations", "output_padding", "pads")
    attributes = {name: values[other::2] for name in lists if (values := attribute(node, name))}
    views.run_on_base(node, inputs, (0, 1, None, 2) if unit == 0 else (0, 1, 2, None), **attributes)
    return True


def _resize(views: Views, node: NodeProto) -> bool:
    """Turn a 2D nearest Resize that leaves the added axis alone into a 1D one."""
    view = views.pending.get(node.input[0])
    scales = views.scope.constant(node.input[2]) if len(node.input) == 3 else None
    if view is None or scales is None or len(view.axes) != 4 or view.units != [2] or attribute(node, "axes"):
        return False
    has_roi = attribute(node, "coordinate_transformation_mode") == b"tf_crop_and_resize"
    if attribute(node, "mode") != b"nearest" or scales[2] != 1 or has_roi:
        return False
    inputs = [views.realise(view.without([2])), node.input[1], views.build.constant(np.delete(scales, 2))]
    views.run_on_base(node, inputs, (0, 1, None, 2))
    return True


def _without_axis(views: Views, name: str, axis: int) -> str:
    if (constant := views.scope.constant(name)) is not None:
        return views.build.constant(constant.squeeze(axis), "weights")
    if (view := views.pending.get(name)) and view.axes[axis] is None:
        return views.realise(view.without([axis]))
    return views.build.squeeze(views.actual(name), [axis])


_RULES: dict[Kind, Callable[[Views, NodeProto], bool]] = {
    Kind.TRANSPOSE: _transpose,
    Kind.UNSQUEEZE: _unsqueeze,
    Kind.SQUEEZE: _squeeze,
    Kind.RESIZE: _resize,
    Kind.CONCAT: _concat,
    Kind.PAD: _pad,
    Kind.SHAPE: _shape,
    Kind.ELEMENTWISE: _elementwise,
    Kind.QUANTIZER: _quantizer,
    Kind.REDUCTION: _reduction,
    Kind.ARG_REDUCTION: _arg_reduction,
    Kind.SLICE: _slice,
    Kind.TILE: _tile,
    **dict.fromkeys((Kind.SPLIT, Kind.SOFTMAX, Kind.GATHER), _along_axis),
    **dict.fromkeys((Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION, Kind.POOLING, Kind.NORMALISATION), _drop_unit_axis),
}
