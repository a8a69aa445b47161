"""Every strategy, by the name that users give it.

`--help` lists these names, and must import neither NumPy nor onnx. So an entry is a function that fetches the strategy.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tf2onnx_ctpad.conv_transpose.strategies.interface import Strategy

DEFAULT = "crop"  # It takes every layer, so it is also what a layer gets when another strategy refuses it.


def _from_files(*names: str) -> dict[str, Callable[[], Strategy]]:
    def fetcher(name: str) -> Callable[[], Strategy]:
        return lambda: importlib.import_module(f"{__package__}.{name}").STRATEGY

    return {name: fetcher(name) for name in names}


STRATEGIES = _from_files(DEFAULT, "grow", "subpixel", "kernel", "explicit")
