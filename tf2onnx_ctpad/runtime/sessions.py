"""onnxruntime sessions that run where they were asked to, or fail."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import io
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tf2onnx_ctpad.common.constants import DOMAIN, KERNEL_OP, OP_VERSION, PROVIDERS
from tf2onnx_ctpad.conv_transpose.cuda_rules import unsafe_layers
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.conv_transpose.layer import require_known_version
from tf2onnx_ctpad.errors import CtpadError, require, require_choice, summary, warn, warn_no_effect
from tf2onnx_ctpad.graph import external
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.graph.nodes import Array, all_nodes, is_op
from tf2onnx_ctpad.graph.storage import ModelLike, OnnxFile, load
from tf2onnx_ctpad.kernel.facts import facts_of
from tf2onnx_ctpad.kernel.library import found_library, kernel_library
from tf2onnx_ctpad.passes import cuda_faults
from tf2onnx_ctpad.passes.fourier_layers import fourier_layers
from tf2onnx_ctpad.runtime import float16
from tf2onnx_ctpad.runtime.option_problems import option_problems
from tf2onnx_ctpad.runtime.options import (
    CUDA_GRAPH,
    FOLD_QUANTIZED_WEIGHTS,
    KEEP_INT8,
    TF32,
    GivenOptions,
    Options,
    as_options,
    describe,
    is_on,
    provider_options,
    refused_option,
    session_entries,
    without,
)
from tf2onnx_ctpad.runtime.runnable import PlacedNode

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_EMBED_LIMIT = 1 << 30
_LAST_TO_CRASH_WITHOUT_BIAS = (1, 31)  # 1.23 and 1.26 are known to, and 1.32 is known not to
_INSTALL_CUDA = 'pip install "onnxruntime-gpu[cuda,cudnn]"'  # cmd.exe does not know single quotes


@dataclass(frozen=True)
class SessionSettings:
    provider: str = "cpu"  # "cpu" or "cuda"
    reproducible: bool = True
    tf32: bool = False
    optimise: bool = True
    uses_library: bool = True  # for a model with our op, which otherwise runs as `crop`
    rounds_float16: bool = False  # on the CPU, as a GPU does
    why_cpu: str | None = None  # if "auto" was asked for
    options: Options = field(default_factory=dict)  # the user's own, which override ours
    captures: bool = (
        False  # Only then is a request for CUDA graphs passed on, since a plain run would replay stale data.
    )


def session(
    model: ModelLike,
    provider: str = "auto",
    reproducible: bool = True,
    *,
    tf32: bool = False,
    options: GivenOptions = None,
) -> Any:
    """Return an `onnxruntime.InferenceSession` that never falls back to the CPU silently.

    `provider` is "cuda", "cpu", or "auto" for CUDA when it works. `reproducible` sets the options that steady the
    output from run to run; docs/gpu.md says what that promises. `options` are those of the CUDA provider, or session
    entries where the name has a dot. A model with our op gets the kernel library.
    """
    loaded = load(model)
    settings = serving_settings(loaded, provider, reproducible, tf32, options)
    if settings.provider == "cuda" and is_on(settings.options, CUDA_GRAPH):
        warn(f"with {CUDA_GRAPH}=1, every run must use the first run's buffers and sizes. Runner takes care of that")
    return open_session(loaded, replace(settings, captures=True))


def serving_settings(
    loaded: OnnxFile, provider: str, reproducible: bool, tf32: bool, options: GivenOptions
) -> SessionSettings:
    """Return the settings for a session of the user's own, and warn of what may surprise them in it."""
    settings = choose_settings(provider, reproducible, tf32, options)
    if settings.why_cpu and gpu_name():
        warn(f"there is a GPU, but this session runs on the CPU: {settings.why_cpu}")
    if settings.provider == "cpu":
        warn_of_idle_options(settings)
        return settings
    if dropped := unsafe_layers(loaded.model):
        warn(f"these layers are not safe on the GPU: {', '.join(dropped)}. Run: tf2onnx-ctpad fix")
    for message in cuda_warnings(loaded, settings):
        warn(message)
    return settings


def warn_of_idle_options(settings: SessionSettings) -> None:
    if settings.provider == "cpu" and (idle := provider_options(settings.options)):
        warn_no_effect("--option", f"on the CPU, for these options of the CUDA provider: {describe(idle)}")


def cuda_warnings(loaded: OnnxFile, settings: SessionSettings) -> list[str]:
    """Return what will go wrong with this model on CUDA under these settings, whichever provider is in use now."""
    root = ModelEditor(loaded.model, loaded.read_external).root
    faults = dict.fromkeys((scope.name_of(node), fault.message) for scope, node, fault in cuda_faults.find_faults(root))
    messages = [f"{name!r}: {message}. `tf2onnx-ctpad audit` gives the remedy" for name, message in faults]
    messages += [
        problem.message
        for problem in option_problems(root, settings.options, bool(uses_kernel(loaded.model) and found_library()))
    ]
    if settings.tf32 and TF32 not in settings.options and fourier_layers(root):
        messages.append(f"TF32 stays off, since this model computes a Fourier transform. {TF32}=1 would force it")
    return messages


def choose_settings(
    provider: str, reproducible: bool = True, tf32: bool = False, options: GivenOptions = None
) -> SessionSettings:
    provider = {CUDA: "cuda", CPU: "cpu"}.get(provider, provider)
    require_choice("provider", provider, PROVIDERS)
    require("onnxruntime")
    problem = None if provider == "cpu" else cuda_problem()
    if provider == "cuda" and problem:
        raise CtpadError(f"CUDA is not usable here: {problem}")
    chosen = "cpu" if provider == "cpu" or problem else "cuda"
    spelled = as_options(options)
    tf32 = is_on(spelled, TF32) if TF32 in spelled else tf32
    return SessionSettings(chosen, reproducible, tf32, why_cpu=problem, options=spelled)


@functools.cache
def cuda_problem() -> str | None:
    """Why CUDA cannot be used, or None. A session that merely opens proves nothing, so this computes something."""
    ort = require("onnxruntime")
    if CUDA not in ort.get_available_providers():
        return f"this onnxruntime has no CUDA provider. Run: pip uninstall onnxruntime && {_INSTALL_CUDA}"
    if gpu_name() is None:
        return "no NVIDIA driver or GPU was found"
    with _standard_error_captured() as log:  # only the log says which library could not be loaded
        try:
            if hasattr(ort, "preload_dlls") and importlib.util.find_spec("nvidia"):  # CUDA libraries installed by pip
                with contextlib.redirect_stdout(io.StringIO()):
                    ort.preload_dlls()
            computes = _squares_three("ConvTranspose")
        except Exception as error:  # onnxruntime's errors share no other base class
            log.seek(0)
            text = f"{summary(error)} {log_text(log.read())}"
            if "no kernel image is available" in text:
                return f"onnxruntime {version()} has no code for this GPU. Try another release of onnxruntime-gpu"
            if missing := re.search(r"\S+: cannot open shared object file|[\w.]+\.dll\W+which is missing", text):
                return f"{missing[0]}. Run: {_INSTALL_CUDA}"
            return summary(Exception(text))
    return None if computes else "the CUDA provider loads, but does not compute"


def _squares_three(op_type: str, domain: str = "", options: Any = None) -> bool:
    """Return whether the smallest transposed convolution, and a Relu behind it, come out right on CUDA.

    cuDNN runs on nearly any GPU. The Relu is one of onnxruntime's own kernels, which are built for only some.
    """
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, 1, 1]) for name in "xy")
    three = np.full((1, 1, 1, 1), 3, np.float32)
    nodes = [helper.make_node(op_type, ["x", "w"], ["nine"], domain=domain), helper.make_node("Relu", ["nine"], ["y"])]
    nine = helper.make_tensor_value_info("nine", TensorProto.FLOAT, [1, 1, 1, 1])
    graph = helper.make_graph(nodes, "probe", [x], [y], [numpy_helper.from_array(three, "w")], value_info=[nine])
    opsets = [helper.make_opsetid("", 15), *([helper.make_opsetid(DOMAIN, OP_VERSION)] if domain else [])]
    probe = OnnxFile(helper.make_model(graph, opset_imports=opsets, ir_version=8))
    opened = open_session(probe, SessionSettings("cuda", uses_library=False), options)
    return bool(opened.run(None, {"x": three})[0].item() == 9)


def log_text(log: bytes) -> str:
    """Return onnxruntime's log as text. On Windows its lines are UTF-16, among the plain bytes of other libraries."""
    return log.replace(b"\0", b"").decode(errors="replace")


@contextlib.contextmanager
def _standard_error_captured() -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as log, os.fdopen(os.dup(2), "wb") as earlier:
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(earlier.fileno(), 2)


def gpu_name() -> str | None:
    """Asked of the driver, so that it is the device that CUDA_VISIBLE_DEVICES selects."""
    for library in ("libcuda.so.1", "nvcuda.dll"):
        with contextlib.suppress(OSError, AttributeError):
            driver = ctypes.CDLL(library)
            device = ctypes.c_int()
            name = ctypes.create_string_buffer(256)
            if not (
                driver.cuInit(0)
                or driver.cuDeviceGet(ctypes.byref(device), 0)
                or driver.cuDeviceGetName(name, 256, device)
            ):
                return name.value.decode(errors="replace") or None
    return None


def version() -> str:
    return str(require("onnxruntime").__version__)


def release() -> tuple[int, ...]:
    return tuple(map(int, version().split(".")[:2]))


def open_session(loaded: OnnxFile, settings: SessionSettings, options: Any = None) -> Any:
    ort = require("onnxruntime")
    options = options or ort.SessionOptions()
    options.log_severity_level = 4  # every failure also raises
    options.use_deterministic_compute = settings.reproducible
    # Spinning after a run would steal time from the next session that is timed beside this one.
    for name, value in ({"session.force_spinning_stop": "1"} | entries(loaded, settings)).items():
        options.add_session_config_entry(name, value)
    if not settings.optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    require_known_version(loaded.model)
    if settings.uses_library and uses_kernel(loaded.model):
        _register_kernel(options, settings.provider)
    providers = [(CUDA, cuda_options(loaded, settings)), CPU] if settings.provider == "cuda" else [CPU]
    if settings.provider == "cuda" and release() <= _LAST_TO_CRASH_WITHOUT_BIAS:
        loaded = _with_named_biases(loaded)
    further: dict[str, Any] = {"enable_fallback": 0}
    if settings.rounds_float16:
        loaded = OnnxFile(float16.with_true_rounding(loaded.model), loaded.path)
        further["disabled_optimizers"] = float16.KEEP_IDENTITIES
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


def entries(loaded: OnnxFile, settings: SessionSettings) -> dict[str, str]:
    """Return the session's configuration entries that bear on its results or its placement."""
    ours = {KEEP_INT8: "1"}
    if settings.provider == "cuda" and is_quantized(loaded):
        ours[FOLD_QUANTIZED_WEIGHTS] = "1"
    return ours | session_entries(settings.options)


def is_quantized(loaded: OnnxFile) -> bool:
    return any(is_op(node, "DequantizeLinear") for node in all_nodes(loaded.model))


def cuda_options(loaded: OnnxFile, settings: SessionSettings) -> dict[str, str]:
    options = {"cudnn_conv_algo_search": "HEURISTIC" if settings.reproducible else "EXHAUSTIVE"}
    # Without TF32 the provider takes no tensor-core engine at all, not even for float16.
    is_wanted = settings.tf32 or float16.has_float16_convolution(loaded.model)
    tf32 = is_wanted and not fourier_layers(ModelEditor(loaded.model, loaded.read_external).root)
    if release() >= (1, 18):  # older releases refuse the option
        options[TF32] = str(int(tf32))
    elif not tf32:
        warn("this onnxruntime cannot turn TF32 off: set NVIDIA_TF32_OVERRIDE=0 in the environment")
    return options | provider_options(settings.options if settings.captures else without(settings.options, CUDA_GRAPH))


def _with_named_biases(loaded: OnnxFile) -> OnnxFile:
    """Return the model in a form that does not crash the provider, and with it the caller's process."""
    if not any(cuda_faults.find_faults(ModelEditor(loaded.model).root, [cuda_faults.UNNAMED_BIAS])):
        return loaded
    editor = ModelEditor(loaded.copy().model)
    cuda_faults.repair(editor.root, [cuda_faults.UNNAMED_BIAS])
    editor.commit()
    return OnnxFile(editor.model, loaded.path)


def usable_kernel(provider: str, may_build: bool = True) -> Path:
    """The library that computes our op on `provider`. `CtpadError` says why there is none."""
    library = found_library()
    if may_build and (library is None or (provider == "cuda" and not facts_of(library).has_cuda)):
        library = kernel_library(cpu_only=provider == "cpu")
    if library is None:
        raise CtpadError("there is no kernel library. Run: tf2onnx-ctpad build-kernel")
    if provider == "cuda" and (problem := _cuda_half_problem(library)):
        raise CtpadError(problem)
    return library


@functools.cache
def _cuda_half_problem(library: Path) -> str | None:
    """A driver that is too old for the library, or a GPU that it has no code for, shows only at a launch."""
    if not facts_of(library).has_cuda:
        return "the library was built without nvcc"
    try:
        options = require("onnxruntime").SessionOptions()
        options.register_custom_ops_library(str(library))
        computes = _squares_three(KERNEL_OP, DOMAIN, options)
    except Exception as error:
        return f"its CUDA half does not run here: {summary(error)}"
    return None if computes else "its CUDA half gives a wrong result here"


def _register_kernel(options: Any, provider: str) -> None:
    try:
        options.register_custom_ops_library(str(usable_kernel(provider)))
    except Exception as error:
        warn(f"the kernel library is not in use, so its layers run as `crop`, without its fixed bits: {summary(error)}")


def _serialised(loaded: OnnxFile, options: Any) -> bytes:
    files = loaded.data_files()
    if loaded.path and sum(file.stat().st_size for file in files) > _EMBED_LIMIT:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(loaded.path.parent)
        )
    elif loaded.path and files:
        folder = loaded.path.parent
        loaded = loaded.copy()
        external.embed(loaded.model, folder)
    return loaded.model.SerializeToString()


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


def real_placement(loaded: OnnxFile, settings: SessionSettings, feed: dict[str, Array]) -> list[PlacedNode]:
    """Where each node ran, from the profiler, which every release has. Host/GPU copies appear as Memcpy nodes."""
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
