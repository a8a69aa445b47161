"""The ways to read classes from an output. They follow only from the user's word or the reference's ops."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tf2onnx_ctpad.data.axes import MOST_CHANNELS, channel_axes
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.endings import Ending
from tf2onnx_ctpad.runtime.runnable import OutputTraits

CLASS_KINDS = ("labels", "float labels", "scores", "shares", "probabilities", "logits")
_FULL_SCALES = (1, 255)  # A mask of unknown origin may run up to either.


@dataclass(frozen=True)
class Extent:
    """The values that the reference has given."""

    low: float = math.inf
    high: float = -math.inf
    is_whole: bool = True

    def __or__(self, other: Extent) -> Extent:
        return Extent(min(self.low, other.low), max(self.high, other.high), self.is_whole and other.is_whole)


@dataclass(frozen=True)
class Reading:
    kind: str  # "labels", "scores", or else "logits" or "probabilities", which are masks
    axis: int | None = None  # of the classes
    threshold: float = 0
    quantization: tuple[float, float] | None = None
    is_guess: bool = False  # It then counts only if the reference's values allow it.

    def fits(self, extent: Extent) -> bool:
        """Return whether the values of all files together allow this reading."""
        if not self.is_guess or self.kind == "scores":
            return True
        if self.kind == "labels":
            return extent.is_whole
        if self.kind == "logits":
            return extent.low < 0 or extent.high > 1
        is_inside = -self.threshold <= extent.low and extent.high <= 3 * self.threshold  # A mask may overshoot.
        return is_inside and (self.threshold < 1 or extent.high > self.threshold)

    def channels_last(self, values: Array) -> Array:
        return values[..., None] if self.axis is None else np.moveaxis(values, self.axis, -1)

    def classes(self, values: Array) -> Array:
        """Decide on values whose channels are last. That axis then has one label, or else a flag for each class."""
        if self.kind == "scores":
            return np.asarray(values.argmax(axis=-1)[..., None])
        if self.kind != "labels":
            return np.asarray(real(values, self.quantization) > self.threshold)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.rint(values) if values.dtype.kind == "f" else values).astype(np.int64)

    def describe(self) -> str:
        if self.kind == "scores":
            return f"class scores, of which the largest along axis {self.axis} wins"
        return "labels" if self.kind == "labels" else f"{self.kind}, each cut at {self.threshold:g}"


def real(values: Array, quantization: tuple[float, float] | None) -> Array:
    return values if quantization is None else (values.astype(np.float64) - quantization[1]) * quantization[0]


def named_ending(text: object, own: Ending, shape: tuple[int, ...]) -> Ending:
    """Return what `--reading` makes of an output of which the ops show `own`."""
    found = re.fullmatch(r"labels|logits|scores(?::(-?\d+))?|(?:probabilities|values)(?::(\d*\.?\d+))?", str(text))
    if not found or (found[2] and not float(found[2])):
        raise CtpadError(
            f"--reading takes labels, scores[:AXIS], logits, probabilities[:TOP] or values[:PEAK], not {text!r}"
        )
    kind = found[0].partition(":")[0]
    bounds = (0, float(found[2])) if found[2] else own.bounds or ((0, 1) if kind == "probabilities" else None)
    axis = int(found[1]) if found[1] else own.axis
    ending = replace(own, kind=kind, bounds=bounds, axis=axis)
    has_classes = any(shape[axis] > 1 for axis in channel_axes(shape, axis, own.channels))
    if kind == "scores" and not (has_classes and -len(shape) <= (axis or 0) < len(shape)):
        raise CtpadError(f"--reading {text} needs an axis of two classes or more, and the output is {list(shape)}")
    return ending


def ending_for(traits: OutputTraits, dtype: np.dtype[Any]) -> Ending:
    """Integers are labels, unless they are rounded from floats."""
    is_rounded = dtype.kind == "f" or (
        dtype.kind != "b" and dtype.itemsize <= 2 and (traits.narrows or traits.is_quantized)
    )
    if traits.ending.kind == "labels" and dtype.kind == "f":  # They may have been interpolated since.
        return replace(traits.ending, kind="float labels")
    return traits.ending if is_rounded else replace(traits.ending, kind="labels")


def class_axis(ending: Ending, shape: tuple[int, ...]) -> int | None:
    """Return the likeliest axis of the channels, if the output has one."""
    axes = channel_axes(shape, ending.axis, ending.channels)
    is_shown = ending.axis is not None or len(shape) > 3
    return next(
        (axis for axis in axes if is_shown or shape[axis] <= MOST_CHANNELS or shape[axis] == ending.channels), None
    )


def readings_of(ending: Ending, shape: tuple[int, ...]) -> list[Reading]:
    """Return every reading that the ops leave open."""
    kind, quantization = ending.kind, ending.quantization
    if kind in ("labels", "values"):
        return [Reading("labels")] * (kind == "labels")
    axes = [axis for axis in channel_axes(shape, ending.axis, ending.channels) if shape[axis] > 1]
    scores = [Reading("scores", axis, quantization=quantization) for axis in axes]
    if kind == "scores" and scores:
        return scores
    mask_axes: Sequence[int | None] = axes if axes and class_axis(ending, shape) is not None else (None,)

    def masks(kind: str, threshold: float, is_guess: bool = False) -> list[Reading]:
        return [Reading(kind, axis, threshold, quantization, is_guess) for axis in mask_axes]

    if kind == "logits":
        return masks(kind, 0)
    if ending.bounds:
        return masks("probabilities", sum(ending.bounds) / 2) + scores * (kind != "probabilities")
    labels = [Reading("labels", is_guess=True)] * (quantization is None)
    halves = [item for top in _FULL_SCALES for item in masks("probabilities", top / 2, is_guess=True)]
    return (
        [*labels, *halves]
        if kind == "float labels"
        else [*scores, *masks("logits", 0, is_guess=True), *halves, *labels]
    )
