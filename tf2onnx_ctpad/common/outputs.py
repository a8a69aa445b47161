"""The one guard against an output that would destroy a file. Each command calls it before it does any work."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tf2onnx_ctpad.common.files import PathLike, read_head
from tf2onnx_ctpad.common.formats import tensorflow_format
from tf2onnx_ctpad.errors import CtpadError

_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1a]")
# This matches a Keras architecture in JSON, and TensorFlow's and ONNX's text formats.
_MODEL_AS_TEXT = re.compile(rb'"class_name"\s*:|^\s*(node|meta_graphs) \{|ir_version:', re.MULTILINE)


def guard_outputs(
    outputs: Sequence[PathLike | None],
    inputs: Iterable[PathLike],
    reports: Sequence[PathLike | None] = (),
    edited: PathLike | None = None,
) -> None:
    """Raise if an output or a report would replace an input, or another of them. None is passed over.

    `edited` is a model that one of `outputs` may replace. A report may not replace any model, since
    `--json model.keras` is an easy slip.
    """
    taken = set(map(os.path.realpath, inputs))
    for group, also in ((outputs, None), (reports, edited)):
        taken |= {os.path.realpath(also)} if also else set()
        for path in filter(None, group):
            if os.fspath(path).endswith(("/", os.sep)):  # `Path` would drop the slash, and write a file of that name.
                raise CtpadError(f"cannot write {path}: it is a folder. Add a file's name, as in {path}NAME")
            if os.path.realpath(path) in taken:
                raise CtpadError(
                    f"cannot write {path}: this command also reads or writes that file. Choose another name"
                )
            taken.add(os.path.realpath(path))
    for path in (Path(report) for report in reports if report):
        if path.is_file() and path.stat().st_size and _may_be_part_of_a_model(path):
            raise CtpadError(
                f"cannot write a report to {path}: it is a model, or other binary data. Choose another name. "
                "If it was meant as the source, put it before the flag"
            )


def _may_be_part_of_a_model(path: Path) -> bool:
    """Weights come in many formats, so only text and our own reference bundles count as safe to replace."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return "manifest.npy" not in archive.namelist()
    head = read_head(path)
    return bool(_BINARY.search(head) or _MODEL_AS_TEXT.search(head) or tensorflow_format(path))
