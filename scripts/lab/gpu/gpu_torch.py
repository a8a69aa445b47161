"""The GPU validation through PyTorch: the emitted layers on its cuDNN, and our kernel through its C entry point.

It needs neither onnx nor onnxruntime. On the device "cpu" it is a rehearsal, and says nothing about a GPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch

from lab.cases.kernel_calls import DECODER_LAYERS, Problem, bound_call, decoder_layer, packed_on_cuda, run_on_cpu
from lab.cases.layer_space import Array, relative_error
from lab.gpu.gpu_cases import Case
from lab.gpu.gpu_report import Entry, Mode, Status
from lab.gpu.supervisor import Unavailable
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.kernel import toolchain
from tf2onnx_ctpad.kernel.library import kernel_library
from tf2onnx_ctpad.runtime.timing import interleaved

_F = torch.nn.functional
_LAUNCHES = 10  # for each timed wait, so that the wait itself does not count
# How cuDNN is run: the type, whether TF32 is allowed, and whether the channels come last.
_RIVALS = {
    "float32": ("float32", False, False),
    "TF32": ("float32", True, False),
    "TF32, channels last": ("float32", True, True),
    "float16": ("float16", True, False),
    "float16, channels last": ("float16", True, True),
}


def start(mode: Mode) -> None:
    if mode is Mode.PRETEND or (mode is Mode.GPU and not torch.cuda.is_available()):
        raise Unavailable("PyTorch finds no GPU")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True


def describe(mode: Mode) -> Iterator[Entry]:
    device = (
        f"{torch.cuda.get_device_name()} with cuDNN {torch.backends.cudnn.version()}" if mode is Mode.GPU else "the CPU"
    )
    message = f"release {torch.__version__} on {device}. It says nothing of onnxruntime's placement"
    yield Entry("PyTorch", Status.MEASURED, message, {"version": str(torch.__version__), "device": device})


@functools.cache
def _library(mode: Mode) -> Path:
    """A missing compiler leaves the kernel unchecked, but a build that fails is a failure."""
    try:
        tools = toolchain.find_toolchain(cpu_only=mode is Mode.REHEARSAL)
    except CtpadError as error:
        raise Unavailable(f"the kernel cannot be built: {error}") from error
    if mode is Mode.GPU and tools.nvcc is None:
        raise Unavailable("the kernel cannot be built: nvcc was not found")
    return kernel_library(cpu_only=mode is Mode.REHEARSAL)


def check_layer(mode: Mode, case: Case) -> Iterator[Entry]:
    def entry(strategy: str, faults: list[str]) -> Entry:
        status = Status.FAILED if faults else Status.PASSED
        return Entry(f"PyTorch, {case.name}, {strategy}", status, "; ".join(faults), is_minor=True)

    for strategy in case.steps:
        yield entry(strategy, emitted_faults(case, strategy, mode.device))
    if case.layer:
        yield entry("kernel", kernel_faults(case, _library(mode), mode.device))


def _tensor(array: Array | None, device: str) -> Any:
    return None if array is None else torch.from_numpy(np.ascontiguousarray(array)).to(device)


def _convolve(op: str, x: Any, weights: Any, bias: Any, attributes: dict[str, Any]) -> Any:
    rank, pads, groups = x.ndim - 2, attributes["pads"], attributes["group"]
    if x.device.type == "cpu":  # whose half-precision convolutions are incomplete
        x, weights, bias = (None if value is None else value.float() for value in (x, weights, bias))
    if op == "Conv":
        sides = [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]
        return getattr(_F, f"conv{rank}d")(_F.pad(x, sides), weights, bias, groups=groups)
    if pads[:rank] != pads[rank:]:
        raise ValueError(f"cuDNN cannot take the pads {pads}")
    settings = attributes["strides"], pads[:rank], attributes.get("output_padding", 0), groups, attributes["dilations"]
    return getattr(_F, f"conv_transpose{rank}d")(x, weights, bias, *settings)


def _apply(step: dict[str, Any], x: Any, operands: list[Array]) -> Any:
    op, attributes = step["op"], step["attributes"]
    if op in ("Conv", "ConvTranspose"):
        weights, bias = (_tensor(value, x.device) for value in [*operands, None][:2])
        return _convolve(op, x, weights, bias, attributes)
    lists = [value.tolist() for value in operands]
    if op == "Transpose":
        return x.permute(attributes["perm"])
    if op == "Slice":
        index = [slice(None)] * x.ndim
        for start, end, axis in zip(*(lists or [attributes[name] for name in ("starts", "ends", "axes")]), strict=True):
            index[axis] = slice(start, min(end, x.shape[axis]))
        return x[tuple(index)]
    if op == "Reshape":
        return x.reshape([size or x.shape[axis] for axis, size in enumerate(lists[0])])
    if op == "DepthToSpace":
        size = attributes["blocksize"]
        phase_major = attributes.get("mode") != "CRD"
        return _F.pixel_shuffle(
            x.unflatten(1, (size * size, -1)).transpose(1, 2).flatten(1, 2) if phase_major else x, size
        )
    for axis in sorted(lists[0] if lists else attributes["axes"], reverse=op == "Squeeze"):
        x = {"Squeeze": x.squeeze, "Unsqueeze": x.unsqueeze}[op](axis)
    return x


def emitted_faults(case: Case, strategy: str, device: str) -> list[str]:
    x = _tensor(case.arrays["x"], device)
    for step in case.steps[strategy]:
        x = _apply(step, x, [case.arrays[name] for name in step["operands"]])
    return _value_faults(x.cpu().numpy(), case.arrays["expected"], case.limit)


def _value_faults(actual: Array, expected: Array, limit: float | None) -> list[str]:
    assert limit is not None
    error = relative_error(actual, expected)
    return [] if error < limit else [f"relative error {error:.2g}, over {limit:.2g}"]


def _kernel_call(library: Path, problem: Problem, device: str, packs_once: bool = False) -> Callable[[], Any]:
    tensors = [_tensor(array, device) for array in (problem.x, problem.w, problem.bias)]
    tensors.append(tensors[0].new_full(problem.out_shape, 77))
    entry, last = (
        ("ctpad_cuda_run", torch.cuda.current_stream().cuda_stream) if device == "cuda" else ("ctpad_cpu_run", 0)
    )
    struct, pointers = problem.struct(), [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    if packs_once and device == "cuda":
        entry = "ctpad_cuda_run_packed"
        pointers[1] = packed_on_cuda(library, struct, tensors[1].data_ptr(), last)

    launch = bound_call(library, entry, struct, pointers, last)

    def run() -> Any:
        launch()
        return tensors[-1]

    return run


def _kernel_faults(library: Path, problem: Problem, expected: Array, limit: float | None, device: str) -> list[str]:
    actual = _kernel_call(library, problem, device)().cpu().numpy()
    same_bits = actual.tobytes() == run_on_cpu(library, problem).tobytes()
    faults = _value_faults(actual, expected, limit)
    return faults if same_bits else [*faults, "the bits differ from the CPU kernel's"]


def kernel_faults(case: Case, library: Path, device: str) -> list[str]:
    assert case.layer is not None
    layer = dict(case.layer)
    channel_axis = 1 if layer.pop("channels_first") else -1
    x, expected = (np.moveaxis(case.arrays[name], channel_axis, 1) for name in ("x", "expected"))
    return _kernel_faults(
        library, Problem(x, case.arrays["w"], case.arrays.get("bias"), **layer), expected, case.limit, device
    )


def race(mode: Mode, runs: int) -> Iterator[Entry]:
    """Time the kernel beside cuDNN with a crop. These layers are large enough to reach every tile shape."""
    library, device = _library(mode), mode.device
    rows: list[dict[str, Any]] = []
    found: list[str] = []
    for name in DECODER_LAYERS:
        for batch in (1, 16) if mode is Mode.GPU else (1,):
            problem = decoder_layer(name, batch)
            faults = _kernel_faults(library, problem, cudnn_call(problem, device)().cpu().numpy(), 1e-4, device)
            found += [f"{name}, batch {batch}: {fault}" for fault in faults]
            rows.append({"layer": name, "batch": batch, "ms": _times(library, problem, device, runs)})
        yield _race_entry(rows, found, mode, is_partial=True)
    yield _race_entry(rows, found, mode, is_partial=False)


def _times(library: Path, problem: Problem, device: str, runs: int) -> dict[str, float]:
    """Return the median milliseconds of each rival, and of our kernel in each type."""
    bias = None if problem.bias is None else problem.bias.astype(np.float16)
    half = replace(problem, x=problem.x.astype(np.float16), w=problem.w.astype(np.float16), bias=bias)
    typed = {"float32": problem, "float16": half}
    launches = {name: cudnn_call(typed[dtype], device, *flags) for name, (dtype, *flags) in _RIVALS.items()}
    launches |= {
        f"ours in {dtype}": _kernel_call(library, item, device, packs_once=True) for dtype, item in typed.items()
    }
    count = _LAUNCHES if device == "cuda" else 1
    timings = interleaved({name: _waited(launch, device, count) for name, launch in launches.items()}, runs, warm_up=1)
    return {name: timing.median / count for name, timing in timings.items()}


def _race_entry(rows: list[dict[str, Any]], faults: list[str], mode: Mode, is_partial: bool) -> Entry:
    ratios = [
        [row["ms"][f"ours in {dtype}"] / row["ms"][name] for name, (dtype, *_) in _RIVALS.items()] for row in rows
    ]
    table = [["layer", "batch", "float32 rival", *(f"ratio to {name}" for name in _RIVALS)]]
    for row, own in zip(rows, ratios, strict=True):
        table.append([row["layer"], str(row["batch"]), f"{row['ms']['float32']:.3f} ms", *(f"{r:.2f}" for r in own)])
    table.append(["geometric mean", "", "", *(f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))])
    rival = "PyTorch's cuDNN" if mode is Mode.GPU else "PyTorch's CPU kernel, which has no TF32 or float16,"
    message = "; ".join(faults) or f"our kernel's time, as a ratio to {rival} and a crop in the same type"
    status = Status.FAILED if faults else Status.PASSED
    return Entry("the kernel beside cuDNN", status, message, {"layers": list(rows)}, table, is_partial=is_partial)


def cudnn_call(problem: Problem, device: str, tf32: bool = False, channels_last: bool = False) -> Callable[[], Any]:
    """PyTorch has no channels-last format for one spatial axis."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    layout = formats.get(problem.x.ndim, torch.contiguous_format)
    x, weights = (_tensor(array, device).contiguous(memory_format=layout) for array in (problem.x, problem.w))
    bias = _tensor(problem.bias, device)
    attributes = {"pads": [*problem.begins] * 2, "group": 1, "strides": problem.strides, "dilations": problem.dilations}
    window = (..., *map(slice, problem.out))

    def run() -> Any:
        torch.backends.cudnn.allow_tf32 = tf32
        return _convolve("ConvTranspose", x, weights, bias, attributes)[window].contiguous(memory_format=layout)

    return run


def _waited(launch: Callable[[], Any], device: str, count: int) -> Callable[[], None]:
    def run() -> None:
        for _ in range(count):
            launch()
        if device == "cuda":
            torch.cuda.synchronize()

    return run
