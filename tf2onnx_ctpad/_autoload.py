"""Registers our handlers inside the stock `python -m tf2onnx.convert`, which has no plugin loading.

The `.pth` file calls `arm` while Python starts, which is too early to import TensorFlow. So we wait for the stock
command to import the module that we hook, and register right after that import.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _AfterImport(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "tf2onnx.tfonnx":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_register(module: ModuleType) -> None:
            execute(module)
            from tf2onnx_ctpad.cli.stock_command import attach

            attach()

        spec.loader.exec_module = execute_then_register  # type: ignore[method-assign]
        return spec


def arm() -> None:
    if not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):  # A venv reads its .pth files twice.
        sys.meta_path.insert(0, _AfterImport())
