"""How each kind of op carries an axis on. A rule gets the track of the node's first tracked input."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING

from tf2onnx_ctpad.ir.axes import symbols_in
from tf2onnx_ctpad.ir.operands import scales_index
from tf2onnx_ctpad.ir.values import Node
from tf2onnx_ctpad.receptive_field import stencils
from tf2onnx_ctpad.receptive_field.stencils import Obstacle, Stencil, TooShort, Unsettled, WrongLength
from tf2onnx_ctpad.receptive_field.tracks import N, Track, ratio_of
from tf2onnx_ctpad.shapes.expressions import ONE, ZERO, Size, product_of
from tf2onnx_ctpad.shapes.operation import Span, Unproved
from tf2onnx_ctpad.shapes.shape_rules import permutation
from tf2onnx_ctpad.shapes.traits import Kind

if TYPE_CHECKING:
    from tf2onnx_ctpad.receptive_field.following import Trace

WHOLE = "sees the whole axis"


def _plain(track: Track) -> Track:
    if track.is_merged:
        raise Obstacle("works along an axis into which this one was flattened")
    return track


def _require_clean(track: Track, count: int) -> None:
    """At the image's edge, a node may read up to `count` elements inward."""
    if track.least - track.left - track.right < count:
        raise TooShort("reads further inward than its input is right")


def _joined(tracks: Sequence[Track]) -> Track:
    first = tracks[0]
    for other in tracks[1:]:
        if (other.axis, other.outer, other.rate, other.end) != (first.axis, first.outer, first.rate, first.end):
            raise Obstacle("combines different positions of the axis")
        if other.size != first.size:
            raise (Unsettled if (other.size - first.size).terms else WrongLength)("has inputs whose sizes do not agree")
    left, right = max(track.left for track in tracks), max(track.right for track in tracks)
    return replace(first, left=left, right=right, origin=min(tracks, key=lambda own: own.left + own.right).origin)


def _by_labels(trace: Trace, node: Node, operands: Sequence[Sequence[object]], result: Sequence[object]) -> Track:
    """Follow an op whose axes are labelled as in an Einsum. Those of one label broadcast against each other."""
    pairs = [(name, labels) for name, labels in zip(node.inputs, operands, strict=False) if name]
    found = {labels[trace.tracks[name].axis] for name, labels in pairs if name in trace.tracks}
    if len(found) > 1 or (label := found.pop()) not in result or any(list(own).count(label) > 1 for _, own in pairs):
        raise Obstacle(WHOLE)
    for name, labels in pairs:
        if name not in trace.tracks and label in labels and trace.shape(name)[labels.index(label)] != ONE:
            raise Obstacle("has an operand that does not grow with it, such as a position embedding or a smaller input")
    return _joined([replace(trace.tracks[name], axis=result.index(label)) for name, _ in pairs if name in trace.tracks])


def _from_the_end(trace: Trace, name: str) -> list[object]:
    return list(range(-len(trace.shape(name)), 0)) if name else []


def _elementwise(trace: Trace, node: Node, track: Track) -> Track:
    operands = [_from_the_end(trace, name) for name in node.inputs[: 1 if node.is_op("CastLike") else None]]
    return _by_labels(trace, node, operands, _from_the_end(trace, node.output))


def _product(trace: Trace, node: Node, track: Track) -> Track:
    left, right, result = (_from_the_end(trace, name) for name in (*node.inputs[:2], node.output))
    if min(len(left), len(right)) < 2:
        left[-1], right[max(len(right) - 2, 0)] = "summed", "summed"
        if len(right) > 1:
            raise Unproved
        return _by_labels(trace, node, [[*result, "summed"], right], result)
    swaps_left, swaps_right = trace.operation(node).transposed_operands()
    left[-2:], right[-2:] = [-2, "summed"][:: 1 - 2 * swaps_left], ["summed", -1][:: 1 - 2 * swaps_right]
    return _by_labels(trace, node, [left, right, _from_the_end(trace, node.input(2))], result)


def _einsum(trace: Trace, node: Node, track: Track) -> Track:
    def labels(term: str, name: str) -> list[object]:
        head, dots, tail = term.partition("...")
        return [*head, *range(len(head + tail) - len(trace.shape(name)), 0 if dots else -99), *tail]

    terms, _, result = node.attribute("equation").decode().replace(" ", "").partition("->")
    operands = [labels(term, name) for term, name in zip(terms.split(","), node.inputs, strict=False)]
    return _by_labels(trace, node, operands, labels(result, node.output))


def _mixing(trace: Trace, node: Node, track: Track) -> Track:
    """These keep their input's shape, and mix the elements along some axes."""
    rank = len(trace.shape(node.input(0)))
    is_flattening = node.is_op("LayerNormalization") or (node.scope.opset < 13 and not node.is_op("LpNormalization"))
    mixed: Iterable[int]
    if node.is_kind(Kind.SOFTMAX) or node.is_op("LayerNormalization", "LpNormalization", "Hardmax"):
        axis = node.attribute("axis", 1 if is_flattening and not node.is_op("LayerNormalization") else -1) % rank
        mixed = range(axis, rank) if is_flattening else [axis]
    elif node.is_kind(Kind.QUANTIZER):
        mixed = [node.attribute("axis", 1) % rank] if product_of(trace.shape(node.input(1))) != ONE else []
    elif node.is_op("BatchNormalization", "LRN"):
        mixed = range(rank) if node.attribute("training_mode") or any(node.outputs[1:]) else [1]
    elif node.is_op("InstanceNormalization", "CumSum", "Dropout"):
        axes = trace.operation(node).integers(1) if node.is_op("CumSum") else range(1, rank) if node.input(2) else []
        mixed = [axis % rank for axis in axes]
    else:
        raise Obstacle("is an op that we cannot follow")
    if track.axis in mixed:
        raise Obstacle("sums without a limit along the axis" if node.is_op("CumSum") else WHOLE)
    return track


def _reduction(trace: Trace, node: Node, track: Track) -> Track:
    op = trace.operation(node)
    axes = op.axes() if node.is_kind(Kind.REDUCTION) else [op.axis()]
    if axes is None or track.axis in (reduced := set(map(op.axis_of, axes))):
        raise Obstacle(WHOLE)
    return replace(track, axis=track.axis - (0 if op.keeps_reduced_axes() else sum(a < track.axis for a in reduced)))


def _window(trace: Trace, node: Node, track: Track) -> Track:
    if track.axis == 0:
        return track
    if track.axis == 1 or node.is_kind(Kind.GLOBAL_POOLING) or any(node.outputs[1:]):
        raise Obstacle(WHOLE)
    if node.is_kind(Kind.TRANSPOSED_CONVOLUTION):
        return trace.moved(node, _plain(track), stencils.of_transposed(node, track.axis - 2))
    try:
        trace.operation(node).windows()
    except Unproved as error:
        raise Obstacle("has ceil_mode with pads, or dilation with auto_pad, whose sizes differ by runtime") from error
    return trace.moved(node, _plain(track), stencils.of_window(node, track.axis - 2, track.size, track.least))


def _blocks(trace: Trace, node: Node, track: Track) -> Track:
    if track.axis == 1:
        raise Obstacle(WHOLE)
    ratio = Fraction(node.attribute("blocksize")) ** (1 if node.is_kind(Kind.DEPTH_TO_SPACE) else -1)
    if track.axis and (rest := track.size % ratio.denominator) != ZERO:
        raise (Unsettled if rest.terms else WrongLength)("needs a multiple of its block size")
    return trace.moved(node, _plain(track), Stencil.of_blocks(ratio)) if track.axis else track


def _resize(trace: Trace, node: Node, track: Track) -> Track:
    before, after = trace.shape(node.input(0)), trace.shape(node.output)
    if any(
        size.terms and size != old
        for axis, (old, size) in enumerate(zip(before, after, strict=True))
        if axis != track.axis
    ):
        raise Unproved
    if after[track.axis].value is not None:
        raise Obstacle("resizes the axis to a fixed size")
    ratio = ratio_of(before[track.axis], after[track.axis])
    scales = node.input(scales_index(node.scope, node.proto)).constant
    is_centred = node.attribute("coordinate_transformation_mode") == b"half_pixel_symmetric"
    if scales is not None and scales.size and not is_centred:  # It places the samples, even where the size is rounded.
        axes = [axis % len(before) for axis in node.attribute("axes", range(len(before)))]
        ratio = Fraction(float(dict(zip(axes, scales, strict=False)).get(track.axis, 1)))
    if ratio is None:
        raise Unsettled("resizes by a factor that depends on the length")
    return track if ratio == 1 else trace.moved(node, _plain(track), stencils.of_resize(node, ratio))


def _transpose(trace: Trace, node: Node, track: Track) -> Track:
    return replace(track, axis=permutation(trace.operation(node)).index(track.axis))


def _reshape(trace: Trace, node: Node, track: Track) -> Track:
    """Each element keeps its place in memory. So the axis goes on where as many rows lie before it."""
    before, after = trace.shape(node.input(0)), trace.shape(node.output)
    axes = [axis for axis, size in enumerate(after) if N in symbols_in(size)]
    if len(axes) != 1:
        raise Unsettled("flattens the axis, as attention does, or gives it a size that could not be followed")
    axis, rows = axes[0], product_of(before[: track.axis]) * track.outer
    if (surplus := product_of(after) - product_of(before)) != ZERO:
        raise (WrongLength if surplus.value else Unsettled)("has a target that does not fit its input")
    if product_of(after[:axis]) == rows and (ratio := ratio_of(track.size, after[axis])):
        plain = replace(track, axis=axis, outer=ONE, is_merged=False)
        return plain if ratio == 1 else trace.moved(node, plain, Stencil.of_blocks(ratio))
    outer = rows.divided_exactly(product_of(after[:axis]))
    ratio = ratio_of(outer * track.size, after[axis]) if outer else None
    if not outer or not ratio or ratio.denominator > 1:
        raise Obstacle("mixes the axis with another")
    return replace(track, axis=axis, outer=outer, is_merged=True)


def _concat(trace: Trace, node: Node, track: Track) -> Track:
    op, tracks = trace.operation(node), [trace.tracks.get(name) for name in node.inputs]
    if op.axis_of(op.axis()) != track.axis or len(tracks) == 1:
        if None in tracks:
            raise Obstacle("has an input of a fixed length")
        return _joined(list(filter(None, tracks)))
    ends = ["" if own is None else own.end or "whole" for own in tracks]
    index = ends.index("whole") if ends.count("whole") == 1 else None
    if index is None or "tail" in ends[:index] or "head" in ends[index:]:
        raise Obstacle("joins parts of the axis in another order")
    lengths = [trace.shape(name)[track.axis].value for name in node.inputs[:index]]
    if None in lengths:
        raise Unproved
    return trace.moved(node, _plain(trace.tracks[node.input(index)]), Stencil(before=sum(filter(None, lengths))))


def _slice(trace: Trace, node: Node, track: Track) -> Track:
    spans = [span for span in trace.operation(node).indices() if isinstance(span, Span)]
    span, size = spans.pop(track.axis), trace.shape(node.output)[track.axis]
    if any(N in symbols_in(bound) for other in spans for bound in (other.start, other.end) if bound):
        raise Unsettled("has bounds that depend on the length of the whole axis")
    if any(bound and not bound.is_from_shapes for other in (span, *spans) for bound in (other.start, other.end)):
        raise Obstacle("takes its positions from the data")
    if span.step == 1 and size == trace.shape(node.input(0))[track.axis]:
        return track
    start = span.start or ZERO
    start = start + track.size if start.is_negative else start
    if size.value is not None:
        side, depth = ("head", start.value) if start.value is not None else ("tail", (track.size - start).value)
        if depth is None:
            raise Unproved
        if not _plain(track).end:
            _require_clean(track, depth + size.value * abs(span.step))
        return Track(track.axis, size, track.rate, end=track.end or side)
    if span.step < 0:
        raise Obstacle("reverses the axis")
    if start.value is None or start.value < 0:
        raise Unsettled("starts at a place that depends on the length")
    return trace.moved(node, _plain(track), Stencil(1, span.step, -start.value))


def pad_widths(trace: Trace, node: Node) -> list[tuple[Size, Size]]:
    op = trace.operation(node)
    pads, rank = op.values(1, "pads"), len(op.shape())
    axes = [axis % rank for axis in op.integers(3) or range(rank)]
    widths = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    return [widths.get(axis, (ZERO, ZERO)) for axis in range(rank)]


def _pad(trace: Trace, node: Node, track: Track) -> Track:
    widths, mode = pad_widths(trace, node), node.attribute("mode", b"constant")
    before, after = widths.pop(track.axis)
    if before.terms or (after.terms and mode != b"constant") or any(size.terms for pair in widths for size in pair):
        raise Unsettled("has widths that depend on the length")
    if before == after == ZERO:
        return track
    if mode == b"wrap":
        raise Obstacle("wraps around the axis")
    if mode != b"constant":
        _require_clean(track, max(before.constant, after.constant) + 1 if mode == b"reflect" else 1)
    return trace.moved(node, _plain(track), Stencil(before=before.constant))


def _beside(trace: Trace, node: Node, track: Track) -> Track:
    """Split, Expand, Tile and Gather are followed if they work on other axes."""
    op, grown = trace.operation(node), len(trace.shape(node.output)) - len(trace.shape(node.input(0)))
    axis = op.axis_of(op.axis()) if node.is_kind(Kind.SPLIT, Kind.GATHER) else -1
    if node.is_kind(Kind.GATHER) and node.input(0) not in trace.tracks:  # It looks each element up in a table.
        return replace(track, axis=track.axis + axis)
    if node.input(1) in trace.tracks or (axis == track.axis and (len(node.outputs) > 1 or node.is_kind(Kind.GATHER))):
        raise Obstacle("picks positions along the axis")
    moved = replace(track, axis=track.axis + grown * (axis < track.axis))
    shapes = [trace.shape(name) for name in node.outputs]
    if any(shape[moved.axis] != trace.shape(node.input(0))[track.axis] for shape in shapes):
        raise Obstacle("repeats the whole axis")
    if any(not size.is_from_shapes for shape in shapes for size in shape):
        raise Unproved
    return moved


def _recurrent(trace: Trace, node: Node, track: Track) -> Track:
    is_forward = node.attribute("direction", b"forward") == b"forward"
    if node.input(0) not in trace.tracks or node.attribute("layout") or track.axis == 2 or node.input(4):
        raise Obstacle("is a recurrent layer in a form that we cannot follow")
    if any(node.scope.is_read(name) for name in node.outputs[1:] if name):
        raise Obstacle("gives its last state, which needs the whole axis")
    states = [trace.tracks[name] for name in node.inputs[1:] if name in trace.tracks]
    if track.axis == 1:  # Each position is a sequence of its own.
        return replace(_joined([track, *states]), axis=2)
    if not trace.is_stream or not is_forward or states:
        raise Obstacle("carries its state along the whole axis" if is_forward else "runs backwards over the whole axis")
    return _plain(track)


JOINING = (Kind.ELEMENTWISE, Kind.MATRIX_PRODUCT, Kind.EINSUM, Kind.CONCAT, Kind.GATHER, Kind.RECURRENT)
RULES: dict[Kind, Callable[[Trace, Node, Track], Track]] = {
    Kind.ELEMENTWISE: _elementwise,
    Kind.MATRIX_PRODUCT: _product,
    Kind.EINSUM: _einsum,
    **dict.fromkeys((Kind.SAME_SHAPE, Kind.SOFTMAX, Kind.NORMALISATION, Kind.QUANTIZER), _mixing),
    **dict.fromkeys((Kind.REDUCTION, Kind.ARG_REDUCTION, Kind.TOP_K), _reduction),
    **dict.fromkeys((Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION, Kind.POOLING, Kind.GLOBAL_POOLING), _window),
    **dict.fromkeys((Kind.DEPTH_TO_SPACE, Kind.SPACE_TO_DEPTH), _blocks),
    **dict.fromkeys((Kind.RESHAPE, Kind.FLATTEN, Kind.SQUEEZE, Kind.UNSQUEEZE), _reshape),
    **dict.fromkeys((Kind.SPLIT, Kind.EXPAND, Kind.TILE, Kind.GATHER), _beside),
    Kind.RESIZE: _resize,
    Kind.TRANSPOSE: _transpose,
    Kind.CONCAT: _concat,
    Kind.SLICE: _slice,
    Kind.PAD: _pad,
    Kind.RECURRENT: _recurrent,
}
