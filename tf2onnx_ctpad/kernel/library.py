"""Finding the kernel library, which needs no compiler, and building it into the cache if there is none."""

from __future__ import annotations

import hashlib
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tf2onnx_ctpad import __version__
from tf2onnx_ctpad.common.files import building_in_cache, cache_folder
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.kernel import build
from tf2onnx_ctpad.kernel.facts import facts_of
from tf2onnx_ctpad.kernel.toolchain import find_nvcc, find_toolchain

VARIABLE = "CTPAD_KERNEL_LIBRARY"


def kernel_library(*, cpu_only: bool = False) -> Path:
    """Return the path of the custom-op library for `ctpad::PaddedConvTranspose`.

    That is the one that CTPAD_KERNEL_LIBRARY names, or the cache's, or else one that is built now. It has the CUDA
    kernel if nvcc is found and `cpu_only` is false. Give the path to `SessionOptions.register_custom_ops_library`, or
    to its equivalent in C++ or C#.
    """
    return _named() or from_cache(cpu_only)


def found_library() -> Path | None:
    """Return the best library that already exists, without building one."""
    return _named() or next(filter(_loads, (_cached_path(cuda) for cuda in (True, False))), None)


def from_cache(cpu_only: bool) -> Path:
    """Return the cached library, building it first if necessary."""
    with_cuda, plain = _cached_path(True), _cached_path(False)
    if _loads(with_cuda) and not cpu_only:
        return with_cuda
    if _loads(plain) and (cpu_only or not find_nvcc()):
        return plain
    try:
        toolchain = find_toolchain(cpu_only)
    except CtpadError:
        if existing := next(filter(_loads, (plain, with_cuda)), None):
            return existing
        raise
    library = _cached_path(bool(toolchain.nvcc))
    with building_in_cache(), _locked(cache_folder()):
        if not _loads(library):  # The build that we waited for may have made it.
            build.compile_library(toolchain, library)
    return library


def _named() -> Path | None:
    if not os.environ.get(VARIABLE):
        return None
    library = Path(os.environ[VARIABLE]).absolute()
    try:
        facts_of(library)
    except CtpadError as error:
        raise CtpadError(f"{VARIABLE} must name the file that `build-kernel -o` wrote: {error}") from error
    return library


def _loads(library: Path) -> bool:
    try:
        facts_of(library)
    except CtpadError:
        return False
    return True


def _cached_path(with_cuda: bool) -> Path:
    """Return the library's path in the cache. The key leaves out the compilers, so a machine without any finds it."""
    digest = hashlib.sha256(f"{__version__}{platform.machine()}".encode())
    for source in (*sorted(build.SOURCES.rglob("*.*")), Path(build.__file__)):
        digest.update(source.read_bytes())
    return cache_folder() / digest.hexdigest()[:16] / f"libctpad_{'cuda' if with_cuda else 'cpu'}.so"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import fcntl  # Windows lacks it, and this module must still import there.

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
