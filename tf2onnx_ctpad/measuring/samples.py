"""Splitting the user's data into samples, each of which is one feed. No file is read here."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.data.arrays import ANY_INPUT
from tf2onnx_ctpad.data.files import data_files_at, is_collection, paired_by_name
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.measuring.inputs import DataFiles, InputOptions, by_input, sole_input
from tf2onnx_ctpad.runtime.runnable import InputSpec


@dataclass(frozen=True)
class Sample:
    name: str | None  # Its files, or its number among the user's arrays. It is None for generated inputs.
    options: InputOptions
    is_found: bool = False  # It comes from a folder or a pattern, so it does not follow on from the one before.


@dataclass(frozen=True)
class _Column:
    """What was given for one input, or for all of them at once."""

    items: list[Any]
    is_found: bool


def samples_of(options: InputOptions, inputs: Sequence[InputSpec]) -> list[Sample]:
    if options.data is None:
        return [Sample(None, options)]
    given = _by_name(options.data, inputs)
    specs = {item.name: item for item in inputs} | {ANY_INPUT: sole_input(inputs)}
    columns = {name: _column(value, specs[name]) for name, value in given.items()}
    is_found = any(column.is_found for column in columns.values())
    items = _paired(columns, is_found, keeps_order=isinstance(options.data, DataFiles))
    samples = []
    for index in range(max(map(len, items.values()), default=1)):
        data = {name: own[index % len(own)] for name, own in items.items()}
        name = _name(data, specs) or f"sample {index + 1}"
        samples.append(Sample(name, replace(options, data=data.get(ANY_INPUT, data)), is_found))
    return samples


def _by_name(data: Any, inputs: Sequence[InputSpec]) -> dict[str, Any]:
    if not isinstance(data, DataFiles):
        return by_input(data, inputs, "the data") if isinstance(data, Mapping) else {ANY_INPUT: data}
    has_names = any(name for name, _ in data.named_paths)
    paths = defaultdict(list)
    for name, path in data.named_paths:
        (own_name,) = by_input({name: path}, inputs, "the data") if has_names else [ANY_INPUT]
        paths[own_name].append(Path(path))
    return paths


def _is_path(value: Any, item: InputSpec | None) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and not (item and item.dtype.kind == "O"))


def _column(value: Any, item: InputSpec | None) -> _Column:
    rank = len(item.shape or ()) if item else 0

    def is_sample(part: Any) -> bool:
        """A list of numbers, or of arrays that stack into one batch, is one sample and not several."""
        is_whole_array = isinstance(part, np.ndarray) and part.ndim == rank > 0
        return _is_path(part, item) or isinstance(part, Mapping) or is_whole_array

    if isinstance(value, list | tuple) and not value and rank != 1:
        raise CtpadError("the data is an empty list")
    parts = value if isinstance(value, list | tuple) and value and all(map(is_sample, value)) else [value]
    items = [own for part in parts for own in (data_files_at(part) if _is_path(part, item) else [part])]
    return _Column(items, any(_is_path(part, item) and is_collection(part) for part in parts))


def _paired(columns: Mapping[str, _Column], is_found: bool, keeps_order: bool) -> dict[str, list[Any]]:
    """A single item is shared by all samples. Files that are named one by one pair by order, if need be."""
    items = {name: column.items for name, column in columns.items()}
    several = {name: column.items for name, column in columns.items() if len(column.items) > 1 or column.is_found}
    are_files = all(isinstance(item, Path) for own in several.values() for item in own)
    if len(several) > 1 and are_files and max(map(len, several.values())) > 1 and (is_found or not keeps_order):
        try:
            return items | paired_by_name(several)
        except CtpadError:
            if is_found:
                raise
    if len({len(own) for own in several.values()} - {1}) > 1:
        counts = ", ".join(f"{len(own)} for {name}" for name, own in items.items())
        raise CtpadError(f"--data must give each input one file, or the same number of them, not {counts}")
    return items


def _name(data: Mapping[str, Any], specs: Mapping[str, InputSpec | None]) -> str:
    values = data[ANY_INPUT] if isinstance(data.get(ANY_INPUT), Mapping) else data
    return ", ".join(os.fspath(value) for name, value in values.items() if _is_path(value, specs.get(name)))


def spread(samples: Sequence[Sample], most: int) -> list[Sample]:
    """Return at most `most` of the samples that were found, evenly spread, and otherwise all of them."""
    if len(samples) <= most or not samples[0].is_found:
        return list(samples)
    return [samples[index] for index in np.linspace(0, len(samples) - 1, most).round().astype(int)]
