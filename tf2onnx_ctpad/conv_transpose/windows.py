"""Resolving a layer's spelling of padding to the windows that a runtime, or TensorFlow, computes."""

from __future__ import annotations

from onnx import ModelProto

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Window, Windows, flat
from tf2onnx_ctpad.conv_transpose.layer import Layer, read_layers, validate
from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.producers import made_from_tensorflow


def odd_comes_off_end(layer: Layer, match: str) -> bool:
    """Return whether the end, and not the beginning, loses the odd element when a runtime splits the padding."""
    return match == "tensorflow" or (layer.auto_pad == "SAME_UPPER") == (match == "ort")


def resolve(layer: Layer, match: str) -> Windows | None:
    """Return the windows that `match` computes for `layer`, or None if they depend on the input size at run time."""
    odd_off_end = odd_comes_off_end(layer, match)
    extras = (0,) * layer.rank if match == "tensorflow" else layer.output_padding
    if layer.output_shape:
        sizes = [size for size in layer.sizes if size is not None]
        if len(sizes) < layer.rank or layer.kernel is None:
            return None
        excess = [axis.full(size) - out for axis, size, out in zip(layer.axes, sizes, layer.output_shape, strict=True)]
        if any(amount <= -stride for amount, stride in zip(excess, layer.strides, strict=True)):
            raise LayerError(layer.name, f"output_shape={list(layer.output_shape)} is too large for input size {sizes}")
    elif layer.is_same and match == "tensorflow":
        return tuple(geometry.tensorflow_window(axis, 1, axis.stride, None) for axis in layer.axes)
    elif layer.is_same:
        excess = list(map(geometry.onnx_same_excess, layer.axes, extras))
    else:
        return _explicit_windows(layer, match)
    return tuple(geometry.onnx_window(amount, extra, odd_off_end) for amount, extra in zip(excess, extras, strict=True))


def _explicit_windows(layer: Layer, match: str) -> Windows:
    # tf2onnx splits a negative total between both sides, where TensorFlow extends only the end.
    meant_tensorflow = match == "tensorflow" or (match == "ort" and made_from_tensorflow(layer.scope.index.model.proto))
    windows = []
    for index, (pad, extra) in enumerate(zip(layer.pads, layer.output_padding, strict=True)):
        if meant_tensorflow and pad.begin < 0 and pad.begin - pad.end in (0, 1):
            pad = Window(0, pad.begin + pad.end)
        windows.append(pad + Window(0, -extra))
        size = layer.sizes[index]
        if layer.kernel and size and windows[-1].output_size(layer.axes[index], size) < 1:
            raise LayerError(layer.name, f"malformed attribute pads={flat(layer.pads)}: they leave no output")
    return tuple(windows)


def tensorflow_disagreement(layer: Layer) -> str | None:
    """Return how today's onnxruntime differs from the TensorFlow layer that this node came from, if it does."""
    if not made_from_tensorflow(layer.scope.index.model.proto) or not (
        layer.output_shape or (layer.is_same and layer.kernel)
    ):
        return None
    spelling = "output_shape" if layer.output_shape else f"auto_pad={layer.auto_pad}"
    if (today := resolve(layer, "ort")) is not None:
        meant = resolve(layer, "tensorflow") or ()
        if today == meant:
            return None
        return f"its {spelling} crops the other side from TensorFlow: pads {flat(today)}, not {flat(meant)}"
    if layer.kernel and layer.output_shape and not layer.is_same and not any(layer.output_padding):
        # VALID drops nothing, so only a SAME source can disagree, and SAME fixes the input size.
        excess = (
            axis.full(geometry.tensorflow_input_size(axis, out, None)) - out
            for axis, out in zip(layer.axes, layer.output_shape, strict=True)
        )
        if not any(amount > 0 and amount % 2 for amount in excess):
            return None
    if odd_comes_off_end(layer, "ort") and not any(layer.output_padding):
        return None
    return f"its {spelling} may crop the other side from TensorFlow, depending on the input size"


def wrong_side_layers(model: ModelProto) -> list[str]:
    if not made_from_tensorflow(model):
        return []
    with blaming_damage(model):
        validate(model)
        return [layer.name for layer in read_layers(graph_of(model)) if tensorflow_disagreement(layer)]
