"""How strictly a model is judged, and which evidence can explain an error beyond the tolerance."""

from __future__ import annotations

from dataclasses import dataclass

from tf2onnx_ctpad.ir.nodes import Array

_SETTLED = 2  # An error up to this many times the reference's own movement is explained.
_POSSIBLE = 4
_LARGE = 0.1  # This is a share of an output's range.
_USUAL_STEP = 0.01  # This share of an output's range is two or three steps of an 8-bit quantizer that we cannot see.


@dataclass(frozen=True)
class Policy:
    name: str
    share_of_range: float = 0  # An allowance on top of rounding.
    coarse_share: float = 0  # The same, for an output that is computed in float16 or quantized.
    weighs_evidence: bool = False  # An error beyond the tolerance may then be excused, or be inconclusive.
    skips_undefined: bool = False  # Elements for which the reference gives NaN or Inf are then not compared.


# `check`, `bench` and the warning of `--float16` apply the tolerances of docs/checking.md, and nothing more.
STRICT = Policy("strict")
# The verification in `convert` and `fix` has only generated inputs, and must never fail a right model.
# A gain of 0.2% is at least 0.1% of the range, so it is twice the allowance.
CLEAR = Policy("clear", share_of_range=5e-4, coarse_share=0.01, weighs_evidence=True, skips_undefined=True)


@dataclass(frozen=True)
class Allowance:
    cause: str  # A noun phrase for the verdict.
    size: float  # The largest change that this cause makes in the reference.
    is_conclusive: bool


def weigh(
    errors: Array, evidence: dict[str, Array], span: float, negligible: float, is_quantized: bool
) -> Allowance | None:
    """Return the excuse for `errors`, if the reference moves about as far and about as widely by one of the causes.

    A large error is never settled, since a fault could hide in it, unless it is `negligible` beside the inputs.
    """
    largest = float(errors.max())
    is_large = largest > max(_LARGE * span, negligible)
    for margin in (_SETTLED, _POSSIBLE):
        for cause, moved in evidence.items():
            if largest <= margin * moved.max() and errors.mean() <= margin * moved.mean(dtype=float):
                is_settled = not is_large and (margin == _SETTLED or largest <= negligible)
                return Allowance(cause, float(moved.max()), is_settled)
    # Engines may round an inner op differently, which no perturbation of the inputs shows.
    if is_quantized and not is_large and errors.mean() <= _USUAL_STEP * span:
        cause, moved = max(evidence.items(), key=lambda item: item[1].max())
        return Allowance(cause, float(moved.max()), is_conclusive=False)
    return None
