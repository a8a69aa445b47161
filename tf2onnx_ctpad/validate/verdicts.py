"""The verdict of a verification, and its wording."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from tf2onnx_ctpad.errors import ModelDiffers, warn
from tf2onnx_ctpad.validate.comparison import Difference
from tf2onnx_ctpad.validate.diagnosis import Diagnosis


class Verdict(enum.Enum):
    AGREES = enum.auto()
    INCONCLUSIVE = enum.auto()
    DIFFERS = enum.auto()
    NOT_TRIED = enum.auto()


@dataclass(frozen=True)
class Verification:
    verdict: Verdict
    message: str

    def tell_python_caller(self) -> None:
        """Raise if the model differs, and warn if that is not known."""
        if self.verdict is Verdict.DIFFERS:
            raise ModelDiffers(f"{self.message} It was not delivered. verify=False delivers it anyway")
        if self.verdict is not Verdict.AGREES:
            warn(self.message)


def not_tried(reason: object) -> Verification:
    return Verification(Verdict.NOT_TRIED, f"The model was not verified: {reason}.")


def _error_text(difference: Difference) -> str:
    return f"an error of {difference.max_error:.3g}, where its values span {difference.value_range:.3g}"


def disagreement(engine: str, failure: Difference, diagnosis: Diagnosis) -> Verification:
    how = f": {failure.problem}" if failure.problem else f", which has {_error_text(failure)}"
    if failure.is_small_channel:
        how = f", whose element {list(failure.worst_index or ())} is far off for the size of its neighbours"
    sentences = [f"The model differs from {engine} in output {failure.output!r}{how}."]
    if diagnosis.passes_without_optimiser:
        sentences.append("It agrees only without onnxruntime's optimiser, which a plain session has on.")
    elif diagnosis.culprit:
        sentences.append(f"The first op to diverge is {diagnosis.culprit.name!r} ({diagnosis.culprit.op_type}).")
    elif diagnosis.obstacle:
        sentences.append(f"No op is named, as {diagnosis.obstacle}.")
    return Verification(Verdict.DIFFERS, " ".join(sentences))


def agreement(
    engine: str, differences: Sequence[Difference], outputs: Sequence[str], constant: Sequence[str], remark: str
) -> Verification:
    """Return the verdict on differences that all passed. It starts with "Verified" only if no doubt is left."""
    if constant:
        others = " The other outputs agree." if len(constant) < len(outputs) else ""
        message = (
            f"The model was not verified: {engine} gave a constant for {', '.join(map(repr, constant))} on every input "
            f"that was tried, so a wrong model could agree too.{others} Run `check` with --data."
        )
        return Verification(Verdict.INCONCLUSIVE, message + remark)
    doubts = [item for item in differences if item.excuse and not item.excuse.is_conclusive]
    worst = max(doubts or differences, key=lambda item: (bool(item.excuse), item.max_error or 0))
    if doubts and worst.excuse:
        message = (
            f"The verification against {engine} is inconclusive: output {worst.output!r} has {_error_text(worst)}. "
            f"The source itself moves by {worst.excuse.size:.3g} through {worst.excuse.cause}. Run `check` with --data."
        )
        return Verification(Verdict.INCONCLUSIVE, message + remark)
    parts = []
    if worst.excuse:
        parts.append(
            f"output {worst.output!r} has {_error_text(worst)}, and the source itself moves by "
            f"{worst.excuse.size:.3g} through {worst.excuse.cause}"
        )
    elif worst.max_error is not None:
        parts.append(f"the largest error is {worst.max_error:.1e}")
    if random := dict.fromkeys(item.output for item in differences if item.is_random):
        parts.append(f"the random elements of {', '.join(map(repr, random))} were compared only by their statistics")
    if skipped := [name for name in outputs if all(item.output != name for item in differences)]:
        parts.append(
            f"{', '.join(map(repr, skipped))} had no defined values on these inputs, and only its shape agrees"
        )
    return Verification(
        Verdict.AGREES, f"Verified against {engine}: {'; '.join(parts) or 'the outputs are equal'}.{remark}"
    )
