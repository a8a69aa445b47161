"""Splitting the user's data into samples, each of which is one feed. No file is read here."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.data.arrays import ANY_INPUT
from tf2onnx_ctpad.data.files import data_files, is_collection, paired_by_name
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.runtime.runnable import InputSpec
from tf2onnx_ctpad.validate.inputs import DataFiles, InputOptions, by_input, sole_input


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
    names: dict[Path, str]  # What a report calls each file.


def samples_of(options: InputOptions, inputs: Sequence[InputSpec]) -> list[Sample]:
    if options.data is None:
        return [Sample(None, options)]
    given = _by_name(options.data, inputs)
    specs = {item.name: item for item in inputs} | {ANY_INPUT: sole_input(inputs)}
    columns = {name: _column(value, specs[name]) for name, value in given.items()}
    is_found = any(column.is_found for column in columns.values())
    items = _paired(columns, is_found, keeps_order=isinstance(options.data, DataFiles))
    names = {path: name for column in columns.values() for path, name in column.names.items()}
    samples = []
    counts: Counter[str] = Counter()
    for index in range(max(map(len, items.values()), default=1)):
        data = {name: own[index % len(own)] for name, own in items.items()}
        name = _name(data, specs, names) or f"sample {index + 1}"
        counts[name] += 1
        name += f" ({counts[name]})" * (counts[name] > 1)  # A report gathers its figures by this name.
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
    listed = [data_files(part) if _is_path(part, item) else None for part in parts]
    items = [own for part, files in zip(parts, listed, strict=True) for own in files or [part]]
    names = {path: name for files in listed for path, name in (files or {}).items()}
    if len(set(names.values())) < len(names):  # As for `*/scan.png`, once a shell has expanded it.
        folder = os.path.commonpath([path.absolute() for path in names])
        names = {path: path.absolute().relative_to(folder).as_posix() for path in names}
    return _Column(items, any(_is_path(part, item) and is_collection(part) for part in parts), names)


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


def _name(data: Mapping[str, Any], specs: Mapping[str, InputSpec | None], names: Mapping[Path, str]) -> str:
    values = data[ANY_INPUT] if isinstance(data.get(ANY_INPUT), Mapping) else data
    paths = [Path(value) for name, value in values.items() if _is_path(value, specs.get(name))]
    return ", ".join(names.get(path, path.name) for path in paths)


def spread(count: int, most: int) -> list[int]:
    """Return at most `most` of the numbers below `count`, each from the middle of an equal share."""
    return [int((index + 0.5) * count / min(count, most)) for index in range(min(count, most))]
