"""Whether the inputs tested anything. Any model agrees with a reference that is constant, or has no foreground."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.runnable import OutputTraits
from tf2onnx_ctpad.validate.check.gate import Gate, measure_of
from tf2onnx_ctpad.validate.constancy import is_constant, is_nearly_constant
from tf2onnx_ctpad.validate.evidence import Evidence
from tf2onnx_ctpad.validate.metrics import Sums

_MOST_SETTINGS = 16  # An output up to this size, such as a count, may stay the same beside others that vary.
_MOST_LISTED = 8


class Coverage:
    def __init__(self, gate: Gate, has_data: bool, atol: float) -> None:
        self._atol = atol
        self._gate = gate
        self._has_data = has_data
        self._varied: set[str] = set()
        self._lively: set[str] = set()  # These vary in more than a few elements.
        self._constant: dict[str, list[Array]] = {}  # The last two runs of each output that has not varied.
        self._traits: Mapping[str, OutputTraits] = {}
        self._fed: dict[str, tuple[float, float]] = {}

    def add(self, evidence: Evidence) -> None:
        self._traits = evidence.traits
        for trial in evidence.trials:
            for name, value in trial.feed.items():
                if value.size > 1 and value.dtype.kind in "fiu":
                    low, high = self._fed.get(name, (np.inf, -np.inf))
                    self._fed[name] = min(low, float(value.min())), max(high, float(value.max()))
            for name, value in trial.expected.items():
                traits = self._traits.get(name, OutputTraits())
                if name in trial.random_runs or not traits.is_from_values:
                    self._lively.add(name)
                    self._varied.add(name)
                if name not in self._lively and not is_nearly_constant(value, traits):
                    self._lively.add(name)
                if name not in self._varied and value.size:
                    runs = [*self._constant.pop(name, [])[-1:], value]
                    is_one_number = len(runs) == 1 and value.size <= _MOST_SETTINGS
                    if is_one_number or is_constant(runs, traits, self._atol_of(name)):
                        self._constant[name] = runs
                    else:
                        self._varied.add(name)

    def _atol_of(self, name: str) -> float:
        """An empty mask has probabilities that vary a little, and a constant could pass for them within --atol."""
        return self._atol if name in self._gate.outputs and self._gate.outputs[name].has_scale else 0

    def _constant_outputs(self) -> list[str]:
        runs = {name: own for name, own in self._constant.items() if name not in self._varied}
        return [
            name
            for name, own in runs.items()
            if is_constant(own, self._traits.get(name, OutputTraits()), self._atol_of(name))
        ]

    def require_a_test(self, totals: Mapping[str, Sums]) -> None:
        """Raise if a pass would mean nothing."""
        for name, total in totals.items():
            if not self._gate.needs_classes(name) and not self._passes_an_empty_mask(name, total):
                continue
            if not (fitting := total.fitting(total.extent)):
                raise CtpadError(f"no way to read classes from {name!r} fits its values. Name one with --reading")
            if not any(counts.has_foreground(reading) for reading, counts in fitting.items()):
                raise self._untested(f"has no foreground in {name!r}: it decides on the same class everywhere")
        for name in self._constant_outputs():
            if self._constant[name][-1].size > _MOST_SETTINGS or not self._varied:
                raise self._untested(f"gives a constant for {name!r}" + ", within --atol" * bool(self._atol_of(name)))

    def _passes_an_empty_mask(self, name: str, total: Sums) -> bool:
        """Return whether an output has classes, and a PSNR or SNR is asked of it that a constant could reach."""
        keys = self._gate.keys_of(name)
        if not keys or not self._gate.outputs[name].has_classes or not total.fitting(total.extent):
            return False
        output, constant = self._gate.outputs[name], replace(total, noise=total.variation)
        is_enough = all(constant.decibels(measure_of(key), output.peak) >= self._gate.minimum[key] for key in keys)
        return is_enough or output.ending.kind == "scores"  # There each class has a constant of its own.

    def _untested(self, finding: str) -> CtpadError:
        fed = "; ".join(f"{name} from {low:.3g} to {high:.3g}" for name, (low, high) in self._fed.items())
        return CtpadError(
            f"nothing was tested, since on every input the reference {finding}. "
            f"It was fed {fed or 'no signal'}. {self._advice()}"
        )

    def _advice(self) -> str:
        if not self._has_data:
            return "The likely cause is that noise does not excite it: give real --data"
        return (
            "The likely cause is that the model was trained on another scale, as when 12-bit pixels lie in a 16-bit "
            "file: give --normalize or --range. Otherwise add data that shows what the model looks for"
        )

    def warnings(self, totals: Mapping[str, Sums]) -> Iterator[str]:
        for name in dict.fromkeys([*self._constant_outputs(), *totals]):
            if name in self._constant_outputs() or (name not in self._lively and not self._gate.needs_classes(name)):
                yield f"the reference for {name!r} is nearly constant, so this test is weak. {self._advice()}"

    def notes(self, totals: Mapping[str, Sums]) -> Iterator[str]:
        for name in filter(self._gate.needs_classes, totals):
            fitting = totals[name].fitting(totals[name].extent)
            ways = " and as ".join(dict.fromkeys(reading.describe() for reading in fitting))
            doubt = ". Its ops do not settle which is meant, so each must hold: --reading names one" * (
                len(fitting) > 1
            )
            yield from [f"the output {name!r} was read as {ways}{doubt}"] if fitting else []
            channels = self._gate.outputs[name].ending.channels or 0
            if len(fitting) == 1 and channels > 1 and next(iter(fitting)).axis is not None:
                absent = [str(label) for label in range(channels) if label not in next(iter(fitting.values())).expected]
                listed = ", ".join([*absent[:_MOST_LISTED], *["..."] * (len(absent) > _MOST_LISTED)])
                yield from (
                    [f"no input shows these classes of {name!r}, so their loss would go unseen: {listed}"]
                    if absent
                    else []
                )
