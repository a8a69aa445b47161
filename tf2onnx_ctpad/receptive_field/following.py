"""Following one input axis through a graph, by a rule for each kind of op.

The axis has the length `least + period * N`, so what is found holds for every N from 0 up.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad.ir.axes import symbols_in
from tf2onnx_ctpad.ir.nodes import reads
from tf2onnx_ctpad.ir.random_ops import is_random
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node
from tf2onnx_ctpad.receptive_field.op_rules import JOINING, RULES, WHOLE
from tf2onnx_ctpad.receptive_field.sizes import InputAxis, Lengths, sizes_at
from tf2onnx_ctpad.receptive_field.stencils import Obstacle, Stencil, TooShort, Unsettled
from tf2onnx_ctpad.receptive_field.tracks import N, Track, at_zero
from tf2onnx_ctpad.shapes.expressions import ONE, Size
from tf2onnx_ctpad.shapes.onnx_operation import OnnxOperation
from tf2onnx_ctpad.shapes.operation import Unproved
from tf2onnx_ctpad.shapes.traits import SHAPE_OPS, Kind

# In these, the inputs after the first only say where the elements go, and may be computed from sizes.
PLACING = (Kind.RESHAPE, Kind.SLICE, Kind.PAD, Kind.RESIZE, Kind.EXPAND, Kind.TILE, Kind.SPLIT)


class Blocked(LayerError):
    """An obstacle, with its node."""

    def __init__(self, node: Node, cause: Obstacle, divisor: int) -> None:
        super().__init__(node.name, f"this {node.op_type} {cause}")
        self.op_type, self.cause = node.op_type, cause
        self.period = 1  # The period at which it was met.
        self.divisor = divisor  # A period of so many times more may settle it.


def _divisor(sizes: Iterable[Size]) -> int:
    unknowns = [item for size in sizes for item in size.unknowns]
    own = [
        item.operands[1].value or 1
        for item in unknowns
        if item.function == "floordiv" and N in symbols_in(item.operands[0])
    ]
    return math.lcm(*own, *(_divisor(item.operands) for item in unknowns))


class Trace:
    """With `is_linear`, each size must grow in step with the input, as tiles need. Otherwise it may be rounded.

    For a stream, a forward recurrent layer is no obstacle.
    """

    def __init__(
        self,
        root: Scope,
        axis: InputAxis,
        others: Lengths,
        least: int,
        period: int,
        is_linear: bool = True,
        is_stream: bool = False,
    ) -> None:
        self.root, self.least, self.period = root, least, period
        self._is_linear, self.is_stream = is_linear, is_stream
        self.sizes = sizes_at(root, {**others, axis: N * period + least})
        self.tracks = {name: Track(index, N * period + least) for name, index in axis.places}
        self.stencils: dict[str, Stencil] = {}  # by the name of a node's first result
        self.from_sizes: set[str] = set()  # These tensors are computed from the sizes of tracked ones.
        self.varying: set[str] = set()  # And these of them depend on the length.
        for node in (Node(root, proto) for proto in root.nodes):
            try:
                self._visit(node)
            except (Unproved, IndexError, KeyError) as error:
                raise self._blocked(node, Unsettled("has sizes that could not be followed")) from error
            except Obstacle as cause:
                raise self._blocked(node, cause) from cause

    @property
    def grid(self) -> int:
        """Moving the input by this moves every tensor by a whole number of elements."""
        return math.lcm(self.period, *(track.rate.denominator for track in self.tracks.values()))

    def shape(self, name: str) -> list[Size]:
        if (shape := self.sizes.shape(name)) is None:
            raise Unproved
        return shape

    def operation(self, node: Node) -> OnnxOperation:
        op = self.sizes.producer(next(filter(None, node.outputs)))
        assert op is not None
        return op

    def _blocked(self, node: Node, cause: Obstacle) -> Blocked:
        names = list(filter(None, [*node.inputs, *node.outputs]))
        arrays = (self.sizes.values(name) for name in names)
        sizes = [size for name in names for size in self.sizes.shape(name) or ()]
        sizes += [size for array in arrays if array is not None for size in array.ravel()]
        return Blocked(node, cause, _divisor(sizes) if isinstance(cause, Unsettled) else 1)

    def _visit(self, node: Node) -> None:
        read = set(reads(node.proto))
        if node.is_kind(*SHAPE_OPS) or read.isdisjoint(self.tracks):
            self._visit_beside_the_axis(node, read)
        else:
            self._visit_on_the_axis(node)
        for name in self.root.outputs.intersection(node.outputs):
            track = self.tracks.get(name)
            if name in self.varying or (track and (track.is_merged or track.end)):
                raise Obstacle("gives an output in which the axis is flattened, cut off or measured")

    def _visit_beside_the_axis(self, node: Node, read: set[str]) -> None:
        if read.isdisjoint(self.from_sizes) and read.isdisjoint(self.tracks):
            return
        self.from_sizes.update(node.outputs)
        if read.isdisjoint(self.varying) and read.isdisjoint(self.tracks):
            return
        is_uniform = node.is_kind(Kind.FILL) or (
            node.is_kind(Kind.EXPAND, Kind.TILE) and node.input(0) not in self.varying
        )
        shape = (self.sizes.shape(node.output) if is_uniform else None) or []
        axes = [axis for axis, size in enumerate(shape) if size.terms]
        source = [] if node.is_kind(Kind.FILL) else self.sizes.shape(node.input(0))
        if len(axes) == 1 and source is not None and [*[ONE] * len(shape), *source][axes[0] - len(shape)] == ONE:
            size = shape[axes[0]]
            rate = next((track.rate for track in self.tracks.values() if (track.size - size).value is not None), None)
            if rate:  # It is the same all along the axis, as a mask of ones is.
                self.tracks[node.output] = Track(axes[0], size, rate)
                self.from_sizes.discard(node.output)
                return
        if not is_uniform or axes or self.sizes.shape(node.output) is None:
            self.varying.update(name for name in node.outputs if self.sizes.integers(name) is None)

    def _visit_on_the_axis(self, node: Node) -> None:
        kind = Kind.ELEMENTWISE if node.is_op("CastLike") else node.kind
        if is_random(self.root, node.proto):
            raise Obstacle("is random")
        if kind not in RULES:
            raise Obstacle("is an op that we cannot follow")
        data = node.inputs[:1] if kind in PLACING else node.inputs
        if not self.varying.isdisjoint([*data, *node.inputs[2:] * (kind is Kind.PAD)]):
            raise Unsettled("reads values that depend on the length of the whole axis")
        tracked = [name for name in node.inputs if name in self.tracks]
        if kind not in JOINING and tracked != node.inputs[:1]:
            raise Obstacle("takes its weights or its positions from the data")
        if any(self.tracks[name].end for name in tracked) and kind not in (Kind.TRANSPOSE, Kind.SLICE, Kind.CONCAT):
            raise Obstacle("reads a piece from one end of the axis")
        track = RULES[kind](self, node, self.tracks[tracked[0]])
        for name in filter(None, node.outputs[:1] if kind is Kind.RECURRENT else node.outputs):
            sizes = [size for axis, size in enumerate(self.shape(name)) if axis != track.axis]
            if any(N in symbols_in(size) for size in sizes):
                raise Obstacle(WHOLE)
            if not track.is_merged and self.shape(name)[track.axis] != track.size:
                raise Unproved
            self.tracks[name] = track

    def moved(self, node: Node, track: Track, stencil: Stencil, axis: int | None = None) -> Track:
        """Return the track of a result that has this stencil."""
        axis = track.axis if axis is None else axis
        size, rate = self.shape(node.output)[axis], track.rate * stencil.up / stencil.down
        if symbols_in(size) != {N} or (self._is_linear and size - size.constant != N * int(rate * self.period)):
            raise Unproved
        if at_zero(size) < 1:
            raise TooShort("gives an empty result")
        self.stencils[node.output] = stencil
        first, last = stencil.within(track.left, track.least - 1 - track.right)
        origin = track.origin + stencil.shift / (track.rate * stencil.up)
        return Track(axis, size, rate, max(first, 0), max(at_zero(size) - 1 - last, 0), origin)
