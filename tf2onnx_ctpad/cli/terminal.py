"""All output of the commands: plain-text tables, progress, warnings, and the hiding of other libraries' noise."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.status import Status
from rich.table import Table
from rich.text import Text

from tf2onnx_ctpad.common.constants import VERBOSE
from tf2onnx_ctpad.common.files import write_atomically
from tf2onnx_ctpad.errors import CtpadWarning, printable

_UNWRAPPED = 10_000


def _console(stream: TextIO) -> Console:
    return Console(file=stream, width=None if stream.isatty() else _UNWRAPPED, highlight=False)


def _plain(text: str, style: str = "") -> Text:
    """Wrap `text` in a `Text`, which is never read as markup, so that a name from a model is shown as it is."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)


class Terminal:
    def __init__(self, errors: TextIO, json_target: str | None, is_verbose: bool = False) -> None:
        self.is_verbose = is_verbose
        self._json_target = json_target
        self._errors = _console(errors)
        # When JSON goes to standard output, nothing else may.
        self._out = self._errors if json_target == "-" else _console(sys.stdout)
        self._status: Status | Progress | None = None
        self._warned: set[str] = set()

    def step(self, step: str, done: int = 0, total: int = 0) -> None:
        """Show what is going on, on a terminal only, until the next output. With a `total`, that is a bar."""
        if not self._errors.is_terminal:
            return
        if total and isinstance(self._status, Progress):
            self._status.update(self._status.task_ids[0], completed=done)
            return
        self.stop_progress()
        if total:
            columns = (TextColumn(step), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
            self._status = Progress(*columns, console=self._errors, transient=True)
            self._status.add_task(step, total=total, completed=done)
        else:
            self._status = self._errors.status(_plain(step))
        self._status.start()

    def stop_progress(self) -> None:
        if self._status:
            self._status.stop()
            self._status = None

    def say(self, text: str = "", style: str = "") -> None:
        self.stop_progress()
        self._out.print(_plain(text, style), soft_wrap=True)

    def note(self, text: str, style: str = "") -> None:
        self.stop_progress()
        self._errors.print(_plain(text, style), soft_wrap=True)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.note(f"WARNING: {text}", "bold yellow")

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        self.stop_progress()
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for column in columns:
            table.add_column(column, overflow="fold")
        for row in rows:
            table.add_row(*map(_plain, row))
        for line in self._out.render_lines(table, pad=False):
            text = Text.assemble(*((part.text, part.style or "") for part in line))
            text.rstrip()
            self._out.print(text, soft_wrap=True)

    def json(self, text: str) -> bool:
        """Emit a JSON report if one was asked for. Return whether it takes the place of the readable one."""
        self.stop_progress()
        if self._json_target == "-":
            print(text)
        elif self._json_target:
            write_atomically(self._json_target, (text + "\n").encode())
        return self._json_target == "-"


@contextmanager
def open_terminal(args: argparse.Namespace) -> Iterator[Terminal]:
    with ExitStack() as stack:
        verbosity = max(args.verbose, args.debug)
        errors = sys.stderr if verbosity else stack.enter_context(_noise_hidden())
        if verbosity:
            logging.basicConfig(level=(logging.INFO, VERBOSE, logging.DEBUG)[min(verbosity, 3) - 1])
            rules = logging.getLogger("tf2onnx_ctpad.rules")
            stack.callback(rules.setLevel, rules.level)
            rules.setLevel(VERBOSE)
        terminal = Terminal(errors, getattr(args, "json", None), bool(args.verbose))
        stack.callback(terminal.stop_progress)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always", CtpadWarning)
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, CtpadWarning):
                terminal.warn(str(message))
            elif verbosity:
                show_others(message, category, *rest, **named)

        warnings.showwarning = show
        yield terminal


@contextmanager
def _noise_hidden() -> Iterator[TextIO]:
    """Silence standard error and yield a copy of it. TensorFlow's C++ writes to the descriptor at any log level."""
    sys.stderr.flush()
    with os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace") as real, open(os.devnull, "wb") as sink:  # noqa: PTH123
        os.dup2(sink.fileno(), 2)
        try:
            with _logs_hidden():
                yield real if sys.stderr is sys.__stderr__ else sys.stderr
        finally:
            sys.stderr.flush()
            os.dup2(real.fileno(), 2)


@contextmanager
def _logs_hidden() -> Iterator[None]:
    """Hide other libraries' logs. Logging stays on, since some of tf2onnx's warnings become ours."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("tensorflow", "absl")):
            stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        silence = logging.NullHandler()  # With no handler at all, Python prints a warning itself.
        logging.root.addHandler(silence)
        stack.callback(logging.root.removeHandler, silence)
        yield
