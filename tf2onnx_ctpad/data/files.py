"""Finding the files that a folder or a pattern stands for, and pairing those of several inputs."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.data import pictures
from tf2onnx_ctpad.data.reading import FORMATS, SOUND_SUFFIXES, TIFF_SIGNATURES
from tf2onnx_ctpad.errors import CtpadError

_SUFFIX = re.compile(r"(?i)(\.ome|\.nii)?\.\w+$")
_READ = (".npy", ".npz", ".tif", ".tiff", ".btf", ".svs", ".nii", *SOUND_SUFFIXES)
# These are data too. They are refused by name, since passing over them would shrink the test in silence.
_NOT_READ = (".dcm", ".nrrd", ".mha", ".mhd", ".czi", ".nd2", ".lif", ".heic", ".exr", ".m4a", ".aac", ".mp4")
_NOT_READ_VOLUMES = (".img", ".mgh", ".mgz", ".mnc")
_SIGNATURES = (b"\x89PNG", b"RIFF", b"\x93NUMPY", *TIFF_SIGNATURES, *pictures.CODECS)


@dataclass(frozen=True)
class Listing:
    """What a path stands for. Names are relative to the folder that was given, so that a report holds no other path."""

    files: dict[Path, str]
    passed_over: list[str]  # The other files, which are no data. Hidden ones do not count.


def is_collection(location: PathLike) -> bool:
    """Return whether `location` is a folder or a pattern. A file such as `scan[1].png` is neither."""
    text = os.fspath(location)
    return os.path.isdir(text) if os.path.lexists(text) else bool(re.search(r"[*?[]", text))  # noqa: PTH112


def listing(location: PathLike) -> Listing:
    path = Path(location)
    if not is_collection(location):
        return Listing({path: path.name}, [])
    # A folder that exists is meant as it is written, even if it is called `run[1]`.
    folder = next(item for item in (path, *path.parents) if item.is_dir())
    names = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    seen: set[str] = set()
    found = sorted({file for name in names for file in _files_in(folder / name, seen)})
    named = {file: Path(os.path.relpath(file, folder)).as_posix() for file in found}
    files = {file: name for file, name in named.items() if _should_be_data(file)}
    return Listing(files, [name for file, name in named.items() if file not in files])


def data_files(location: PathLike) -> dict[Path, str]:
    """Return the data files that `location` stands for, with their names. Raise if there are none."""
    if files := listing(location).files:
        return files
    raise CtpadError(f"no file that is {FORMATS} {'is in' if Path(location).is_dir() else 'matches'} {location}")


def _files_in(path: Path, seen: set[str]) -> Iterator[Path]:
    """Go through subfolders, and follow links. A folder that several lead to is taken once."""
    if not path.is_dir():
        yield path
    elif (real := os.path.realpath(path)) not in seen:
        seen.add(real)
        try:
            children = sorted(item for item in path.iterdir() if not item.name.startswith("."))
        except OSError as error:
            raise CtpadError(f"cannot read {path}: {error.strerror}") from error
        for child in children:
            yield from _files_in(child, seen)


@functools.cache
def _suffixes() -> tuple[str, ...]:
    return (*_READ, ".nii.gz", *_NOT_READ, *_NOT_READ_VOLUMES, *pictures.suffixes())


def _should_be_data(path: Path) -> bool:
    if not path.exists():  # It is a dangling link, which may stand for a whole folder.
        return True
    if not path.is_file():
        return False
    if (is_known := path.name.lower().endswith(_suffixes())) or not os.access(path, os.R_OK):
        return is_known
    with path.open("rb") as stream:
        head = stream.read(132)
    return head.startswith(_SIGNATURES) or head[128:] == b"DICM"


def paired_by_name(files: Mapping[str, Sequence[Path]]) -> dict[str, list[Path]]:
    """Order each input's files so that they pair up, as a.png with a.npy, or img_7.png with mask_7.png."""
    first = next(iter(files))
    for key_of in (_stems, _varying_parts):
        keyed = {name: dict(zip(key_of(own), own, strict=True)) for name, own in files.items()}
        if all(len(keyed[name]) == len(files[name]) and keyed[name].keys() == keyed[first].keys() for name in files):
            return {name: [own[key] for key in keyed[first]] for name, own in keyed.items()}
    stems = {name: _stems(own) for name, own in files.items()}
    if set.intersection(*map(set, stems.values())):
        keyed = {name: dict(zip(stems[name], own, strict=True)) for name, own in files.items()}
    for own in keyed.values():
        for key, path in own.items():
            if lacking := [name for name in keyed if key not in keyed[name]]:
                raise CtpadError(
                    f"the files of several inputs pair by name, and {path} has no partner for {lacking[0]}"
                )
    raise CtpadError("the files of several inputs pair by name, and one input has two files of one name")


def without_suffix(name: str) -> str:
    return _SUFFIX.sub("", name)


def _stems(paths: Sequence[Path]) -> list[str]:
    return [without_suffix(path.name) for path in paths]


def _varying_parts(paths: Sequence[Path]) -> list[str]:
    """Return each path without the words and numbers that all of them have at the same place."""
    words = [re.findall(r"\d+|[^\W\d_]+", without_suffix(str(path))) for path in paths]
    if len(set(map(len, words))) == 1:
        varying = [index for index, column in enumerate(zip(*words, strict=True)) if len(set(column)) > 1]
        return [" ".join(own[index] for index in varying) for own in words]
    for end in (0, -1):
        while all(own and own[end] == words[0][end] for own in words):
            for own in words:
                del own[end]
    return list(map(" ".join, words))
