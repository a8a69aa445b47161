"""Paths for TensorFlow's checkpoint reader, which takes a name such as `run[1]` for a pattern and finds nothing."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def without_wildcards(path: Path) -> Iterator[str]:
    """Yield `path`, which is a folder or a checkpoint's prefix, or else a plain name that links to it."""
    if not set(str(path)) & set("*?["):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "model")
        for item in path.absolute().parent.iterdir():
            if item.name == path.name or item.name.startswith(f"{path.name}."):
                plain.with_name(plain.name + item.name.removeprefix(path.name)).symlink_to(item)
        yield str(plain)
