"""Adapting a reference to the checked model's names, types and layout."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tf2onnx_ctpad.data.axes import channel_axes
from tf2onnx_ctpad.errors import CtpadError, warn
from tf2onnx_ctpad.ir.nodes import Array, channels_first, channels_last
from tf2onnx_ctpad.runtime.runnable import Feed, InputSpec, OutputTraits, Runnable
from tf2onnx_ctpad.validate.inputs import plain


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
    """Adapt `other` to these inputs and outputs. `as_nchw` names the tensors that only the model has channels first."""
    optional = {item.name for item in (*inputs, *other.inputs) if item.optional}
    theirs = {item.name: item for item in other.inputs}
    input_pairs = pair([item.name for item in inputs], list(theirs), "inputs", notes, optional)
    output_pairs = pair(outputs, other.outputs, "outputs", notes)
    flagged = set(map(plain, as_nchw))
    moved = {name for name, partner in (input_pairs | output_pairs).items() if {plain(name), plain(partner)} & flagged}

    def to_own(feed: Feed) -> Feed:
        arranged = {name: _permuted(value, channels_last, name in moved) for name, value in feed.items()}
        return {
            input_pairs[name]: value.astype(theirs[input_pairs[name]].dtype, order="C")
            for name, value in arranged.items()
        }

    shared = [
        _common(item, theirs[input_pairs[item.name]], item.name in moved) for item in inputs if item.name in input_pairs
    ]
    aligned = other.translated(
        shared,
        {name: output_pairs[name] for name in outputs},
        to_own,
        lambda name, value: _permuted(value, channels_first, name in moved),
    )
    traits = {name: _channels_first(own) if name in moved else own for name, own in aligned.traits.items()}
    return replace(aligned, traits=traits)


def _channels_first(traits: OutputTraits) -> OutputTraits:
    ending = traits.ending
    return replace(traits, ending=replace(ending, axis=None if ending.axis is None else 1))


def narrower_inputs(ours: Sequence[InputSpec], aligned: Sequence[InputSpec]) -> list[InputSpec]:
    """Return the aligned inputs that fix a height, width or length which the model leaves open."""
    shapes = {item.name: item.shape or () for item in ours}

    def is_narrower(item: InputSpec) -> bool:
        shape = item.shape or ()
        channels = channel_axes(shape, item.channel_axis)[:1] if len(shape) > 2 else []
        pairs = enumerate(zip(shapes[item.name], shape, strict=False))
        return any(own is None and size is not None for axis, (own, size) in pairs if axis not in (0, *channels))

    return list(filter(is_narrower, aligned))


def warn_of_unmatched_names(as_nchw: Collection[str], ours: Sequence[str], theirs: Sequence[str]) -> None:
    known = set(map(plain, [*ours, *theirs]))
    for name in as_nchw:
        if plain(name) not in known:
            warn(f"{name!r} is given as channels first, but matches nothing. The model has: {', '.join(ours)}")


def _permuted(value: Array, perm: Callable[[int], list[int]], wanted: bool) -> Array:
    return value.transpose(perm(value.ndim)) if wanted and value.ndim >= 3 else value


def _common(ours: InputSpec, theirs: InputSpec, moved: bool) -> InputSpec:
    """Return the input that both sides accept, or raise if their types or shapes conflict."""
    shape, saved = (
        tuple(own[axis] for axis in channels_first(len(own))) if moved and own and len(own) >= 3 else own
        for own in (theirs.shape, theirs.saved_shape)
    )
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
    shape = ours.shape if shape is None else shape
    return replace(ours, shape=shape, optional=ours.optional and theirs.optional, saved_shape=saved)
