"""Fitting a picture, sound or volume to a model's input, and saying how."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tf2onnx_ctpad.data.arrays import require_room
from tf2onnx_ctpad.data.media import Recording
from tf2onnx_ctpad.errors import CtpadError, require
from tf2onnx_ctpad.graph.nodes import Array, Shape
from tf2onnx_ctpad.runtime.runnable import InputSpec

_LUMA = (0.299, 0.587, 0.114)
_MOST_BANDS = 16


class Fitting:
    def __init__(self, recording: Recording, item: InputSpec, shape: Shape | None) -> None:
        """Choose a layout for `recording`. `shape` is the input's, as far as it is fixed."""
        self._recording = recording
        self._item = item
        self._values = recording.values
        self._steps = list(recording.steps)
        rank = self._values.ndim - 1
        shape = (None,) * (rank + 2) if shape is None else shape
        if item.dtype.kind not in "fiu":
            raise self._misfit()
        if rank == 3 and len(shape) == 4:
            self._make_flat(shape)
        elif rank == 2 and len(shape) == 5 and 1 in (shape[1], shape[-1]) and self._values.shape[-1] > 4:
            # tifffile labels the slices of an ImageJ stack as channels, unless it is told their axis.
            self._steps.append(f"its {self._values.shape[-1]} channels taken for the depth")
            self._values = np.moveaxis(self._values, -1, 0)[..., None]
        if not np.isfinite(self._values).all():
            self._values = np.where(np.isfinite(self._values), self._values, recording.full_scale[0])
            self._steps.append("NaN and Inf set to its lowest value")
        self._roles = self._roles_of(shape)
        self._shape = shape

    def _make_flat(self, shape: Shape) -> None:
        """Make a picture of a volume, if the input is for pictures."""
        own = self._values.shape
        channels = min(filter(None, (shape[1], shape[-1])), default=0)
        axes = [axis for axis in ((2, 0) if shape[-1] == channels else (0, 2)) if own[axis] == channels > 1]
        axes += [2] * (own[2] <= _MOST_BANDS < min(own[:2]))  # No picture is that narrow.
        if self._recording.is_unlabelled and axes:
            self._values = np.moveaxis(self._values[..., 0], axes[0], -1)
            self._steps.append(f"its axis {axes[0]} taken for the channels")
        elif self._could_be_channels(shape[-1]) or self._could_be_channels(shape[1]):
            axis = self._recording.depth_axis
            middle = self._values.shape[axis] // 2
            self._values = self._values.take(middle, axis)
            self._steps.append(f"slice {middle} of axis {axis} taken")

    def _misfit(self) -> CtpadError:
        sizes = " x ".join(map(str, self._recording.values.shape))
        return CtpadError(f"{self._recording.name} ({sizes}) does not suit the input {self._item.describe()}")

    def _could_be_channels(self, size: int | None) -> bool:
        return size is not None and (size <= 4 or size == self._values.shape[-1])

    def _roles_of(self, shape: Shape) -> str:
        """Return a letter for each axis: b for batch, c for channels and s for spatial."""
        spatial = "s" * (self._values.ndim - 1)
        candidates = [f"b{spatial}c", f"bc{spatial}", f"{spatial}c", f"c{spatial}", f"b{spatial}", spatial]
        candidates = [roles for roles in candidates if len(roles) == len(shape)]
        is_column = spatial == "s" and len(shape) == 2 and self._could_be_channels(shape[1])  # As [samples, 1] is.
        is_batched = shape[:1] == (1,) or (shape[:1] == (None,) and None not in shape[1:] and len(shape) > 1)
        if is_batched and not is_column:
            candidates = [roles for roles in candidates if roles[0] != "s"]
        for roles in candidates:
            if "c" not in roles or self._could_be_channels(shape[roles.index("c")]):
                return roles
        if candidates and shape[-1] is None:
            return candidates[0]
        raise self._misfit()

    def shape(self, multiple: int) -> tuple[int, ...]:
        """Return the input's shape, taking dynamic sizes from the recording and rounding them to a `multiple`."""
        own = iter(self._values.shape[:-1])
        sizes = []
        for role, size in zip(self._roles, self._shape, strict=True):
            if role == "s":
                free = max(round(next(own) / multiple), 1) * multiple
            else:
                free = self._values.shape[-1] if role == "c" else 1
            sizes.append(free if size is None else size)
        return tuple(sizes)

    def pieces(self, multiple: int) -> int:
        """Return how many times a sound fills the input."""
        length = self.shape(multiple)[self._roles.index("s")]
        return max(len(self._values) // length, 1) if self._recording.sample_rate else 1

    def fitted(self, multiple: int, bounds: tuple[float, float] | None, piece: int = 0) -> tuple[Array, str]:
        """Return the array, with its values scaled to `bounds`, and a note on what was done."""
        shape = self.shape(multiple)
        require_room(shape, self._recording.name)
        steps = list(self._steps)
        by_role = list(zip(self._roles, shape, strict=True))
        sizes = [size for role, size in by_role if role == "s"]
        values = self._values[piece * sizes[0] :].astype(np.float32)
        values = self._with_sizes(self._with_channels(values, dict(by_role).get("c", 1), steps), sizes, steps)
        values = self._scaled(values, bounds, steps)
        if "c" not in self._roles:
            values = values[..., 0]
        elif not self._roles.endswith("c"):
            values = np.moveaxis(values, -1, 0)
        note = f"{self._recording.name} for {self._item.name}: {'; '.join(steps)}"
        return np.ascontiguousarray(np.broadcast_to(values, shape)), note

    def _with_channels(self, values: Array, wanted: int, steps: list[str]) -> Array:
        if self._recording.has_alpha and values.shape[-1] != wanted:
            values = values[..., :-1]
            steps.append("alpha dropped")
        count = values.shape[-1]
        if count == wanted:
            return values
        if count == 1:
            steps.append(f"its one channel repeated {wanted} times")
            return values.repeat(wanted, -1)
        if wanted != 1:
            raise self._misfit()
        is_colour = self._recording.is_colour and count == 3
        steps.append("made grey" if is_colour else f"its {count} channels averaged")
        return np.asarray(np.average(values, -1, _LUMA if is_colour else None))[..., None]

    def _with_sizes(self, values: Array, wanted: Sequence[int], steps: list[str]) -> Array:
        own = values.shape[:-1]
        if self._recording.sample_rate:
            steps.append(f"{self._recording.sample_rate} Hz, not resampled")
            if own[0] != wanted[0]:
                steps.append(
                    f"{'cut' if own[0] > wanted[0] else 'padded with silence'} from {own[0]} to {wanted[0]} samples"
                )
            return np.pad(values[: wanted[0]], [(0, max(wanted[0] - own[0], 0)), (0, 0)])
        if list(own) == list(wanted):
            return values
        steps.append(f"resized linearly from {' x '.join(map(str, own))} to {' x '.join(map(str, wanted))}")
        factors = [*np.divide(wanted, own), 1]
        return np.asarray(require("scipy.ndimage").zoom(values, factors, order=1, mode="nearest", grid_mode=True))

    def _scaled(self, values: Array, bounds: tuple[float, float] | None, steps: list[str]) -> Array:
        dtype = self._item.dtype
        low, high = self._recording.full_scale
        if bounds is None and dtype.kind == "f":
            bounds = (-1, 1) if self._recording.sample_rate else (0, 1)
        elif bounds is None and dtype.itemsize <= 2:
            bounds = np.iinfo(dtype).min, np.iinfo(dtype).max
        elif bounds is None:
            bounds = (-32768, 32767) if self._recording.sample_rate else (low, high)
        if (low, high) == bounds:
            steps.append(f"values left as they are, in {low:g} to {high:g}")
        else:
            steps.append(f"values scaled from {low:g} to {high:g} onto {bounds[0]:g} to {bounds[1]:g} (see --range)")
            values = (values - low) * ((bounds[1] - bounds[0]) / (high - low or 1)) + bounds[0]
        if dtype.kind != "f":
            values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return values.astype(dtype)
