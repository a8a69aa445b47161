"""`--labels`: an output's classes, or its mask, in the smallest type."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.endings import Ending
from tf2onnx_ctpad.validate.readings import CLASS_KINDS, Reading, readings_of


@dataclass(frozen=True)
class Labeller:
    reading: Reading
    dtype: np.dtype[Any]

    @property
    def class_axis(self) -> int | None:
        """The axis that the labels take the place of."""
        return self.reading.axis if self.reading.kind == "scores" else None

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis == self.class_axis else size for axis, size in enumerate(shape))

    def __call__(self, values: Array) -> Array:
        if self.class_axis is not None:
            return np.asarray(values.argmax(self.class_axis, keepdims=True), self.dtype)
        return self.reading.classes(values).astype(self.dtype)


def labellers(endings: Mapping[str, Ending], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Labeller]:
    """Read the outputs that are known to hold classes. If there are none, a last layer's own result is logits."""
    known = [name for name, ending in endings.items() if ending.kind in CLASS_KINDS]
    found = {}
    for name in known or endings:
        ending, readings = endings[name], readings_of(endings[name], shapes[name])
        if not known and (ending.kind or ending.axis is None or len(endings) > 1):
            raise CtpadError(
                f"--labels cannot tell the classes of {name!r} from the model's ops. Name them with --reading"
            )
        reading = Reading("labels") if ending.kind == "float labels" else readings[0]
        count = shapes[name][reading.axis] if reading.kind == "scores" and reading.axis is not None else 2
        found[name] = Labeller(
            reading, np.dtype(np.int64) if reading.kind == "labels" else np.min_scalar_type(count - 1)
        )
    return found
