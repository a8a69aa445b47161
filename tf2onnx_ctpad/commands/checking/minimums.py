"""What `--min` holds each output to. A key is a measure, as in "dice", or an output's own, as in "mask:dice"."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.common.constants import MEASURES
from tf2onnx_ctpad.errors import CtpadError, require_choice
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.graph.scope import Scope
from tf2onnx_ctpad.measuring.inputs import plain
from tf2onnx_ctpad.measuring.meanings import CLEARLY, is_mixed, meanings_of, suitability, with_measure
from tf2onnx_ctpad.measuring.measures import CLASS_MEASURES, MOST_DECIBELS, Meaning


@dataclass(frozen=True)
class Measuring:
    """What to measure on each output, and which measures are the verdict."""

    meanings: Mapping[str, Meaning]
    minimum: Mapping[str, float]
    held: Mapping[str, list[str]]  # The outputs that must reach each key of `minimum`.
    measured: frozenset[str]  # Those of them for which that replaces the tolerance.

    def held_by_class(self) -> list[str]:
        keys = [key for key in self.held if measure_of(key) in CLASS_MEASURES]
        return list(dict.fromkeys(name for key in keys for name in self.held[key]))

    def notes(self) -> Iterator[str]:
        for name in self.held_by_class():
            yield f"the output {name!r} was read as {self.meanings[name].describe_classes()}"
        for name in dict.fromkeys(name for names in self.held.values() for name in names if name not in self.measured):
            yield f"{name!r} must also meet the tolerance, since its ops do not show that the measure suits it"


def measure_of(key: str) -> str:
    return key.rpartition(":")[2]


def require_valid_minimum(minimum: Mapping[str, float]) -> None:
    for key, value in minimum.items():
        require_choice("measure", measure_of(key), MEASURES)
        low, high = (0, 1) if measure_of(key) in CLASS_MEASURES else (-MOST_DECIBELS, MOST_DECIBELS)
        if not isinstance(value, int | float | np.number) or not low <= value <= high:
            raise CtpadError(f"the minimum for {key} must be a number from {low:g} to {high:g}, not {value!r}")


def measuring_for(scope: Scope, examples: Mapping[str, Array], minimum: Mapping[str, float]) -> Measuring:
    """Give each measure to the outputs that it suits best.

    A guess among several outputs could excuse one that is no mask at all, so those keep their tolerance as well.
    """
    meanings = meanings_of(scope, examples)
    named = {key: _named_output(key, meanings) for key in minimum if ":" in key}
    held = {key: [name] for key, name in named.items()}
    measured = set(named.values())
    for measure in (key for key in minimum if key not in named):
        taken = [name for key, name in named.items() if measure_of(key) == measure]
        rates = {name: suitability(scope, name, own, measure) for name, own in meanings.items() if name not in taken}
        if not (best := max(rates.values(), default=0)):
            offered = dict.fromkeys(item for meaning in meanings.values() for item in meaning.measures)
            raise CtpadError(
                f"--min {measure} suits no output of this model, which has: {', '.join(offered) or 'none'}"
            )
        held[measure] = [name for name, rate in rates.items() if rate == best]
        if best == CLEARLY or len(held[measure]) == 1:
            measured |= {name for name in held[measure] if measure not in CLASS_MEASURES or not is_mixed(scope, name)}
    for key, names in held.items():
        meanings |= {name: with_measure(meanings[name], measure_of(key), examples[name]) for name in names}
    return Measuring(meanings, minimum, held, frozenset(measured))


def _named_output(key: str, meanings: Mapping[str, Meaning]) -> str:
    wanted = plain(key.rpartition(":")[0])
    for name in meanings:
        if plain(name) == wanted:
            return name
    raise CtpadError(f"--min {key} names no output that can be measured. Those are: {', '.join(meanings) or 'none'}")
