"""Running the Python code that `--import` names, and collecting what it defines."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from tf2onnx_ctpad.errors import CtpadError, summary


@contextlib.contextmanager
def as_a_script(name: str) -> Iterator[None]:
    """Our own flags are not for the user's script, and standard output may be taken by a JSON report."""
    with mock.patch.object(sys, "argv", [name]), contextlib.redirect_stdout(sys.stderr):
        yield


def run_imports(targets: Sequence[str]) -> dict[str, Any]:
    """Import each file or module, and return the names that they bind. A later one wins."""
    names: dict[str, Any] = {}
    for target in targets:
        with as_a_script(target):
            try:
                module = _imported(target)
            except SystemExit as error:
                raise CtpadError(
                    f"--import {target} exits when it is imported. Put its script under `if __name__ == '__main__':`"
                ) from error
            except Exception as error:
                raise CtpadError(f"--import {target} failed: {type(error).__name__}: {summary(error)}") from error
        names |= {name: value for name, value in vars(module).items() if not name.startswith("__")}
    return names


def _imported(target: str) -> ModuleType:
    if not Path(target).exists():
        with _importing_from(Path.cwd()):
            return importlib.import_module(target)
    path = Path(target).resolve()
    if path.is_dir() or path.with_name("__init__.py").exists():  # Its relative imports need its package.
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        with _importing_from(root):
            return importlib.import_module(".".join(path.with_suffix("").relative_to(root).parts))
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(path.stem, loader, origin=str(path)))
    module.__file__ = str(path)
    sys.modules.setdefault(path.stem, module)  # A file that is named like a loaded module must not replace that.
    with _importing_from(path.parent):
        loader.exec_module(module)
    return module


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.path.append(str(folder))  # A layer may import its neighbour only when it is called.
