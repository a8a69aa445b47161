"""Python code that serves a model on CUDA as `bench` timed it."""

from __future__ import annotations

from tf2onnx_ctpad.common.options import CUDA_GRAPH, is_on
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.state import state_of
from tf2onnx_ctpad.runtime import availability, sessions


def serving_snippet(path: str, model: OnnxModel, settings: sessions.SessionSettings) -> list[str]:
    """Return the lines of code. CUDA graphs and state go through Runner, since a plain session gets both wrong."""
    provider = sessions.cuda_options(model, settings)
    entries = sessions.entries(model, settings)
    graph = {CUDA_GRAPH: "1"} if is_on(settings.options, CUDA_GRAPH) else {}
    if graph or state_of(model.proto):
        return [
            "import tf2onnx_ctpad",
            f"options = {provider | entries | graph!r}",
            f"runner = tf2onnx_ctpad.Runner({path!r}, 'cuda', reproducible=False, options=options)",
        ]
    lines = ["import onnxruntime"]
    if availability.release() >= (1, 21):
        lines.append("onnxruntime.preload_dlls()")
    lines.append("options = onnxruntime.SessionOptions()")
    lines += [f"options.add_session_config_entry({name!r}, {value!r})" for name, value in entries.items()]
    if uses_kernel(model.proto):
        lines.insert(1, "import tf2onnx_ctpad")
        lines.append("options.register_custom_ops_library(str(tf2onnx_ctpad.kernel_library()))")
    return [
        *lines,
        f"providers = [({availability.CUDA!r}, {provider!r})]",
        f"session = onnxruntime.InferenceSession({path!r}, options, providers=providers)",
        f"assert session.get_providers()[0] == {availability.CUDA!r}",
    ]
