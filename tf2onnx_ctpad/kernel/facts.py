"""The build facts that a kernel library reports, and what a machine needs to run it."""

from __future__ import annotations

import ctypes
import json
import platform
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from tf2onnx_ctpad.errors import CtpadError

_FIRST_DRIVER = {"11": 450, "12": 525, "13": 580}  # The oldest driver for each major release of CUDA.


@dataclass(frozen=True)
class LibraryFacts:
    version: str
    has_cuda: bool
    cpu: str | None = None  # The instruction set that it uses on this processor.
    cuda: str | None = None  # The CUDA toolkit's release.
    architectures: tuple[int, ...] = ()


def facts_of(library: Path) -> LibraryFacts:
    try:
        _require_whole(library)
        loaded = ctypes.CDLL(str(library.absolute()))
    except OSError as error:
        raise CtpadError(f"cannot load the kernel library: {error}") from error
    if not hasattr(loaded, "ctpad_cpu_run"):
        raise CtpadError(f"{library} is not our kernel library")
    has_cuda = hasattr(loaded, "ctpad_cuda_run")
    if not hasattr(loaded, "ctpad_describe"):
        return LibraryFacts("0.1.0", has_cuda)
    loaded.ctpad_describe.restype = ctypes.c_char_p
    said = json.loads(loaded.ctpad_describe())
    return LibraryFacts(said["version"], has_cuda, said["cpu"], said["cuda"], tuple(said["architectures"]))


def _require_whole(library: Path) -> None:
    """Raise if the file is truncated, since loading it would kill the process. ELF files end with a section table."""
    with library.open("rb") as stream:
        header = stream.read(64)
    if header.startswith(b"\x7fELF\x02\x01") and len(header) == 64:
        start, entry_size, entries = struct.unpack_from("<Q10xHH", header, 40)
        if start + entry_size * entries > library.stat().st_size:
            raise CtpadError(f"{library} is cut off")


def requirements(library: Path) -> list[str]:
    facts = facts_of(library)
    content = library.read_bytes()
    needs = [f"{platform.system()} on {platform.machine()}", "onnxruntime 1.17 or later"]
    for prefix, name in ((b"GLIBC", "glibc"), (b"GLIBCXX", "a libstdc++ with GLIBCXX")):
        versions = re.findall(rb"\0%s_([\d.]+)(?=\0)" % prefix, content)
        if newest := max(versions, key=lambda version: list(map(int, version.split(b"."))), default=None):
            needs.append(f"{name} {newest.decode()} or later")
    if facts.cuda:
        driver = _FIRST_DRIVER.get(facts.cuda.partition(".")[0])
        needs.append(f"for the GPU, a driver for CUDA {facts.cuda}" + (f" ({driver} or later)" if driver else ""))
        needs.append(f"a GPU of {', '.join(f'sm_{number}' for number in facts.architectures)}, or a newer one")
    return needs
