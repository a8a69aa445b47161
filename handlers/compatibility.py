"""Which tf2onnx and TensorFlow we run on, and what to say about any other."""

from __future__ import annotations

import inspect
from typing import Any

import tensorflow as tf
import tf2onnx

from tf2onnx_ctpad.errors import CtpadError, warn

# These are the releases that CI runs.
TESTED = {"tf2onnx": ("1.16", "1.17"), "tensorflow": ("2.15", "2.22")}


def warn_if_untested() -> None:
    for name, version in (("tf2onnx", tf2onnx.__version__), ("tensorflow", tf.__version__)):
        if ".".join(version.split(".")[:2]) not in TESTED[name]:
            tested = " and ".join(TESTED[name])
            warn(f"{name} {version} is untested (we test {tested}). Prove the result with `tf2onnx-ctpad check`")


def moved(what: str) -> CtpadError:
    return CtpadError(
        f"the internals of tf2onnx {tf2onnx.__version__} have moved: {what}. "
        f'Run: pip install "tf2onnx=={TESTED["tf2onnx"][-1]}.*"'
    )


def internal(owner: Any, name: str, *parameters: str) -> Any:
    """Return the tf2onnx function `owner.name`, after checking that it still takes `parameters`."""
    function = getattr(owner, name, None)
    if not callable(function):
        raise moved(f"{owner.__name__}.{name} is gone")
    if missing := set(parameters) - set(inspect.signature(function).parameters):
        raise moved(f"{owner.__name__}.{name} no longer takes {', '.join(sorted(missing))}")
    return function
