"""Ask onnxruntime-gpu's real CUDA provider where it places nodes, on a machine with no GPU.

The provider is loaded against CUDA libraries that do nothing. It partitions a graph as it would on a GPU, but such
a session computes no values: this shows placement and nothing else.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.nodes import all_nodes
from tf2onnx_ctpad.kernel.toolchain import execute, find_toolchain

_SOURCE = Path(__file__).with_suffix(".c")


@dataclass(frozen=True)
class Placement:
    on_cuda: list[str]  # op types
    on_cpu: list[str]
    copies: int


def build(folder: Path) -> Path:
    """Write the libraries into `folder`, or raise `CtpadError` with the reason why that cannot be done here."""
    spec = importlib.util.find_spec("onnxruntime")
    provider = Path(spec.origin).parent / "capi" / "libonnxruntime_providers_cuda.so" if spec and spec.origin else None
    if provider is None or not provider.exists():
        raise CtpadError("onnxruntime-gpu for Linux is not installed")
    if not hasattr(importlib.import_module("onnxruntime").InferenceSession, "get_provider_graph_assignment_info"):
        raise CtpadError("this onnxruntime-gpu cannot report placement without running: 1.24 or later is needed")
    toolchain = find_toolchain()
    if toolchain.nvcc is None or not shutil.which("objdump"):
        raise CtpadError("nvcc (for CUDA's headers) and objdump are needed")

    dump = execute(["objdump", "--private-headers", "--dynamic-syms", provider])
    # cuDNN is opened at run time and its functions are looked up by name, so they show only as strings.
    libraries = {*re.findall(r"NEEDED\s+(lib(?:cu|nv)\S+)", dump), "libcudnn.so.9"}
    functions = set(re.findall(r"\*UND\*.*\s((?:__)?(?:cu|nv)\w+)$", dump, re.MULTILINE))
    functions |= {name.decode() for name in re.findall(rb"(?<=\0)cudnn[A-Z]\w+(?=\0)", provider.read_bytes())}
    folder.mkdir(parents=True, exist_ok=True)
    defaults = folder / "defaults.c"
    defaults.write_text(
        "".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in sorted(functions))
    )
    objects = [folder / "answers.o", folder / "defaults.o"]
    for source, target in zip((_SOURCE, defaults), objects, strict=True):
        execute([toolchain.nvcc, "-c", "-Xcompiler=-fPIC", source, "-o", target])
    for name in libraries:  # the provider asks for symbols whose version is the library's own name
        execute([toolchain.cxx, "-shared", *objects, f"-Wl,-soname,{name},--default-symver", "-o", folder / name])
    return folder


def environment(libraries: Path) -> dict[str, str]:
    return os.environ | {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": str(Path(__file__).parents[2])}


def place(libraries: Path, models: Sequence[onnx.ModelProto], kernel_library: Path | None = None) -> list[Placement]:
    """In a child process, since the search path for libraries is fixed when a process starts."""
    with tempfile.TemporaryDirectory() as folder:
        for index, model in enumerate(models):
            onnx.save(model, Path(folder, f"{index:05}.onnx"))
        command = [sys.executable, "-m", __name__, folder, str(kernel_library or "")]
        child = subprocess.run(command, env=environment(libraries), capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(f"the placement probe failed:\n{child.stderr[-3000:]}")
    return [Placement(**item) for item in json.loads(child.stdout.splitlines()[-1])]


def _probe(path: Path, kernel_library: str) -> dict[str, object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path.with_suffix(".placed"))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if kernel_library:
        options.register_custom_ops_library(kernel_library)
    session = onnxruntime.InferenceSession(str(path), options, providers=["CUDAExecutionProvider"], enable_fallback=0)
    if "CUDAExecutionProvider" not in session.get_providers():
        raise RuntimeError("the CUDA provider did not load")
    ops: dict[str, list[str]] = {"CUDAExecutionProvider": [], "CPUExecutionProvider": []}
    for part in session.get_provider_graph_assignment_info():
        ops[part.ep_name] += [node.op_type for node in part.get_nodes()]
    placed = onnx.ModelProto.FromString(Path(options.optimized_model_filepath).read_bytes())
    copies = sum(node.op_type.startswith("Memcpy") for node in all_nodes(placed))
    return {"on_cuda": ops["CUDAExecutionProvider"], "on_cpu": ops["CPUExecutionProvider"], "copies": copies}


if __name__ == "__main__":
    print(json.dumps([_probe(path, sys.argv[2]) for path in sorted(Path(sys.argv[1]).glob("*.onnx"))]))
