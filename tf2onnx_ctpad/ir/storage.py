"""Loading and saving ONNX files."""

from __future__ import annotations

import filecmp
import itertools
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto

from tf2onnx_ctpad.common.constants import MAX_NESTING
from tf2onnx_ctpad.common.files import PathLike, read_head, refuse_overwrites, scratch_beside, write_atomically
from tf2onnx_ctpad.common.formats import tensorflow_format
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir import external
from tf2onnx_ctpad.ir.nodes import Array, all_bodies, all_tensors, copied, in_running_order, label

ModelLike = ModelProto | PathLike
_INLINE_BYTES = 1024
_PROTOBUF_LIMIT = 2**31 - 2**20


@dataclass(frozen=True)
class OnnxFile:
    """A model whose external weights, if it has any, are still on disk beside `path`."""

    model: ModelProto
    path: Path | None = None

    def read_external(self, tensor: TensorProto) -> Array | None:
        if self.path is None:
            return None
        return external.to_array(tensor, b"".join(external.extent_of(tensor, self.path.parent).chunks()))

    def copy(self) -> OnnxFile:
        return OnnxFile(copied(self.model), self.path)

    def data_files(self) -> set[Path]:
        if self.path is None:
            return set()
        return {external.extent_of(tensor, self.path.parent).path for tensor in external.external_tensors(self.model)}

    def files(self) -> list[Path]:
        if self.path is None:  # Runtimes look for the external weights of such a model in the current folder.
            return [Path(external.location_of(tensor)) for tensor in external.external_tensors(self.model)]
        return [self.path, *self.data_files()]

    def protect(self, rewritten: PathLike | None, reports: Sequence[PathLike | None]) -> None:
        """Raise if an output would damage this model. Only its `rewritten` form may take its place."""
        refuse_overwrites([rewritten, *reports], self.data_files())
        refuse_overwrites(reports, [self.path])


def load(model: ModelLike | OnnxFile) -> OnnxFile:
    """Read and validate a file. A model that is already in memory is passed through, not copied."""
    if isinstance(model, OnnxFile):
        return model
    if isinstance(model, ModelProto):
        _require_complete(model, "the model")
        return OnnxFile(model)
    if not isinstance(model, str | os.PathLike):
        raise CtpadError(f"expected an onnx.ModelProto or a path, not {type(model).__name__}")
    path = Path(model)
    if kind := tensorflow_format(path):
        raise CtpadError(f"{path} is a TensorFlow model ({kind}), not ONNX. Run: tf2onnx-ctpad convert {path} -o OUT")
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
    loaded = OnnxFile(proto, path)
    loaded.data_files()  # This raises now, rather than halfway through the work.
    return loaded


def _require_complete(model: ModelProto, name: str) -> None:
    # A file that is cut between two fields still parses.
    for missing, present in (("graph", model.graph.output), ("opset", model.opset_import)):
        if not present:
            raise CtpadError(f"{name} has no {missing}: it is cut off, or not an ONNX model")
    for body in all_bodies(model):
        if _reads_ahead(body.node) and (node := _reads_ahead(in_running_order(body.node))):
            raise CtpadError(f"{name} is damaged: its node {label(node)!r} depends on its own result")


def _reads_ahead(nodes: Sequence[NodeProto]) -> NodeProto | None:
    pending = {name for node in nodes for name in node.output if name}
    for node in nodes:
        if not pending.isdisjoint(node.input):
            return node
        pending.difference_update(node.output)
    return None


def save(loaded: OnnxFile, path: PathLike) -> None:
    """Write atomically. External weights go to one new file beside `path`, and `loaded` is changed to point there."""
    model = loaded.model
    target = Path(os.path.realpath(path))
    refuse_overwrites([target], loaded.data_files())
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
