"""The GPU validation through PyTorch: the emitted layers on its cuDNN, and our kernel through its C entry point.

It needs neither onnx nor onnxruntime. On the device "cpu" it is a rehearsal, and says nothing about a GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch

from lab.cases.kernel_calls import DECODER_LAYERS, Problem, call, decoder_layer, packed_on_cuda, run_on_cpu
from lab.cases.layer_space import Array, relative_error
from lab.gpu.gpu_cases import Case
from lab.tables import print_table
from tf2onnx_ctpad.runtime.timing import interleaved

_F = torch.nn.functional
_LAUNCHES = 10  # for each timed wait, so that the wait itself does not count


def configure() -> None:
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True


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


def _value_faults(actual: Array, expected: Array, limit: float) -> list[str]:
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

    def run() -> Any:
        call(library, entry, struct, pointers, last)
        return tensors[-1]

    return run


def _kernel_faults(library: Path, problem: Problem, expected: Array, limit: float, device: str) -> list[str]:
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


def race_cudnn(library: Path, device: str, runs: int) -> list[str]:
    """Print the kernel's time beside cuDNN with a crop. These layers are large enough to reach every tile shape."""
    rows, ratios, found = [], [], []
    for name in DECODER_LAYERS:
        for batch in (1, 16) if device == "cuda" else (1,):
            problem = decoder_layer(name, batch)
            theirs = cudnn_call(problem, device)
            faults = _kernel_faults(library, problem, theirs().cpu().numpy(), 1e-4, device)
            found += [f"{name}, batch {batch}: {fault}" for fault in faults]
            ours = _kernel_call(library, problem, device, packs_once=True)
            calls = {"theirs": _waited(theirs, device), "ours": _waited(ours, device)}
            times = {key: timing.median / _LAUNCHES for key, timing in interleaved(calls, runs, warm_up=1).items()}
            ratios.append(times["ours"] / times["theirs"])
            rows.append([name, batch, f"{times['theirs']:.3f} ms", f"{ratios[-1]:.2f}"])
    rival = "PyTorch's cuDNN" if device == "cuda" else "PyTorch's CPU kernel"
    print_table(
        ["layer", "batch", f"{rival} and a crop", "our kernel, ratio"],
        [*rows, ["geometric mean", "", "", f"{geometric_mean(ratios):.2f}"]],
    )
    return found


def cudnn_call(problem: Problem, device: str) -> Callable[[], Any]:
    x, weights, bias = (_tensor(array, device) for array in (problem.x, problem.w, problem.bias))
    attributes = {"pads": [*problem.begins] * 2, "group": 1, "strides": problem.strides, "dilations": problem.dilations}
    window = (..., *map(slice, problem.out))
    return lambda: _convolve("ConvTranspose", x, weights, bias, attributes)[window].contiguous()


def _waited(launch: Callable[[], Any], device: str) -> Callable[[], None]:
    def run() -> None:
        for _ in range(_LAUNCHES):
            launch()
        if device == "cuda":
            torch.cuda.synchronize()

    return run
