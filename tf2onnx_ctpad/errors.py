"""Errors and warnings whose text is meant for the user."""

from __future__ import annotations

import importlib
import logging
import re
import warnings
from collections.abc import Collection, Iterable
from typing import Any

_INSTALL_COMMANDS = {
    "tensorflow": "pip install tensorflow",
    "h5py": "pip install tensorflow",
    "tf2onnx": "pip install tf2onnx",
    "onnxruntime": "pip install onnxruntime-gpu (or, without an NVIDIA GPU, pip install onnxruntime)",
    "PIL": "pip install pillow (it is in our `data` extra)",
    "scipy": "pip install scipy (it is in our `data` extra)",
    "tifffile": "pip install tifffile imagecodecs (they are in our `data` extra)",
    "imagecodecs": "pip install imagecodecs (it is in our `data` extra)",
    "soundfile": "pip install soundfile (it is in our `data` extra)",
    "dask": "pip install 'dask[array]' (it is in our `dask` extra)",
    "nibabel": "pip install nibabel (it is in our `data` extra)",
}


class CtpadError(ValueError):
    """Bad input, or a missing piece. The message names the cause."""


class LayerError(CtpadError):
    """One layer cannot be converted or repaired."""

    def __init__(self, layer: str, reason: str) -> None:
        super().__init__(layer, reason)
        self.layer = layer
        self.reason = reason

    def __str__(self) -> str:
        return f"layer {self.layer!r}: {self.reason}"


class UnsupportedOps(CtpadError):
    """The model has ops that no handler converts."""


class ModelDiffers(CtpadError):
    """Verification found a clear difference between a model and its source. To a command, that is a finding."""


class CtpadWarning(UserWarning):
    """The work was done, but the result may not be what the user expects."""


def warn(message: str) -> None:
    warnings.warn(message, CtpadWarning, stacklevel=3)


def tell(notices: Iterable[str]) -> None:
    """Log what a Python caller should know about a model that is right, and so gets no `CtpadWarning`."""
    for notice in notices:
        logging.getLogger("tf2onnx_ctpad").warning("%s", printable(notice))


def warn_no_effect(flag: str, circumstance: str) -> None:
    warnings.warn(f"{flag} has no effect {circumstance}", CtpadWarning, stacklevel=3)


def require(module: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise CtpadError(f"this needs {package} ({summary(error)}). Run: {_INSTALL_COMMANDS[package]}") from error


def require_choice(what: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise CtpadError(f"unknown {what} {value!r}: choose from {', '.join(choices)}")


def summary(error: BaseException, limit: int = 400) -> str:
    """Return another library's error on one line, without the stack traces that TensorFlow embeds."""
    traced = getattr(error, "ag_error_metadata", None)  # AutoGraph puts a stack trace before the cause.
    text = str(traced.cause_message if traced else getattr(error, "message", None) or error)
    text = re.sub(r"(?s)Detected at node.*?Node: |make_sure failure: ", "", text)
    text = re.sub(
        r'Detected at node \S+ defined at \(most recent call last\):|File "[^"]*", line \d+, in \S+', "", text
    )
    text = re.split(
        r"=== Source Location|Stack trace for|Original stack trace|(?:Call a|A)rguments received by|\[\[\{\{node", text
    )[0]
    text = " ".join(re.sub(r"\x1b\[\d+m", "", text).split()) or type(error).__name__
    if re.search(r"(?i)cuda|cudnn|cublas", text):  # Their cause comes after long paths and C++ signatures.
        limit *= 10
        return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return text if len(text) <= limit else text[:limit] + "..."


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a model cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
