"""One node as the size rules see it.

TensorFlow and ONNX spell the operands of an op differently. A rule asks for an operand by its meaning, and a subclass
for each framework knows where to find it. So each rule is written once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from tf2onnx_ctpad.shapes.expressions import Size
from tf2onnx_ctpad.shapes.traits import Traits

if TYPE_CHECKING:
    from tf2onnx_ctpad.shapes.engine import SymbolicSizes

Array = npt.NDArray[Any]
Sizes = Sequence[Size | None]  # None stands for a size that is not proved.


class Unproved(Exception):
    """A rule needs a shape or a value that is not known."""


@dataclass(frozen=True)
class Span:
    """The part of one axis that a slice takes, with the meaning of Python's `start:end:step`."""

    start: Size | None = None
    end: Size | None = None
    step: int = 1
    is_in_bounds: bool = False  # The op fails rather than clamp the bounds.

    def as_slice(self) -> slice:
        start, end = (None if bound is None else constant(bound) for bound in (self.start, self.end))
        return slice(start, end, self.step)


Index = Span | Size | None  # As in NumPy, a single position removes its axis, and None adds one.


@dataclass(frozen=True)
class Window:
    """A convolution's or pooling's window along one axis."""

    span: int  # This is the kernel's size with its dilation.
    stride: int
    padding: int | None  # This is the sum for both ends, or None for SAME.


@dataclass
class Operation(ABC):
    """Its methods raise `Unproved` where they have no answer."""

    sizes: SymbolicSizes
    type: str
    traits: Traits
    inputs: Sequence[str]
    outputs: Sequence[str]
    attribute: Callable[[str, Any], Any]  # It takes a name and a default.
    own_rule: Callable[[Operation], Sizes] | None = None  # The node of an idiom brings its own size rule.

    def has_input(self, index: int) -> bool:
        return index < len(self.inputs) and bool(self.inputs[index])

    def shape(self, index: int = 0) -> list[Size]:
        shape = self.sizes.shape(self.inputs[index])
        if shape is None:
            raise Unproved
        return list(shape)

    def array(self, index: int = 0) -> Array:
        """Return the values of a small input, as an array of `Size`."""
        array = self.sizes.values(self.inputs[index])
        if array is None:
            raise Unproved
        return array

    def values(self, index: int, attribute: str = "") -> list[Size]:
        """Return the flat values of an input, or of the attribute that takes its place when it is absent."""
        if self.has_input(index):
            return list(self.array(index).ravel())
        return [Size(int(value)) for value in self.attribute(attribute, ())]

    def integers(self, index: int, attribute: str = "") -> list[int]:
        return [constant(size) for size in self.values(index, attribute)]

    def axis_of(self, axis: int, index: int = 0) -> int:
        """Return an axis of an input, counted from the front."""
        return range(len(self.shape(index)))[axis]

    @property
    def data(self) -> int:
        """The position of the input that holds the data."""
        return 0

    @property
    @abstractmethod
    def function(self) -> str:
        """ONNX's name for what an elementwise op or a reduction computes."""

    @abstractmethod
    def axis(self) -> int:
        """Return the axis of an op that works along one."""

    @abstractmethod
    def axes(self) -> list[int] | None:
        """Return the axes of an op that takes a list of them, or None if it applies to all that it can."""

    @abstractmethod
    def keeps_reduced_axes(self) -> bool: ...

    @abstractmethod
    def channel_axis(self) -> int: ...

    @abstractmethod
    def concatenated(self) -> range:
        """Return the positions of the inputs that a Concat joins."""

    @abstractmethod
    def reshape_target(self) -> list[Size]:
        """Return the requested sizes, of which one may be -1."""

    @abstractmethod
    def indices(self) -> list[Index]:
        """Return a slice as a NumPy index with an entry for every axis."""

    @abstractmethod
    def pads(self) -> list[Size]:
        """Return how much a Pad adds to each axis, at both ends together."""

    @abstractmethod
    def windows(self) -> list[Window]: ...

    def steps(self, size: Size, window: Window) -> Size | None:
        """Return the number of the window's positions along an axis of `size`."""
        last_start = size - 1 if window.padding is None else size + window.padding - window.span
        return last_start // window.stride + 1

    @abstractmethod
    def output_channels(self) -> Size: ...

    @abstractmethod
    def transposed_convolution_shape(self) -> Sizes: ...

    @abstractmethod
    def resized_shape(self) -> Sizes: ...

    @abstractmethod
    def transposed_operands(self) -> tuple[bool, bool]:
        """Return whether a matrix product transposes its left operand, and its right one."""


def constant(size: Size) -> int:
    if size.value is None:
        raise Unproved
    return size.value


def lengths(sizes: Sequence[Size]) -> list[Size | None]:
    """Keep the sizes that cannot be negative, since an op may read a negative one in a special way."""
    return [size if size.is_never_negative else None for size in sizes]
