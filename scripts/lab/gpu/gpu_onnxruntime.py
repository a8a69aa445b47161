"""The GPU validation on onnxruntime: values, placement, the kernel's bits, and time beside stock's conversion.

With the provider "cpu" it is a rehearsal of this code, and says nothing about a GPU.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx

from lab.cases.layer_space import relative_error
from lab.gpu.gpu_cases import Case
from lab.tables import print_table
from tf2onnx_ctpad import fix
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.timing import bound_run, interleaved

STRATEGIES = ("crop", "grow", "subpixel", "kernel")
_LAYER_OPS = ("ConvTranspose", "Conv", "PaddedConvTranspose")


def _variant(case: Case, name: str) -> OnnxFile:
    model = onnx.load_from_string(case.models.get(name) or case.models["crop"])
    return OnnxFile(model if name in case.models else fix(model, strategy=name))


def faults(case: Case, strategy: str, provider: str) -> list[str]:
    model, settings = _variant(case, strategy), sessions.SessionSettings(provider)
    try:
        actual = sessions.run(sessions.open_session(model, settings), case.feed)[0]
        nodes = sessions.real_placement(model, settings, case.feed)
    except CtpadError as error:
        return [str(error)]
    found = []
    if not (deviation := relative_error(actual, case.arrays["expected"])) < case.limit:
        found.append(f"relative error {deviation:.2g} against TensorFlow, over {case.limit:.2g}")
    wanted = sessions.CUDA if provider == "cuda" else sessions.CPU
    strays = [node.op for node in nodes if node.provider != wanted or node.op.startswith("Memcpy")]
    if strays := [op for op in strays if case.all_on_gpu or op in _LAYER_OPS]:
        found.append(f"off the device: {', '.join(strays)}")
    if uses_kernel(model.model):
        if all(node.op != "PaddedConvTranspose" for node in nodes):
            found.append("the kernel did not run")
        elif case.layer:  # in a network, the other ops round differently on each provider
            on_cpu = sessions.run(sessions.open_session(model, sessions.SessionSettings("cpu")), case.feed)[0]
            if not np.array_equal(actual, on_cpu):
                found.append("the bits differ from the CPU kernel's")
    return found


def show_timings(
    cases: list[Case], strategies: list[str], provider: str, runs: int, failed: Collection[tuple[str, str]] = ()
) -> None:
    """A case and strategy in `failed` gets no figure, since the time of a wrong model means nothing."""
    rows = []
    settings = sessions.SessionSettings(provider, reproducible=False)
    for case in (case for case in cases if "stock" in case.models):
        names = ["stock", *(name for name in strategies if (case.name, name) not in failed)]
        opened = {name: sessions.open_session(_variant(case, name), settings) for name in names}
        timings = interleaved({name: bound_run(item, case.feed, provider) for name, item in opened.items()}, runs)
        stock = timings["stock"].median
        ratios = (f"{timings[name].median / stock:.2f}" if name in timings else "failed" for name in strategies)
        rows.append([case.name, f"{stock:.2f} ms", *ratios])
    print_table(["network", "stock", *(f"{name}, ratio" for name in strategies)], rows)
