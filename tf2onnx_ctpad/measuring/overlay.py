"""Reducing two masks, and the image that they lie over, to something that can be drawn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.runtime.runnable import Feed

_LIMIT = 384


@dataclass(frozen=True)
class Overlay:
    image: Array  # Its values are 0 to 1, and its last axis has 1 or 3 colours.
    actual: Array  # A class for each pixel, of which 0 is the background.
    expected: Array
    differs: Array
    caption: str


def overlay(actual: Array, expected: Array, feed: Feed) -> Overlay | None:
    """Take the slice that differs most. The masks are as `measures.decided` gives them."""
    differs = (actual != expected).any(axis=-1)
    # Of several flags, the last one that is set gives the colour.
    masks = [(own * np.arange(1, own.shape[-1] + 1)).max(axis=-1) for own in (actual, expected)]
    shape = differs.shape
    if differs.ndim > 3 and 1 in (shape[1], shape[-1]):  # The labels have kept an axis for one channel.
        shape = shape[:-1] if shape[-1] == 1 else (shape[0], *shape[2:])
    if len(shape) < 2 or min(shape[-2:]) < 2:
        return None
    arrays = [_image(feed, shape), *(array.reshape(shape) for array in (*masks, differs))]
    notes = []
    while arrays[-1].ndim > 2:
        count = len(arrays[-1])
        index = int(arrays[-1].reshape(count, -1).sum(axis=1).argmax()) if arrays[-1].any() else count // 2
        notes += [f"slice {index} of {count}"] * (count > 1)
        arrays = [array[index] for array in arrays]
    notes.append(f"{arrays[-1].sum()} of {' x '.join(map(str, arrays[-1].shape))} pixels differ")
    for axis, size in enumerate(arrays[-1].shape):  # A difference of one pixel must survive the shrinking.
        starts = np.arange(0, size, -(-size // _LIMIT))
        arrays = [*(array.take(starts, axis) for array in arrays[:-1]), np.maximum.reduceat(arrays[-1], starts, axis)]
    image = np.nan_to_num(arrays[0].astype(np.float32), posinf=0, neginf=0)
    return Overlay((image - image.min()) / (np.ptp(image) or 1), arrays[1], arrays[2], arrays[3], ", ".join(notes))


def _image(feed: Feed, shape: tuple[int, ...]) -> Array:
    """Return the largest input at the masks' size, with its colours last."""
    fitting = [value for value in feed.values() if value.ndim - len(shape) in (0, 1) and value.dtype.kind in "fiub"]
    image = max(fitting, key=np.size, default=None)
    if image is None or not image.size:
        return np.zeros((*shape, 1))
    if image.ndim == len(shape):
        image = image[..., None]
    elif image.shape[1] < image.shape[-1]:
        image = np.moveaxis(image, 1, -1)
    for axis, size in enumerate(shape):
        image = image.take(((np.arange(size) + 0.5) * image.shape[axis] / size).astype(int), axis)
    return image if image.shape[-1] == 3 else np.asarray(image.mean(axis=-1, keepdims=True))
