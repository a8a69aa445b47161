"""Writing files so that a failure or an interrupt leaves the destination as it was."""

from __future__ import annotations

import itertools
import os
import stat
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tf2onnx_ctpad.errors import CtpadError

PathLike = str | os.PathLike[str]


@contextmanager
def scratch_beside(path: Path, suffix: str = ".tmp") -> Iterator[Path]:
    """Yield a temporary path in `path`'s folder, and remove it afterwards. Disk errors are reported against `path`."""
    try:
        if path.exists() and not path.is_file():
            raise CtpadError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f".ctpad-{uuid.uuid4().hex[:12]}{suffix}")
        try:
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise CtpadError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: PathLike, mode_of: PathLike | None = None) -> Iterator[Path]:
    """Yield an empty file that then takes the place of `path`. From the start it has the mode of that, or `mode_of`."""
    target = Path(os.path.realpath(path))  # Write through a link instead of replacing it.
    with scratch_beside(target) as scratch:
        with scratch.open("xb") as stream:
            mode = Path(mode_of or target).stat().st_mode if mode_of or target.exists() else None
            scratch.chmod((mode or scratch.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)
            yield scratch
            os.fsync(stream.fileno())
        scratch.chmod(mode or scratch.stat().st_mode)
        scratch.replace(target)


@contextmanager
def atomic_writer(path: PathLike, mode_of: PathLike | None = None) -> Iterator[BinaryIO]:
    with replacing(path, mode_of) as scratch, scratch.open("wb") as stream:
        yield stream


def write_atomically(path: PathLike, content: bytes, mode_of: PathLike | None = None) -> None:
    with atomic_writer(path, mode_of) as stream:
        stream.write(content)


def unused_stem(stem: Path, suffixes: Sequence[str]) -> Path:
    """Return `stem`, numbered if necessary so that no file has it with any of `suffixes`."""
    numbered = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(2))
    return next(
        candidate
        for candidate in itertools.chain([stem], numbered)
        if not any(os.path.lexists(f"{candidate}{suffix}") for suffix in suffixes)
    )


def read_head(path: PathLike) -> bytes:
    """Return the first bytes of an input file. Raise if it is unreadable, empty or a Git LFS pointer."""
    try:
        with Path(path).open("rb") as stream:
            head = stream.read(4096)
    except OSError as error:
        raise CtpadError(f"cannot read {path}: {error.strerror or error}") from error
    if not head:
        raise CtpadError(f"{path} is empty")
    if head.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise CtpadError(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
    return head


def cache_folder() -> Path:
    common = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("CTPAD_CACHE") or Path(common, "tf2onnx-ctpad")).absolute()


@contextmanager
def building_in_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CtpadError(
            f"cannot build in {cache_folder()}: {error.strerror}. Set CTPAD_CACHE to another folder"
        ) from error
