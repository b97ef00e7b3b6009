"""Reporting what a replica uses, and where its processes are when a limit draws near. `docs/formats.md` has the lines.

Most platforms offer no way into a running job, and some delete its log as they stop it. So the stacks are printed
unasked, ahead of the limit at which the task would stop the job.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import threading
import time
from pathlib import Path
from typing import Any

from . import console, stacks
from .gpus import GpuMeter, Probe
from .hooks import STACKS_FILE, STATE_VARIABLE
from .meter import ProcessMeter, Use, largest_ended_process

SAMPLE = "replica_usage"
STACKS = "replica_stacks"
REQUEST_FILE = "stacks-request"  # in the scratch folder while the program runs. Touching it asks for the stacks.
MEASURE_SECONDS = 5
FIRST_REPORTS = (5, 15, 30)  # seconds after the start
REPORT_SECONDS = 60
LONG_IDLE_SECONDS = 60
LOADING_BYTES_A_SECOND = 1_000_000  # of new memory, as when data is downloaded or read into it
BEFORE_DEADLINE = (30, 10, 3)  # seconds. More than once, as a log may lag, or the job may only just have started.


def line(kind: str, fields: dict[str, Any]) -> bytes:
    kept = {name: round(value, 3) if isinstance(value, float) else value for name, value in fields.items()}
    report = {"trainjob": 1, kind: {name: value for name, value in kept.items() if value is not None}}
    return json.dumps(report, separators=(",", ":")).encode() + b"\n"


def _has_gpus(config: dict[str, Any]) -> bool:
    """A job can often see GPUs that are not its own."""
    if config.get("gpus"):
        return True
    if not config.get("owns_gpus") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    return bool(shutil.which("nvidia-smi")) or Path("/dev/nvidiactl").exists()


class Sampler:
    def __init__(self, config: dict[str, Any], scratch: Path) -> None:
        limits = config.get("limits") or {}
        self._stall: float = limits.get("stall", math.inf)
        self._idle: float = limits.get("idle", math.inf)
        self._deadline_dumps = [limits["deadline"] - early for early in BEFORE_DEADLINE if "deadline" in limits]
        self._config, self._request = config, scratch / REQUEST_FILE
        self._pause = max(0.2, min(MEASURE_SECONDS, self._idle / 5))
        self._meter, self._gpus = ProcessMeter(), GpuMeter(min(LONG_IDLE_SECONDS, self._idle))
        self._probe: Probe | None = None
        self._started_at = time.time()
        self._began = self._measured_at = self._reported_at = self._dumped_at = time.monotonic()
        self._use: Use | None = None
        self._reported_cpu = 0.0
        self._peak = 0
        self._asked_at = 0.0
        self._idle_stage = 0
        self._has_complained = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # no thread is to be had
            self._thread.start()

    def finish(self, exit_code: int, failed_at: float | None) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join(stacks.PATIENCE_SECONDS)
        with contextlib.suppress(Exception):
            self._measure()
            self._peak = max(self._peak, largest_ended_process()) if self._use else 0
            console.write(self._sample(exit_code=exit_code, failed_at=failed_at))
        with contextlib.suppress(Exception):
            if self._probe:
                self._probe.close()
            self._request.unlink()

    def _run(self) -> None:
        try:
            self._prepare()
            while not self._ended.wait(min(1, self._pause, self._stall / 5)):
                self._tick(time.monotonic())
        except Exception as error:
            console.log(f"the job's use of its machine is no longer measured, and the program goes on: {error!r}")

    def _prepare(self) -> None:
        with contextlib.suppress(OSError):
            self._request.touch()
            os.utime(self._request, (0, 0))
        if _has_gpus(self._config):
            self._probe = Probe(self._pause)
        self._use = self._meter.read()
        self._reported_cpu = self._use.cpu_seconds if self._use else 0

    def _tick(self, now: float) -> None:
        self._read_gpus(now)
        if now >= self._measured_at + self._pause - 0.1:
            self._measure()
            self._report_if_due(now)
        if why := self._reason_to_dump(now):
            self._dump(why)

    def _read_gpus(self, now: float) -> None:
        if not self._probe:
            return
        for reading in self._probe.take():
            self._gpus.add(reading, now)
            if not (self._has_complained or any(gpu.utilization is not None for gpu in reading)):
                self._has_complained = True
                console.log("the GPUs' use is unknown, as neither NVML nor nvidia-smi tells it. The program goes on.")

    def _measure(self) -> None:
        now, before = time.monotonic(), self._use
        self._use = self._meter.read()
        seconds, self._measured_at = max(0.01, now - self._measured_at), now
        if self._use and before:
            is_loading = self._use.memory - max(self._peak, before.memory) >= LOADING_BYTES_A_SECOND * seconds
            self._peak = max(self._peak, self._use.memory)
            written = self._use.written - console.take_relayed_bytes()  # printing is no download
            cores = (self._use.cpu_seconds - before.cpu_seconds) / seconds
            self._gpus.advance(now, seconds, cores, written, is_loading=is_loading)

    def _report_if_due(self, now: float) -> None:
        age, last_age = now - self._began, self._reported_at - self._began
        # At half of idle_timeout for the warning, at all of it, and when the GPUs work again.
        earlier_stage, self._idle_stage = self._idle_stage, int(2 * (self._gpus.idle or 0) / self._idle)
        if self._idle_stage > max(1, earlier_stage):
            self._dump("idle")
        if self._idle_stage != earlier_stage or any(last_age < at - 0.5 <= age for at in FIRST_REPORTS):
            console.write(self._sample())
        elif age - last_age >= REPORT_SECONDS - 0.5:
            console.write_soon(self._sample())

    def _sample(self, **ending: Any) -> bytes:
        fields: dict[str, Any] = {"time": time.time(), "started": self._started_at, **ending}
        now = time.monotonic()
        if self._use:
            fields.update(cpu_seconds=self._use.cpu_seconds, peak_memory=self._peak or None)
            if not ending:  # by then the program has gone
                cores = (self._use.cpu_seconds - self._reported_cpu) / max(0.01, now - self._reported_at)
                fields.update(cpu=cores, memory=self._use.memory)
            self._reported_cpu = self._use.cpu_seconds
        if self._probe:
            fields.update(self._gpus.report(), has_gpus=True)
        self._reported_at = now
        return line(SAMPLE, fields)

    def _reason_to_dump(self, now: float) -> str | None:
        with contextlib.suppress(OSError):
            before, self._asked_at = self._asked_at, self._request.stat().st_mtime
            if self._asked_at != before:
                return "asked"
        if self._deadline_dumps and time.time() >= self._deadline_dumps[0]:
            self._deadline_dumps = [at for at in self._deadline_dumps if at > time.time()]
            return "timeout"
        # Again and again, since another replica may print for much longer than this one.
        if now - max(console.last_output_at(), self._dumped_at) >= 0.4 * self._stall:
            self._dumped_at = now
            return "stalled"
        return None

    def _dump(self, why: str) -> None:
        places: list[dict[str, Any]] = []
        with contextlib.suppress(KeyError, OSError):
            places = stacks.gather(self._meter.members(), Path(os.environ[STATE_VARIABLE], STACKS_FILE))
        head = {"time": time.time(), "why": why, "of": len(places)}
        lines = b"".join(line(STACKS, {**head, **place}) for place in places or [{}])
        console.write(console.mask_bytes(lines, console.secret_pieces()))
