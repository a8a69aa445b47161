"""A second input size, to time a model whose inputs keep changing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.runtime.runnable import Feed, Runnable

# Each of these gives a dynamic axis its new size. The smallest change that the model takes is the fairest.
_CHANGES: list[Callable[[int, int], int]] = [
    lambda axis, size: size + 32 if axis else size,
    lambda axis, size: size * 2 if axis else size,
    lambda axis, size: size if axis else size + 1,
]


def at_another_size(model: Runnable, feed: Feed) -> Feed | None:
    """Return `feed` at another size, or None if the model's sizes are fixed or it takes none of those that we try."""
    declared = {item.name: item.shape for item in model.inputs}
    for change in _CHANGES:
        other = {}
        for name, value in feed.items():
            sizes = enumerate(zip(value.shape, declared[name] or (None,) * value.ndim, strict=True))
            other[name] = np.resize(value, [size if fixed else change(axis, size) for axis, (size, fixed) in sizes])
        if any(other[name].shape != value.shape for name, value in feed.items()):
            with suppress(CtpadError):
                model.run(other)
                return other
    return None
