"""Asking the installed onnxruntime-gpu's own CUDA provider what it does with a model."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, NodeProto

from tf2onnx_ctpad.common.options import (
    CUDA_GRAPH,
    Options,
    provider_options,
    refused_option,
    session_entries,
    without,
)
from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import all_nodes, label
from tf2onnx_ctpad.placement import null_cuda
from tf2onnx_ctpad.runtime import availability, placing, sessions

# The log knows nodes only by name, and a model's own names may be empty, repeated or look like the log.
_TAG = re.compile(r"ctpad(\d+)node")
_CRASHES = (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE)
_SECTION = re.compile(r"(?:Node\(s\)|All nodes) placed on \[(\w+)\]")
_LISTED = re.compile(r"VerifyEachNodeIsAssignedToAnEp\]   (\S+) \((.*)\)$")


class Unloadable(CtpadError):
    """The CUDA provider refuses to load the model."""


@dataclass(frozen=True)
class Answer:
    """The graph that the provider would run, after its optimiser, with tags for the names of its nodes."""

    placed: ModelProto
    log: str
    names: list[str]  # The nodes' original names, indexed by tag.
    gpu: str | None  # None on the stub libraries.
    cpu_nodes: frozenset[tuple[str, str]] | None  # The op and name of each CPU node. None if all are on the CPU.
    io_on_host: list[str]  # The inputs and outputs that are kept in host memory.

    def is_on_cpu(self, node: NodeProto) -> bool:
        return self.cpu_nodes is None or (node.op_type, node.name) in self.cpu_nodes

    def says(self, words: str, node: NodeProto) -> bool:
        """Return whether a line of the log has `words`, and then the node or the one that it was made from."""
        tag = _TAG.search(node.name)
        return bool(node.name and re.search(f"{re.escape(words)}.*{re.escape(tag[0] if tag else node.name)}", self.log))

    def untagged(self, text: str) -> str:
        return _untagged(text, self.names)

    def name_of(self, node: NodeProto) -> str:
        tag = _TAG.search(node.name)
        return self.untagged(tag[0]) if tag else label(node)

    def op_types(self, on_cpu: bool) -> list[str]:
        nodes = (node for node in all_nodes(self.placed) if not is_copy(node))
        return [node.op_type for node in nodes if self.is_on_cpu(node) == on_cpu]

    @property
    def copies(self) -> int:
        return sum(map(is_copy, all_nodes(self.placed)))


def is_copy(node: NodeProto) -> bool:
    return node.op_type in ("MemcpyToHost", "MemcpyFromHost")


def ask(
    models: Sequence[OnnxModel], kernel_library: Path | None = None, options: Options | None = None
) -> list[Answer | CtpadError]:
    """Return each model's placement, or an error that says why there is none. Use the GPU if one works."""
    options = options or {}
    if null_cuda.provider_file() and (gpu := availability.gpu_name()):
        answers = _ask_child(models, None, kernel_library, gpu, options)
        if any(isinstance(answer, Answer) for answer in answers):
            return answers
    try:
        return _ask_child(models, null_cuda.libraries(), kernel_library, None, options)
    except CtpadError as error:
        return [error] * len(models)


def _ask_child(
    models: Sequence[OnnxModel], libraries: Path | None, kernel_library: Path | None, gpu: str | None, options: Options
) -> list[Answer | CtpadError]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{number}.onnx") for number in range(len(models))]
            names = [_write_tagged(model, path, options) for model, path in zip(models, paths, strict=True)]
            command = [sys.executable, placing.__file__, str(libraries or ""), str(kernel_library or "")]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(item).absolute()) for item in sys.path)}
            child = subprocess.run(
                [*command, *(path.name for path in paths)], cwd=folder, env=environment, capture_output=True
            )
            return [_read(path, own, gpu, child) for path, own in zip(paths, names, strict=True)]
    except (OSError, ValueError) as error:  # The disk is full, or the model is over 2 GB in memory.
        return [CtpadError(f"the model cannot be handed to the provider: {summary(error)}")] * len(models)


def _write_tagged(loaded: OnnxModel, path: Path, options: Options) -> list[str]:
    model = loaded.copy().proto
    names = []
    for number, node in enumerate(all_nodes(model)):
        names.append(label(node))
        node.name = f"ctpad{number}node"
    path.write_bytes(model.SerializeToString())
    # A CUDA graph moves no node, but can make the provider refuse the model.
    options = without(sessions.served_options(loaded, options), CUDA_GRAPH)
    folder = loaded.path.parent if loaded.path else Path()
    entries = session_entries(options) | {
        "session.model_external_initializers_file_folder_path": str(folder.absolute())
    }
    path.with_suffix(".json").write_text(json.dumps({"entries": entries, "provider": provider_options(options)}))
    return names


def _untagged(text: str, names: list[str]) -> str:
    return _TAG.sub(lambda tag: names[int(tag[1])] if int(tag[1]) < len(names) else tag[0], text)


def _read(
    path: Path, names: list[str], gpu: str | None, child: subprocess.CompletedProcess[bytes]
) -> Answer | CtpadError:
    if path.with_suffix(".error").exists():
        error = _untagged(path.with_suffix(".error").read_text(encoding="utf-8"), names)
        return refused_option(error) or Unloadable(
            f"the CUDA provider cannot load the model: {summary(Exception(error))}"
        )
    if not path.with_suffix(".done").exists():
        if child.returncode in _CRASHES and path.with_suffix(".log").exists():
            return Unloadable(f"the CUDA provider crashes on loading the model, with signal {-child.returncode}")
        last_line = "".join(availability.log_text(child.stderr).strip().splitlines()[-1:])
        return CtpadError(f"the process that asks the CUDA provider ended with {last_line or child.returncode}")
    log = availability.log_text(path.with_suffix(".log").read_bytes())
    placed = ModelProto.FromString(path.with_suffix(".placed").read_bytes())
    return Answer(placed, log, names, gpu, _cpu_nodes(log), json.loads(path.with_suffix(".done").read_bytes()))


def _cpu_nodes(log: str) -> frozenset[tuple[str, str]] | None:
    if f"All nodes placed on [{availability.CPU}]" in log:
        return None
    provider = ""
    found = set()
    for line in log.splitlines():
        if section := _SECTION.search(line):
            provider = section[1]
        elif provider == availability.CPU and (listed := _LISTED.search(line)):
            found.add((listed[1], listed[2]))
    return frozenset(found)
