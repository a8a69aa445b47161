"""What can run here: the release of onnxruntime, a GPU, the CUDA provider and the kernel library."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import io
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from tf2onnx_ctpad.common.constants import DOMAIN, KERNEL_OP, OP_VERSION
from tf2onnx_ctpad.errors import CtpadError, require, summary
from tf2onnx_ctpad.kernel.facts import facts_of
from tf2onnx_ctpad.kernel.library import found_library, kernel_library

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_INSTALL_CUDA = 'pip install "onnxruntime-gpu[cuda,cudnn]"'  # cmd.exe does not know single quotes.


@functools.cache
def cuda_problem() -> str | None:
    """Return why CUDA cannot be used, or None. A session that merely opens proves nothing, so this runs a model."""
    ort = require("onnxruntime")
    if CUDA not in ort.get_available_providers():
        return f"this onnxruntime has no CUDA provider. Run: pip uninstall onnxruntime && {_INSTALL_CUDA}"
    if gpu_name() is None:
        return "no NVIDIA driver or GPU was found"
    with _standard_error_captured() as log:  # Only the log says which library could not be loaded.
        try:
            if hasattr(ort, "preload_dlls") and importlib.util.find_spec("nvidia"):  # pip installed CUDA libraries.
                with contextlib.redirect_stdout(io.StringIO()):
                    ort.preload_dlls()
            computes = _computes_on_cuda(probe_model("ConvTranspose"))
        except Exception as error:  # onnxruntime's errors share no other base class.
            log.seek(0)
            text = f"{summary(error)} {log_text(log.read())}"
            if "no kernel image is available" in text:
                return f"onnxruntime {version()} has no code for this GPU. Try another release of onnxruntime-gpu"
            if missing := re.search(r"\S+: cannot open shared object file|[\w.]+\.dll\W+which is missing", text):
                return f"{missing[0]}. Run: {_INSTALL_CUDA}"
            return summary(Exception(text))
    return None if computes else "the CUDA provider loads, but does not compute"


LAST_WITH_OLD_FAULTS = (1, 31)  # The CUDA provider has faults in 1.23 and 1.26 that are known to be gone in 1.32.


def probe_model(op_type: str, domain: str = "") -> ModelProto:
    """Return the smallest transposed convolution with a Relu behind it. It turns an input of 3 into 9.

    cuDNN runs on nearly any GPU. The Relu is one of onnxruntime's own kernels, which are built for only some.
    """
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, 1, 1]) for name in "xy")
    three = np.full((1, 1, 1, 1), 3, np.float32)
    nodes = [helper.make_node(op_type, ["x", "w"], ["nine"], domain=domain), helper.make_node("Relu", ["nine"], ["y"])]
    nine = helper.make_tensor_value_info("nine", TensorProto.FLOAT, [1, 1, 1, 1])
    graph = helper.make_graph(nodes, "probe", [x], [y], [numpy_helper.from_array(three, "w")], value_info=[nine])
    opsets = [helper.make_opsetid("", 15), *([helper.make_opsetid(DOMAIN, OP_VERSION)] if domain else [])]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def _computes_on_cuda(model: ModelProto, library: Path | None = None) -> bool:
    ort = require("onnxruntime")
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if library:
        options.register_custom_ops_library(str(library))
    session = ort.InferenceSession(model.SerializeToString(), options, providers=[CUDA], enable_fallback=0)
    if CUDA not in session.get_providers():
        raise CtpadError("onnxruntime could not start its CUDA provider: check that CUDA and cuDNN are installed")
    session.disable_fallback()
    return bool(session.run(None, {"x": np.full((1, 1, 1, 1), 3, np.float32)})[0].item() == 9)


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
    """Ask the driver for the GPU's name, so that it is the device that CUDA_VISIBLE_DEVICES selects."""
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


def usable_kernel(provider: str, may_build: bool = True) -> Path:
    """Return the library that computes our op on `provider`, or raise an error that says why there is none."""
    library = found_library()
    if may_build and (library is None or (provider == "cuda" and not facts_of(library).has_cuda)):
        library = kernel_library(cpu_only=provider == "cpu")
    if library is None:
        raise CtpadError("there is no kernel library. Run: tf2onnx-ctpad build-kernel")
    if provider == "cuda" and (problem := _cuda_kernel_problem(library)):
        raise CtpadError(problem)
    return library


@functools.cache
def _cuda_kernel_problem(library: Path) -> str | None:
    """Return why the CUDA kernel fails, or None. An old driver or an unsupported GPU shows only at a launch."""
    if not facts_of(library).has_cuda:
        return "the library was built without nvcc"
    try:
        computes = _computes_on_cuda(probe_model(KERNEL_OP, DOMAIN), library)
    except Exception as error:
        return f"its CUDA back end does not run here: {summary(error)}"
    return None if computes else "its CUDA back end gives a wrong result here"
