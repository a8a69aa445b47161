"""Finding the compilers."""

from __future__ import annotations

import platform
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tf2onnx_ctpad.common.programs import execute, find_compiler
from tf2onnx_ctpad.errors import CtpadError

_ARCHITECTURES = (50, 60, 70, 75, 80, 86, 89, 90, 100, 120)  # Later GPUs of the same major version run these too.
_JETSON_ARCHITECTURES = (53, 62, 72, 87, 110)  # Jetson GPUs need code for their exact architecture.


@dataclass(frozen=True)
class Toolchain:
    cxx: str
    nvcc: str | None

    def cuda_release(self) -> str | None:
        found = self.nvcc and re.search(r"release (\d+\.\d+)", execute([self.nvcc, "--version"]))
        return found[1] if found else None

    def architectures(self) -> list[int]:
        if self.nvcc is None:
            return []
        known = set(map(int, re.findall(r"sm_(\d+)", execute([self.nvcc, "--list-gpu-code"]))))
        wanted = {*_ARCHITECTURES, *(_JETSON_ARCHITECTURES if platform.machine() == "aarch64" else ())}
        if not wanted & known:
            raise CtpadError(f"{self.nvcc} cannot build for sm_50 or later")
        return sorted(wanted & known)

    def has_static_runtime(self) -> bool:
        """Return whether the static C++ library is installed. Some distributions package it separately."""
        return Path(execute([self.cxx, "-print-file-name=libstdc++.a"]).strip()).is_absolute()


def find_nvcc() -> str | None:
    from_extra = (str(path) for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/nvcc"))
    return shutil.which("nvcc") or next(from_extra, None)


def find_toolchain(cpu_only: bool = False) -> Toolchain:
    if sys.platform == "win32":
        raise CtpadError("the kernel does not build on Windows. Use WSL, or the crop strategy")
    return Toolchain(find_compiler("C++", "CXX", ["g++", "c++", "clang++"]), None if cpu_only else find_nvcc())
