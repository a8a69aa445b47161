"""Opening and running onnxruntime sessions, which run where they were asked to or else fail."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tf2onnx_ctpad.common.options import (
    CUDA_GRAPH,
    FOLD_QUANTIZED_WEIGHTS,
    KEEP_INT8,
    SPOILS_LATER_RUNS,
    TF32,
    UNSIGNED_WEIGHTS,
    Options,
    describe,
    is_on,
    provider_options,
    refused_option,
    session_entries,
    spoils_later_runs,
    without,
)
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.conv_transpose.layer import require_known_version
from tf2onnx_ctpad.errors import CtpadError, require, summary, warn
from tf2onnx_ctpad.float16 import emulation
from tf2onnx_ctpad.ir import external, state
from tf2onnx_ctpad.ir.editor import ModelEditor, graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import Array, all_nodes, is_op
from tf2onnx_ctpad.passes.lower import faults, int8
from tf2onnx_ctpad.passes.serving_record import recorded
from tf2onnx_ctpad.runtime.availability import CPU, CUDA, LAST_WITH_OLD_FAULTS, release, usable_kernel
from tf2onnx_ctpad.runtime.runnable import PlacedNode

_EMBED_LIMIT = 1 << 30
_FIRST_WITH_RECORDED_OPTIONS = (1, 20)


@dataclass(frozen=True)
class SessionSettings:
    provider: str = "cpu"  # Either "cpu" or "cuda".
    reproducible: bool = True
    tf32: bool = False
    optimise: bool = True
    uses_library: bool = True  # Whether our op uses the kernel library. Otherwise it runs as `crop`.
    rounds_float16: bool = False  # Whether the CPU rounds each float16 value, as a GPU does.
    why_cpu: str | None = None  # Why the provider "auto" chose the CPU.
    options: Options = field(default_factory=dict)  # The user's options, which override ours and the model's.
    # A request for CUDA graphs is passed on only if this is set, since a plain run would replay stale data.
    captures: bool = False
    measures_sizes: bool = False  # If set, a Size runs as soon as it can, and its input's memory is given back.
    threads: int | None = None  # None leaves their number to onnxruntime.
    fills_state: bool = True  # Whether state that is a plain input gets its first value as a default.


def open_session(loaded: OnnxModel, settings: SessionSettings, options: Any = None) -> Any:
    ort = require("onnxruntime")
    options = options or ort.SessionOptions()
    options.log_severity_level = 4  # Every failure also raises.
    options.intra_op_num_threads = settings.threads or options.intra_op_num_threads
    options.use_deterministic_compute = settings.reproducible
    given = entries(loaded, settings)
    # Spinning after a run would steal time from the next session that is timed beside this one.
    for name, value in ({"session.force_spinning_stop": "1"} | given).items():
        options.add_session_config_entry(name, value)
    if not settings.optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if settings.measures_sizes:
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_cpu_mem_arena = False
    require_known_version(loaded.proto)
    if settings.uses_library and uses_kernel(loaded.proto):
        _register_kernel(options, settings.provider)
    providers = [(CUDA, cuda_options(loaded, settings)), CPU] if settings.provider == "cuda" else [CPU]
    if settings.provider == "cuda" and release() <= LAST_WITH_OLD_FAULTS:
        if spoils_later_runs(served_options(loaded, settings.options)):
            raise CtpadError(SPOILS_LATER_RUNS)
        loaded = repaired(loaded, [faults.UNNAMED_BIAS])  # It would crash the caller's process.
    if UNSIGNED_WEIGHTS in given:
        loaded = repaired(loaded, [faults.UNNAMED_ZERO_POINT])
    if settings.fills_state:
        loaded = state.with_defaults(loaded)
    further: dict[str, Any] = {"enable_fallback": 0}
    if settings.rounds_float16:
        loaded = OnnxModel(emulation.with_true_rounding(loaded.proto), loaded.path)
        further["disabled_optimizers"] = emulation.KEEP_IDENTITIES
    try:
        result = ort.InferenceSession(_serialised(loaded, options), options, providers=providers, **further)
    except Exception as error:
        raise refused_option(str(error)) or CtpadError(
            f"onnxruntime cannot load {loaded.path or 'the model'}: {summary(error)}"
        ) from error
    if settings.provider == "cuda" and CUDA not in result.get_providers():
        raise CtpadError("onnxruntime could not start its CUDA provider: check that CUDA and cuDNN are installed")
    result.disable_fallback()
    return result


def entries(loaded: OnnxModel, settings: SessionSettings) -> dict[str, str]:
    """Return the session's configuration entries that bear on its results or its placement."""
    ours = {}
    if settings.provider == "cpu" and has_fault(loaded, faults.SATURATING_INT8):
        mixes_signs = has_fault(loaded, replace(faults.SATURATING_INT8, applies=int8.mixes_signs))
        ours[UNSIGNED_WEIGHTS if mixes_signs else KEEP_INT8] = "1"
    if settings.provider == "cuda" and is_quantized(loaded):
        ours[FOLD_QUANTIZED_WEIGHTS] = "1"
    return ours | session_entries(settings.options)


def is_quantized(loaded: OnnxModel) -> bool:
    return any(is_op(node, "DequantizeLinear") for node in all_nodes(loaded.proto))


def cuda_options(loaded: OnnxModel, settings: SessionSettings) -> dict[str, str]:
    options = {"cudnn_conv_algo_search": "HEURISTIC" if settings.reproducible else "EXHAUSTIVE"}
    # Without TF32 the provider takes no tensor-core engine at all, not even for float16.
    is_wanted = settings.tf32 or emulation.has_float16_convolution(loaded.proto)
    tf32 = is_wanted and not has_fault(loaded, faults.TF32_FOURIER)
    if release() >= (1, 18):  # Older releases refuse the option.
        options[TF32] = str(int(tf32))
    elif not tf32:
        warn("this onnxruntime cannot turn TF32 off: set NVIDIA_TF32_OVERRIDE=0 in the environment")
    served = served_options(loaded, settings.options)
    return options | provider_options(served if settings.captures else without(served, CUDA_GRAPH))


def served_options(loaded: OnnxModel, given: Options) -> dict[str, str]:
    """Return the options that the model records, overridden by those that are `given`."""
    stored = recorded(loaded.proto).options
    if stored and release() < _FIRST_WITH_RECORDED_OPTIONS:
        warn(f"this onnxruntime is too old for the options that the model records, so {describe(stored)} is left out")
        stored = {}
    return {**stored, **given}


def wants_graphs(loaded: OnnxModel, settings: SessionSettings) -> bool:
    return settings.provider == "cuda" and is_on(served_options(loaded, settings.options), CUDA_GRAPH)


def has_fault(loaded: OnnxModel, fault: faults.Fault) -> bool:
    return any(faults.find_faults(graph_of(loaded), [fault]))


def repaired(loaded: OnnxModel, table: Sequence[faults.Fault]) -> OnnxModel:
    """Return the model without these faults, as far as they have a rewrite. `loaded` is left as it is."""
    if not any(faults.find_faults(graph_of(loaded), table)):
        return loaded
    editor = ModelEditor(loaded.copy())
    faults.repair(editor.root, table)
    while editor.commit():  # A node can have a second fault.
        faults.repair(editor.root, table)
    return editor.model


def _register_kernel(options: Any, provider: str) -> None:
    try:
        options.register_custom_ops_library(str(usable_kernel(provider)))
    except Exception as error:
        warn(f"the kernel library is not in use, so its layers run as `crop`, without its fixed bits: {summary(error)}")


def _serialised(loaded: OnnxModel, options: Any) -> bytes:
    files = loaded.data_files()
    if loaded.path and sum(file.stat().st_size for file in files) > _EMBED_LIMIT:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(loaded.path.parent)
        )
    elif loaded.path and files:
        folder = loaded.path.parent
        loaded = loaded.copy()
        external.embed(loaded.proto, folder)
    return loaded.proto.SerializeToString()


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Turn onnxruntime's errors, which share no base class, into ours."""
    try:
        yield
    except CtpadError:
        raise
    except Exception as error:
        raise CtpadError(f"onnxruntime cannot run it: {summary(error)}") from error


def run(opened: Any, feed: dict[str, Array]) -> list[Array]:
    with running():
        return list(opened.run(None, feed))


def real_placement(loaded: OnnxModel, settings: SessionSettings, feed: dict[str, Array]) -> list[PlacedNode]:
    """Return where each node ran, using the profiler, which every release has. Host/GPU copies are Memcpy nodes."""
    options = require("onnxruntime").SessionOptions()
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        profiled = open_session(loaded, settings, options)
        run(profiled, feed)
        events = json.loads(Path(profiled.end_profiling()).read_text(errors="replace"), strict=False)
    nodes = (
        PlacedNode(event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["args"]["provider"])
        for event in events
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time")
    )
    return list(dict.fromkeys(nodes))
