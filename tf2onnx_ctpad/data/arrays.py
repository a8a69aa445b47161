"""Reading `.npy` and `.npz` files, and the limit on any input's size."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from tf2onnx_ctpad.common.files import PathLike, read_head
from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.ir.nodes import Array

ANY_INPUT = ""  # As a name, this means the only input that is not a scalar.
MOST_ELEMENTS = 1 << 28  # This is a GiB of float32.


def require_room(shape: Sequence[int], what: str) -> None:
    """Raise if `shape` is over the limit. Call this before allocating anything of that shape."""
    if math.prod(map(int, shape)) > MOST_ELEMENTS:
        raise CtpadError(
            f"{what} is too large: {list(map(int, shape))} is over the limit of {MOST_ELEMENTS:,} elements"
        )


def is_numpy_file(path: PathLike) -> bool:
    return read_head(path).startswith((b"PK", b"\x93NUMPY"))


def load_arrays(path: PathLike) -> dict[str, Array]:
    with open_arrays(path) as readers:
        return {name: read() for name, read in readers.items()}


def map_arrays(path: Path) -> dict[str, Array]:
    """Map a `.npy` file of any size. An `.npz` is read."""
    if read_head(path).startswith(b"PK"):
        return load_arrays(path)
    with _reading(path):
        return {ANY_INPUT: np.load(path, mmap_mode="r")}


@contextmanager
def open_arrays(path: PathLike) -> Iterator[dict[str, Callable[[], Array]]]:
    """Yield a function for each of the file's arrays, which reads it."""
    if not is_numpy_file(path):
        raise CtpadError(f"{path} is not a .npy or .npz file. Pickles are refused, since loading one can run code")
    with Path(path).open("rb") as stream:

        def read(name: str | None) -> Array:
            with _reading(path):
                return _read_array(stream if name is None else archive.open(name), path)

        if stream.read(2) != b"PK":
            yield {ANY_INPUT: partial(read, None)}
            return
        with _reading(path):
            archive = zipfile.ZipFile(stream)
        yield {name.removesuffix(".npy"): partial(read, name) for name in archive.namelist()}


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except CtpadError:
        raise
    except Exception as error:  # NumPy parses a header as Python, and passes on whatever that raises.
        if "pickle" in str(error):
            raise CtpadError(
                f"{path} holds pickled arrays, which are refused, since loading one can run code"
            ) from error
        raise CtpadError(f"{path} is cut off or damaged: {summary(error)}") from error


def _read_array(stream: IO[bytes], path: PathLike) -> Array:
    stream.seek(0)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    require_room(read_header(stream)[0], f"an array in {path}")
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)
