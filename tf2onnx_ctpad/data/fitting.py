"""Fitting all that a file holds to a model's input, piece by piece, and saying how."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.data import mapped, statistics
from tf2onnx_ctpad.data.arrays import require_room
from tf2onnx_ctpad.data.axes import channel_axes
from tf2onnx_ctpad.data.blocks import Block, blocks
from tf2onnx_ctpad.data.media import Media, Range, range_of
from tf2onnx_ctpad.data.normalization import Normalization
from tf2onnx_ctpad.data.reading import read_media
from tf2onnx_ctpad.errors import CtpadError, require
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.runnable import InputSpec

_LUMA = (0.299, 0.587, 0.114)
_MOST_BANDS = 16
Scaling = Normalization | Range | None  # A range is what the file's own is put onto.


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    read: Callable[[Block], Array]

    def __getitem__(self, block: Block) -> Array:
        return self.read(block)


class Fitting:
    """A piece is one slice of a volume for a 2D model, one image of several, or one stretch of a sound."""

    def __init__(self, path: Path, item: InputSpec, scaling: Scaling, folder: Path | None = None) -> None:
        """Given a `folder` for large files, this is for a prediction, and guesses no scaling."""
        self._name = path.name
        self._item = item
        self._steps: list[str] = []
        images = read_media(path, folder)
        self._described = f"{path.name} ({' x '.join(map(str, images[0].values.shape))})"
        self._shape = (None,) * (images[0].values.ndim + 1) if item.shape is None else item.shape
        if item.dtype.kind not in "fiu":
            raise self._misfit()
        self.images = [part for image in images for part in self._for_this_rank(image)]
        first = self.images[0]
        # The pieces are so many images, slices and channels, by the file's letter for each.
        self.stack = {first.series_letter: len(images), first.depth_letter: len(self.images) // len(images)}
        if any(image.values.ndim != first.values.ndim for image in self.images):
            raise self._misfit()
        self._roles = self._roles_for(first)
        self._channels = dict(zip(self._roles, self._shape, strict=True)).get("c", 1) or first.values.shape[-1]
        is_stack = not (first.is_colour or first.has_alpha or (first.sample_rate and not folder))
        if is_stack and self._channels == 1 < first.values.shape[-1]:  # They are stains, or points in time.
            self._steps.append(f"each of its {first.values.shape[-1]} channels taken")
            self.images = [part for image in self.images for part in _split(image, -1)]
            self.stack["C"] = first.values.shape[-1]
        if folder and len({image.values.shape for image in self.images}) > 1:
            raise CtpadError(f"{path} holds pictures of several sizes. Save each as a file of its own")
        is_as_stored = (
            first.is_display_range and first.values.itemsize == item.dtype.itemsize and item.dtype.kind != "f"
        )
        if folder and scaling is None and not first.sample_rate and not is_as_stored:
            raise CtpadError(
                f"say how the model wants the values of {path.name} scaled, as it was trained: "
                "--normalize unit for 0 to 1, none for the stored values, zscore, or percentile:1,99.8, "
                "or else --range LOW,HIGH"
            )
        self._own_range = statistics.value_range(self._blocks)
        self._source, self._target = self._intervals(scaling)

    def _misfit(self) -> CtpadError:
        return CtpadError(f"{self._described} does not suit the input {self._item.describe()}")

    def _for_this_rank(self, image: Media) -> list[Media]:
        """Make pictures of a volume if the input is for pictures, and the other way round."""
        own, shape = image.values.shape, self._shape
        count = shape[channel_axes(shape, self._item.channel_axis)[0]] if len(shape) > 3 else None
        if len(own) == 3 and len(shape) == 5 and count == 1 and own[-1] > 4:
            # tifffile labels the slices of an ImageJ stack as channels, unless it is told their axis.
            self._steps.append(f"its {own[-1]} channels taken for the depth")
            return [replace(image, values=np.moveaxis(image.values, -1, 0)[..., None])]
        if len(own) == 4 and len(shape) == 3 and _is_batched(shape):
            return self._slices(image)
        if len(own) != 4 or len(shape) != 4:
            return [image]
        axes = [axis for axis in ((2, 0) if shape[-1] == count else (0, 2)) if own[axis] == count != 1]
        axes += [2] * (own[2] <= _MOST_BANDS < min(own[:2]))  # No picture is that narrow.
        if image.is_unlabelled and axes:
            self._steps.append(f"its axis {axes[0]} taken for the channels")
            return [replace(image, values=np.moveaxis(image.values[..., 0], axes[0], -1))]
        if self._item.channel_axis is None and not _could_be_channels(count, image):
            return [image]
        return self._slices(image)

    def _slices(self, image: Media) -> list[Media]:
        self._note(f"each slice along axis {image.depth_axis} taken")
        return [replace(image, values=values) for values in np.moveaxis(image.values, image.depth_axis, 0)]

    def _roles_for(self, image: Media) -> str:
        """Return a letter for each axis of the input: b for batch, c for channels and s for spatial."""
        shape, spatial = self._shape, "s" * (image.values.ndim - 1)
        if len(shape) == len(spatial) + 2:
            axes = channel_axes(shape, self._item.channel_axis)
            axis = next((axis for axis in axes if _could_be_channels(shape[axis], image)), axes[0])
            return f"bc{spatial}" if axis == 1 else f"b{spatial}c"
        candidates = [
            roles for roles in (f"{spatial}c", f"c{spatial}", f"b{spatial}", spatial) if len(roles) == len(shape)
        ]
        is_column = spatial == "s" and len(shape) == 2 and _could_be_channels(shape[1], image)  # As [samples, 1] is.
        if _is_batched(shape) and not is_column:
            candidates = [roles for roles in candidates if roles[0] != "s"]
        for roles in candidates:
            if "c" not in roles or _could_be_channels(shape[roles.index("c")], image):
                return roles
        raise self._misfit()

    def _blocks(self) -> Iterator[Array]:
        for image in self.images:
            yield from (self._floats(image, part) for part in mapped.parts_of(image.values, -1))

    def _floats(self, image: Media, stored: Array) -> Array:
        """Return part of an image as float32, with the input's channels, and NaN where it has no data."""
        with np.errstate(over="ignore"):
            values = stored.astype(np.float32)
            if image.no_data is not None:
                values[values == np.float32(image.no_data)] = np.nan
        if image.has_alpha and values.shape[-1] != self._channels:
            values = values[..., :-1]
            self._note("alpha dropped")
        count = values.shape[-1]
        if count == self._channels:
            return values
        if count == 1:
            self._note(f"its one channel repeated {self._channels} times")
            return values.repeat(self._channels, -1)
        if self._channels != 1:
            raise self._misfit()
        is_colour = image.is_colour and count == 3
        self._note("made grey" if is_colour else f"its {count} channels averaged")
        return np.asarray(np.average(values, -1, _LUMA if is_colour else None), np.float32)[..., None]

    def _note(self, step: str) -> None:
        if step not in self._steps:
            self._steps.append(step)

    def _intervals(self, scaling: Scaling) -> tuple[Range, Range]:
        """Return two values of the file, and the two that they become."""
        first, dtype = self.images[0], self._item.dtype
        if isinstance(scaling, Normalization):
            return scaling.interval(self._blocks, first.type_range, self._name), _target(scaling, dtype)
        source = first.type_range if first.is_display_range and first.type_range else self._own_range
        if scaling is not None:
            return source, scaling
        if dtype.kind == "f":
            return source, (-1, 1) if first.sample_rate else (0, 1)
        if dtype.itemsize <= 2:
            return source, range_of(dtype) or source
        return source, (-32768, 32767) if first.sample_rate else source

    @property
    def is_sound(self) -> bool:
        return bool(self.images[0].sample_rate)

    def shape(self, multiple: int, piece: int = 0) -> tuple[int, ...]:
        """Return the input's shape, taking dynamic sizes from the file and rounding them to a `multiple`."""
        own = iter(self.images[piece % len(self.images)].values.shape)
        rounded = math.ceil if self.is_sound else round  # A sound is padded, and a picture is resized.
        sizes = []
        for role, size in zip(self._roles, self._shape, strict=True):
            free = (
                max(rounded(next(own) / multiple), 1) * multiple if role == "s" else {"b": 1, "c": self._channels}[role]
            )
            sizes.append(free if size is None else size)
        return tuple(sizes)

    def _sizes(self, multiple: int, piece: int = 0) -> list[int]:
        return [size for role, size in zip(self._roles, self.shape(multiple, piece), strict=True) if role == "s"]

    def pieces(self, multiple: int) -> int:
        return math.ceil(len(self.images[0].values) / self._sizes(multiple)[0]) if self.is_sound else len(self.images)

    def fitted(self, multiple: int, piece: int) -> Array:
        shape, sizes = self.shape(multiple, piece), self._sizes(multiple, piece)
        require_room(shape, self._name)
        image = self.images[piece % len(self.images)]
        stored = image.values
        if self.is_sound:
            stored = stored[piece * sizes[0] :][: sizes[0]]
            stored = np.pad(stored, [(0, sizes[0] - len(stored)), (0, 0)])
        return self._in_layout(_resized(self._converted(image, stored), sizes), shape)

    def view(self, piece: int) -> View:
        """Return one piece at its own size, in the model's layout. Only the parts that are asked for are converted."""
        image = self.images[piece % len(self.images)]
        own = iter(image.values.shape)
        shape = tuple(next(own) if role == "s" else {"b": 1, "c": self._channels}[role] for role in self._roles)

        def read(block: Block) -> Array:
            values = self._converted(
                image, image.values[tuple(part for part, role in zip(block, self._roles, strict=True) if role == "s")]
            )
            mapped.release(image.values)
            sizes = iter(values.shape)
            return self._in_layout(
                values, [next(sizes) if role == "s" else size for role, size in zip(self._roles, shape, strict=True)]
            )

        return View(shape, read)

    def _converted(self, image: Media, stored: Array) -> Array:
        values = np.empty((*stored.shape[:-1], self._channels), np.float32)
        for block in blocks(stored.shape, -1):
            values[block[:-1]] = self._scaled(self._floats(image, stored[block]))
        return values

    def _in_layout(self, values: Array, shape: Sequence[int]) -> Array:
        if self._item.dtype.kind != "f":
            values = values.round().clip(*range_of(self._item.dtype) or ())
        if "c" not in self._roles:
            values = values[..., 0]
        elif not self._roles.endswith("c"):
            values = np.moveaxis(values, -1, 0)
        return np.ascontiguousarray(np.broadcast_to(values, shape), self._item.dtype)

    def _scaled(self, values: Array) -> Array:
        if not (is_finite := np.isfinite(values)).all():
            self._note(f"values with no data or no finite value set to {'0' if self.is_sound else 'its lowest'}")
            values = np.where(is_finite, values, np.float32(0 if self.is_sound else self._own_range[0]))
        return scaled(values, self._source, self._target)

    def note(self, multiple: int | None = None) -> str:
        """Say what was done to the file, for `fitted` at this `multiple`, or else for `view`."""
        first, steps = self.images[0], list(self._steps)
        own = first.values.shape[:-1]
        sizes, count = (self._sizes(multiple), self.pieces(multiple)) if multiple else (list(own), len(self.images))
        if self.is_sound:
            steps.append(f"{first.sample_rate} Hz, not resampled")
            steps += [f"padded with silence from {own[0]} to a multiple of {sizes[0]} samples"] * bool(
                own[0] % sizes[0]
            )
        elif list(own) != sizes:
            steps.append(f"resized linearly from {' x '.join(map(str, own))} to {' x '.join(map(str, sizes))}")
        steps += [f"fed in {count} pieces"] * (count > 1)
        steps += ["inverted, since the file has white as 0"] * first.is_inverted
        if self._source == self._target:
            steps.append("values left as they are, in {:g} to {:g}".format(*self._own_range))
        else:
            steps.append("values scaled from {:g} to {:g} onto {:g} to {:g}".format(*self._source, *self._target))
        return f"{self._name} for {self._item.name}: {'; '.join(steps)}"


def scaled(values: Array, source: Range, target: Range) -> Array:
    if source == target:
        return values
    factor = (target[1] - target[0]) / (source[1] - source[0] or 1)
    return np.asarray((values.astype(np.float64) - source[0]) * factor + target[0], values.dtype)


def _target(normalization: Normalization, dtype: np.dtype[Any]) -> Range:
    """Return what 0 and 1 are for an input. One of 8 or 16 bits has them at the ends of its range."""
    return (normalization.kind != "none" and range_of(dtype)) or (0, 1)


def normalizer(array: Any, how: Normalization, dtype: np.dtype[Any], name: str) -> Callable[[Array], Array]:
    """Return a function that scales any part of an array, which is in a model's layout, for an input of `dtype`."""
    if array.dtype.kind not in "biuf" or (how.kind == "none" and dtype.kind != "f"):
        return np.asarray

    def parts() -> Iterator[Array]:
        return (np.asarray(part, np.float32) for part in mapped.parts_of(array))

    return functools.partial(_scaled_for, dtype, how.interval(parts, range_of(array.dtype), name), _target(how, dtype))


def _scaled_for(dtype: np.dtype[Any], source: Range, target: Range, array: Array) -> Array:
    values = scaled(array.astype(np.result_type(array.dtype, np.float32)), source, target)
    return values if dtype.kind == "f" else values.round().clip(*range_of(dtype) or ()).astype(dtype)


def _is_batched(shape: Sequence[int | None]) -> bool:
    return bool(shape) and (shape[0] == 1 or (shape[0] is None and None not in shape[1:] and len(shape) > 1))


def _could_be_channels(size: int | None, image: Media) -> bool:
    return size is not None and (size <= 4 or size == image.values.shape[-1])


def _split(image: Media, axis: int) -> list[Media]:
    return [replace(image, values=values) for values in np.split(image.values, image.values.shape[axis], axis)]


def _resized(values: Array, sizes: Sequence[int]) -> Array:
    if list(values.shape[:-1]) == list(sizes):
        return values
    factors = [*np.divide(sizes, values.shape[:-1]), 1]
    return np.asarray(require("scipy.ndimage").zoom(values, factors, order=1, mode="nearest", grid_mode=True))
