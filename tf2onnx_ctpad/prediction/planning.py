"""Choosing the tiles for data of given shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from onnx import TensorProto

from tf2onnx_ctpad.data.axes import channel_axes
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.axes import symbols_in
from tf2onnx_ctpad.ir.nodes import is_kind
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.size_multiples import total_stride
from tf2onnx_ctpad.prediction.cuts import Cuts, OutputAxis, evenly, least_waste
from tf2onnx_ctpad.prediction.memory import run_bytes
from tf2onnx_ctpad.receptive_field.field import settled_trace
from tf2onnx_ctpad.receptive_field.following import Blocked, Trace
from tf2onnx_ctpad.receptive_field.sizes import InputAxis, dynamic_axes, next_taken, sizes_at, takes
from tf2onnx_ctpad.runtime.endings import Ending
from tf2onnx_ctpad.runtime.runnable import InputSpec
from tf2onnx_ctpad.shapes.expressions import axis_size
from tf2onnx_ctpad.shapes.traits import PRODUCTS, Kind

Shapes = Mapping[str, tuple[int, ...]]
_BLEND = "--blend runs it in overlapping windows, which is approximate"
_SHRINKING = 0.9
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


@dataclass(frozen=True)
class Limits:
    tile: int | None
    room: int  # bytes for one run
    may_blend: bool


@dataclass(frozen=True)
class Plan:
    cuts: tuple[Cuts, ...]
    tile_outputs: Shapes  # The shape of each result of one tile.

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(cuts.starts) for cuts in self.cuts)

    @property
    def is_exact(self) -> bool:
        return all(cuts.is_exact for cuts in self.cuts)

    def shape(self, output: str) -> tuple[int, ...]:
        totals = {cuts.outputs[output].axis: cuts.total(output) for cuts in self.cuts if output in cuts.outputs}
        return tuple(totals.get(axis, size) for axis, size in enumerate(self.tile_outputs[output]))

    def describe(self) -> str:
        spatial = [cuts for cuts in self.cuts if cuts.axis.role != "batch"]
        size, count = " x ".join(str(cuts.length) for cuts in spatial), math.prod(self.counts)
        padding = ", padded by reflection" * any(cuts.padded > cuts.size for cuts in spatial)
        if count == 1:
            return f"one whole run{padding}"
        kind = "which equal one whole run" if self.is_exact else "blended, which is approximate"
        return f"{count:,} tiles{f' of {size}' * bool(size)}{padding}, {kind}"


@dataclass
class _Axis:
    """One axis of the data, and the tile that has been chosen for it so far."""

    place: InputAxis
    size: int
    padded: int
    length: int
    is_fixed: bool = False
    trace: Trace | None = None  # It holds from `length` up.
    obstacle: str = ""
    least: int = 0  # Its shortest exact tile, once that is known.
    is_spent: bool = False  # Its tile cannot shrink any further.

    @property
    def is_batch(self) -> bool:
        return self.place.role == "batch"


class Planner:
    def __init__(
        self,
        root: Scope,
        inputs: Sequence[InputSpec],
        endings: Mapping[str, Ending],
        output_shapes: Callable[[Shapes], Shapes],
    ) -> None:
        """`output_shapes` runs the model on inputs of these shapes, for when its sizes cannot be followed."""
        self._root, self._inputs, self._endings, self._output_shapes = root, inputs, endings, output_shapes

    def plan(self, shapes: Shapes, limits: Limits) -> Plan:
        dynamic = dynamic_axes(self._root, shapes)
        given = {axis: shapes[axis.places[0][0]][axis.places[0][1]] for axis in dynamic}
        axes = [self._dynamic(axis, size) for axis, size in given.items() if axis.role != "channels"]
        lengths = given | {axis.place: axis.padded for axis in axes}
        for axis in axes:
            self._follow(axis, lengths)
        axes = sorted([*axes, *self._fixed_axes(shapes)], key=lambda axis: axis.place.places[0][1])
        for axis in axes:
            if axis.is_fixed and axis.padded > axis.length and not (limits.may_blend or axis.is_batch):
                raise CtpadError(
                    f"{axis.obstacle}, and the data has {axis.size}. {_BLEND}. "
                    "For exact tiles, convert it with --any-size, or export it with dynamic axes"
                )
            if limits.tile and axis.length > limits.tile and not axis.is_batch:
                self._shrink_to_the_tile(axis, lengths, limits)
        if not limits.tile or any(axis.is_batch for axis in axes):
            self._shrink_to_the_memory(axes, lengths, limits)
        for axis in (axis for axis in axes if axis.trace and axis.length < axis.padded):
            self._prove(axis, lengths)
            lengths[axis.place] = axis.length  # The next axis is proved on these strips.
        for axis in (axis for axis in axes if not axis.trace and not axis.is_batch and axis.length < axis.padded):
            _require_to_be_cut_alike(axis, shapes)
        return self._finished(axes, shapes, lengths)

    def _dynamic(self, place: InputAxis, size: int) -> _Axis:
        padded = size if place.role == "batch" else next_taken(self._root, place, size) or size
        return _Axis(place, size, padded, padded)

    def _follow(self, axis: _Axis, lengths: Mapping[InputAxis, int]) -> None:
        if axis.padded == 1 and axis.is_batch:
            axis.is_spent = True
            return
        try:
            axis.trace = settled_trace(self._root, axis.place, lengths, axis.padded)
            if axis.trace.grid != axis.trace.period:
                axis.trace = Trace(self._root, axis.place, lengths, axis.padded, axis.trace.grid)
        except Blocked as blocked:
            axis.trace, axis.obstacle = (
                None,
                f"its {axis.place.role} cannot be cut into exact tiles, because of {blocked}",
            )

    def _fixed_axes(self, shapes: Shapes) -> list[_Axis]:
        """Return the fixed batch and spatial axes of the largest input, with those of the others that are alike."""
        inputs = [item for item in self._inputs if item.name in shapes and item.shape]
        main = max(inputs, key=lambda item: math.prod(shapes[item.name]), default=None)
        found = []
        for index, fixed in enumerate(main.shape or ()) if main else ():
            assert main and main.shape
            rank, size = len(main.shape), shapes[main.name][index]
            is_batch = index == 0 and rank > 1 and (fixed == 1 or rank > 3)
            has_channels = rank > 2 and index in channel_axes(main.shape, main.channel_axis)[:1]
            if fixed and not has_channels and (size == fixed or fixed > 1 or is_batch):
                alike = [item for item in inputs if item.shape and (is_batch or len(item.shape) == rank)]
                names = [
                    item.name
                    for item in alike
                    if ((item.shape or ())[index], shapes[item.name][index]) == (fixed, size)
                ]
                place = InputAxis("batch" if is_batch else f"axis {index}", tuple((name, index) for name in names))
                obstacle = f"the input {main.describe()} has the fixed size {fixed}"
                found.append(_Axis(place, size, max(size, fixed), fixed, True, obstacle=obstacle, is_spent=True))
        covered = {place for axis in found for place in axis.place.places}
        for item in inputs:
            pairs = enumerate(zip(item.shape or (), shapes[item.name], strict=True))
            if any(fixed not in (None, size) and (item.name, index) not in covered for index, (fixed, size) in pairs):
                raise CtpadError(
                    f"the data has shape {list(shapes[item.name])}, but the model expects {item.describe()}"
                )
        return found

    def _shrink_to_the_tile(self, axis: _Axis, lengths: Mapping[InputAxis, int], limits: Limits) -> None:
        assert limits.tile
        if self._shrink(axis, lengths, limits.tile, limits.may_blend):
            return
        if axis.trace:
            least = self._least_length(axis, lengths)
            raise CtpadError(
                f"--tile {limits.tile} is too small for the halo of this model's {axis.place.role}. "
                f"It needs {least} or more"
            )
        advice = (
            "Leave out --tile"
            if axis.is_fixed or limits.may_blend
            else f"Leave out --tile to run it whole, or else {_BLEND}"
        )
        raise CtpadError(f"{axis.obstacle}. {advice}")

    def _shrink_to_the_memory(self, axes: list[_Axis], lengths: Mapping[InputAxis, int], limits: Limits) -> None:
        """The batch costs nothing to cut, so it goes first. Blending comes last."""
        per_element = run_bytes(self._root, sizes_at(self._root, lengths)) / math.prod(
            axis.padded for axis in axes if not axis.is_fixed
        )
        while (needed := per_element * math.prod(axis.length for axis in axes if not axis.is_fixed)) > limits.room:
            free = [
                axis for axis in axes if not axis.is_spent and (axis.trace or (limits.may_blend and not axis.is_batch))
            ]
            free = [axis for axis in free if axis.is_batch or not limits.tile]
            if not free and limits.tile:
                return
            if not free:
                obstacle = next((axis.obstacle for axis in axes if axis.obstacle and not axis.is_fixed), "")
                cause = f"{obstacle}. A whole run" if obstacle else "the smallest tile"
                advice = f", or else {_BLEND}" * bool(obstacle and not limits.may_blend)
                raise CtpadError(f"{cause} needs about {math.ceil(needed / 2**20):,} MB. Raise --memory{advice}")
            axis = max(free, key=lambda axis: (axis.is_batch, bool(axis.trace), axis.length))
            axis.is_spent = not self._shrink(axis, lengths, int(axis.length * _SHRINKING), limits.may_blend)

    def _shrink(self, axis: _Axis, lengths: Mapping[InputAxis, int], most: int, may_blend: bool) -> bool:
        """Choose a tile of at most `most`, and return whether there is one."""
        length = None
        if axis.trace:
            length = least_waste(axis.padded, most, _overlap(axis.trace), axis.trace.grid)
            length = length and max(length, self._least_length(axis, lengths))
        elif may_blend and not axis.is_fixed:
            stride = total_stride(self._root)
            steps = [step for step in range(min(stride, most), 0, -1) if stride % step == 0]
            length = next((own for step in steps if takes(self._root, axis.place, own := most // step * step)), None)
        if length and length <= most:
            axis.length = length
        return axis.length <= most

    def _least_length(self, axis: _Axis, lengths: Mapping[InputAxis, int]) -> int:
        assert axis.trace
        if not axis.least:
            grid = axis.trace.grid
            axis.least = max(_overlap(axis.trace) + grid, (axis.padded - 1) % grid + 1)
            while axis.least < axis.padded and not self._holds_from(axis, lengths, axis.least):
                axis.least += max(axis.least // (8 * grid), 1) * grid
        return min(axis.least, axis.padded)

    def _holds_from(self, axis: _Axis, lengths: Mapping[InputAxis, int], length: int) -> bool:
        assert axis.trace
        try:
            Trace(self._root, axis.place, lengths, length, axis.trace.grid)
        except Blocked:
            return False
        return True

    def _prove(self, axis: _Axis, lengths: Mapping[InputAxis, int]) -> None:
        """One trace from the tile's length up covers both the tile and the whole."""
        assert axis.trace
        whole, axis.trace = axis.trace, Trace(self._root, axis.place, lengths, axis.length, axis.trace.grid)
        assert _overlap(whole) == _overlap(axis.trace)

    def _finished(self, axes: list[_Axis], shapes: Shapes, lengths: Mapping[InputAxis, int]) -> Plan:
        sizes = sizes_at(self._root, {**lengths, **{axis.place: axis.length for axis in axes if not axis.is_fixed}})
        found = {name: sizes.shape(name) for name in self._endings}
        results: Shapes = {
            name: tuple(size.constant for size in own)
            for name, own in found.items()
            if own is not None and not any(size.terms for size in own)
        }
        if len(results) < len(found):
            cut = {place: axis.length for axis in axes for place in axis.place.places}
            tile = {
                name: tuple(cut.get((name, at), size) for at, size in enumerate(own)) for name, own in shapes.items()
            }
            results = self._output_shapes(tile)
        return Plan(tuple(self._cuts(axis, axes, results) for axis in axes), results)

    def _cuts(self, axis: _Axis, axes: list[_Axis], results: Shapes) -> Cuts:
        if trace := axis.trace:
            tracks = {name: trace.tracks[name] for name in results if name in trace.tracks}
            outputs = {
                name: OutputAxis(t.axis, t.rate, t.least, t.left, t.right, t.origin) for name, t in tracks.items()
            }
            starts = (
                evenly(axis.padded, axis.length, axis.length - _overlap(trace), trace.grid)
                if axis.length < axis.padded
                else (0,)
            )
            return Cuts(axis.place, axis.size, axis.padded, axis.length, starts, outputs)
        outputs = {name: own for name in results if (own := self._counterpart(axis, axes, name, results[name]))}
        if axis.size < axis.padded <= axis.length and not axis.is_batch:
            self._require_to_cut_back(axis, axes, results, outputs)
        if axis.length >= axis.padded:
            return Cuts(axis.place, axis.size, axis.padded, axis.length, (0,), outputs)
        for name, shape in results.items():
            if name not in outputs or outputs[name].length != axis.length * outputs[name].scale:
                raise CtpadError(
                    f"{axis.obstacle}. Windows cannot be joined, since the output {name!r} is {list(shape)}"
                )
        if not axis.is_batch:
            outputs = {name: replace(own, is_blended=self._is_float(name)) for name, own in outputs.items()}
        grid = math.lcm(*(own.scale.denominator for own in outputs.values()))
        padded = axis.padded + (axis.length - axis.padded) % grid
        starts = evenly(padded, axis.length, axis.length if axis.is_batch else max(axis.length // 2, grid), grid)
        return Cuts(axis.place, axis.size, padded, axis.length, starts, outputs, is_exact=axis.is_batch)

    def _is_float(self, output: str) -> bool:
        return self._root.dtype(output) in _FLOATS and self._endings[output].kind != "labels"

    def _counterpart(self, axis: _Axis, axes: list[_Axis], name: str, shape: tuple[int, ...]) -> OutputAxis | None:
        """Find an axis in an output without a trace: by its symbol, or else by its place among the spatial ones."""
        if axis.is_batch:
            return OutputAxis(0, Fraction(1), axis.length) if shape[:1] == (axis.length,) else None
        symbols = {axis_size(*place) for place in axis.place.places}
        sizes = self._root.sizes.shape(name) or []
        found = [index for index, size in enumerate(sizes) if symbols_in(size) and symbols_in(size) <= symbols]
        spatial = [other for other in axes if not other.is_batch]
        ending, first = self._endings[name], len(axes) - len(spatial)
        channels = channel_axes(shape, ending.axis, ending.channels)[:1] if len(shape) > len(axes) else []
        rest = [index for index in range(first, len(shape)) if index not in channels]
        if len(found) != 1 and len(rest) == len(spatial):
            ratios = [shape[index] / other.length for index, other in zip(rest, spatial, strict=True)]
            is_flattened = not channels and max(ratios) > 2 * min(ratios)
            found = [index for index, other in zip(rest, spatial, strict=True) if other is axis and not is_flattened]
        if len(found) != 1:
            return None
        length, size = shape[found[0]], sizes[found[0]] if sizes else None
        is_pooled = length == 1 < axis.length or (not axis.is_fixed and size is not None and size.value is not None)
        is_classes = axis.is_fixed and len(shape) < 3 and 2 * length < axis.length
        if is_pooled or is_classes:
            return None
        ratio = Fraction(length, axis.length)
        scale = Fraction(round(ratio)) if ratio >= 1 else Fraction(1, round(1 / ratio))
        # VALID layers take a margin from both ends. Rounding takes less than a stride, and only from the far end.
        margin = axis.length - length / scale
        return OutputAxis(found[0], scale, length, origin=margin / 2 * (abs(margin) >= total_stride(self._root)))

    def _require_to_cut_back(self, axis: _Axis, axes: list[_Axis], results: Shapes, found: Collection[str]) -> None:
        """Features must not be made up, and padding must not stay in a flattened output."""
        name, index = axis.place.places[0]
        symbols = {axis_size(*place) for place in axis.place.places}
        has_free_axis = any(not own.is_fixed and not own.is_batch and name in dict(own.place.places) for own in axes)
        first_layer = next((node for node in self._root.nodes if is_kind(node, *PRODUCTS)), None)
        is_feature = axis.is_fixed and (has_free_axis or (len(axes) < 3 and is_kind(first_layer, Kind.MATRIX_PRODUCT)))
        keeping = [
            output
            for output, shape in results.items()
            if output not in found
            and (len(shape) > 2 or any(symbols & symbols_in(size) for size in self._root.sizes.shape(output) or ()))
        ]
        if is_feature or keeping or not found:
            cause = "" if is_feature else f". Padding could not be cut off the output {[*keeping, *results][0]!r}"
            raise CtpadError(f"axis {index} of {name!r} is {axis.size} in the data, and must be {axis.padded}{cause}")


def _require_to_be_cut_alike(axis: _Axis, shapes: Shapes) -> None:
    """Each window would get the whole of a second picture, such as a guide at a lower resolution."""
    name, index = axis.place.places[0]
    for other, shape in shapes.items():
        if other not in dict(axis.place.places) and len(shape) == len(shapes[name]) and shape[index] > 1:
            raise CtpadError(f"--blend cannot cut {name!r} and {other!r} into the same windows, as their sizes differ")


def _overlap(trace: Trace) -> int:
    """Return how much shorter than a tile the step to the next must be, if that is to stay on the grid."""
    tracks = [trace.tracks[name] for name in trace.root.outputs if name in trace.tracks]
    step = min(((track.least - track.left - track.right) / track.rate for track in tracks), default=trace.least)
    return trace.least - math.floor(min(step, trace.least) / trace.grid) * trace.grid
