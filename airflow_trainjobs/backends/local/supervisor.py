"""The detached process that runs one local job's replicas, and records how they end."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from airflow_trainjobs.backends.local import disk
from airflow_trainjobs.backends.local.environment import withheld_note
from airflow_trainjobs.backends.local.folder import (
    MARKER_VARIABLE,
    JobFolder,
    read_record,
    write_over_spare,
    write_record,
)
from airflow_trainjobs.backends.local.processes import ProcessId, free_ports, stop_all, this_host
from airflow_trainjobs.core.errors import Cause
from airflow_trainjobs.core.status import State
from airflow_trainjobs.core.values import format_size

GRACE_SECONDS = 10
_LAST_BYTES = 8192
_PR_SET_CHILD_SUBREAPER = 36
Ending = tuple[Cause | None, str]


def describe_exit(code: int) -> str:
    with contextlib.suppress(ValueError):
        return f"was ended by {signal.Signals(code - 128).name} (exit {code})"
    return f"exited with code {code}"


class Supervisor:
    def __init__(self, folder: JobFolder, request: dict[str, Any]) -> None:
        self.folder = folder
        self.request = request
        self.replicas = [{"name": name, "state": State.PENDING} for name in request["replicas"]]
        self.status: dict[str, Any] = {
            "state": State.PENDING,
            "host": this_host(),
            "supervisor": ProcessId.of(os.getpid()),
            "replicas": self.replicas,
        }
        self.processes: list[subprocess.Popen[bytes]] = []
        self.told_to_stop = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "told_to_stop", True))
        try:
            write_record(self.folder.status, self.status, exclusive=True)
        except FileExistsError:
            return  # a repeated submit: the first supervisor has the job
        if sys.platform == "linux":
            # Daemons that the job forks then stay our descendants.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            cause, message = self._interruption() or self._start() or self._wait()
        except OSError as error:
            cause, message = Cause.BAD_CONFIG, "Its command or env is too long to run. Pass large data through inputs=."
            if disk.means_full(error):
                message = disk.describe_full(self.folder.path)
            elif error.errno != errno.E2BIG:
                raise
        finally:
            # What a program left in the background has had its time only if the program was stopped.
            has_ended = all(process.poll() is not None for process in self.processes)
            self._stop_replicas()
            stop_all(lambda: psutil.Process().children(recursive=True), GRACE_SECONDS if has_ended else 1)
        for replica, process in zip(self.replicas, self.processes, strict=False):
            if replica["state"] == State.RUNNING:
                replica.update(state=State.PENDING, exit_code=process.poll(), reason="was stopped")
        cause, message = self._in_view_of_the_disk(cause, message)
        state = State.FAILED if cause else State.SUCCEEDED
        self.status.update(state=state, cause=cause, message=message, finished_at=time.time())
        self._save_the_end()

    def _stop_replicas(self) -> None:
        """Each bootstrap tells its own program, and kills it when its time is up."""
        for process in self.processes:
            process.terminate()
        give_up_at = time.monotonic() + self._grace() + 5
        while time.monotonic() < give_up_at and any(process.poll() is None for process in self.processes):
            self._heartbeat()
            time.sleep(0.1)

    def _heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.folder.status)

    def _grace(self) -> float:
        return self.request["launch"].get("stop_grace", GRACE_SECONDS)

    def _in_view_of_the_disk(self, cause: Cause | None, message: str) -> Ending:
        """A program may ignore a failed write, so one that leaves a full disk has not shown that it succeeded."""
        output = Path(self.request["output_dir"])
        if cause is None:
            if disk.is_full(output) or not _flush(output):
                return Cause.BAD_CONFIG, f"Its outputs may be cut short. {disk.describe_full(output)}"
            return None, message
        folders = (self.folder.path, output, Path(self.request["checkpoint_dir"]))
        full = next(filter(disk.is_full, folders), None)
        if full is None or cause is Cause.BAD_CONFIG:
            return cause, message
        cause = Cause.BAD_CONFIG if cause is Cause.PROGRAM_ERROR else cause
        return cause, f"{message} {disk.describe_full(full)}".strip()

    def _save_the_end(self) -> None:
        while True:
            try:
                return self._save()
            except OSError as error:
                if not disk.means_full(error):
                    raise
            with contextlib.suppress(OSError):
                return write_over_spare(self.folder.status, self.status, self.folder.spare)
            # A copy-on-write disk has no room even for that, so the result waits here until there is some.
            if self._interruption():
                return None
            self._heartbeat()
            time.sleep(1)

    def _save(self, **changes: Any) -> None:
        self.status.update(changes)
        write_record(self.folder.status, self.status)

    def _interruption(self) -> Ending | None:
        if self.folder.cancel.exists() or not self.folder.request.exists():
            return Cause.CANCELLED, "It was asked to stop."
        if self.told_to_stop:
            return Cause.PREEMPTED, "Its supervisor got SIGTERM, as happens when the machine shuts down."
        if self.request["deadline"] and time.time() >= self.request["deadline"]:
            return Cause.TIMEOUT, "It reached its execution_timeout."
        return None

    def _start(self) -> Ending | None:
        if self.request["start_by"] and time.time() > self.request["start_by"]:
            return Cause.NO_CAPACITY, "Its start_timeout passed before it could start."
        hosts = [f"127.0.0.1:{port}" for port in free_ports(len(self.replicas))]
        devices = self.request.get("devices")
        for rank, replica in enumerate(self.replicas):
            name = replica["name"]
            config = {
                **self.request["launch"],
                "hosts": hosts,
                "own_folder": True,
                "leaves_background": True,  # it is stopped here, once the whole job has ended
                "stop_grace": self._grace(),
                "cache": str(self.folder.path.parents[1] / "packages"),
                "rank": rank,
                "result_file": str(self.folder.result(name)),
                "scratch": str(self.folder.path / f"scratch-{rank}"),
            }
            env = {**os.environ, **self.request["env"], MARKER_VARIABLE: str(self.folder.path)}
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.folder.code), env.get("PYTHONPATH")]))
            if devices:
                env["CUDA_VISIBLE_DEVICES"] = devices[rank]
            with self.folder.log(name).open("ab") as log:
                process = subprocess.Popen(
                    [sys.executable, "-I", str(self.folder.launcher), json.dumps(config)],
                    cwd=self.folder.code,
                    env=env,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self.processes.append(process)
            replica.update(state=State.RUNNING, process=ProcessId.of(process.pid))
        self._save(state=State.RUNNING, started_at=time.time())
        return None

    def _wait(self) -> Ending:
        next_beat = 0.0
        while True:
            if ending := self._note_exits() or self._interruption():
                return ending
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + 1
                self._heartbeat()
                if ending := self._enforce_memory():
                    return ending
            time.sleep(0.1)

    def _note_exits(self) -> Ending | None:
        for replica, process in zip(self.replicas, self.processes, strict=True):
            if replica["state"] == State.RUNNING and (code := process.poll()) is not None:
                if code:
                    code = code if code > 0 else 128 - code
                    replica.update(state=State.FAILED, exit_code=code, reason=describe_exit(code))
                    # A shutdown signals the replicas and us together, and is not the program's fault.
                    return self._interruption() or (Cause.PROGRAM_ERROR, self._withheld_note(replica["name"]))
                replica.update(state=State.SUCCEEDED, exit_code=0)
                with contextlib.suppress(OSError):  # the end is saved whatever happens
                    self._save()
        return (None, "") if all(replica["state"] == State.SUCCEEDED for replica in self.replicas) else None

    def _withheld_note(self, replica: str) -> str:
        last_output = b""
        with contextlib.suppress(OSError), self.folder.log(replica).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_BYTES))
            last_output = log.read(_LAST_BYTES)
        names = self.request.get("withheld", [])
        return withheld_note(names, last_output.decode(errors="replace"), self.folder.request)

    def _enforce_memory(self) -> Ending | None:
        limit = self.request["memory"]
        if not limit:
            return None
        for replica in self.replicas:
            tree = replica["process"].tree
            # Resident size is cheap, but counts pages that forked loaders share once for each of them.
            if _memory(tree(), exact=False) > limit and _memory(tree(), exact=True) > limit:
                stop_all(tree, 0)
                replica.update(
                    state=State.FAILED, exit_code=137, reason=f"was killed at its {format_size(limit)} limit"
                )
                return Cause.OUT_OF_MEMORY, ""
        return None


def _memory(processes: list[psutil.Process], *, exact: bool) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            usage = process.memory_full_info() if exact else process.memory_info()
            total += getattr(usage, "pss", usage.rss)
    return total


def _flush(folder: Path) -> bool:
    """Success must not reach the disk before the outputs do. False if they do not fit, as NFS says only now."""
    for path in folder.rglob("*"):
        if path.is_file():
            try:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            except OSError as error:
                if disk.means_full(error):
                    return False
    return True


if __name__ == "__main__":
    job = JobFolder(Path(sys.argv[1]))
    if found := read_record(job.request):
        Supervisor(job, found).run()
