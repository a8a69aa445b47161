"""The inputs to try: seeded random ones at several sizes, or the user's own."""

from __future__ import annotations

import enum
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from onnx import ModelProto

from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.data import normalization
from tf2onnx_ctpad.data.arrays import ANY_INPUT, is_numpy_file, load_arrays, require_room
from tf2onnx_ctpad.data.files import listing
from tf2onnx_ctpad.data.fitting import Fitting, Scaling, normalizer
from tf2onnx_ctpad.data.normalization import Normalization
from tf2onnx_ctpad.errors import CtpadError, warn_no_effect
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.stream_record import read_stream
from tf2onnx_ctpad.runtime.runnable import Feed, InputSpec, fed_inputs
from tf2onnx_ctpad.validate.sizings import Sizing

T = TypeVar("T")
_LENGTH = re.compile(r"(?i)length|(?<![a-z])lens?(?![a-z])|seqlen")
Data = Mapping[str, Any] | Sequence[Any] | Array | PathLike


@dataclass(frozen=True)
class DataFiles:
    """What repeated `--data` flags give: pairs of an input's name, which may be empty, and a path."""

    named_paths: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class InputOptions:
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    data: Data | DataFiles | None = None
    seed: int = 0
    normalize: Mapping[str, Normalization] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", _listed(self.data))

    def files(self) -> list[Path]:
        return [path for location in _locations(self.data) for path in listing(location).files]

    def passed_over(self) -> list[str]:
        locations = dict.fromkeys(map(Path, _locations(self.data)))
        return [name for location in locations for name in listing(location).passed_over]

    def as_recorded_in(self, model: ModelProto) -> InputOptions:
        """Add the model's own normalisation of each input, unless --normalize or --range says otherwise.

        A stream is tried on several calls beyond its delay, of which the last is not full.
        """
        inputs = fed_inputs(model)
        given = normalizations_for(inputs, self.normalize)
        ranged = by_input({name: own for name, own in self.ranges.items() if name}, inputs, "--range")
        left = [item.name for item in inputs if item.name not in {*given, *ranged} and ANY_INPUT not in self.ranges]
        stored = normalization.recorded(model) if left else {}
        options = replace(self, normalize={name: stored[name] for name in left if name in stored} | given)
        if self.data is not None or self.shapes or not (stream := read_stream(model)):
            return options
        length = math.ceil(2 * stream.delay) + 3 * stream.steps + stream.steps // 2
        shapes = {
            item.name: [size or length for size in item.shape or ()] for item in inputs if item.name in stream.inputs
        }
        return replace(options, shapes=shapes)


def parsed_normalizations(given: str | Mapping[str, str] | None) -> dict[str, Normalization]:
    named = given if isinstance(given, Mapping) else {} if given is None else {ANY_INPUT: given}
    return {name: Normalization.parse(text) for name, text in named.items()}


def normalizations_for(inputs: Sequence[InputSpec], given: Mapping[str, Normalization]) -> dict[str, Normalization]:
    named = by_input(given, inputs, "--normalize")
    for item in inputs:
        kinds = ("none", "unit", "percentile") if item.dtype.kind in "iu" and item.dtype.itemsize <= 2 else ("none",)
        if item.dtype.kind != "f" and item.name in named and named[item.name].kind not in kinds:
            raise CtpadError(f"--normalize {named[item.name]} needs an input of floats, not {item.describe()}")
    return named


def record_normalizations(model: ModelProto, given: Mapping[str, Normalization]) -> None:
    if named := normalizations_for(fed_inputs(model), given) if given else {}:
        is_whole = all(item.name in named for item in fed_inputs(model))  # So a damaged record can be replaced.
        normalization.record(model, named if is_whole else normalization.recorded(model) | named)


def _listed(data: Any) -> Any:
    """The data is gone through more than once, which an iterator such as `Path.glob`'s does not allow."""
    if isinstance(data, Mapping) and any(isinstance(item, Iterator) for item in data.values()):
        return {name: _listed(item) for name, item in data.items()}
    return list(data) if isinstance(data, Iterator) else data


def _locations(data: Any) -> Iterator[PathLike]:
    if isinstance(data, str | os.PathLike):
        yield data
    elif isinstance(data, DataFiles):
        yield from (path for _, path in data.named_paths)
    elif isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from _locations(item)


class Values(enum.Enum):
    """The random values for inputs that have no range of their own. 8-bit integers always take their whole range."""

    PLAIN = enum.auto()  # Values are 0 to 1, since wider integers may be indices.
    NO_ZEROS = enum.auto()  # Like PLAIN, but those integers are all 1.
    SIGNED_FLOATS = enum.auto()
    SIGNED = enum.auto()  # Integers can be negative too.


def plain(name: str) -> str:
    return name.removesuffix(":0")


def sole_input(inputs: Sequence[InputSpec]) -> InputSpec | None:
    """Return the input that a value without a name is for, if there is only one that is not a scalar."""
    arrays = [item for item in inputs if item.shape != ()] or inputs
    return arrays[0] if len(arrays) == 1 else None


def by_input(given: Mapping[str, T], inputs: Sequence[InputSpec], what: str) -> dict[str, T]:
    """Return `given` keyed by the inputs' exact names. Raise if a key names no input."""
    names = {plain(item.name): item.name for item in inputs} | {item.name: item.name for item in inputs}
    if sole := sole_input(inputs):
        names[ANY_INPUT] = sole.name
    for name in given:
        if name not in names and plain(name) not in names:
            problem = f"names {name!r}, which is not an input" if name else "must name its input"
            raise CtpadError(f"{what} {problem}. The model takes: {', '.join(item.describe() for item in inputs)}")
    return {names.get(name) or names[plain(name)]: value for name, value in given.items()}


def conform(item: InputSpec, value: Any, what: str) -> Array:
    """Return `value` in the input's dtype. Raise if its shape is wrong, or the cast changes more than precision."""
    array = np.asarray(value)
    kinds = "iu" if item.dtype.kind in "iu" else "USO" if item.dtype.kind == "O" else item.dtype.kind
    with np.errstate(all="ignore"):
        cast = array.astype(item.dtype) if array.dtype.kind in kinds else None
    if cast is None or (item.dtype.kind in "iu" and (cast != array).any()):
        raise CtpadError(f"{what} has dtype {array.dtype}, but the model expects {item.describe()}")
    if item.dtype.kind == "f" and (np.isfinite(cast) != np.isfinite(array)).any():
        raise CtpadError(f"{what} has values too large for {item.describe()}")
    _require_shape(item, array.shape, what)
    return np.asarray(cast, order="C")


def _require_shape(item: InputSpec, shape: Sequence[int], what: str) -> None:
    expected = item.shape if item.shape is not None else (None,) * len(shape)
    if len(shape) != len(expected) or any(
        n < 0 or size not in (None, n) for n, size in zip(shape, expected, strict=True)
    ):
        raise CtpadError(f"{what} has shape {list(shape)}, but the model expects {item.describe()}")


class FeedMaker:
    """A generator of one feed for each sizing. It validates the options once, when it is made."""

    def __init__(self, inputs: Sequence[InputSpec], options: InputOptions) -> None:
        self._inputs = inputs
        self._seed = options.seed
        self._shapes = by_input(options.shapes, inputs, "--shape")
        self._values = by_input(options.values, inputs, "--value")
        named = {name: bounds for name, bounds in options.ranges.items() if name}
        self._ranges = by_input(named, inputs, "--range")
        self._common_range = options.ranges.get(ANY_INPUT)
        self._normalize = by_input(options.normalize, inputs, "--normalize")
        if options.seed < 0:
            raise CtpadError("--seed must not be negative")
        for low, high in options.ranges.values():
            if not (np.isfinite(high - low) and low <= high):
                raise CtpadError(f"--range needs finite numbers with the low one first, not {low},{high}")
        self._data: Feed = {}
        self._fittings: dict[str, Fitting] = {}
        for item in inputs:
            if item.name in self._shapes:
                _require_shape(item, self._shapes[item.name], "--shape")
        assert not isinstance(options.data, DataFiles)  # `samples_of` has split them.
        if options.data is not None:
            self._take_user_data(options.data)
        self._warn_of_unused_options()

    def _warn_of_unused_options(self) -> None:
        fixed = {*self._data, *self._values}
        for name in set(self._shapes) & set(self._data):
            warn_no_effect("--shape", f"on {name!r}, which --data gives")
        for name in set(self._ranges) & fixed:
            warn_no_effect("--range", f"on {name!r}, whose values are given")
        if all(item.name in {*fixed, *self._fittings} or item.optional or item.is_flag for item in self._inputs):
            for flag, is_given in (("--range", self._common_range and not self._fittings), ("--seed", self._seed)):
                if is_given:
                    warn_no_effect(flag, "when no input is random")

    def _take_user_data(self, data: Data) -> None:
        if isinstance(data, str | os.PathLike) and is_numpy_file(data):
            data = load_arrays(data)
        given = by_input(data if isinstance(data, Mapping) else {ANY_INPUT: data}, self._inputs, "the data")
        for item in self._inputs:
            value = given.get(item.name)
            if value is None:
                if item.name not in self._values and not (item.optional or item.is_flag):
                    raise CtpadError(f"the data has no array for the input {item.describe()}")
            elif not isinstance(value, str | os.PathLike) or (isinstance(value, str) and item.dtype.kind == "O"):
                self._data[item.name] = self._conformed(item, value, "the data")
            elif is_numpy_file(value):
                arrays = list(load_arrays(value).values())
                if len(arrays) != 1:
                    raise CtpadError(f"{value} holds {len(arrays)} arrays, and the input {item.name!r} takes one")
                self._data[item.name] = self._conformed(item, arrays[0], Path(value).name)
            else:
                shape = tuple(self._shapes[item.name]) if item.name in self._shapes else item.shape
                self._fittings[item.name] = Fitting(Path(value), replace(item, shape=shape), self._scaling(item.name))

    def _scaling(self, name: str) -> Scaling:
        if name in self._normalize and self._range(name):
            raise CtpadError(f"give --normalize or --range for the files of {name!r}, and not both")
        return self._normalize.get(name) or self._range(name)

    def _conformed(self, item: InputSpec, value: Any, name: str) -> Array:
        array = np.asarray(value)
        how = self._normalize.get(item.name)
        return conform(item, normalizer(array, how, item.dtype, name)(array) if how else array, "the data")

    @property
    def _random_inputs(self) -> list[InputSpec]:
        given = {*self._data, *self._fittings, *self._values}
        return [item for item in self._inputs if item.name not in given and (item.is_flag or not item.optional)]

    @property
    def chooses_sizes(self) -> bool:
        return any(item.shape and None in item.shape and item.name not in self._shapes for item in self._random_inputs)

    def _chooses(self, kind: str) -> bool:
        arrays = [item for item in self._random_inputs if item.dtype.kind == kind and item.dtype.itemsize > 1]
        return any(item.shape != () and self._is_ours_to_scale(item.name) for item in arrays)

    def _is_ours_to_scale(self, name: str) -> bool:
        return self._range(name) is None and name not in self._normalize

    @property
    def plain_values(self) -> list[Values]:
        """The kinds of non-negative values, in the order in which to try them."""
        return [Values.PLAIN, Values.NO_ZEROS] if self._chooses("i") else [Values.PLAIN]

    @property
    def signed_values(self) -> list[Values]:
        return [values for kind, values in (("i", Values.SIGNED), ("f", Values.SIGNED_FLOATS)) if self._chooses(kind)]

    @property
    def possible_masks(self) -> list[str]:
        """The float inputs whose values are ours to choose, if the model has other inputs to apply a mask to."""
        floats = [item.name for item in self._random_inputs if item.dtype.kind == "f" and item.shape != ()]
        return [name for name in floats if self._is_ours_to_scale(name) and len(self._inputs) > 1]

    @property
    def free_signals(self) -> list[str]:
        """The float inputs with no given range that may be pictures or sounds, and not a few settings."""
        floats = [item for item in self._random_inputs if item.dtype.kind == "f" and self._is_ours_to_scale(item.name)]
        return [item.name for item in floats if len(item.shape or ()) > 1 or None in (item.shape or ())]

    @property
    def free_flags(self) -> list[str]:
        return [item.name for item in self._inputs if item in self._random_inputs and item.is_flag]

    def notes_on(self, sizing: Sizing) -> list[str]:
        return [fitting.note(sizing.multiple) for fitting in self._fittings.values()]

    def pieces(self, sizing: Sizing) -> int:
        """Return how many feeds the files fill. A single image goes with each, and a shorter sound ends in silence."""
        counts = {name: fitting.pieces(sizing.multiple) for name, fitting in self._fittings.items()}
        most = max(counts.values(), default=1)
        if any(count not in (1, most) and not self._fittings[name].is_sound for name, count in counts.items()):
            listed = ", ".join(f"{count} for {name}" for name, count in counts.items())
            raise CtpadError(f"the files of one sample must have the same number of slices, not {listed}")
        return most

    def _range(self, name: str) -> tuple[float, float] | None:
        return self._ranges.get(name, self._common_range)

    def shapes(self, sizing: Sizing) -> dict[str, tuple[int, ...]]:
        shapes = {}
        symbols = {}
        for item in self._inputs:  # A size that the user gave holds for every axis with the same name.
            given = self._given_shape(item, sizing) or ()
            symbols.update({symbol: size for symbol, size in zip(item.symbols, given, strict=False) if symbol})
        for item in self._inputs:
            if (given_shape := self._given_shape(item, sizing)) is not None:
                shapes[item.name] = given_shape
            elif not item.optional or item.is_flag or item.name in self._values:
                shapes[item.name] = self._choose_shape(item, sizing, symbols)
        return shapes

    def _given_shape(self, item: InputSpec, sizing: Sizing) -> tuple[int, ...] | None:
        if item.name in self._data:
            return tuple(self._data[item.name].shape)
        if item.name in self._fittings:
            return self._fittings[item.name].shape(sizing.multiple, sizing.piece)
        return tuple(self._shapes[item.name]) if item.name in self._shapes else None

    def _choose_shape(self, item: InputSpec, sizing: Sizing, symbols: dict[str, int]) -> tuple[int, ...]:
        if item.shape is None:
            if item.name in self._values:
                return tuple(np.shape(self._values[item.name]))
            raise CtpadError(f"input {item.name!r} has no rank: give --shape {item.name}=N,H,W,C")
        sizes = []
        first = next((axis for axis, size in enumerate(item.shape) if axis and size is None), None)
        for axis, size in enumerate(item.shape):
            if size is None:
                size = sizing.batch if axis == 0 else sizing.first if axis == first else sizing.later
                if sizing.is_relative and axis:
                    size *= (item.saved_shape and item.saved_shape[axis]) or 32
                if item.symbols and item.symbols[axis]:
                    size = symbols.setdefault(item.symbols[axis], size)
            sizes.append(size)
        return tuple(sizes)

    def make(self, sizing: Sizing, values: Values = Values.PLAIN) -> Feed:
        signed = values in (Values.SIGNED, Values.SIGNED_FLOATS)
        random = np.random.default_rng([self._seed, 1] if signed else self._seed)
        shapes = self.shapes(sizing)
        for name, shape in shapes.items():
            require_room(shape, f"the input {name!r}")
        feed = {}
        for item in (item for item in self._inputs if item.name in shapes):
            if item.name in self._values:
                feed[item.name] = filled(item, shapes[item.name], self._values[item.name])
            elif item.name in self._data:
                feed[item.name] = self._data[item.name]
            elif item.name in self._fittings:
                feed[item.name] = self._fittings[item.name].fitted(sizing.multiple, sizing.piece)
            elif values is not Values.NO_ZEROS and (length := self._length_for(item, shapes)):
                feed[item.name] = np.full(shapes[item.name], length, item.dtype)
            else:
                feed[item.name] = self._sample(item, shapes[item.name], random, values)
        return feed

    def _length_for(self, item: InputSpec, shapes: dict[str, tuple[int, ...]]) -> int | None:
        """Return the value for an input such as `input_lengths`. A random 0 or 1 would mask nearly all of the data."""
        is_length = item.dtype.kind in "iu" and item.dtype.itemsize > 1 and _LENGTH.search(item.name)
        if not is_length or len(shapes[item.name]) > 1 or self._range(item.name):
            return None
        sequences = [other for other in self._inputs if other.name in shapes and len(other.shape or ()) > 1]
        lengths = [
            shapes[other.name][axis]
            for other in sequences
            for axis, size in enumerate(other.shape or ())
            if axis and size is None
        ]
        return min(lengths or [shapes[other.name][1] for other in sequences], default=None)

    def _sample(self, item: InputSpec, shape: tuple[int, ...], random: np.random.Generator, values: Values) -> Array:
        bounds = self._range(item.name)
        if item.dtype.kind == "b":  # A scalar is a flag such as `training`, which must be off for results to repeat.
            return np.asarray(random.random(shape) < 0.5 if shape else False)
        if item.dtype.kind == "f" and bounds is None and item.name in self._normalize:
            pixels = random.integers(0, 256, shape, np.uint8)
            return normalizer(pixels, self._normalize[item.name], item.dtype, item.name)(pixels).astype(item.dtype)
        if item.dtype.kind == "f":
            low, high = bounds or (-1 if values in (Values.SIGNED, Values.SIGNED_FLOATS) and shape else 0, 1)
            return np.asarray(random.uniform(low, high, shape), item.dtype)
        if item.dtype.kind not in "iu":
            raise CtpadError(f"cannot make up values for {item.describe()}: give --data")
        limits = np.iinfo(item.dtype)
        if bounds is None and values is Values.SIGNED and item.dtype.kind == "i" and item.dtype.itemsize > 1 and shape:
            return np.asarray(random.choice([-7, -3, -2, -1, 1, 2, 3, 7], shape), item.dtype)
        lowest = 1 if values is Values.NO_ZEROS else 0
        low, high = bounds or ((limits.min, limits.max) if item.dtype.itemsize == 1 else (lowest, 1))
        if low < limits.min or high > limits.max:
            raise CtpadError(f"--range {low},{high} does not fit {item.describe()}")
        return np.asarray(random.integers(int(low), int(high), shape, item.dtype.type, endpoint=True))


def filled(item: InputSpec, shape: tuple[int, ...], value: Any) -> Array:
    try:
        given = np.asarray(value)
        result = np.broadcast_to(given, shape).astype(item.dtype)
        if item.dtype.kind in "biu" and (result != given).any():
            raise ValueError
    except (ValueError, TypeError):
        raise CtpadError(f"--value {value!r} does not suit the input {item.describe()}") from None
    return result
