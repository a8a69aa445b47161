"""Starting TensorFlow. The rest of this package may be imported only once that has worked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tf2onnx_ctpad.errors import require
from tf2onnx_ctpad.sources.spec import Source

if TYPE_CHECKING:
    from tf2onnx_ctpad.sources.opened import OpenedSource


def keep_tensorflow_off_the_gpu() -> None:
    """Or it takes the memory that onnxruntime needs. This lasts for the process, so only commands do it."""
    tf = require("tensorflow")
    if tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")


def open_source(
    source: Source,
    hints: tuple[Sequence[str], Sequence[str]] = ((), ()),
    shapes: Mapping[str, Sequence[int | None]] | None = None,
) -> OpenedSource:
    """`hints` are the input and output names to try for a bare graph whose options give none."""
    require("tensorflow")
    from tf2onnx_ctpad.sources import loading

    return loading.load(replace(source, options=replace(source.options, shapes=shapes)), hints)
