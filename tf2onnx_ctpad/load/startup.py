"""Starting TensorFlow. The rest of this package may be imported only once that has worked."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tf2onnx_ctpad.common.files import read_head
from tf2onnx_ctpad.errors import CtpadError, require, warn
from tf2onnx_ctpad.load.keras_headers import read_header
from tf2onnx_ctpad.load.spec import Source, SourceFile, weights_prefix

if TYPE_CHECKING:
    from tf2onnx_ctpad.load.opened import OpenedSource

_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_started_by_us = threading.Event()


def refuse_early(source: Source) -> None:
    """Raise for what is known to fail, before TensorFlow has spent its seconds on starting."""
    if not isinstance(source, SourceFile) or importlib.util.find_spec("tensorflow") is None:
        return
    for target in source.options.imports or ():
        if not Path(target).exists() and (target.endswith(".py") or not target.replace(".", "_").isidentifier()):
            raise CtpadError(f"cannot read {target}, which --import names: there is no such file")
    if source.kind == "keras":
        read_header(source.path, source.options)
        if source.options.weights and not weights_prefix(Path(source.options.weights)):
            if Path(source.options.weights).is_dir():
                raise CtpadError(f"the folder {source.options.weights} holds no single checkpoint: give one's prefix")
            read_head(source.options.weights)


def keep_tensorflow_off_the_gpu() -> None:
    """Hide the GPU, or TensorFlow takes the memory that onnxruntime needs. This is global, so only commands do it."""
    tf = require("tensorflow")
    if tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")


def leave_gpu_memory_free() -> None:
    """As it starts, TensorFlow takes nearly all of a GPU's memory, also to compute on the CPU.

    A library may not hide the GPU from its caller, or set anything in `tf.config`. A TensorFlow that has not started
    can still be started so that it takes memory only as it needs it.
    """
    tf = require("tensorflow")
    greedy = [
        gpu
        for gpu in tf.config.get_visible_devices("GPU")
        if not tf.config.experimental.get_memory_growth(gpu) and not tf.config.get_logical_device_configuration(gpu)
    ]
    if not greedy or os.environ.get(_GROWTH) == "true" or _started_by_us.is_set():
        return
    context = require("tensorflow.python.eager.context").context()
    if _GROWTH in os.environ or getattr(context, "_initialized", True):
        warn(
            "TensorFlow holds most of the GPU's memory, so onnxruntime may run out of it. Set "
            f"{_GROWTH}=true before TensorFlow starts, or use the `check` command"
        )
        return
    os.environ[_GROWTH] = "true"
    try:
        context.ensure_initialized()
        _started_by_us.set()
    finally:
        del os.environ[_GROWTH]


def open_source(
    source: Source,
    hints: tuple[Sequence[str], Sequence[str]] = ((), ()),
    shapes: Mapping[str, Sequence[int | None]] | None = None,
) -> OpenedSource:
    """Import TensorFlow and open `source`. `hints` are default input and output names for a bare graph."""
    refuse_early(source)
    require("tensorflow")
    from tf2onnx_ctpad.load import loading

    return loading.load(replace(source, options=replace(source.options, shapes=shapes)), hints)
