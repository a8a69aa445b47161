"""Options of the CUDA provider that fail on some models, or spoil their results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.common.options import (
    CHANNELS_LAST,
    CUDA_GRAPH,
    FUSED_BIAS,
    SPOILS_LATER_RUNS,
    TF32,
    Options,
    is_on,
    spoils_later_runs,
)
from tf2onnx_ctpad.ir.nodes import is_op, optional_input
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.lower.faults import TF32_FOURIER, Fault, faults_under
from tf2onnx_ctpad.targets import Feature, Target


@dataclass(frozen=True)
class OptionProblem:
    message: str
    remedy: str


def faults_when_served(target: Target, options: Options) -> list[Fault]:
    features = target.features & ~Feature.CHANNELS_LAST
    table = faults_under(features | Feature.CHANNELS_LAST if is_on(options, CHANNELS_LAST) else features)
    return [fault for fault in table if fault is not TF32_FOURIER or options.get(TF32) != "0"]


def option_problems(root: Scope, options: Options, has_kernel_library: bool = False) -> Iterator[OptionProblem]:
    """Yield the problems that `options` cause. Without the kernel library, our op runs as a ConvTranspose."""
    if is_on(options, FUSED_BIAS):
        biased = [
            repr(scope.name_of(node))
            for scope, node in root.walk()
            if optional_input(node, 2)
            and (is_op(node, "ConvTranspose") or (node.domain == DOMAIN and not has_kernel_library))
        ]
        if biased:
            message = f"{FUSED_BIAS}=1 fails at the first run on a ConvTranspose that has a bias: {', '.join(biased)}"
            yield OptionProblem(message, "leave the option out, or run `fix --target cuda-nhwc`")
    if spoils_later_runs(options):
        yield OptionProblem(SPOILS_LATER_RUNS, f"add {CHANNELS_LAST}=1, or leave the option out")


def cuda_graph_problem(obstacles: Sequence[str]) -> OptionProblem:
    more = f", and {len(obstacles) - 1} more" if len(obstacles) > 1 else ""
    remedy = "remove the copies as any other findings say, or leave the option out"
    return OptionProblem(f"{CUDA_GRAPH}=1 fails on this model: {obstacles[0]}{more}", remedy)
