"""Running jobs in a worker process, so that a crash, a hang or a spoilt CUDA context costs only one job."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from lab.gpu.gpu_report import OUT_OF_TIME, Entry, Status
from tf2onnx_ctpad.errors import summary


class Unavailable(Exception):
    """This machine lacks what a job needs. That is no failure."""


@dataclass(frozen=True)
class Job:
    name: str
    engine: str  # A worker serves one engine, so that each finds the GPU's memory free.
    run: Callable[[], Iterable[Entry]]  # A later entry replaces an earlier one of the same name.
    seconds: float = 90  # after which the job is taken to hang


def in_background(function: Callable[..., object], *arguments: object) -> Any:
    """Start a process. It is forked, so the caller must never have used CUDA itself."""

    def in_own_group() -> None:
        os.setpgrp()
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=in_own_group, daemon=True)
    process.start()
    return process


def stop(process: Any) -> None:
    """Kill a process from `in_background`, and any compiler that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def supervised(jobs: Sequence[Job], deadline: float) -> Iterator[Entry]:
    """Yield the entries of each job, until `time.monotonic()` passes `deadline`."""
    position = 0
    while position < len(jobs) and time.monotonic() < deadline:
        reader, writer = multiprocessing.Pipe(duplex=False)
        worker = in_background(_work, jobs[position:], writer)
        writer.close()
        try:
            for job in jobs[position:]:
                position += 1
                goes_on = yield from _follow(job, reader, worker, deadline)
                if not goes_on:
                    break
        finally:
            stop(worker)
    yield from (_not_reached(job) for job in jobs[position:])


def _follow(job: Job, reader: Connection, worker: Any, deadline: float) -> Any:
    """Yield the job's entries, and return whether the worker goes on to the next job."""
    limit = time.monotonic() + job.seconds
    has_reported = False
    while reader.poll(max(min(limit, deadline) - time.monotonic(), 0)):
        try:
            message = reader.recv()
        except EOFError:
            worker.join()
            yield Entry(job.name, Status.FAILED, f"the process died with exit code {worker.exitcode}")
            return False
        if isinstance(message, bool):
            return message and time.monotonic() < deadline
        has_reported = True
        yield message
    if limit < deadline:
        yield Entry(f"{job.name}, to its end", Status.FAILED, f"it did not end within {job.seconds:.0f} s")
    else:
        yield _not_reached(job, ", to its end" if has_reported else "")
    return False


def _not_reached(job: Job, part: str = "") -> Entry:
    return Entry(job.name + part, Status.NOT_CHECKED, OUT_OF_TIME)


def _work(jobs: Sequence[Job], writer: Connection) -> None:
    for job, following in zip(jobs, [*jobs[1:], None], strict=True):
        goes_on = following is not None and following.engine == job.engine
        try:
            for entry in job.run():
                writer.send(entry)
        except Unavailable as reason:
            writer.send(Entry(job.name, Status.NOT_CHECKED, str(reason)))
        except Exception as error:  # After a CUDA error, every later call in this process would fail too.
            writer.send(Entry(job.name, Status.FAILED, summary(error)))
            goes_on = False
        writer.send(goes_on)
        if not goes_on:
            return
