"""Printing a library's metrics as report lines: from rank 0 only, and seldom enough to cost nothing."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .autolog import is_on
from .imports import log

MAX_METRICS = 100  # this and the length of a name are the limits of core/progress.py
MAX_NAME = 100
LINE_BYTES = 3000  # a pipe never mixes a line under 4,096 bytes with another process's output
OWN_REPORTS = "reports-itself"  # the bootstrap makes this file once the program has printed a report of its own


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what runs in each step: if it fails, the log says so once and the training goes on."""
    has_failed = False

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_failed
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if not has_failed:
                log(f"autolog's {function.__qualname__} failed, and the program goes on without it: {error!r}")
            has_failed = True
            return None

    return call


class ReportPace:
    """Which of a series of values are worth a line: the first 32, then ever fewer, but one every 1 to 30 seconds."""

    def __init__(self) -> None:
        self._started_at = self._next_time = time.monotonic()
        self._count = self._next_count = 0

    def is_due(self) -> bool:
        self._count += 1
        if self._count < self._next_count and time.monotonic() < self._next_time:
            return False
        self.restart()
        return True

    def restart(self) -> None:
        self._next_count = self._count + 1 + self._count // 32
        self._next_time = _next_time(self._started_at)


def _next_time(started_at: float) -> float:
    now = time.monotonic()
    return now + min(max(1, (now - started_at) / 100), 30)


class Reporter:
    """Holds the last value of each metric until a line is due, or the process ends."""

    def __init__(self) -> None:
        self.callbacks_at_work = 0  # while one reports, TensorBoard's scalars would be doubles
        self.is_quiet = not is_on()
        self._lock = threading.RLock()
        self._paces: dict[str, ReportPace] = {}
        self._held: dict[str, tuple[int | None, float | None]] = {}
        self._step: int | None = None
        self._total: int | None = None
        self._started_at = self._next_progress = time.monotonic()
        self._is_progress_held = False
        self._has_left_out = False
        self._flushes_at_exit = False

    def progress(self, step: int, total: int | None) -> None:
        self.metrics({}, step, total=total)

    def metrics(
        self, values: Mapping[Any, Any], step: int | None, *, total: int | None = None, at_once: bool = False
    ) -> None:
        if self.is_quiet:
            return
        with self._lock:
            self._total = total or self._total
            if step is not None and step != self._step:
                self._step, self._is_progress_held = step, True
                at_once = at_once or time.monotonic() >= self._next_progress
            for key, value in values.items():
                name, number = str(key), _number(value)
                if number is not None and self._admits(name):
                    self._held[name] = (step, number if math.isfinite(number) else None)
                    at_once = self._paces[name].is_due() or at_once
            if at_once:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            held, self._held = self._held, {}
            by_step: dict[int | None, dict[str, float | None]] = {}
            if self._is_progress_held:
                by_step[self._step] = {}
            self._is_progress_held = False
            for name, (step, value) in held.items():
                by_step.setdefault(step, {})[name] = value
                self._paces[name].restart()
            if not by_step or not self._speaks():
                return
            self._next_progress = _next_time(self._started_at)
            self._flush_at_exit()
            for step in sorted(by_step, key=lambda step: step or 0):
                self._print(self._position(step), by_step[step])

    def forget_progress(self) -> None:
        """At the end of a run, whose total says nothing of what follows."""
        with self._lock:
            self.flush()
            self._step = self._total = None

    @contextlib.contextmanager
    def from_callback(self) -> Iterator[None]:
        self.callbacks_at_work += 1
        try:
            yield
        finally:
            self.callbacks_at_work -= 1

    def reset_in_child(self) -> None:
        self._lock, self._held, self._is_progress_held = threading.RLock(), {}, False

    def _position(self, step: int | None) -> dict[str, int]:
        if step is None:
            return {}
        return {"step": step, "total": self._total} if self._total and step <= self._total else {"step": step}

    def _admits(self, name: str) -> bool:
        if name in self._paces:
            return True
        if len(self._paces) < MAX_METRICS and len(name) <= MAX_NAME:
            self._paces[name] = ReportPace()
            return True
        if not self._has_left_out and self._speaks():
            log(f"autolog leaves out {name[:60]!r}: it keeps {MAX_METRICS} metrics, with names of up to {MAX_NAME}.")
        self._has_left_out = True
        return False

    def _speaks(self) -> bool:
        """Once False it stays so, since a rank is no longer known after its group is destroyed."""
        state = os.environ.get("TRAINJOB_STATE_DIR")
        if not is_first_rank() or (state and os.access(f"{state}/{OWN_REPORTS}", os.F_OK)):
            self.is_quiet = True
        return not self.is_quiet

    def _flush_at_exit(self) -> None:
        if self._flushes_at_exit:
            return
        self._flushes_at_exit = True
        flush, leave = guarded(self.flush), os._exit
        atexit.register(flush)

        def flush_and_leave(status: int) -> Any:
            try:
                flush()
            finally:
                leave(status)

        os._exit = flush_and_leave  # how multiprocessing's children end, with no `atexit`

    def _print(self, position: dict[str, int], metrics: dict[str, float | None]) -> None:
        report = {"trainjob": 1, "time": round(time.time(), 3), "auto": True, **position, "metrics": metrics}
        line = json.dumps(report).encode() + b"\n"
        if len(line) > LINE_BYTES and len(metrics) > 1:
            items = list(metrics.items())
            self._print(position, dict(items[: len(items) // 2]))
            self._print(position, dict(items[len(items) // 2 :]))
            return
        # Not to standard output, which a program may be writing its data to. The log has both.
        with contextlib.suppress(OSError):
            os.write(2, line)


def _number(value: Any) -> float | None:
    if isinstance(value, (str, bytes)):
        return None
    try:
        return value if type(value) is int and abs(value) < 2**63 else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if getattr(getattr(distributed, "group", None), "WORLD", None) is not None:
        return bool(distributed and distributed.get_rank() == 0)
    for variable in ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK"):
        rank = os.environ.get(variable, "")
        # RANK alone may be a setting of the program's, such as an adapter's rank.
        if rank.isdigit() and int(rank) and (variable != "RANK" or "MASTER_ADDR" in os.environ):
            return False
    return _is_chief()


def _is_chief() -> bool:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        role, index, cluster = config["task"]["type"], int(config["task"]["index"]), config["cluster"]
    except (KeyError, TypeError, ValueError):
        return True
    chief = next((name for name in ("chief", "master") if name in cluster), "worker")
    return bool(role == chief and index == 0)


REPORTER = Reporter()
os.register_at_fork(after_in_child=REPORTER.reset_in_child)
