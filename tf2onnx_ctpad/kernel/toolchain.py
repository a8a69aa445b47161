"""Finding the compilers and onnxruntime's headers."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.common.programs import execute
from tf2onnx_ctpad.errors import CtpadError

_HEADER = "onnxruntime_c_api.h"
_HEADER_FOLDERS = ("", "include", "include/onnxruntime", "include/onnxruntime/core/session", "onnxruntime/core/session")
_ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)  # a later GPU of the same major version runs these too
_GET_HEADERS = (
    f"Pass the folder that holds {_HEADER} as --ort-include (`include` in onnxruntime's release archives, 1.17 or "
    "later), or install micromamba or conda, and it will be fetched from conda-forge's onnxruntime-cpp"
)


@dataclass(frozen=True)
class Toolchain:
    cxx: str
    nvcc: str | None

    def fingerprint(self) -> str:
        return "".join(execute([tool, "--version"]) for tool in (self.cxx, self.nvcc) if tool)

    def architecture_flags(self) -> list[str]:
        """Machine code for each architecture that this nvcc knows, and PTX of the newest for later GPUs."""
        assert self.nvcc is not None
        known = set(map(int, re.findall(r"sm_(\d+)", execute([self.nvcc, "--list-gpu-code"]))))
        wanted = [number for number in _ARCHITECTURES if number in known]
        if not wanted:
            raise CtpadError(f"{self.nvcc} cannot build for sm_75 or later")
        flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in wanted]
        return [*flags, f"-gencode=arch=compute_{wanted[-1]},code=compute_{wanted[-1]}"]


def find_toolchain(cpu_only: bool = False) -> Toolchain:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++", "clang++"]
    cxx = next(filter(None, map(shutil.which, names)), None)
    if sys.platform == "win32":
        raise CtpadError("the kernel does not build on Windows. Use WSL, or the crop strategy")
    if cxx is None:
        raise CtpadError(f"no C++ compiler was found ({', '.join(names)}). Install g++, or name one in CXX")
    from_extra = (str(path) for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/nvcc"))
    return Toolchain(cxx, None if cpu_only else shutil.which("nvcc") or next(from_extra, None))


def find_headers(given: PathLike | None, cache: Path) -> Path:
    if given:
        if found := _headers_under(Path(given)):
            return found
        raise CtpadError(f"there is no {_HEADER} of onnxruntime 1.17 or later in {given}")
    fetched = cache / "onnxruntime-headers"
    prefixes = [os.environ.get("CONDA_PREFIX"), sys.prefix, "/usr/local", "/usr", "/opt/homebrew", fetched]
    return next(filter(None, (_headers_under(Path(prefix)) for prefix in prefixes if prefix)), None) or _fetch(fetched)


def _headers_under(prefix: Path) -> Path | None:
    for header in (prefix / folder / _HEADER for folder in _HEADER_FOLDERS):
        version = re.search(rb"#define ORT_API_VERSION (\d+)", header.read_bytes()) if header.is_file() else None
        if version and int(version[1]) >= 17:
            return header.parent
    return None


def _fetch(target: Path) -> Path:
    manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if manager is None:
        raise CtpadError(f"onnxruntime's C headers were not found, and its wheels have none. {_GET_HEADERS}")
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        prefix = Path(folder, "prefix")
        channel = ["--override-channels", "-c", "conda-forge"]
        try:
            execute([manager, "create", "-y", "-q", "-p", prefix, *channel, "--no-deps", "onnxruntime-cpp>=1.17"])
        except CtpadError as error:
            raise CtpadError(f"cannot fetch onnxruntime's C headers: {error}. {_GET_HEADERS}") from error
        headers = _headers_under(prefix)
        if headers is None:
            raise CtpadError(f"conda-forge's onnxruntime-cpp has no {_HEADER}. {_GET_HEADERS}")
        shutil.copytree(headers, Path(folder, "headers")).rename(target)
    return target
