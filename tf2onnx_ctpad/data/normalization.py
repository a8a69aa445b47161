"""How a file's values are scaled for a model, and the record of that in the model's metadata.

The record has, under `inputs`, each one's `--normalize` text.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from onnx import ModelProto

from tf2onnx_ctpad.data import statistics
from tf2onnx_ctpad.data.media import Range
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.metadata import UnreadableEntry, read_entry, write_entry

KEY = "tf2onnx_ctpad.normalize"
_VERSION = 1
_MOST_UNIT = 2  # Floats that are meant to lie in 0 to 1 may overshoot a little.
# The values that `--float16` must expect under each. A few bright pixels lie far outside the usual ones.
_REACHES = {"unit": (0.0, 1.0), "zscore": (-10.0, 10.0), "percentile": (-1.0, 10.0)}


@dataclass(frozen=True)
class Normalization:
    kind: str  # "none", "unit", "zscore" or "percentile"
    levels: tuple[float, ...] = ()

    @staticmethod
    def parse(text: object) -> Normalization:
        if text in ("none", "unit", "zscore"):
            return Normalization(str(text))
        found = re.fullmatch(r"percentile:\s*(\d*\.?\d+)\s*,\s*(\d*\.?\d+)", str(text))
        if not found or not float(found[1]) < float(found[2]) <= 100:
            raise CtpadError(
                f"--normalize takes none, unit, zscore or percentile:LOW,HIGH (as in percentile:1,99.8), not {text!r}"
            )
        return Normalization("percentile", (float(found[1]), float(found[2])))

    def __str__(self) -> str:
        return f"percentile:{self.levels[0]:.12g},{self.levels[1]:.12g}" if self.levels else self.kind

    @property
    def reach(self) -> Range | None:
        return _REACHES.get(self.kind)

    def interval(self, blocks: statistics.Blocks, type_range: Range | None, name: str) -> Range:
        """Return the two values of a file that become 0 and 1."""
        if self.kind == "zscore":
            mean, deviation = statistics.mean_and_deviation(blocks)
            return mean, mean + deviation
        if self.kind == "percentile":
            low, high = statistics.percentiles(blocks, self.levels)
            return low, high
        if self.kind == "unit" and type_range is None:
            low, high = statistics.value_range(blocks)
            if max(-low, high) > _MOST_UNIT:
                raise CtpadError(
                    f"{name} holds floats from {low:g} to {high:g}, and `unit` needs a type with a range. "
                    "Give --normalize percentile:0,100 for the file's own range, or --normalize none"
                )
        return type_range if self.kind == "unit" and type_range else (0, 1)


def recorded(model: ModelProto) -> dict[str, Normalization]:
    """Return the normalisation of each input that has one. A record that cannot be read is an error, not a guess."""
    entry = read_entry(model, KEY, _VERSION) or {"inputs": {}}
    try:
        return {name: Normalization.parse(text) for name, text in entry["inputs"].items()}
    except (KeyError, AttributeError, CtpadError) as error:
        raise UnreadableEntry(KEY) from error


def record(model: ModelProto, by_input: Mapping[str, Normalization]) -> None:
    write_entry(model, KEY, _VERSION, inputs={name: str(item) for name, item in by_input.items()})
