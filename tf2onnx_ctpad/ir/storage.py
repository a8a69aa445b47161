"""Loading and saving ONNX files."""

from __future__ import annotations

import filecmp
import itertools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto

from tf2onnx_ctpad.common.constants import MAX_NESTING
from tf2onnx_ctpad.common.files import PathLike, read_head, scratch_beside, write_atomically
from tf2onnx_ctpad.common.formats import FROM_PYTORCH, is_pytorch, tensorflow_format
from tf2onnx_ctpad.common.outputs import guard_outputs
from tf2onnx_ctpad.common.programs import shell_word
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir import external
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import (
    all_bodies,
    all_tensors,
    copied,
    in_running_order,
    label,
    names_defined_in,
    reads,
    subgraphs,
)

ModelLike = ModelProto | PathLike
_INLINE_BYTES = 1024
_PROTOBUF_LIMIT = 2**31 - 2**20


def load(model: ModelLike | OnnxModel) -> OnnxModel:
    """Read and validate a file. A model in memory is copied only if its nodes must be sorted."""
    if isinstance(model, OnnxModel):
        return model
    if isinstance(model, ModelProto):
        _require_complete(model, "the model")
        return OnnxModel(_sorted(model, "the model"))
    if not isinstance(model, str | os.PathLike):
        raise CtpadError(f"expected an onnx.ModelProto or a path, not {type(model).__name__}")
    path = Path(model)
    if kind := tensorflow_format(path):
        command = f"tf2onnx-ctpad convert {shell_word(path)} -o model.onnx"
        raise CtpadError(f"{path} is a TensorFlow model ({kind}), not ONNX. Run: {command}")
    if is_pytorch(path):
        raise CtpadError(f"{path} {FROM_PYTORCH}")
    if read_head(path).startswith(b"PK\x03\x04"):
        raise CtpadError(f"{path} is a zip archive, not ONNX. If --large_model wrote it, unzip it first")
    proto = ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except DecodeError as error:
        raise CtpadError(
            f"{path} is cut off, damaged or not ONNX, or its nesting passes the limit of {MAX_NESTING} levels"
        ) from error
    _require_complete(proto, str(path))
    loaded = OnnxModel(_sorted(proto, str(path)), path)
    loaded.data_files()  # This raises now, rather than halfway through the work.
    return loaded


def _require_complete(model: ModelProto, name: str) -> None:
    # A file that is cut between two fields still parses.
    for missing, present in (("graph", model.graph.output), ("opset", model.opset_import)):
        if not present:
            raise CtpadError(f"{name} has no {missing}: it is cut off, or not an ONNX model")


def _sorted(model: ModelProto, name: str) -> ModelProto:
    """onnxruntime takes nodes in any order, and its own tools write such files. Our analyses need running order."""
    if not any(_reads_ahead(body.node) for body in all_bodies(model)):
        return model
    model = copied(model)
    for body in reversed(list(all_bodies(model))):  # Inner ones come first, since sorting copies a body's nodes.
        count = len(body.node)
        body.node.extend(in_running_order(list(body.node)))
        del body.node[:count]
        if node := _reads_ahead(body.node):
            raise CtpadError(f"{name} is damaged: its node {label(node)!r} depends on its own result")
    return model


def _reads_ahead(nodes: Sequence[NodeProto]) -> NodeProto | None:
    pending = {name for node in nodes for name in node.output if name}
    for node in nodes:
        own = {name for _, graph in subgraphs(node) for name in names_defined_in(graph)}
        if not pending.isdisjoint(set(reads(node)) - own):
            return node
        pending.difference_update(node.output)
    return None


def save(loaded: OnnxModel, path: PathLike) -> None:
    """Write atomically. External weights go to one new file beside `path`, and `loaded` is changed to point there."""
    model = loaded.proto
    target = Path(os.path.realpath(path))
    guard_outputs([target], loaded.data_files())
    in_place = loaded.path is not None and loaded.path.absolute().parent.resolve() / loaded.path.name == target
    on_disk = external.external_tensors(model)
    sizes = [(tensor, len(tensor.raw_data)) for tensor in all_tensors(model)]
    too_big = sum(size for _, size in sizes) > _PROTOBUF_LIMIT
    if not too_big and (in_place or not on_disk):
        write_atomically(target, model.SerializeToString())
        return

    moved = [*([] if in_place else on_disk), *(tensor for tensor, size in sizes if size > _INLINE_BYTES)]
    with scratch_beside(target) as scratch:
        with scratch.open("xb") as stream:
            if target.exists():  # The weights are as private as the model that they belong to.
                shutil.copymode(target, scratch)
            places = external.stream_out(moved, (loaded.path or target).parent, stream)
            stream.flush()
            os.fsync(stream.fileno())
        data_file = _unclaimed_data_file(target, scratch)
        for tensor, (offset, length) in zip(moved, places, strict=True):
            external.point_at(tensor, location=data_file.name, offset=offset, length=length)
        is_new = not data_file.exists()
        try:
            if is_new:
                scratch.replace(data_file)
            write_atomically(target, model.SerializeToString())
        except BaseException:
            if is_new:
                data_file.unlink(missing_ok=True)
            raise


def _unclaimed_data_file(target: Path, content: Path) -> Path:
    """Return a free or identical data file. Two files cannot be replaced atomically, so none is ever overwritten."""
    names = (f"{target.name}.{number}.data" if number else f"{target.name}.data" for number in itertools.count())
    return next(
        path
        for path in map(target.with_name, names)
        if not path.is_symlink() and (not path.exists() or filecmp.cmp(path, content, shallow=False))
    )
