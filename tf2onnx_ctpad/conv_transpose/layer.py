"""Reading a transposed convolution node."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnx import AttributeProto, ModelProto, NodeProto

from tf2onnx_ctpad.common.constants import DOMAIN, OP_VERSION
from tf2onnx_ctpad.conv_transpose.geometry import Axis, Window, Windows
from tf2onnx_ctpad.errors import CtpadError, LayerError
from tf2onnx_ctpad.ir.nodes import (
    Shape,
    all_nodes,
    attribute,
    is_op,
    is_transposed_convolution,
    label,
    optional_input,
    standard_opset,
)
from tf2onnx_ctpad.ir.scope import Scope

_LISTS = ("kernel_shape", "strides", "dilations", "pads", "output_padding", "output_shape")
_ATTRIBUTE_TYPES = {
    **dict.fromkeys(_LISTS, AttributeProto.INTS),
    "group": AttributeProto.INT,
    "auto_pad": AttributeProto.STRING,
}
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Layer:
    """A ConvTranspose node, or our own op, with its attributes validated and their defaults filled in."""

    scope: Scope
    node: NodeProto
    kernel: tuple[int, ...] | None
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Windows
    output_padding: tuple[int, ...]
    output_shape: tuple[int, ...] | None
    auto_pad: str
    group: int
    sizes: Shape  # The sizes of the input's spatial axes.

    @property
    def name(self) -> str:
        return self.scope.name_of(self.node)

    @property
    def identity(self) -> tuple[str, str]:
        """A key that stays the same from pass to pass, since whatever edits a layer gives its node this name."""
        return self.scope.place, self.name

    @property
    def rank(self) -> int:
        return len(self.strides)

    @property
    def bias(self) -> str:
        return optional_input(self.node, 2)

    @property
    def dtype(self) -> int:
        return self.scope.dtype(self.node.input[1]) or self.scope.dtype(self.node.input[0])

    @property
    def channels(self) -> int | None:
        """The number of output channels."""
        shape = self.scope.shape(self.node.input[1])
        return shape[1] * self.group if shape and shape[1] is not None else None

    @property
    def is_ours(self) -> bool:
        return self.node.domain == DOMAIN

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    @property
    def has_negative_pads(self) -> bool:
        return any(min(pad.begin, pad.end) < 0 for pad in self.pads)

    @property
    def has_oversized_output_padding(self) -> bool:
        return any(extra >= stride for extra, stride in zip(self.output_padding, self.strides, strict=True))

    @property
    def is_explicit(self) -> bool:
        """Whether every runtime reads this node alike."""
        return not (self.is_same or self.output_shape or self.has_negative_pads or self.has_oversized_output_padding)

    @property
    def is_symmetric(self) -> bool:
        return all(pad.begin == pad.end for pad in self.pads)

    @property
    def is_quantized(self) -> bool:
        return is_op(self.scope.producer(self.node.input[1]), "DequantizeLinear")

    @property
    def axes(self) -> tuple[Axis, ...]:
        if self.kernel is None:
            raise LayerError(self.name, "its padding depends on its kernel size, which the model does not state")
        return tuple(map(Axis, self.kernel, self.strides, self.dilations))


def require_known_version(model: ModelProto) -> None:
    ours = [node for node in all_nodes(model) if node.domain == DOMAIN]
    stated = [item.version for item in model.opset_import if item.domain == DOMAIN]
    stated += [attribute(node, "op_version", OP_VERSION) for node in ours]
    if ours and (later := [version for version in stated if version != OP_VERSION]):
        raise CtpadError(f"the model needs {DOMAIN}:{later[0]}, and this release reads {DOMAIN}:{OP_VERSION}")


def validate(model: ModelProto) -> None:
    """Refuse a model that we would misread. This runs before shape inference, which such nodes can crash."""
    require_known_version(model)
    for node in filter(is_transposed_convolution, all_nodes(model)):
        _validate_node(node)
        if standard_opset(model) < 7:
            raise LayerError(label(node), f"the model has opset {standard_opset(model)}, and 7 or later is needed")


def _validate_node(node: NodeProto) -> None:
    if len(node.input) not in (2, 3) or not all(node.input[:2]) or len(node.output) != 1:
        raise LayerError(label(node), "it must have an input, weights, an optional bias and one output")
    for item in node.attribute:
        expected = _ATTRIBUTE_TYPES.get(item.name, item.type)
        if item.type != expected:
            kind = AttributeProto.AttributeType.Name(expected)
            raise LayerError(label(node), f"malformed attribute {item.name}: its type must be {kind}")
        if item.ref_attr_name or item.name not in _ATTRIBUTE_TYPES or item.name in ("pads", "auto_pad"):
            continue
        values = [item.i] if item.name == "group" else list(item.ints)
        if item.name == "output_shape" and values[:1] in ([-1], [0]) and len(values) > 3:
            values = values[2:]  # It begins with an unknown batch and the channels.
        least = 0 if item.name == "output_padding" else 1
        if any(value < least for value in values):
            raise LayerError(label(node), f"malformed attribute {item.name}={values}: values must be at least {least}")


def read_layers(root: Scope) -> Iterator[Layer]:
    return (read_layer(scope, node) for scope, node in root.walk() if is_transposed_convolution(node))


def read_layer(scope: Scope, node: NodeProto) -> Layer:
    _validate_node(node)  # Validate again, now that a function's attribute references are bound.
    name = scope.name_of(node)
    lists = {key: tuple(attribute(node, key, ())) for key in _LISTS}
    data_shape, weight_shape = scope.shape(node.input[0]), scope.shape(node.input[1])
    rank = _spatial_rank(name, lists, weight_shape or data_shape)
    if len(lists["output_shape"]) == rank + 2:  # onnxruntime also takes it with the batch and the channels.
        lists["output_shape"] = lists["output_shape"][2:]
    for key, values in lists.items():
        if values and len(values) != (needed := rank * 2 if key == "pads" else rank):
            raise LayerError(name, f"malformed attribute {key}={list(values)}: a {rank}D layer needs {needed} values")
    if data_shape is not None and len(data_shape) != rank + 2:
        raise LayerError(name, f"its input has rank {len(data_shape)}, but its weights have rank {rank + 2}")

    kernel = lists["kernel_shape"] or None
    if weight_shape and len(known := tuple(size for size in weight_shape[2:] if size)) == rank:
        if kernel not in (None, known):
            raise LayerError(
                name, f"malformed attribute kernel_shape={list(kernel or ())}: the weights have {list(known)}"
            )
        kernel = known
    group = attribute(node, "group", 1)
    if weight_shape and weight_shape[0] and weight_shape[0] % group:
        raise LayerError(
            name, f"malformed attribute group={group}: it does not divide {weight_shape[0]} input channels"
        )
    auto_pad = attribute(node, "auto_pad", b"").decode(errors="replace") or "NOTSET"
    if auto_pad not in _AUTO_PADS:
        raise LayerError(name, f"malformed attribute auto_pad={auto_pad!r}: it must be one of {', '.join(_AUTO_PADS)}")
    if auto_pad != "NOTSET" and any(lists["pads"]):
        raise LayerError(name, f"malformed attributes: auto_pad={auto_pad} and pads cannot be used together")

    pads = lists["pads"] or (0,) * 2 * rank
    return Layer(
        scope,
        node,
        kernel=kernel,
        strides=lists["strides"] or (1,) * rank,
        dilations=lists["dilations"] or (1,) * rank,
        pads=tuple(map(Window, pads[:rank], pads[rank:])),
        output_padding=lists["output_padding"] or (0,) * rank,
        output_shape=lists["output_shape"] or None,
        auto_pad=auto_pad,
        group=group,
        sizes=data_shape[2:] if data_shape else (None,) * rank,
    )


def _spatial_rank(name: str, lists: dict[str, tuple[int, ...]], shape: Shape | None) -> int:
    if shape is not None and len(shape) < 3:
        raise LayerError(name, f"its input and weights need rank 3 or more, not {len(shape)}")
    if shape:
        return len(shape) - 2
    for key, values in lists.items():
        if values:
            return (len(values) + 1) // 2 if key == "pads" else len(values)
    return 0  # With no attribute and no shape, there is nothing to resolve either.
