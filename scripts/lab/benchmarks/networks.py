"""Our conversion beside stock's, stock's after onnxslim, TensorFlow itself, and the floor."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median

import onnxslim
import tensorflow as tf
from onnx import ModelProto

from lab.cases.layer_space import relative_error
from lab.cases.networks import NETWORKS, network
from lab.tables import print_table
from tf2onnx_ctpad import fix
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import attribute, copied, edited, is_op
from tf2onnx_ctpad.placement import probe
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.bound_model import bind
from tf2onnx_ctpad.runtime.timing import interleaved

_PASSES = 5
_COUNTED = ("stock", "onnxslim", "crop")
_TIMED = ("crop", "floor", "onnxslim", "TensorFlow", "grow", "subpixel", "kernel")


@dataclass(frozen=True)
class Result:
    stock_ms: float
    ratios: dict[str, float]
    nodes: dict[str, int]
    copies: dict[str, int] | None
    conversion: tuple[float, float]  # stock's and ours, in seconds


def floor(explicit: ModelProto) -> ModelProto:
    """The same shapes from symmetric pads and no crop. It is one pixel off, so it is only for timing."""
    model = copied(explicit)
    for node in model.graph.node:
        if is_op(node, "ConvTranspose"):
            pads = attribute(node, "pads")
            begins, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
            node.CopyFrom(
                edited(node, pads=ends * 2, output_padding=[e - b for b, e in zip(begins, ends, strict=True)])
            )
    return model


def measure(name: str, provider: str, runs: int, width: int = 16) -> Result:
    net = network(name, width)
    conversion = interleaved({"stock": net.stock, "ours": net.ours}, rounds=min(runs, 3), warm_up=1)
    models = {"stock": net.stock(), "crop": net.ours()}
    models |= {
        "onnxslim": onnxslim.slim(copied(models["stock"])),
        "floor": floor(fix(models["crop"], strategy="explicit")),
    }
    models |= {strategy: fix(models["crop"], strategy=strategy) for strategy in ("grow", "subpixel", "kernel")}

    expected, settings = net.expected(), sessions.SessionSettings(provider, reproducible=False)
    passes = []
    for _ in range(_PASSES):  # where a session's buffers happen to lie moves its time by a percent or two
        calls: dict[str, Callable[[], object]] = {}
        for label, model in models.items():
            session = sessions.open_session(OnnxModel(model), settings)
            is_ours = label not in ("stock", "onnxslim", "floor")
            if is_ours and not relative_error(session.run(None, {"x": net.x})[0], expected) < 1e-4:
                raise CtpadError(f"{name} with {label} differs from TensorFlow, so its time would mean nothing")
            calls[label] = bind(session, {"x": net.x}, provider)
        rounds = -(-runs // _PASSES)
        # TensorFlow's threads spin after a call and slow whatever runs next, so it takes turns with stock alone.
        apart = interleaved(
            {"stock": calls["stock"], "TensorFlow": partial(net.function, tf.constant(net.x))}, 1 + rounds // 3
        )
        together = interleaved(calls, rounds)
        ratios = {
            label: timing.median / group["stock"].median
            for group in (apart, together)
            for label, timing in group.items()
        }
        passes.append((together["stock"].median, ratios))
    answers = dict(zip(_COUNTED, probe.ask([OnnxModel(models[label]) for label in _COUNTED]), strict=True))
    return Result(
        median(stock for stock, _ in passes),
        {label: median(ratios[label] for _, ratios in passes) for label in _TIMED},
        {label: len(models[label].graph.node) for label in _COUNTED},
        {label: item.copies for label, item in answers.items() if isinstance(item, probe.Answer)} or None,
        (conversion["stock"].median / 1e3, conversion["ours"].median / 1e3),
    )


def run(args: argparse.Namespace) -> None:
    tf.config.set_visible_devices([], "GPU")
    show({name: measure(name, args.provider, args.runs) for name in NETWORKS})


def show(results: dict[str, Result]) -> None:
    print("Latency, as a ratio to stock's. TensorFlow always runs on the CPU.\n")
    ratios = {label: [result.ratios[label] for result in results.values()] for label in _TIMED}
    rows = [
        [name, f"{r.stock_ms:.1f} ms", *(f"{r.ratios[label]:.2f}" for label in _TIMED)] for name, r in results.items()
    ]
    rows.append(["geometric mean", "", *(f"{geometric_mean(values):.3f}" for values in ratios.values())])
    print_table(["network", "stock", *_TIMED], rows)

    print("Nodes and copies are stock / onnxslim / ours. Copies are placement on do-nothing CUDA libraries.\n")

    def counts(values: dict[str, int] | None) -> str:
        return " / ".join(map(str, values.values())) if values else "-"

    rows = [
        [name, counts(r.nodes), counts(r.copies), f"{r.conversion[1] / r.conversion[0]:.2f} of {r.conversion[0]:.1f} s"]
        for name, r in results.items()
    ]
    totals = {label: sum(result.nodes[label] for result in results.values()) for label in _COUNTED}
    conversion = geometric_mean(result.conversion[1] / result.conversion[0] for result in results.values())
    rows.append(["all", f"{counts(totals)} ({totals['crop'] / totals['stock']:.0%})", "", f"{conversion:.2f}"])
    print_table(["network", "nodes", "host/GPU copies", "conversion time, ratio to stock"], rows)
