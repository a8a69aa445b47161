"""Counting the instructions of the CUDA kernel's main loop. These are counts, not times."""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import dataclass
from importlib.metadata import files
from pathlib import Path

LARGE_TILE = "TileILi64ELi8ELi32E"


@dataclass(frozen=True)
class MainLoop:
    instructions: int
    multiply_adds: int


def _tool(name: str) -> Path:
    return next(Path(str(file.locate())) for file in files(f"nvidia-cuda-{name}") or () if file.name == name)


def main_loops(library: Path, architecture: int, tile: str = LARGE_TILE) -> list[MainLoop]:
    """For float32 and float16: the shortest loop that holds all of the multiply-adds, with all its branches."""
    command = [str(_tool("cuobjdump")), "-sass", "-arch", f"sm_{architecture}", str(library)]
    environment = os.environ | {"PATH": str(_tool("nvdisasm").parent)}
    listing = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    functions = [text for text in listing.split("Function : ") if tile in text.partition("\n")[0]]
    return list(map(_main_loop, functions))


def _main_loop(function: str) -> MainLoop:
    lines = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", function)}
    products = [address for address, text in lines.items() if "FFMA" in text]
    jumps = [(int(to[1], 16), at) for at, text in lines.items() if (to := re.search(r"BRA.* 0x([0-9a-f]+)", text))]
    loops = [(begin, end) for begin, end in jumps if begin <= min(products) and end >= max(products)]
    return MainLoop(min(sum(begin <= address <= end for address in lines) for begin, end in loops), len(products))
