"""Large weights kept as arrays beside a model while it is being made.

Protobuf copies a tensor whenever its message moves, and frees nothing until the whole model goes. So the model holds
only references, in the form of external data, until `release` or `embed` settles them.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from tf2onnx_ctpad.ir import external
from tf2onnx_ctpad.ir.nodes import Array

LARGE = 1024  # No tensor that describes a shape has this many elements.


class WeightStore:
    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}
        self._numbers = itertools.count()

    def tensor(self, value: Array, name: str) -> TensorProto:
        """Return a tensor that holds `value`, or refers to it if it is large."""
        if value.size <= LARGE or value.dtype.kind not in "fiu":
            return numpy_helper.from_array(value, name)
        location = f"weights_{next(self._numbers)}"
        self._arrays[location] = value
        tensor = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(value.dtype), dims=value.shape)
        external.point_at(tensor, location=location)
        return tensor

    def adopt(self, model: ModelProto, table: dict[str, bytes]) -> None:
        """Take the model's external tensors out of a table of their bytes."""
        for tensor in external.external_tensors(model):
            if (location := external.location_of(tensor)) in table:
                self._arrays[location] = external.to_array(tensor, table.pop(location))
        table.clear()

    def read(self, tensor: TensorProto) -> Array:
        return self._arrays[external.location_of(tensor)]

    def release(self, model: ModelProto) -> Iterator[tuple[TensorProto, bytes]]:
        """Yield each tensor of `model` that refers to this store, with its bytes. The arrays are freed one by one."""
        tensors = external.external_tensors(model)
        uses = Counter(map(external.location_of, tensors))
        self._arrays = {location: self._arrays[location] for location in uses}
        for tensor in tensors:
            location = external.location_of(tensor)
            uses[location] -= 1
            value = self._arrays[location] if uses[location] else self._arrays.pop(location)
            yield tensor, np.ascontiguousarray(value).tobytes()

    def embed(self, model: ModelProto) -> None:
        for tensor, content in self.release(model):
            external.inline(tensor, content)
