"""`output_shape` with an input size that is known only at run time: the window is computed in the graph."""

from __future__ import annotations

from tf2onnx_ctpad.conv_transpose.geometry import Window
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.strategies.interface import conv_transpose
from tf2onnx_ctpad.conv_transpose.tail import pass_quantizer, quantizer_after
from tf2onnx_ctpad.conv_transpose.windows import odd_comes_off_end


def rewrite(layer: Layer, match: str) -> None:
    """ConvTranspose(x, output_shape) becomes Slice(longest ConvTranspose(x)), with `geometry.onnx_window` as nodes."""
    assert layer.output_shape is not None
    build = layer.scope.builder(layer.name)
    spatial = range(2, layer.rank + 2)
    slack = [stride - 1 for stride in layer.strides]
    extras = (0,) * layer.rank if match == "tensorflow" else layer.output_padding
    conv_transpose(layer, build, list(layer.node.input), (Window(),) * layer.rank, slack, layer.kernel)
    owner, build, value = pass_quantizer(layer, quantizer_after(layer), build)

    lengths = build.slice(build.op("Shape", value), [2], [layer.rank + 2], [0])
    round_up = 0 if odd_comes_off_end(layer, match) else 1
    offsets = (
        room + out - extra - round_up for room, out, extra in zip(slack, layer.output_shape, extras, strict=True)
    )
    total = build.op("Sub", lengths, build.integers(offsets))
    # This is max(total, 0) // 2 without Max, which takes integers only from opset 12 on.
    begins = build.op("Div", build.op("Add", total, build.op("Abs", total)), build.integers([4]))
    if build.opset >= 10:
        ends = build.op("Add", begins, build.integers(layer.output_shape))
        build.op("Slice", value, begins, ends, build.integers(spatial), role="window")
    else:  # Before opset 10, Slice takes only constant bounds.
        for index, out in enumerate(layer.output_shape):
            positions = build.op("Add", build.slice(begins, [index], [index + 1], [0]), build.integers(range(out)))
            value = build.op("Gather", value, positions, axis=index + 2, role="window")
    layer.scope.replace(owner, build.finish(owner.output[0]))
