"""What `--min` holds each output to. A key is a measure, as in "dice", or an output's own, as in "mask:dice"."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.common.constants import MEASURES
from tf2onnx_ctpad.data.media import range_of
from tf2onnx_ctpad.errors import CtpadError, require_choice
from tf2onnx_ctpad.runtime.endings import Ending
from tf2onnx_ctpad.runtime.runnable import OutputTraits
from tf2onnx_ctpad.validate.evidence import Evidence
from tf2onnx_ctpad.validate.inputs import plain
from tf2onnx_ctpad.validate.metrics import CLASS_MEASURES, MOST_DECIBELS
from tf2onnx_ctpad.validate.readings import CLASS_KINDS, Reading, class_axis, ending_for, named_ending, readings_of


@dataclass(frozen=True)
class Output:
    """What is known of an output before any of its values is looked at."""

    ending: Ending
    rank: int
    peak: float | None  # The full scale for PSNR.
    has_scale: bool  # Its values are probabilities, so they mean something beyond their classes.

    @property
    def has_classes(self) -> bool:
        return self.ending.kind in CLASS_KINDS


@dataclass(frozen=True)
class Gate:
    """What to measure on each output, and which measures are the verdict."""

    outputs: Mapping[str, Output]  # Random ones, and text, cannot be measured.
    minimum: Mapping[str, float]
    held: Mapping[str, list[str]]  # The outputs that must reach each key of `minimum`.
    measured: frozenset[str]  # Those of them for which that replaces the tolerance.

    def keys_of(self, output: str) -> tuple[str, ...]:
        return tuple(key for key, names in self.held.items() if output in names)

    def needs_classes(self, output: str) -> bool:
        return any(measure_of(key) in CLASS_MEASURES for key in self.keys_of(output))

    def readings(self, name: str, shape: tuple[int, ...]) -> list[Reading]:
        output = self.outputs[name]
        readings = readings_of(output.ending, shape)
        may_be_logits = not output.ending.kind and len(shape) > 3 and any(item.kind == "scores" for item in readings)
        return readings if output.has_classes or may_be_logits or self.needs_classes(name) else []

    def ratios(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """Return which of PSNR and SNR an output gets."""
        ending = self.outputs[name].ending
        is_image = len(shape) > 3 or (len(shape) == 3 and class_axis(ending, shape) is None)
        usual = [] if ending.kind in ("labels", "float labels", "scores") else ["psnr" if is_image else "snr"]
        asked = [measure_of(key) for key in self.keys_of(name) if measure_of(key) not in CLASS_MEASURES]
        return list(dict.fromkeys([*usual, *asked]))

    def notes(self) -> Iterator[str]:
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


def gate_for(evidence: Evidence, minimum: Mapping[str, float], reading: Mapping[str, str]) -> Gate:
    """Give each measure to the outputs that it suits best.

    A guess among several outputs could excuse one that is no mask at all, so those keep their tolerance as well.
    """
    outputs = _outputs(evidence, reading)
    named = {key: _named_output(key.rpartition(":")[0], outputs, f"--min {key}") for key in minimum if ":" in key}
    held = {key: [name] for key, name in named.items()}
    measured = set(named.values())
    for key, name in named.items():
        if outputs[name].ending.kind == "values" and measure_of(key) in CLASS_MEASURES:
            raise CtpadError(f"--min {key} needs classes, and --reading says that {name!r} has none")
    for measure in (key for key in minimum if key not in named):
        taken = [name for key, name in named.items() if measure_of(key) == measure]
        rates = {name: _suitability(own, measure) for name, own in outputs.items() if name not in taken}
        if not (best := max(rates.values(), default=0)):
            raise CtpadError(
                f"--min {measure} suits no output of this model. It can be measured on: {_listed(outputs)}"
            )
        held[measure] = [name for name, rate in rates.items() if rate == best]
        for name in held[measure]:
            is_sure = outputs[name].has_classes or (len(held[measure]) == 1 and outputs[name].ending.kind != "mixed")
            measured |= {name} if is_sure or measure not in CLASS_MEASURES else set()
    return Gate(outputs, minimum, held, frozenset(measured))


def _outputs(evidence: Evidence, reading: Mapping[str, str]) -> dict[str, Output]:
    trial = evidence.trials[0]
    steady = {
        name: own for name, own in trial.expected.items() if name not in trial.random_runs and own.dtype.kind in "fiub"
    }
    endings = {name: ending_for(evidence.traits.get(name, OutputTraits()), own.dtype) for name, own in steady.items()}
    for given, text in reading.items():
        name = _named_output(given, endings, "--reading")
        endings[name] = named_ending(text, endings[name], steady[name].shape)
    outputs = {}
    for name, ending in endings.items():
        dtype = steady[name].dtype
        scale = ending.bounds or (range_of(dtype) if dtype.itemsize == 1 and not ending.quantization else None)
        own = evidence.traits.get(name, OutputTraits()).ending
        has_scale = ending.kind == "probabilities" or ending.kind == own.kind in ("scores", "shares")
        outputs[name] = Output(ending, steady[name].ndim, scale and scale[1] - scale[0], has_scale)
    return outputs


def _suitability(output: Output, measure: str) -> int:
    """Rate a measure for an output. 0 means that it makes no sense."""
    kind = output.ending.kind
    if measure not in CLASS_MEASURES:
        is_its_own = (output.rank > 3) == (measure == "psnr")
        return 0 if kind == "labels" else 1 if output.has_classes else 2 + is_its_own
    return 0 if kind == "values" else 4 if output.has_classes else 1 if kind == "bounded" else 2 + (output.rank > 2)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


def _named_output(wanted: str, names: Iterable[str], flag: str) -> str:
    found = [name for name in names if not wanted or plain(name) == plain(wanted)]
    if len(found) != 1:
        problem = "names no output that can be measured" if wanted else "must name its output, as in NAME=scores"
        raise CtpadError(f"{flag} {problem}. Those are: {_listed(names)}")
    return found[0]
