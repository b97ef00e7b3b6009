"""Starting a replica's processes, and seeing them end."""

from __future__ import annotations

import contextlib
import math
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from . import processes
from .console import log
from .group import process_environments
from .relay import relay
from .report import Reports
from .stop import Stop, was_told

GRACE_SECONDS = 10  # at least, for the others, once one process has failed
DRAIN_SECONDS = 60
STOPPED = 128 + signal.SIGTERM


class Launch:
    def __init__(self, config: dict[str, Any], reports: Reports) -> None:
        self.half_written: set[Path] = set()  # files that a process had open when a signal ended it
        self.failed_at: float | None = None  # when a process first failed, unless it had been told to stop
        self._config = config
        self._reports = reports
        self._grace: float | None = config.get("stop_grace")  # None leaves it to the platform
        self._processes: list[subprocess.Popen[bytes]] = []
        self._relays: list[threading.Thread] = []
        self._told_at: float | None = None

    def run(self) -> int:
        """Returns the exit code of the first process to fail."""
        signal.signal(signal.SIGTERM, self._note_stop)
        with _guard() as (guard, guarded):
            for local_rank, variables in enumerate(process_environments(self._config)):
                try:
                    # Local rank 0 speaks for the replica.
                    guarded.write(b"%d\n" % self._start(variables, speaks=local_rank == 0))
                except OSError as error:
                    log(f"cannot run {self._config['command'][0]!r}: {error.strerror}. Check command=.")
                    return 127
            code = self._wait()
            self._drain()
            if not code and self._config.get("leaves_background"):
                guard.kill()  # another replica may still need what the program left running
        return code

    def _note_stop(self, _signum: int, _frame: object) -> None:
        self._told_at = self._told_at or time.monotonic()

    def _start(self, variables: dict[str, str], *, speaks: bool) -> int:
        # In a session of its own, so that a platform which signals our whole group does not tell it twice.
        process = subprocess.Popen(
            self._config["command"],
            env={"PYTHONUNBUFFERED": "1", **os.environ, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._processes.append(process)
        self._relays.append(threading.Thread(target=relay, args=(process.stdout, self._reports, speaks), daemon=True))
        self._relays[-1].start()
        return process.pid

    def _wait(self) -> int:
        code, failed_at, stop = 0, 0.0, None
        while True:
            codes = {process.pid: process.poll() for process in self._processes}
            live = [pid for pid, ended in codes.items() if ended is None]
            failures = [ended if ended > 0 else 128 - ended for ended in codes.values() if ended]
            if failures and not code:
                # What fails once it was told to stop has no fault of its own to show.
                code = STOPPED if self._told_at or was_told() else failures[0]
                failed_at = time.monotonic()
                self.failed_at = None if code == STOPPED else time.time()
            if live and not stop and (code or self._told_at):
                stop = Stop(live)
                self.half_written |= stop.half_written
            if not live and self._grace is None:
                self._grace = GRACE_SECONDS  # a stray helper must not use up the time for the last upload
            if stop:
                live += stop.advance()  # one may outlive the process that started it
            if not live:
                break
            if stop and time.monotonic() >= self._kill_at(failed_at):
                self._kill(live)
                break
            time.sleep(0.05)
        # A program that saves and exits 0 when told to stop has not finished its work.
        if not code and (self._told_at or was_told()):
            log("the program ended because it was told to stop, so it has not succeeded")
            return STOPPED
        return code

    def _kill_at(self, failed_at: float) -> float:
        if self._told_at:
            return self._told_at + (math.inf if self._grace is None else self._grace)
        return failed_at + max(GRACE_SECONDS, self._grace or 0)

    def _kill(self, live: list[int]) -> None:
        if self._told_at:
            log(f"the program had not ended {self._grace:g} s after it was told to stop. Raise stop_grace=.")
        self.half_written |= processes.files_being_written(processes.with_descendants(live))
        processes.kill_trees(live)
        for process in self._processes:
            process.wait()

    def _drain(self) -> None:
        for thread in self._relays:
            # A daemon that the program left behind can hold the pipe open for ever, but a long report takes its time.
            thread.join(2)
            give_up_at = time.monotonic() + DRAIN_SECONDS
            while thread.is_alive() and thread.name in self._reports.busy and time.monotonic() < give_up_at:
                thread.join(0.2)


@contextlib.contextmanager
def _guard() -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """The processes whose ids are written here are killed, with all that they started, when we leave or die."""
    source = pkgutil.get_data(__name__, "processes.py") or b""
    command = [sys.executable, "-I", "-S", "-c", source.decode()]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, 0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as guard:
        assert guard.stdin
        yield guard, guard.stdin
