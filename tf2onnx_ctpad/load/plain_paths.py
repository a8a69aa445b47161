"""Names for files that TensorFlow and Keras would misread under their own."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def without_wildcards(path: Path) -> Iterator[str]:
    """Yield `path`, which is a folder or a checkpoint's prefix, or else a plain name that links to it.

    The checkpoint reader takes a name such as `run[1]` for a pattern, and finds nothing.
    """
    if not set(str(path)) & set("*?["):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "model")
        for item in path.absolute().parent.iterdir():
            if item.name == path.name or item.name.startswith(f"{path.name}."):
                plain.with_name(plain.name + item.name.removeprefix(path.name)).symlink_to(item)
        yield str(plain)


@contextmanager
def named_for_keras(path: Path, suffix: str) -> Iterator[str]:
    """Yield the file, or a copy that ends in `suffix`, since Keras picks its reader by the exact extension."""
    if path.is_dir() or (path.name.endswith(suffix) and path.name.endswith(".weights.h5") == (suffix == ".weights.h5")):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield str(shutil.copyfile(path, Path(folder, f"model{suffix}")))
