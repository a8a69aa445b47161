"""The measures of the field: Dice, IoU and pixel agreement for classes, PSNR for images and SNR for sounds.

Each follows from sums, which are gathered block by block and add up over the pieces of a file.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tf2onnx_ctpad.data.blocks import blocks
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.endings import Ending
from tf2onnx_ctpad.validate.readings import Extent, Reading, real

CLASS_MEASURES = ("dice", "iou", "agreement")
MOST_DECIBELS = 300.0  # Equal outputs get this, since JSON has no infinity.
_USUAL_SCALES = ((0, 1), (-1, 1), (0, 255))
_MOST_OUTSIDE = 0.01  # A scale fits if no more than this share of the values lie outside it.
# Each usual activation changes a slope by 2 or more, which is a quarter of the variance. Rounding is far below that.
_MOST_DRIFT = 0.15
Classes = dict[int, dict[str, float]]  # Dice and IoU for each class that either side has.


@dataclass
class ClassCounts:
    """The number of positions at which each class is decided on."""

    actual: Counter[int] = field(default_factory=Counter)
    expected: Counter[int] = field(default_factory=Counter)
    both: Counter[int] = field(default_factory=Counter)
    agreeing: int = 0
    positions: int = 0
    drift: float = 0  # The squared error of the values, where the classes agree.

    def add(self, other: ClassCounts) -> None:
        for own, more in ((self.actual, other.actual), (self.expected, other.expected), (self.both, other.both)):
            own.update(more)
        self.agreeing += other.agreeing
        self.positions += other.positions
        self.drift += other.drift

    def count(self, reading: Reading, ours: Array, theirs: Array) -> None:
        ours, theirs = (own.reshape(-1, own.shape[-1]) for own in (ours, theirs))
        actual, expected = reading.classes(ours), reading.classes(theirs)
        agrees = (actual == expected).all(axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            errors = np.subtract(
                *(real(own[agrees].astype(np.float64), reading.quantization) for own in (ours, theirs))
            )
            self.drift += float(np.nansum(np.square(errors)))
        self.agreeing += int(agrees.sum())
        self.positions += len(agrees)
        is_flagged = actual.shape[1] > 1
        both = actual & expected if is_flagged else actual[agrees]
        for counter, own in ((self.actual, actual), (self.expected, expected), (self.both, both)):
            labels, counts = (
                (range(own.shape[1]), own.sum(axis=0)) if is_flagged else np.unique(own, return_counts=True)
            )
            counter.update({int(label): int(count) for label, count in zip(labels, counts, strict=True) if count})

    def has_foreground(self, reading: Reading) -> bool:
        """Whether some class is in one place of the reference and not in another, or a lone decision finds one."""
        if self.positions > 1:
            return any(count < self.positions for count in self.expected.values())
        return reading.kind in ("labels", "scores") or (
            1 in self.expected if reading.axis is None else bool(self.expected)
        )

    def classes(self) -> Classes:
        """A class that neither side has is left out, since its Dice is undefined."""
        totals = sorted((self.actual + self.expected).items())
        return {
            label: {"dice": 2 * self.both[label] / total, "iou": self.both[label] / (total - self.both[label])}
            for label, total in totals
        }

    def measures(self) -> dict[str, float]:
        classes = self.classes().values()
        worst = {name: min((own[name] for own in classes), default=1.0) for name in ("dice", "iou")}
        return worst | {"agreement": self.agreeing / self.positions}


@dataclass
class Sums:
    """All that the measures need to know of one output."""

    counts: dict[Reading, ClassCounts] = field(default_factory=dict)
    extent: Extent = field(default_factory=Extent)
    elements: int = 0
    total: float = 0
    signal: float = 0
    noise: float = 0
    inside: Counter[tuple[int, int]] = field(default_factory=Counter)  # The reference's values in each usual scale.

    def add(self, other: Sums) -> None:
        for reading, counts in other.counts.items():
            self.counts.setdefault(reading, ClassCounts()).add(counts)
        self.extent |= other.extent
        self.elements += other.elements
        self.total += other.total
        self.signal += other.signal
        self.noise += other.noise
        self.inside.update(other.inside)

    def fitting(self, extent: Extent) -> dict[Reading, ClassCounts]:
        return {reading: counts for reading, counts in self.counts.items() if reading.fits(extent)}

    @property
    def variation(self) -> float:
        """The reference's squared distance from its mean, which is the noise of the best constant."""
        return max(self.signal - self.total * self.total / max(self.elements, 1), 0)

    def has_drifted(self) -> bool:
        """Whether the classes are the reference's and the values are not, as after a lost Sigmoid or Softmax."""
        return any(own.drift > _MOST_DRIFT * self.variation > 0 for own in self.fitting(self.extent).values())

    def decibels(self, name: str, peak: float | None) -> float:
        """Without a known peak, PSNR takes the smallest that fits, so that a few outliers cannot raise it."""
        low, high = self.extent.low, self.extent.high
        fitting = [
            top - bottom for (bottom, top), count in self.inside.items() if count >= (1 - _MOST_OUTSIDE) * self.elements
        ]
        peak = peak or min([max(high - low, -low, high, 0), *fitting])
        signal = peak**2 * self.elements if name == "psnr" else self.signal
        if not self.noise or not signal:
            return -MOST_DECIBELS if self.noise else MOST_DECIBELS
        return float(np.clip(10 * (math.log10(signal) - math.log10(self.noise)), -MOST_DECIBELS, MOST_DECIBELS))


def sums_of(actual: Array, expected: Array, ending: Ending, readings: Sequence[Reading]) -> Sums:
    sums = Sums(elements=expected.size)
    for block in blocks(expected.shape):
        ours, theirs = (real(np.asarray(own[block], np.float64), ending.quantization) for own in (actual, expected))
        is_finite = np.isfinite(ours) & np.isfinite(theirs)  # Any that differ have already failed.
        ours, theirs = ours[is_finite], theirs[is_finite]
        low, high = float(theirs.min(initial=math.inf)), float(theirs.max(initial=-math.inf))
        sums.extent |= Extent(low, high, sums.extent.is_whole and bool((theirs == np.rint(theirs)).all()))
        with np.errstate(over="ignore"):
            sums.total += float(theirs.sum())
            sums.signal += float(np.square(theirs).sum())
            sums.noise += float(np.square(ours - theirs).sum())
        sums.inside.update({scale: int(((scale[0] <= theirs) & (theirs <= scale[1])).sum()) for scale in _USUAL_SCALES})
    for reading in readings:
        if reading.kind == "labels" and not reading.fits(sums.extent):  # No later file can make it fit.
            continue
        counts = sums.counts[reading] = ClassCounts()
        ours, theirs = reading.channels_last(actual), reading.channels_last(expected)
        for block in blocks(theirs.shape, -1):
            counts.count(reading, ours[block], theirs[block])
    return sums
