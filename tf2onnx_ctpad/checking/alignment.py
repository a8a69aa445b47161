"""Making a reference answer to the checked model's names, types and layout."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tf2onnx_ctpad.checking.inputs import plain
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.runtime.runnable import Feed, InputSpec, Runnable

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def pair(
    ours: Sequence[str], theirs: Sequence[str], what: str, notes: list[str], optional: Collection[str] = ()
) -> dict[str, str]:
    """Match by name, and what is left by position. Only `optional` names may stay without a partner."""
    by_name = {plain(name): name for name in theirs}
    pairs = {name: by_name[plain(name)] for name in ours if plain(name) in by_name}
    left = [name for name in ours if name not in pairs and name not in optional]
    right = [name for name in theirs if name not in pairs.values() and (left or name not in optional)]
    right = right if len(left) == len(right) else [name for name in right if name not in optional]
    if len(left) != len(right):
        raise CtpadError(f"the model's {what} ({', '.join(ours)}) do not match the reference's ({', '.join(theirs)})")
    if len(left) > 1:
        notes.append(f"{what} were matched by position: {', '.join(map(' = '.join, zip(left, right, strict=True)))}")
    return pairs | dict(zip(left, right, strict=True))


def align(
    other: Runnable, inputs: Sequence[InputSpec], outputs: Sequence[str], as_nchw: Collection[str], notes: list[str]
) -> Runnable:
    """`other` with these inputs and outputs. `as_nchw` names the tensors that only the model has channels first."""
    optional = {item.name for item in (*inputs, *other.inputs) if item.optional}
    theirs = {item.name: item for item in other.inputs}
    input_pairs = pair([item.name for item in inputs], list(theirs), "inputs", notes, optional)
    output_pairs = pair(outputs, other.outputs, "outputs", notes)
    flagged = set(map(plain, as_nchw))
    moved = {name for name, partner in (input_pairs | output_pairs).items() if {plain(name), plain(partner)} & flagged}

    def translate(feed: Feed) -> Feed:
        return {
            input_pairs[name]: _permuted(value, _TO_NHWC, name in moved).astype(
                theirs[input_pairs[name]].dtype, order="C"
            )
            for name, value in feed.items()
        }

    def run(feed: Feed) -> list[Array]:
        results = dict(zip(other.outputs, other.run(translate(feed)), strict=True))
        return [_permuted(np.asarray(results[output_pairs[name]]), _TO_NCHW, name in moved) for name in outputs]

    shared = [
        _common(item, theirs[input_pairs[item.name]], item.name in moved) for item in inputs if item.name in input_pairs
    ]
    return Runnable(
        other.engine,
        shared,
        outputs,
        run,
        lambda feed: other.trace(translate(feed)),
        lambda feed: other.placement(translate(feed)),
    )


def _permuted(value: Array, perm: tuple[int, ...], wanted: bool) -> Array:
    return value.transpose(perm) if wanted and value.ndim == 4 else value


def _common(ours: InputSpec, theirs: InputSpec, moved: bool) -> InputSpec:
    """What both sides accept."""
    shape = theirs.shape
    if moved and shape is not None and len(shape) == 4:
        shape = tuple(shape[axis] for axis in _TO_NCHW)
    clash = ours.dtype != theirs.dtype and {ours.dtype.kind, theirs.dtype.kind} != {"f"}
    if shape is not None and ours.shape is not None:
        sizes = list(zip(ours.shape, shape, strict=False))
        clash |= len(shape) != len(ours.shape) or any(None not in both and both[0] != both[1] for both in sizes)
        shape = tuple(other if size is None else size for size, other in sizes)
    if clash:
        raise CtpadError(
            f"the model takes {ours.describe()}, but the reference takes {theirs.describe()}. "
            "If it was converted with --inputs-as-nchw, give that flag here too"
        )
    return replace(ours, shape=ours.shape if shape is None else shape, optional=ours.optional and theirs.optional)
