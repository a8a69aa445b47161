"""The GPU check's jobs on onnxruntime: values, placement, the kernel's bits, and `bench`'s race beside stock."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import onnx

from lab.cases.layer_space import Array, relative_error
from lab.cases.onnx_layers import random_array
from lab.gpu import pretend
from lab.gpu.gpu_cases import Case
from lab.gpu.gpu_report import Entry, Mode, Status
from lab.gpu.seeded_weights import with_seeded_weights
from lab.gpu.supervisor import Unavailable
from tf2onnx_ctpad import Runner, fix, kernel_library
from tf2onnx_ctpad.bench import candidates
from tf2onnx_ctpad.bench.race import Race, Result, leaders
from tf2onnx_ctpad.common.constants import KERNEL_OP
from tf2onnx_ctpad.common.options import CUDA_GRAPH, SPOILS_LATER_RUNS, is_on
from tf2onnx_ctpad.common.options import describe as describe_options
from tf2onnx_ctpad.conv_transpose.cuda_rules import unsafe_layers
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.conv_transpose.strategies.registry import STRATEGIES
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.fixing import fix_request
from tf2onnx_ctpad.float16 import rewrite
from tf2onnx_ctpad.ir.editor import ModelEditor, graph_of
from tf2onnx_ctpad.ir.loops import loops_in
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.runtime import availability, sessions
from tf2onnx_ctpad.runtime.bound_model import BoundModel
from tf2onnx_ctpad.runtime.cuda_graphs import release_faults
from tf2onnx_ctpad.targets import CPU, TARGETS

GPU_STRATEGIES = [name for name in STRATEGIES if name != "explicit"]
_LAYER_OPS = ("ConvTranspose", "Conv", KERNEL_OP)
_RACE_LIMIT = 2e-2  # on the relative error, under TF32 or float16
_RACE_SECONDS = 70  # after which no further heat starts


@functools.cache
def _problem(mode: Mode) -> str | None:
    if mode is Mode.PRETEND:
        pretend.install()
    elif mode is Mode.GPU and _needs_pytorchs_libraries():
        importlib.import_module("torch")
    return None if mode is Mode.REHEARSAL else availability.cuda_problem()


def _needs_pytorchs_libraries() -> bool:
    """onnxruntime looks for CUDA's libraries only beside itself, where a wheel that was unpacked elsewhere has none."""
    spec = importlib.util.find_spec("onnxruntime")
    has_own = spec and spec.origin and Path(spec.origin).parents[1].joinpath("nvidia").is_dir()
    return not has_own and bool(importlib.util.find_spec("torch"))


def start(mode: Mode) -> None:
    if problem := _problem(mode):
        raise Unavailable(f"CUDA is not usable in onnxruntime: {problem}")


def describe(mode: Mode) -> Iterator[Entry]:
    device = "the CPU" if mode is Mode.REHEARSAL else availability.gpu_name()
    raced = candidates.option_sets("cuda", {}, {})
    listed = "; ".join(describe_options(options) or "none" for options in raced)
    message = (
        f"release {availability.version()} on {device}. On a GPU, each variant is raced with these options: {listed}"
    )
    figures = {"version": availability.version(), "device": device, "options_raced_on_a_gpu": raced}
    yield Entry("onnxruntime", Status.MEASURED, message, figures)


@functools.cache
def _kernel_problem(mode: Mode) -> str | None:
    if mode is Mode.PRETEND:
        return "the kernel library has a CUDA runtime of its own, which cannot pretend"
    try:
        kernel_library(cpu_only=mode is Mode.REHEARSAL)
        availability.usable_kernel(mode.device, may_build=False)
    except CtpadError as error:
        return f"the kernel cannot be used: {error}"
    return None


def check_model(mode: Mode, case: Case) -> Iterator[Entry]:
    yield judged(case.name, case, onnx.load_from_string(case.models["crop"]), mode)


def check_layer(mode: Mode, case: Case) -> Iterator[Entry]:
    for strategy in GPU_STRATEGIES:
        name = f"{case.name}, {strategy}"
        if strategy == "kernel" and (problem := _kernel_problem(mode)):
            yield Entry(name, Status.NOT_CHECKED, problem)
        else:
            model = fix(onnx.load_from_string(case.models["crop"]), strategy=strategy, verify=False)
            yield judged(name, case, model, mode)


def _counts_by_data(model: onnx.ModelProto) -> bool:
    counts = (loop.outer.sizes.scalar(loop.trip_count) for loop in loops_in(graph_of(model)) if loop.trip_count)
    return any(count is None or not count.is_from_shapes for count in counts)


def judged(name: str, case: Case, model: onnx.ModelProto, mode: Mode) -> Entry:
    """Run the case's calls through `Runner`, and judge their values, their shapes and the nodes' placement."""
    options = case.options if mode.device == "cuda" else {}
    try:
        runner = Runner(model, mode.device, options=options)
    except CtpadError as refusal:
        if SPOILS_LATER_RUNS not in str(refusal):
            raise
        return Entry(name, Status.PASSED, f"refused, as this release needs: {refusal}")
    if mode is Mode.PRETEND and _counts_by_data(model):
        return Entry(name, Status.NOT_CHECKED, "pretend libraries would give its loop any number of iterations")
    results = [list(runner.run(feed).values()) for feed, _ in case.calls]
    errors = [
        case.error(actual, expected, mode is Mode.PRETEND)
        for outputs, (_, wanted) in zip(results, case.calls, strict=True)
        for actual, expected in zip(outputs, wanted, strict=True)
    ]
    error = float(np.max(errors))
    faults = _placement_faults(case, OnnxModel(model), mode, results[0][0])
    if is_on(options, CUDA_GRAPH) and runner._model.graph_problem:
        if not release_faults(graph_of(model), availability.release()):
            faults.append(f"no CUDA graph was used: {runner._model.graph_problem}")
    elif is_on(options, CUDA_GRAPH) and mode is Mode.GPU and not _equals_plain_runs(case, model, results):
        faults.append("the replays differ from runs without CUDA graphs")
    if mode is Mode.PRETEND:
        if error and not case.all_on_gpu:
            return Entry(
                name, Status.NOT_CHECKED, "its shape depends on values, which pretend libraries do not compute"
            )
        faults += ["an output has the wrong shape"] if error else []
        message = "; ".join(faults) or "the shapes and the placement are right"
        return Entry(name, Status.FAILED if faults else Status.PASSED, message, is_minor=case.kind == "layer")
    message = f"relative error {error:.2g} against TensorFlow"
    figures = {"error": error if math.isfinite(error) else None, "limit": case.limit, "options": options}
    if case.limit is not None and not error < case.limit:
        return Entry(name, Status.FAILED, "; ".join([f"{message}, over {case.limit:.2g}", *faults]), figures)
    status = Status.FAILED if faults else Status.MEASURED if case.limit is None else Status.PASSED
    return Entry(name, status, "; ".join(faults) or message, figures, is_minor=case.kind == "layer")


def _equals_plain_runs(case: Case, model: onnx.ModelProto, results: list[list[Array]]) -> bool:
    runner = Runner(model, "cuda")
    plain = (value for feed, _ in case.calls for value in runner.run(feed).values())
    replayed = (value for outputs in results for value in outputs)
    return all(relative_error(*pair) < 1e-3 for pair in zip(replayed, plain, strict=True))


def _placement_faults(case: Case, model: OnnxModel, mode: Mode, actual: Array) -> list[str]:
    feed = case.calls[0][0]
    nodes = sessions.real_placement(model, sessions.SessionSettings(mode.device), feed)
    wanted = availability.CUDA if mode.device == "cuda" else availability.CPU
    strays = [node.op for node in nodes if node.provider != wanted and node.op in _LAYER_OPS]
    strays += [node.op for node in nodes if case.all_on_gpu and node.op.startswith("Memcpy")]
    faults = [f"off the device: {', '.join(strays)}"] if strays else []
    if uses_kernel(model.proto):
        if all(node.op != KERNEL_OP for node in nodes):
            faults.append("the kernel did not run")
        elif case.layer:  # In a network, the other ops round differently on each provider.
            on_cpu = sessions.run(sessions.open_session(model, sessions.SessionSettings("cpu")), feed)[0]
            faults += [] if np.array_equal(actual, on_cpu) else ["the bits differ from the CPU kernel's"]
    return faults


def race(mode: Mode, case: Case, dtype: str, runs: int) -> Iterator[Entry]:
    """Time every strategy and target beside stock's float32 model. Each is first compared with the CPU provider."""
    ours, stock = (OnnxModel(with_seeded_weights(onnx.load_from_string(case.models[key]))) for key in ("crop", "stock"))
    x = random_array(case.race_shape if mode is Mode.GPU else [1, *case.race_shape[1:]])
    expected = {}
    if mode is not Mode.PRETEND:  # The two models drew different weights.
        for key, model in (("ours", ours), ("stock", stock)):
            expected[key] = sessions.run(sessions.open_session(model, sessions.SessionSettings()), {"x": x[:1]})[0]
    if dtype == "float16":  # by the rules alone, since measuring at this size would take minutes
        editor = ModelEditor(ours)
        rewrite.compute_in_float16(editor.root, rewrite.Vetoes())
        editor.commit()

    def compare(candidate: candidates.Candidate, model: BoundModel) -> tuple[bool, float | None]:
        if mode is Mode.PRETEND:
            return True, None
        wanted = expected["stock" if candidate.variant == "stock" else "ours"]
        runs = (actual for _ in range(3) for actual in model.run({"x": x}).values())  # Later ones reuse the plan.
        error = float(np.max([relative_error(actual[:1], wanted) for actual in runs]))
        return error < _RACE_LIMIT, error if math.isfinite(error) else None

    variants = {
        "stock": candidates.Rewrite(stock),
        **candidates.rewrites(ours, fix_request(ours.proto), [item for item in TARGETS.values() if item is not CPU]),
    }
    if _kernel_problem(mode):
        del variants["kernel"]
    serving = sessions.SessionSettings(mode.device, reproducible=False, tf32=True)
    first, *later = candidates.candidate_groups(variants, mode.device, {}, {})
    # A layer on the CPU is slow under any option, and would use up the time of the others.
    slow = {item.variant for item in first if unsafe_layers(item.model.proto)}
    heats = [first, *([item for item in heat if item.variant not in slow] for heat in later)]
    twins = {name: rewrite.same_as for name, rewrite in variants.items() if rewrite.same_as}
    name = f"race of {case.name} in {dtype}"
    results: list[Result] = []
    for results in Race(serving, {"x": x}, compare, runs, timing_seconds=5).run(heats, _RACE_SECONDS):
        yield _race_entry(name, list(x.shape), results, twins, mode, is_partial=True)
    yield _race_entry(name, list(x.shape), results, twins, mode, is_partial=False)


def _race_entry(
    name: str, shape: list[int], results: list[Result], twins: dict[str, str], mode: Mode, is_partial: bool
) -> Entry:
    """Under no options, each of our variants must run and agree. An option may fail by the provider's fault."""
    first = [] if mode is Mode.PRETEND else [result.label for result in leaders(results)]
    wrong = [item.label for item in results if item.variant != "stock" and not item.options and not item.agrees]
    outcome = f"the winner is {first[0]}" if len(first) == 1 else f"there is no winner among {'; '.join(first)}"
    outcome = outcome if first else "nothing was timed"
    message = f"at {shape}, {outcome}. '{candidates.AS_IT_IS}' is our conversion, with crop"
    if wrong:
        message = f"these fail or differ from the CPU: {', '.join(wrong)}"
    stock = results[0].timing_ms
    table = [["variant", "options", "median", "middle half", "ratio to stock", "note"]]
    for result in results:
        timing = result.timing_ms
        times = ["-"] * 3
        if timing and mode is not Mode.PRETEND:
            ratio = f"{timing.median / stock.median:.2f}" if stock else "-"
            times = [f"{timing.median:.3f} ms", f"{timing.low:.3f} to {timing.high:.3f}", ratio]
        if not (result.skipped and result.options):  # The JSON says why an option did not run.
            note = result.skipped or ("" if result.agrees else "DIFFERS")
            table.append([result.variant, describe_options(result.options), *times, note])
    table += [[twin, "", *"---", f"the same graph as '{first_name}'"] for twin, first_name in twins.items()]
    candidates_as_data = [asdict(replace(item, timing_ms=None) if mode is Mode.PRETEND else item) for item in results]
    figures = {"shape": shape, "winner": first[0] if len(first) == 1 else None, "leaders": first, "same_as": twins}
    status = Status.FAILED if wrong else Status.PASSED
    return Entry(name, status, message, figures | {"candidates": candidates_as_data}, table, is_partial=is_partial)
