"""Compiling the kernel library."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from tf2onnx_ctpad import __version__
from tf2onnx_ctpad.common.constants import OP_VERSION
from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.common.programs import execute
from tf2onnx_ctpad.kernel.toolchain import Toolchain

SOURCES = Path(__file__).parent / "src"
_HOST_SOURCES = ("common/describe.cc", "cpu/kernel.cc", "cpu/paths.cc", "ort/op.cc")
# Contraction is off in both compilers, so that the only fused multiply-adds are the ones that the source asks for.
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-pthread")
_NVCC_FLAGS = ("-cudart=static", "-fmad=false", "-ftz=false", "--threads=0", "-Xptxas=-v")
# With these, a copy of the library needs no libstdc++, nor the newer glibc that its unused parts would need.
_SELF_CONTAINED = ("-static-libstdc++", "-Xlinker", "--exclude-libs=ALL", "-Xlinker", "--gc-sections")


def compile_library(toolchain: Toolchain, library: Path) -> None:
    """Build `library`, with the compilers' output in a `.log` file beside it."""
    library.parent.mkdir(parents=True, exist_ok=True)
    architectures = toolchain.architectures()
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        Path(folder, "build_facts.h").write_text(_facts(toolchain.cuda_release(), architectures))
        scratch = Path(folder, library.name)
        common: list[PathLike] = ["-std=c++17", "-O3", "-shared", f"-I{SOURCES}", f"-I{folder}", "-o", scratch]
        common += [SOURCES / name for name in _HOST_SOURCES]
        linking = _SELF_CONTAINED if toolchain.has_static_runtime() else ()
        if toolchain.nvcc:
            host = ["-ccbin", toolchain.cxx, f"-Xcompiler={','.join((*_HOST_FLAGS, *linking[:1]))}", *linking[1:]]
            # The PyPI toolkit keeps its libraries in `lib`, where its nvcc does not look.
            libraries = f"-L{Path(toolchain.nvcc).parents[1] / 'lib'}"
            cuda = [*_NVCC_FLAGS, *_code_flags(architectures), "-DCTPAD_WITH_CUDA", libraries]
            log = execute([toolchain.nvcc, *host, *cuda, *common, SOURCES / "cuda/launch.cu"])
        else:
            log = execute([toolchain.cxx, *_HOST_FLAGS, *common, *linking])
        library.with_suffix(".log").write_text(log)
        scratch.replace(library)


def _facts(cuda: str | None, architectures: list[int]) -> str:
    facts = {"version": __version__, "op_version": OP_VERSION, "cuda": cuda, "architectures": architectures}
    return f"#define CTPAD_OP_VERSION {OP_VERSION}\n#define CTPAD_FACTS {json.dumps(json.dumps(facts)[1:-1])}\n"


def _code_flags(architectures: list[int]) -> list[str]:
    """Return the flags for machine code for each architecture, and for PTX of the newest, which later GPUs run."""
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    return [*flags, f"-gencode=arch=compute_{architectures[-1]},code=compute_{architectures[-1]}"]
