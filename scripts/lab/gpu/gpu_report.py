"""The report of the GPU check, as text and as JSON. It imports only the standard library."""

from __future__ import annotations

import enum
import json
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from lab.tables import print_table

FORMAT_VERSION = 1
OUT_OF_TIME = "the deadline came first"


class Mode(enum.Enum):
    """Each value is the label of that mode's results."""

    GPU = "measured on a GPU"
    REHEARSAL = "a rehearsal on the CPU: no GPU result"
    PRETEND = "the CUDA provider on pretend libraries: no GPU result, and no value or time means anything"

    @property
    def device(self) -> str:
        return "cpu" if self is Mode.REHEARSAL else "cuda"


class Status(str, enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    MEASURED = "measured"  # a figure that has no limit
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class Entry:
    name: str
    status: Status
    message: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    table: list[list[str]] = field(default_factory=list)  # Its first row has the headings.
    is_minor: bool = False  # It is printed only if it fails.
    is_partial: bool = False  # A fuller entry will follow, if the time allows.


class Report:
    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.entries: dict[str, Entry] = {}
        self.is_finished = False

    def add(self, entry: Entry) -> None:
        self.entries[entry.name] = entry
        if entry.status is Status.FAILED or not (
            entry.is_minor or entry.is_partial or entry.status is Status.NOT_CHECKED
        ):
            _show(entry)

    def count(self, status: Status) -> int:
        return sum(entry.status is status for entry in self.entries.values())

    def reasons_for_not_checking(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for entry in self.entries.values():
            if entry.status is Status.NOT_CHECKED:
                names[entry.message].append(entry.name)
        return names

    def finish(self) -> None:
        self.is_finished = True
        for entry in self.entries.values():
            if entry.is_partial:
                _show(entry)
        for reason, names in self.reasons_for_not_checking().items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            print(f"NOT CHECKED {names[0]}{more}: {reason}")
        print(f"This was {self.mode.value}.")
        print(f"{self.count(Status.PASSED)} passed, {self.count(Status.FAILED)} failed")

    def to_json(self) -> str:
        content = {
            "format": "tf2onnx-ctpad gpu_check",
            "version": FORMAT_VERSION,
            "mode": self.mode.name.lower(),
            "label": self.mode.value,
            "finished": self.is_finished,
            "reached_deadline": OUT_OF_TIME in self.reasons_for_not_checking(),
            "counts": Counter(entry.status.value for entry in self.entries.values()),
            "entries": [
                {key: value for key, value in asdict(entry).items() if key not in ("table", "is_minor")}
                for entry in self.entries.values()
            ],
        }
        return json.dumps(content, indent=2, allow_nan=False)


def _show(entry: Entry) -> None:
    status = "FAILED" if entry.status is Status.FAILED else entry.status.value
    print(f"{status} {entry.name}: {entry.message}", flush=True)
    if entry.table:
        print()
        print_table(entry.table[0], entry.table[1:])
