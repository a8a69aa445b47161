"""Reducing two masks, and the image that they lie over, to something that can be drawn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.data.axes import channel_axes
from tf2onnx_ctpad.data.blocks import blocks
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.runnable import Feed
from tf2onnx_ctpad.validate.error_map import shrink_into, strides
from tf2onnx_ctpad.validate.readings import Reading


@dataclass(frozen=True)
class Overlay:
    image: Array  # Its values are 0 to 1, and its last axis has 1 or 3 colours.
    actual: Array  # A class for each pixel, of which 0 is the background.
    expected: Array
    differs: Array
    caption: str


def overlay(reading: Reading, actual: Array, expected: Array, feed: Feed) -> Overlay | None:
    """Take the slice that differs most."""
    pair = [reading.channels_last(own) for own in (actual, expected)]
    if reading.axis is None and expected.ndim > 3 and (kept := channel_axes(expected.shape, count=1)):
        pair = [own.squeeze(kept[0]) for own in pair]  # The labels have kept an axis for one channel.
    shape = pair[0].shape[:-1]
    if len(shape) < 2 or min(shape[-2:]) < 2:
        return None
    steps = strides(shape[-2:])
    sampled = tuple(slice(None, None, step) for step in steps)

    def differences(index: tuple[int, ...]) -> tuple[int, bool, Array, tuple[int, ...]]:
        ours, theirs = (own[index] for own in pair)
        count, small = 0, np.zeros(ours[sampled].shape[:-1], bool)
        for block in blocks(ours.shape, -1):
            differs = (reading.classes(ours[block]) != reading.classes(theirs[block])).any(axis=-1)
            count += int(differs.sum())
            shrink_into(small, steps, block, differs)
        return count, index == tuple(size // 2 for size in shape[:-2]), small, index

    count, _, differs, index = max(map(differences, np.ndindex(shape[:-2])), key=lambda found: found[:2])
    classes = [reading.classes(own[index][sampled]) for own in pair]
    # Of several flags, the last one that is set gives the colour.
    ours, theirs = ((own * np.arange(1, own.shape[-1] + 1)).max(axis=-1) for own in classes)
    notes = [f"slice {number} of {size}" for number, size in zip(index, shape, strict=False) if size > 1]
    notes.append(f"{count} of {' x '.join(map(str, shape[-2:]))} pixels differ")
    return Overlay(_image(feed, shape, index, steps), ours, theirs, differs, ", ".join(notes))


def _image(feed: Feed, shape: tuple[int, ...], index: tuple[int, ...], steps: list[int]) -> Array:
    """Return the largest input at the positions that are drawn, with its colours last."""
    places = [np.array([number]) for number in index]
    places += [np.arange(0, size, step) for size, step in zip(shape[-2:], steps, strict=True)]
    fitting = [value for value in feed.values() if value.ndim - len(shape) in (0, 1) and value.dtype.kind in "fiub"]
    image = max(fitting, key=np.size, default=None)
    if image is None or not image.size:
        return np.zeros((len(places[-2]), len(places[-1]), 1))
    image = image[..., None] if image.ndim == len(shape) else np.moveaxis(image, channel_axes(image.shape)[0], -1)
    scaled = [
        (np.add(own, 0.5) * size / wanted).astype(int)
        for own, size, wanted in zip(places, image.shape, shape, strict=False)
    ]
    image = np.nan_to_num(image[np.ix_(*scaled)][(0,) * len(index)].astype(np.float32), posinf=0, neginf=0)
    image = image if image.shape[-1] == 3 else image.mean(axis=-1, keepdims=True)
    return np.asarray((image - image.min()) / (np.ptp(image) or 1))
