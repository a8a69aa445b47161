"""Stub CUDA libraries, on which onnxruntime-gpu's real CUDA provider loads without a GPU.

The provider then partitions a graph as it would on a GPU. Such a session computes no values.
"""

from __future__ import annotations

import hashlib
import importlib.util
import mmap
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tf2onnx_ctpad.common.files import building_in_cache, cache_folder
from tf2onnx_ctpad.common.programs import execute, find_compiler
from tf2onnx_ctpad.errors import CtpadError

_SOURCE = Path(__file__).with_suffix(".c")
_LIBRARY = re.compile(rb"lib(?:cu|nv)[\w-]+\.so\.\d+(?=\0)")
# cuDNN is opened at run time and its functions are looked up by name, so the ELF tables would not list them all.
_FUNCTION = re.compile(rb"\0((?:__)?(?:cu(?:da|dnn|blas|fft|rand|sparse)?|nvrtc)[A-Z]\w+)(?=\0)")


def provider_file() -> Path | None:
    spec = importlib.util.find_spec("onnxruntime")
    folder = Path(spec.origin).parent / "capi" if spec and spec.origin else None
    return next(folder.glob("*onnxruntime_providers_cuda.*"), None) if folder else None


def libraries(further_sources: Sequence[Path] = ()) -> Path:
    """Return the folder of stub libraries, built once for each provider. Raise if they cannot be built here."""
    provider = provider_file()
    if provider is None:
        raise CtpadError("onnxruntime-gpu is not installed. Install it in place of onnxruntime: no GPU is needed")
    if sys.platform != "linux":
        raise CtpadError("without a working GPU, the CUDA provider can be asked only on Linux")
    sources = [_SOURCE, *further_sources]
    digest = hashlib.sha256(f"{provider}{provider.stat().st_size}{provider.stat().st_mtime_ns}".encode())
    for source in (*sources, Path(__file__)):
        digest.update(source.read_bytes())
    folder = cache_folder() / f"null-cuda-{digest.hexdigest()[:16]}"
    with building_in_cache():
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                built = _build(provider, sources, Path(scratch))
                with suppress(OSError):  # Another process may have been quicker.
                    built.rename(folder)
    return folder


def _build(provider: Path, sources: list[Path], scratch: Path) -> Path:
    compiler = find_compiler("C", "CC", ["gcc", "cc", "clang"])
    with provider.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        needed = {name.decode() for name in _LIBRARY.findall(content)} | {"libcudnn.so.9"}
        functions = {name.decode() for name in _FUNCTION.findall(content)}
    functions |= {name.removeprefix("__") for name in functions}  # The linker stores a name inside a longer one.
    defaults = scratch / "defaults.c"
    defaults.write_text("".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in functions))
    objects = [scratch / f"{source.stem}.o" for source in (*sources, defaults)]
    for source, target in zip((*sources, defaults), objects, strict=True):
        execute([compiler, "-c", "-fPIC", source, "-o", target])

    result = scratch / "libraries"
    result.mkdir()
    versions = scratch / "versions"
    for name in needed:  # The provider asks for symbols whose version is the library's own name.
        versions.write_text(f"{name} {{ global: *; }};")
        linking = ["-Xlinker", f"-soname={name}", "-Xlinker", f"--version-script={versions}"]
        execute([compiler, "-shared", *objects, *linking, "-o", result / name])
    return result
