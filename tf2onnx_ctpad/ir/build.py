"""Making nodes with fresh names, in the spelling that the model's opset needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tf2onnx_ctpad.ir.nodes import Array, edited
from tf2onnx_ctpad.ir.weights import WeightStore

TO_THE_END = 2**63 - 1


class UniqueNames:
    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        self._clashes: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._clashes[wish] += 1
            name = f"{wish}_{self._clashes[wish]}"
        self._taken.add(name)
        return name


class Builder:
    """A builder collects nodes in running order. Each method returns the name of the value that it made."""

    def __init__(
        self, opset: int, fresh: Callable[[str], str], prefix: str, weights: WeightStore | None = None
    ) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self._fresh = fresh
        self._prefix = prefix
        self._weights = weights

    def name(self, role: str) -> str:
        return self._fresh(f"{self._prefix}/ctpad_{role}")

    def inside(self, role: str) -> Builder:
        """Return a builder for a subgraph."""
        return Builder(self.opset, self._fresh, f"{self._prefix}/{role}", self._weights)

    def op(self, op_type: str, *inputs: str, role: str = "", name: str = "", **attributes: Any) -> str:
        output = self.name(role or op_type.lower())
        self.nodes.append(helper.make_node(op_type, inputs, [output], name or output, **attributes))
        return output

    def like(self, node: NodeProto, inputs: Iterable[str], name: str = "", **attributes: Any) -> str:
        """Add a copy of `node` with new inputs and a fresh output. It keeps its name, unless it is given one."""
        self.nodes.append(edited(node, inputs, [self.name("out")], **attributes))
        self.nodes[-1].name = name or node.name
        return self.nodes[-1].output[0]

    def finish(self, output: str) -> list[NodeProto]:
        """Return the nodes, with the last one's result named `output`."""
        self.nodes[-1].output[0] = output
        return self.nodes

    def tensor(self, value: Array, name: str) -> TensorProto:
        return self._weights.tensor(value, name) if self._weights else numpy_helper.from_array(value, name)

    def constant(self, value: Array, role: str = "constant") -> str:
        if self.opset < 9 and value.dtype.kind in "iu":  # Before opset 9, a Constant holds only floats.
            return self.op(
                "Cast", self.constant(value.astype(np.float64)), to=helper.np_dtype_to_tensor_dtype(value.dtype)
            )
        name = self.name(role)
        self.nodes.append(helper.make_node("Constant", [], [name], name, value=self.tensor(value, name)))
        return name

    def integers(self, values: Iterable[int]) -> str:
        return self.constant(np.array(list(values), np.int64))

    def number(self, value: float, dtype: int = TensorProto.FLOAT) -> str:
        return self.constant(np.array(value, helper.tensor_dtype_to_np_dtype(dtype)))

    def cast(self, value: str, dtype: int) -> str:
        return self.op("Cast", value, to=dtype)

    def as_int64(self, value: str) -> str:
        return self.cast(value, TensorProto.INT64)

    def size(self, value: str, axis: int) -> str:
        """Return the size of one axis of `value`, as a scalar."""
        return self.op("Gather", self.op("Shape", value), self.number(axis, TensorProto.INT64))

    def count_to(self, limit: str) -> str:
        """Return the numbers from 0 up to the int64 scalar `limit`, which is left out."""
        if self.opset >= 11:
            return self.op("Range", self.number(0, TensorProto.INT64), limit, self.number(1, TensorProto.INT64))
        ones = self.op("ConstantOfShape", self.unsqueeze(limit, [0]), value=numpy_helper.from_array(np.ones(1, bool)))
        return self.squeeze(self.op("NonZero", ones), [0])

    def polynomial(self, x: str, coefficients: Sequence[float], dtype: int) -> str:
        """The coefficients start with the constant term."""
        value = self.number(coefficients[-1], dtype)
        for coefficient in reversed(coefficients[:-1]):
            value = self.op("Add", self.op("Mul", value, x), self.number(coefficient, dtype))
        return value

    def reduce(self, op_type: str, value: str, axes: Sequence[int], keepdims: bool = True) -> str:
        if self.opset >= (13 if op_type == "ReduceSum" else 18):
            return self.op(op_type, value, self.integers(axes), keepdims=int(keepdims))
        return self.op(op_type, value, axes=axes, keepdims=int(keepdims))

    def slice(self, value: str, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int], role: str = "") -> str:
        if self.opset < 10:
            return self.op("Slice", value, role=role, starts=starts, ends=ends, axes=axes)
        return self.op("Slice", value, self.integers(starts), self.integers(ends), self.integers(axes), role=role)

    def split(self, value: str, sizes: Sequence[int], axis: int) -> list[str]:
        if self.opset < 13:
            self.op("Split", value, axis=axis, split=sizes)
        else:
            self.op("Split", value, self.integers(sizes), axis=axis)
        self.nodes[-1].output.extend(self.name("part") for _ in sizes[1:])
        return list(self.nodes[-1].output)

    def flip(self, value: str, axes: Sequence[int]) -> str:
        """Reverse the order along `axes`, which needs opset 10."""
        bounds = ([-1] * len(axes), [-TO_THE_END] * len(axes), axes, [-1] * len(axes))
        return self.op("Slice", value, *map(self.integers, bounds)) if axes else value

    def pad(self, value: str, pads: Sequence[int], role: str = "", filling: tuple[float, int] | None = None) -> str:
        """`filling` is a number to pad with in place of 0, and its type."""
        if self.opset < 11:
            return self.op("Pad", value, role=role, pads=pads, value=filling and float(filling[0]))
        return self.op("Pad", value, self.integers(pads), *([self.number(*filling)] if filling else []), role=role)

    def scale_and_shift(self, value: str, scale: Array, shift: Array) -> str:
        """Scale and shift along axis 1 in one node. The variance and epsilon add up to exactly 1, also in float16."""
        operands = (scale, shift, np.zeros_like(scale), np.full_like(scale, 1 - 2**-10))
        return self.op("BatchNormalization", value, *map(self.constant, operands), epsilon=2**-10)

    def reshape(self, value: str, shape: Iterable[int]) -> str:
        return self.op("Reshape", value, self.integers(shape))

    def transpose(self, value: str, perm: Sequence[int]) -> str:
        return value if list(perm) == sorted(perm) else self.op("Transpose", value, perm=perm)

    def unsqueeze(self, value: str, axes: Sequence[int]) -> str:
        return self._with_axes("Unsqueeze", value, axes)

    def squeeze(self, value: str, axes: Sequence[int]) -> str:
        return self._with_axes("Squeeze", value, axes)

    def _with_axes(self, op_type: str, value: str, axes: Sequence[int]) -> str:
        if not axes:
            return value
        return self.op(op_type, value, axes=axes) if self.opset < 13 else self.op(op_type, value, self.integers(axes))
