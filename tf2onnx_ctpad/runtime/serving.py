"""Sessions for the user's own use: choosing their provider and settings, and warning of what will go wrong."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tf2onnx_ctpad.common.constants import PROVIDERS
from tf2onnx_ctpad.common.options import (
    CUDA_GRAPH,
    TF32,
    GivenOptions,
    as_options,
    describe,
    is_on,
    provider_options,
)
from tf2onnx_ctpad.conv_transpose.cuda_rules import unsafe_layers
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.errors import CtpadError, require, require_choice, warn, warn_no_effect
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.graph.nodes import is_op
from tf2onnx_ctpad.graph.storage import ModelLike, OnnxFile, load
from tf2onnx_ctpad.kernel.library import found_library
from tf2onnx_ctpad.passes import cuda_faults
from tf2onnx_ctpad.passes.fourier_layers import fourier_layers
from tf2onnx_ctpad.passes.offsets import centring_axes
from tf2onnx_ctpad.passes.serving_record import recorded
from tf2onnx_ctpad.passes.targets import Feature
from tf2onnx_ctpad.runtime import availability
from tf2onnx_ctpad.runtime.availability import CPU, CUDA
from tf2onnx_ctpad.runtime.option_problems import option_problems
from tf2onnx_ctpad.runtime.sessions import SessionSettings, open_session, served_options

_LAST_WITH_ONE_PASS_VARIANCE = (1, 26)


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
    entries where the name has a dot. They override those that the model records. A model with our op gets the kernel
    library.
    """
    loaded = load(model)
    settings = serving_settings(loaded, provider, reproducible, tf32, options)
    if settings.provider == "cuda" and is_on(settings.options, CUDA_GRAPH):
        warn(f"with {CUDA_GRAPH}=1, every run must use the first run's buffers and sizes. Runner takes care of that")
    # A CUDA graph that the model records is for Runner alone.
    return open_session(loaded, replace(settings, captures=CUDA_GRAPH in settings.options, fills_state=False))


def serving_settings(
    loaded: OnnxFile, provider: str, reproducible: bool, tf32: bool, options: GivenOptions
) -> SessionSettings:
    settings = choose_settings(provider, reproducible, tf32, options)
    if settings.why_cpu and availability.gpu_name():
        warn(f"there is a GPU, but this session runs on the CPU: {settings.why_cpu}")
    if settings.provider == "cpu":
        warn_of_ignored_options(settings)
        if _needs_accurate_normalisation(loaded) and availability.release() <= _LAST_WITH_ONE_PASS_VARIANCE:
            warn("this file is written for the GPU. On this CPU provider, its layer normalisation can lose accuracy")
        return settings
    if dropped := unsafe_layers(loaded.model):
        warn(f"these layers are not safe on the GPU: {', '.join(dropped)}. Run: tf2onnx-ctpad fix --target cuda")
    for message in cuda_warnings(loaded, settings):
        warn(message)
    return settings


def _needs_accurate_normalisation(loaded: OnnxFile) -> bool:
    if Feature.GPU_ONLY not in recorded(loaded.model).target.features:
        return False
    nodes = ModelEditor(loaded.model).root.walk()
    return any(is_op(node, "LayerNormalization") or centring_axes(scope, node) for scope, node in nodes)


def warn_of_ignored_options(settings: SessionSettings) -> None:
    if settings.provider == "cpu" and (ignored := provider_options(settings.options)):
        warn_no_effect("--option", f"on the CPU, for these options of the CUDA provider: {describe(ignored)}")


def cuda_warnings(loaded: OnnxFile, settings: SessionSettings) -> list[str]:
    """Return what will go wrong with this model on CUDA under these settings, whichever provider is in use now."""
    root = ModelEditor(loaded.model, loaded.read_external).root
    faults = dict.fromkeys((scope.name_of(node), fault.message) for scope, node, fault in cuda_faults.find_faults(root))
    messages = [f"{name!r}: {message}. `tf2onnx-ctpad audit` gives the remedy" for name, message in faults]
    options = served_options(loaded, settings.options)
    has_library = bool(uses_kernel(loaded.model) and found_library())
    messages += [problem.message for problem in option_problems(root, options, has_library)]
    if settings.tf32 and TF32 not in settings.options and fourier_layers(root):
        messages.append(f"TF32 stays off, since this model computes a Fourier transform. {TF32}=1 would force it")
    return messages


def choose_settings(
    provider: str, reproducible: bool = True, tf32: bool = False, options: GivenOptions = None
) -> SessionSettings:
    provider = {CUDA: "cuda", CPU: "cpu"}.get(provider, provider)
    require_choice("provider", provider, PROVIDERS)
    require("onnxruntime")
    problem = None if provider == "cpu" else availability.cuda_problem()
    if provider == "cuda" and problem:
        raise CtpadError(f"CUDA is not usable here: {problem}")
    chosen = "cpu" if provider == "cpu" or problem else "cuda"
    spelled = as_options(options)
    tf32 = is_on(spelled, TF32) if TF32 in spelled else tf32
    return SessionSettings(chosen, reproducible, tf32, why_cpu=problem, options=spelled)
