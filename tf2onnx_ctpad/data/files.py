"""Finding the files that a folder or a pattern stands for, and pairing those of several inputs."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.errors import CtpadError, warn

_SUFFIX = re.compile(r"(?i)\.(npy|npz|png|jpe?g|(ome\.)?(tiff?|btf)|wav|nii|nii\.gz)$")
_FORMATS = ".npy, .npz, PNG, JPEG, TIFF, WAV or NIfTI"


def is_collection(location: PathLike) -> bool:
    """Return whether `location` is a folder or a pattern. A file such as `scan[1].png` is neither."""
    text = os.fspath(location)
    return os.path.isdir(text) if os.path.lexists(text) else bool(re.search(r"[*?[]", text))  # noqa: PTH112


def files_at(location: PathLike) -> list[Path]:
    """Return every file that `location` stands for, whatever its format. Hidden ones are left out."""
    if not is_collection(location):
        return [Path(location)]
    path = Path(location)
    # A folder that exists is meant as it is written, even if it is called `run[1]`.
    folder = next(item for item in (path, *path.parents) if item.is_dir())
    pattern = "*" if folder == path else str(path.relative_to(folder))
    found = (folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return sorted(item for item in found if item.is_file())


def data_files_at(location: PathLike) -> list[Path]:
    """Return the data files that `location` stands for. Raise if there are none, and warn of any others."""
    found = files_at(location)
    if not is_collection(location):
        return found
    files = [path for path in found if _SUFFIX.search(path.name)]
    if not files and Path(location).is_dir():
        raise CtpadError(f'{location} holds no {_FORMATS} file. For its subfolders, give "{Path(location, "**", "*")}"')
    if not files:
        raise CtpadError(f"no {_FORMATS} file matches {location}")
    if others := [path for path in found if not _SUFFIX.search(path.name)]:
        warn(f"{len(others)} file(s) of {location}, such as {others[0].name}, were left out: they are not {_FORMATS}")
    return files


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


def _stems(paths: Sequence[Path]) -> list[str]:
    return [_SUFFIX.sub("", path.name) for path in paths]


def _varying_parts(paths: Sequence[Path]) -> list[str]:
    """Return each path without the words and numbers that all of them have at the same place."""
    words = [re.findall(r"\d+|[^\W\d_]+", _SUFFIX.sub("", str(path))) for path in paths]
    if len(set(map(len, words))) == 1:
        varying = [index for index, column in enumerate(zip(*words, strict=True)) if len(set(column)) > 1]
        return [" ".join(own[index] for index in varying) for own in words]
    for end in (0, -1):
        while all(own and own[end] == words[0][end] for own in words):
            for own in words:
                del own[end]
    return list(map(" ".join, words))
