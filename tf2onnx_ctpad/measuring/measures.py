"""The measures of the field: Dice, IoU and pixel agreement for classes, PSNR for images and SNR for sounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.graph.nodes import Array

CLASS_MEASURES = ("dice", "iou", "agreement")
MOST_DECIBELS = 300.0  # Equal outputs get this, since JSON has no infinity.
_READINGS = {
    "labels": "labels",
    "scores": "class scores, of which the largest along {} wins",
    "masks": "masks, each cut at half of its full scale",
    "signed masks": "masks, each cut at 0",
}

Pairs = Sequence[tuple[Array, Array]]  # Each holds the model's values, and then the reference's.


@dataclass(frozen=True)
class Meaning:
    """How to read one output."""

    classes: str | None = None  # It is one of the keys of `_READINGS`.
    axis: int | None = None  # The axis of the classes, if it has one.
    ratios: tuple[str, ...] = ()  # Which of "psnr" and "snr" it gets.
    peak: float | None = None  # The full scale for PSNR, if the model has one.

    @property
    def measures(self) -> tuple[str, ...]:
        return (*(CLASS_MEASURES if self.classes else ()), *self.ratios)

    def describe_classes(self) -> str:
        return _READINGS[self.classes or ""].format("the last axis" if self.axis == -1 else f"axis {self.axis}")


def measure(meaning: Meaning, pairs: Pairs) -> tuple[dict[str, float], dict[int, dict[str, float]]]:
    """Return the measures of all `pairs` together, and Dice and IoU by class. Of those, the worst count."""
    measures: dict[str, float] = {}
    classes: dict[int, dict[str, float]] = {}
    if meaning.classes:
        maps = [decided(meaning, *pair) for pair in pairs]
        actual, expected = (
            np.concatenate([own[side].reshape(-1, own[side].shape[-1]) for own in maps]) for side in (0, 1)
        )
        classes = _overlaps(actual, expected)
        measures = {name: min((own[name] for own in classes.values()), default=1.0) for name in ("dice", "iou")}
        measures["agreement"] = float((actual == expected).all(axis=1).mean())
    if meaning.ratios:
        actual, expected = (np.concatenate([pair[side].ravel() for pair in pairs], dtype=np.float64) for side in (0, 1))
        is_finite = np.isfinite(actual) & np.isfinite(expected)  # Any that differ have already failed.
        actual, expected = np.where(is_finite, actual, 0), np.where(is_finite, expected, 0)
        peak = meaning.peak or max(np.ptp(expected), np.abs(expected).max())
        signals = {"psnr": peak**2, "snr": np.square(expected).mean()}
        measures |= {name: _decibels(signals[name], np.square(actual - expected).mean()) for name in meaning.ratios}
    return measures, classes


def decided(meaning: Meaning, actual: Array, expected: Array) -> tuple[Array, Array]:
    """Return the classes that each side decides on. The last axis has one label, or else a flag for each class."""
    top = expected[np.isfinite(expected)].max(initial=0)  # It may be 255, or a little above 1 after a cubic resize.
    threshold = 0 if meaning.classes == "signed masks" else 0.5 if top < 2 else top / 2

    def of(values: Array) -> Array:
        values = values[..., None] if meaning.axis is None else np.moveaxis(values, meaning.axis, -1)
        if meaning.classes == "scores":
            return np.asarray(values.argmax(axis=-1)[..., None])
        return np.asarray(np.nan_to_num(values).astype(np.int64) if meaning.classes == "labels" else values > threshold)

    return of(actual), of(expected)


def _overlaps(actual: Array, expected: Array) -> dict[int, dict[str, float]]:
    """A class that neither side has is left out, since its Dice is undefined."""
    if actual.shape[1] > 1:
        labels = np.arange(actual.shape[1])
        both, total = (actual & expected).sum(axis=0), actual.sum(axis=0) + expected.sum(axis=0)
    else:
        labels, codes = np.unique(np.concatenate([actual.ravel(), expected.ravel()]), return_inverse=True)
        ours, theirs = np.split(codes, 2)
        both, total = np.bincount(ours[ours == theirs], minlength=len(labels)), np.bincount(codes)
    return {
        int(label): {"dice": float(2 * shared / count), "iou": float(shared / (count - shared))}
        for label, shared, count in zip(labels, both, total, strict=True)
        if count
    }


def _decibels(signal: float, noise: float) -> float:
    if not noise or not signal:
        return -MOST_DECIBELS if noise else MOST_DECIBELS
    return float(np.clip(10 * (math.log10(signal) - math.log10(noise)), -MOST_DECIBELS, MOST_DECIBELS))
