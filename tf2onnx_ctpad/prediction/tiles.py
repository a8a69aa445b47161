"""Reading tiles, and putting their results together: at once, or as Dask arrays."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf2onnx_ctpad.common.progress import Progress
from tf2onnx_ctpad.data import mapped
from tf2onnx_ctpad.data.blocks import Block
from tf2onnx_ctpad.errors import require
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.prediction.cuts import Piece
from tf2onnx_ctpad.prediction.planning import Plan

Index = tuple[int, ...]  # A tile's number along each of the plan's axes.
Results = Mapping[str, Array]
_of_this_thread = threading.local()


@dataclass(frozen=True)
class Source:
    """An input in the model's layout. `values` is anything that can be sliced."""

    values: Any
    convert: Callable[[Array], Array]  # It scales any part of them, and gives it the input's type.


def _spans(plan: Plan, name: str, index: Index) -> dict[int, Array]:
    pairs = zip(plan.cuts, index, strict=True)
    return {axis: cuts.positions(at) for cuts, at in pairs for own, axis in cuts.axis.places if own == name}


def _covering(rank: int, spans: Mapping[int, Array]) -> Block:
    return tuple(
        slice(int(spans[axis].min()), int(spans[axis].max()) + 1) if axis in spans else slice(None)
        for axis in range(rank)
    )


def _as_tile(values: Array, spans: Mapping[int, Array], convert: Callable[[Array], Array]) -> Array:
    for axis, places in spans.items():
        if (np.diff(places) != 1).any():
            values = np.take(values, places - places.min(), axis)
    return convert(np.asarray(values))


def _pieces(plan: Plan, name: str, index: Index) -> dict[int, Piece] | None:
    """Return what one tile gives to an output, by its axis. Of tiles that give the same, the first counts."""
    pairs = list(zip(plan.cuts, index, strict=True))
    if any(at for cuts, at in pairs if name not in cuts.outputs):
        return None
    return {cuts.outputs[name].axis: cuts.piece(name, at) for cuts, at in pairs if name in cuts.outputs}


def _kept(values: Array, pieces: Mapping[int, Piece]) -> Array:
    values = values[tuple(pieces[axis].own if axis in pieces else slice(None) for axis in range(values.ndim))]
    for axis, piece in pieces.items():
        if piece.weights is not None:
            values = values * piece.weights.astype(values.dtype).reshape(-1, *[1] * (values.ndim - axis - 1))
    return values


def run_tiles(
    plan: Plan,
    sources: Mapping[str, Source],
    run: Callable[[Results], Results],
    targets: Mapping[str, Array],
    progress: Progress,
) -> None:
    """Fill `targets`, which start as zeros."""
    for number, index in enumerate(np.ndindex(plan.counts)):
        progress("Predicting", number, math.prod(plan.counts))
        feed = {}
        for name, source in sources.items():
            spans = _spans(plan, name, index)
            feed[name] = _as_tile(
                np.asarray(source.values[_covering(len(source.values.shape), spans)]), spans, source.convert
            )
        results = run(feed)
        for name, target in targets.items():
            if (pieces := _pieces(plan, name, index)) is not None:
                place = tuple(pieces[axis].whole if axis in pieces else slice(None) for axis in range(target.ndim))
                is_blended = any(piece.weights is not None for piece in pieces.values())
                target[place] = (
                    _kept(results[name], pieces) + target[place] if is_blended else _kept(results[name], pieces)
                )
        for array in (*targets.values(), *(source.values for source in sources.values())):
            mapped.release(array)


class Opened:
    """A function that each thread of a Dask worker makes once for itself, since a session cannot be pickled."""

    def __init__(self, key: str, make: Callable[[], Callable[[Results], Results]]) -> None:
        self._key, self._make = key, make

    def __call__(self, feed: Results) -> Results:
        if getattr(_of_this_thread, "key", None) != self._key:
            _of_this_thread.run, _of_this_thread.key = self._make(), self._key
        return dict(_of_this_thread.run(feed))


def lazy_tiles(
    plan: Plan, sources: Mapping[str, Source], run: Opened, outputs: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]
) -> dict[str, Any]:
    """Return a Dask array of each shape and type in `outputs`, with one task for each tile."""
    delayed, arrays = require("dask").delayed, require("dask.array")
    shared = delayed(run, traverse=False)  # The model is sent to each worker once.
    blocks = {name: _lazy_blocks(plan, name, arrays.asarray(source.values)) for name, source in sources.items()}
    results = {}
    for index in np.ndindex(plan.counts):
        feed = {}
        for name, source in sources.items():
            at = {
                axis: own
                for cuts, own in zip(plan.cuts, index, strict=True)
                for key, axis in cuts.axis.places
                if key == name
            }
            block = blocks[name][tuple(at.get(axis, 0) for axis in range(blocks[name].ndim))]
            feed[name] = delayed(_tile_of)(block, functools.partial(_spans, plan, name, index), source.convert)
        results[index] = delayed(_call)(shared, tuple(feed), *feed.values())  # Dask is slow on a dictionary.
    return {name: _lazy_output(plan, name, results, *described) for name, described in outputs.items()}


def _tile_of(block: Array, spans: Callable[[], Mapping[int, Array]], convert: Callable[[Array], Array]) -> Array:
    return _as_tile(block, spans(), convert)


def _call(run: Opened, names: Sequence[str], *tiles: Array) -> Results:
    return run(dict(zip(names, tiles, strict=True)))


def _lazy_blocks(plan: Plan, name: str, values: Any) -> Any:
    """Lay the tiles side by side as chunks. That takes a slice for each row of them, and not one for each tile."""
    chunks: dict[int, Any] = dict.fromkeys(range(values.ndim), -1)
    for cuts in plan.cuts:
        for axis in (axis for own, axis in cuts.axis.places if own == name):
            parts = [values[_covering(values.ndim, {axis: cuts.positions(at)})] for at in range(len(cuts.starts))]
            values = require("dask.array").concatenate(parts, axis)
            chunks[axis] = tuple(part.shape[axis] for part in parts)
    return values.rechunk(chunks, method="tasks").to_delayed()


def _cells(plan: Plan, name: str, number: int) -> Iterator[tuple[int, list[tuple[int, Piece]]]]:
    """Yield the length of each stretch of one axis, and the tiles' pieces of it. Only blended ones overlap."""
    cuts = plan.cuts[number]
    pieces = [cuts.piece(name, at) for at in range(len(cuts.starts))]
    for start, stop in itertools.pairwise(sorted({*(piece.whole.start for piece in pieces), cuts.total(name)})):
        inside = []
        for at, piece in enumerate(pieces):
            first, last = max(start, piece.whole.start), min(stop, piece.whole.stop)
            part = slice(first - piece.whole.start, last - piece.whole.start)
            own = slice(piece.own.start + part.start, piece.own.start + part.stop)
            weights = None if piece.weights is None else piece.weights[part]
            inside += [(at, Piece(own, slice(first - start, last - start), weights))] * (first < last)
        yield from [(stop - start, inside)] * (stop <= cuts.total(name))


def _lazy_output(
    plan: Plan, name: str, results: Mapping[Index, Any], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Any:
    delayed, arrays = require("dask").delayed, require("dask.array")
    numbers = {cuts.outputs[name].axis: number for number, cuts in enumerate(plan.cuts) if name in cuts.outputs}
    cells = [
        list(_cells(plan, name, numbers[axis])) if axis in numbers else [(size, [(0, Piece(slice(None), slice(None)))])]
        for axis, size in enumerate(shape)
    ]

    def nested(chosen: Sequence[tuple[int, list[tuple[int, Piece]]]]) -> Any:
        if len(chosen) < len(cells):
            return [nested([*chosen, cell]) for cell in cells[len(chosen)]]
        own, parts = tuple(length for length, _ in chosen), list(itertools.product(*(inside for _, inside in chosen)))
        tiles = [{numbers[axis]: at for axis, (at, _) in enumerate(part) if axis in numbers} for part in parts]
        join = functools.partial(_joined, name, own, dtype, [[piece for _, piece in part] for part in parts])
        inputs = [results[tuple(tile.get(number, 0) for number in range(len(plan.cuts)))] for tile in tiles]
        return arrays.from_delayed(delayed(join, name="predict")(*inputs), own, dtype)

    return arrays.block(nested([]))


def _joined(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], parts: list[list[Piece]], *results: Results
) -> Array:
    total = np.zeros(shape, dtype)
    for pieces, result in zip(parts, results, strict=True):
        total[tuple(piece.whole for piece in pieces)] += _kept(result[name], dict(enumerate(pieces)))
    return total
