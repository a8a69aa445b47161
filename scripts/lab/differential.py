"""`scripts/differential`: random graphs through `convert`, `fix` and the symbolic sizes, against their sources."""

from __future__ import annotations

import argparse
import logging
import os
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import ModelProto

from lab import real_sizes
from lab.cases import onnx_graphs
from lab.cases.dice import Dice
from lab.cases.layer_space import Array
from tf2onnx_ctpad import CtpadError, LayerError, audit, convert, fix
from tf2onnx_ctpad.conv_transpose.strategies.registry import STRATEGIES
from tf2onnx_ctpad.errors import ModelDiffers, UnsupportedOps, summary
from tf2onnx_ctpad.targets import CUDA, TARGETS

if TYPE_CHECKING:
    from lab.cases.tf_graphs import RandomGraph

_LIMIT = 2e-4  # of the larger of 1 and an output's largest value
_SMALLEST_MASK = 1e8


@dataclass(frozen=True)
class Verdict:
    kind: str  # "right", "refused" with its op named where stock fails too, or one of the faults
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.kind not in ("right", "refused")


def _judge(model: ModelProto, examples: list[tuple[Array, list[Array]]]) -> Verdict:
    try:
        onnx.checker.check_model(model, full_check=True)
        results = [onnx_graphs.run_plainly(model, x, optimise=True) for x, _ in examples]
    except Exception as error:
        return Verdict("unloadable", summary(error))
    for actuals, (_, expecteds) in zip(results, examples, strict=True):
        for actual, expected in zip(actuals, expecteds, strict=True):
            if actual.shape != expected.shape:
                return Verdict("wrong", f"shape {actual.shape}, expected {expected.shape}")
            largest = np.abs(expected).max(initial=1, where=np.abs(expected) < _SMALLEST_MASK)
            distance = np.abs(actual - expected).max(initial=0) / largest
            if not distance <= _LIMIT:
                return Verdict("wrong", f"off by {distance:.2g}")
    return Verdict("right")


def _judge_axes(model: ModelProto, examples: list[tuple[Array, list[Array]]]) -> Verdict:
    """Hold the declared sizes of the input and the outputs, and their names, against the real ones."""
    for x, outputs in examples:
        named: dict[str, int] = {}
        for value, real in zip([model.graph.input[0], *model.graph.output], [x, *outputs], strict=True):
            for dim, size in zip(value.type.tensor_type.shape.dim, real.shape, strict=False):
                base, _, factor = dim.dim_param.rpartition("_x")
                if base in named and factor.isdigit():
                    named[dim.dim_param] = named[base] * int(factor)
                declared = dim.dim_value if dim.HasField("dim_value") else named.setdefault(dim.dim_param, size)
                if declared != size and dim.WhichOneof("value"):
                    return Verdict("misnamed", f"{value.name} has {size} for {dim.dim_param!r}, not {declared}")
    return Verdict("right")


def _is_right_with_stock(graph: RandomGraph) -> bool:
    import tf2onnx

    try:
        model, _ = tf2onnx.convert.from_function(graph.function, graph.signature, graph.opset)
    except Exception:
        return False
    return not _judge(model, graph.examples).is_fault


def _way(seed: int, step: int, strategy: str) -> dict[str, Any]:
    """Return the arguments for a target's own rewrite, or else for `strategy` under the default target."""
    target = random.Random(f"{seed} {step}").choice([*TARGETS, None, None, None])
    return {"target": target} if target else {"target": CUDA.name, "strategy": strategy}


def _is_safe(model: ModelProto, way: dict[str, Any]) -> bool:
    """TensorRT's limits that no rewrite lifts, such as a zero point, do not count."""
    errors = [finding for finding in audit(model).findings if finding.severity == "error"]
    mendable = [item for item in errors if item.kind != "tensorrt-refuses" or "tf2onnx-ctpad fix" in item.remedy]
    return way.get("strategy") == "explicit" or not mendable


def try_convert(seed: int) -> Verdict:
    from lab.cases import tf_graphs

    graph = tf_graphs.draw(seed)
    way = _way(seed, 0, Dice(seed).pick("crop", "crop", *STRATEGIES))
    try:
        model, _ = convert.from_function(graph.function, graph.signature, graph.opset, **way)
    except ModelDiffers as error:
        verdict = Verdict("accused", summary(error))  # It is a fault whether the model or the verdict is wrong.
    except CtpadError as error:
        names_the_op = isinstance(error, LayerError | UnsupportedOps)
        kind = "refused" if names_the_op and not _is_right_with_stock(graph) else "falsely refused"
        verdict = Verdict(kind, summary(error))
    except Exception as error:
        verdict = Verdict("crashed", summary(error))
    else:
        verdict = _judge(model, graph.examples)
        verdict = verdict if verdict.is_fault else _judge_axes(model, graph.examples)
    return Verdict(verdict.kind, f"opset {graph.opset}, {way}, {' '.join(graph.steps)}: {verdict.detail}")


def try_fix(seed: int, verify: bool = True) -> Verdict:
    drawn = onnx_graphs.draw(seed)
    dice = Dice(seed)
    model = drawn.model
    for step in range(3):
        way = _way(seed, step, dice.pick(*STRATEGIES))
        way["fold"] = dice.chance(0.5)
        try:
            model = fix(model, **way, verify=verify and step == seed % 3)
            is_settled = fix(model, **way) == model
            is_safe = _is_safe(model, way)
        except Exception as error:
            return Verdict("crashed", f"{way}: {type(error).__name__}: {summary(error)}")
        verdict = _judge(model, drawn.examples)
        if not verdict.is_fault and not (is_settled and is_safe):
            verdict = Verdict("unsettled", "a second run changes it" if is_safe else "audit still objects")
        if verdict.is_fault:
            return Verdict(verdict.kind, f"{way}: {verdict.detail}")
    return verdict


def _onnx_model_of(graph: RandomGraph) -> ModelProto:
    """Return stock's model, which is full of size arithmetic, or our own where stock's gives no numbers."""
    import tf2onnx

    with suppress(Exception):
        model: ModelProto = tf2onnx.convert.from_function(graph.function, graph.signature, graph.opset)[0]
        if not _judge(model, [(x, onnx_graphs.run_plainly(model, x)) for x, _ in graph.examples]).is_fault:
            return model
    return convert.from_function(graph.function, graph.signature, graph.opset, verify=False)[0]


def try_sizes(seed: int) -> Verdict:
    """Hold the symbolic sizes against real runs, in TensorFlow's graph and in an ONNX model. Then fold that model."""
    from lab.cases import tf_graphs

    graph = tf_graphs.draw(seed)
    function = graph.function.get_concrete_function(*graph.signature)
    if found := [item for x, _ in graph.examples for item in real_sizes.mistakes_in_tensorflow(function, x)]:
        return Verdict("misproved", f"TensorFlow: {found[0]}")
    try:
        model = _onnx_model_of(graph)
    except CtpadError as error:
        return Verdict("refused", summary(error))
    if found := [item for x, _ in graph.examples for item in real_sizes.mistakes_in_onnx(model, {"x": x})]:
        return Verdict("misproved", f"ONNX: {found[0]}")
    way = _way(seed, 0, Dice(seed).pick(*STRATEGIES))
    try:
        folded = fix(model, **way, fold=True, verify=False)
        if fix(folded, **way, fold=True, verify=False) != folded:
            return Verdict("unsettled", f"{way}: a second run changes it")
    except Exception as error:
        return Verdict("crashed", f"{way}: {type(error).__name__}: {summary(error)}")
    return _judge(folded, [(x, onnx_graphs.run_plainly(model, x)) for x, _ in graph.examples])


TRIALS: dict[str, Callable[[int], Verdict]] = {"convert": try_convert, "fix": try_fix, "sizes": try_sizes}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/differential", description=__doc__)
    parser.add_argument("command", choices=TRIALS)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--refusals", action="store_true", help="list those too")
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Where its convolution has no result, it returns its input.
    warnings.simplefilter("ignore")
    logging.disable()
    counts: Counter[str] = Counter()
    for seed in range(args.first, args.first + args.count):
        verdict = TRIALS[args.command](seed)
        counts[verdict.kind] += 1
        if verdict.is_fault or (args.refusals and verdict.kind == "refused"):
            print(f"seed {seed}: {verdict.kind}: {verdict.detail}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int(any(Verdict(kind).is_fault for kind in counts))


if __name__ == "__main__":
    sys.exit(main())
