"""Sessions for the user's own use: choosing their provider and settings, and warning of what will go wrong."""

from __future__ import annotations

from collections import defaultdict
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
from tf2onnx_ctpad.conv_transpose.windows import wrong_side_layers
from tf2onnx_ctpad.errors import CtpadError, LayerError, require, require_choice, warn, warn_no_effect
from tf2onnx_ctpad.float16.emulation import has_float16_convolution
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.editor import ModelEditor, graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.producers import fix_command
from tf2onnx_ctpad.ir.storage import ModelLike, load
from tf2onnx_ctpad.kernel.library import found_library
from tf2onnx_ctpad.passes.job import Goal, Lowering
from tf2onnx_ctpad.passes.lower import faults
from tf2onnx_ctpad.passes.lower.centring import centre_normalisations
from tf2onnx_ctpad.passes.serving_record import recorded
from tf2onnx_ctpad.runtime import availability
from tf2onnx_ctpad.runtime.availability import CPU, CUDA
from tf2onnx_ctpad.runtime.option_problems import faults_when_served, option_problems
from tf2onnx_ctpad.runtime.sessions import SessionSettings, open_session, repaired, served_options
from tf2onnx_ctpad.targets import CPU as CPU_TARGET
from tf2onnx_ctpad.targets import CUDA as CUDA_TARGET
from tf2onnx_ctpad.targets import Feature


def session(
    model: ModelLike,
    provider: str = "auto",
    reproducible: bool = True,
    *,
    tf32: bool = False,
    options: GivenOptions = None,
    threads: int | None = None,
) -> Any:
    """Return an `onnxruntime.InferenceSession` that never falls back to the CPU silently.

    `provider` is "cuda", "cpu", or "auto" for CUDA when it works. `reproducible` sets the options that steady the
    output from run to run; docs/gpu.md says what that promises. `options` are those of the CUDA provider, or session
    entries where the name has a dot. They override those that the model records. `threads` is how many the CPU
    provider uses. A model with our op gets the kernel library.
    """
    loaded = load(model)
    with blaming_damage(loaded.proto):
        loaded, settings = ready_to_serve(loaded, provider, reproducible, tf32, options, threads)
        if settings.provider == "cuda" and is_on(settings.options, CUDA_GRAPH):
            warn(
                f"with {CUDA_GRAPH}=1, every run must use the first run's buffers and sizes. Runner takes care of that"
            )
        # A CUDA graph that the model records is for Runner alone.
        return open_session(loaded, replace(settings, captures=CUDA_GRAPH in settings.options, fills_state=False))


def ready_to_serve(
    loaded: OnnxModel, provider: str, reproducible: bool, tf32: bool, options: GivenOptions, threads: int | None
) -> tuple[OnnxModel, SessionSettings]:
    """Choose the settings, and replace in memory the nodes that the provider would get wrong under them."""
    target = recorded(loaded.proto).target
    is_for_the_cpu = provider == "auto" and not target.has(Feature.GPU)
    settings = choose_settings("cpu" if is_for_the_cpu else provider, reproducible, tf32, options)
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise CtpadError(f"threads must be a whole number from 1 up, not {threads!r}")
    settings = replace(settings, threads=threads)
    if shifted := wrong_side_layers(loaded.proto):
        warn(f"these layers may crop the other side from TensorFlow: {', '.join(shifted)}. Run: {fix_command(loaded)}")
    if settings.why_cpu and availability.gpu_name():
        warn(f"there is a GPU, but this session runs on the CPU: {settings.why_cpu}")
    if settings.provider == "cpu":
        warn_of_ignored_options(settings)
        if target.has(Feature.GPU_ONLY) and availability.release() <= availability.LAST_WITH_OLD_FAULTS:
            loaded = loaded.copy()
            editor = ModelEditor(loaded)
            centre_normalisations(editor.root, Lowering(Goal.FIX, target=CPU_TARGET, adds_centring=True))
            editor.commit()
        return repaired(loaded, faults.faults_under(Feature.ONNXRUNTIME)), settings
    if dropped := unsafe_layers(loaded.proto):
        warn(f"these layers are not safe on the GPU: {', '.join(dropped)}. Run: {fix_command(loaded)} --target cuda")
    served = served_options(loaded, settings.options)
    table = faults_when_served(CUDA_TARGET, served)
    if not (settings.tf32 or has_float16_convolution(loaded.proto)):  # TF32 will be off.
        table = [fault for fault in table if fault is not faults.TF32_FOURIER]
    loaded = repaired(loaded, table)
    root = graph_of(loaded)
    for scope, node, fault in faults.find_faults(root, table):
        raise LayerError(scope.name_of(node), f"{fault.message}. To fix it: {fault.remedy}")
    for problem in option_problems(root, served, bool(uses_kernel(loaded.proto) and found_library())):
        warn(problem.message)
    return loaded, settings


def warn_of_ignored_options(settings: SessionSettings) -> None:
    if settings.provider == "cpu" and (ignored := provider_options(settings.options)):
        warn_no_effect("--option", f"on the CPU, for these options of the CUDA provider: {describe(ignored)}")


def fault_warnings(loaded: OnnxModel, settings: SessionSettings) -> list[str]:
    """Return what will go wrong with this model on its target in a plain session, whichever provider is in use now."""
    root = graph_of(loaded)
    target, options = recorded(loaded.proto).target, served_options(loaded, settings.options)
    names = defaultdict(list)
    for scope, node, fault in faults.find_faults(root, faults_when_served(target, options)):
        names[fault.message].append(repr(scope.name_of(node)))
    messages = [
        f"{own[0]}{f' and {len(own) - 1} more' * (len(own) > 1)}: {message}. `tf2onnx-ctpad audit` gives the remedy"
        for message, own in names.items()
    ]
    has_library = bool(uses_kernel(loaded.proto) and found_library())
    return messages + [problem.message for problem in option_problems(root, options, has_library)]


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
