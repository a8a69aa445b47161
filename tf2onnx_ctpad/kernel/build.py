"""Compiling the kernel library into the user's cache."""

from __future__ import annotations

import hashlib
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tf2onnx_ctpad.common.files import PathLike, cache_folder
from tf2onnx_ctpad.common.programs import execute
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.kernel.toolchain import Toolchain, find_headers, find_toolchain

SOURCES = Path(__file__).parent / "src"
# Contraction is off in both compilers, so that the only fused multiply-adds are the ones that the source asks for.
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-pthread")
_NVCC_FLAGS = ("-cudart=static", "-fmad=false", "-ftz=false", "--threads=0", "-Xptxas=-v")


def kernel_library(*, ort_include: PathLike | None = None, cpu_only: bool = False) -> Path:
    """Return the path of the custom-op library for `ctpad::PaddedConvTranspose`, building it first if need be.

    Give that path to `SessionOptions.register_custom_ops_library`, or to its equivalent in C++ or C#. The library has
    the CUDA kernel if nvcc is found and `cpu_only` is false.
    """
    toolchain = find_toolchain(cpu_only)
    library = _cached_path(toolchain)
    if ort_include:
        find_headers(ort_include, cache_folder())  # a wrong folder is an error even when nothing needs building
    try:
        if not library.exists():
            with _locked(cache_folder()):
                if not library.exists():  # the build that we waited for may have made it
                    compile_library(toolchain, library, find_headers(ort_include, cache_folder()))
    except OSError as error:
        raise CtpadError(
            f"cannot build in {cache_folder()}: {error.strerror}. Set CTPAD_CACHE to another folder"
        ) from error
    return library


def built_library() -> Path | None:
    """The best library that is already in the cache, without building one."""
    try:
        candidates = [_cached_path(find_toolchain(cpu_only)) for cpu_only in (False, True)]
    except CtpadError:
        return None
    return next((path for path in candidates if path.exists()), None)


def has_cuda(library: Path) -> bool:
    return library.stem.endswith("_cuda")


def _cached_path(toolchain: Toolchain) -> Path:
    """The headers are not part of the key: the source asks for one fixed version of onnxruntime's interface."""
    digest = hashlib.sha256(f"{toolchain.fingerprint()}{platform.machine()}{platform.libc_ver()}".encode())
    for source in (*sorted(SOURCES.rglob("*.*")), Path(__file__), Path(__file__).with_name("toolchain.py")):
        digest.update(source.read_bytes())
    return cache_folder() / digest.hexdigest()[:16] / f"libctpad_{'cuda' if toolchain.nvcc else 'cpu'}.so"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import fcntl  # not on Windows, where this module must still import

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def compile_library(toolchain: Toolchain, library: Path, headers: Path | None) -> None:
    """Build `library`, with the compiler's output in `build.log` beside it. Without `headers` it has only the C API."""
    library.parent.mkdir(parents=True, exist_ok=True)
    arguments: list[PathLike] = ["-std=c++17", "-O3", "-shared", f"-I{SOURCES}", SOURCES / "cpu/kernel.cc"]
    if headers:
        arguments += [SOURCES / "ort/op.cc", f"-I{headers}"]
    if toolchain.nvcc:
        host = ["-ccbin", toolchain.cxx, f"-Xcompiler={','.join(_HOST_FLAGS)}"]
        cuda = [*_NVCC_FLAGS, *toolchain.architecture_flags(), "-DCTPAD_WITH_CUDA"]
        # The PyPI toolkit keeps its libraries in `lib`, where its nvcc does not look.
        libraries = f"-L{Path(toolchain.nvcc).parents[1] / 'lib'}"
        command = [toolchain.nvcc, *host, *cuda, libraries, *arguments, SOURCES / "cuda/launch.cu"]
    else:
        command = [toolchain.cxx, *_HOST_FLAGS, *arguments]
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        scratch = Path(folder, library.name)
        library.with_name("build.log").write_text(execute([*command, "-o", scratch]))
        scratch.replace(library)
