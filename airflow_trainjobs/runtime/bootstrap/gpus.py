"""What a replica's GPUs are doing, and for how long they have done nothing."""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
import time
from typing import Any, NamedTuple

BUSY, STARVED, IDLE, STUCK = "busy", "starved", "idle", "stuck"
STARVED_BELOW = 0.2
STALE_SECONDS = 90  # after which the last reading says nothing
USED_BYTES = 64 * 2**20  # well under what starting CUDA takes
DOWNLOAD_BYTES_A_SECOND = 50_000
EVALUATING_CORES = 0.5
EVALUATION_PATIENCE = 4  # a pause in which the CPU works may last this many times as long


class GpuReading(NamedTuple):
    utilization: float | None
    memory_traffic: float | None
    memory: float | None
    watts: float | None
    watts_limit: float | None


def verdict(gpu: GpuReading) -> str | None:
    """None if the figures do not tell."""
    if gpu.utilization is None:
        return None
    if not gpu.utilization and not gpu.memory_traffic:
        return IDLE
    # A kernel that waits for a peer runs all the time, but moves no data and draws little power.
    is_cool = gpu.watts is not None and gpu.watts < 0.5 * (gpu.watts_limit or 0)
    if gpu.utilization >= 0.95 and gpu.memory_traffic == 0 and is_cool:
        return STUCK
    return STARVED if gpu.utilization < STARVED_BELOW else BUSY


class Probe:
    """`gpu_probe.py` at work."""

    def __init__(self, pause: float) -> None:
        source = pkgutil.get_data(__name__, "gpu_probe.py") or b""
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", source.decode(), str(pause)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._process: Any = process
        assert process.stdout
        os.set_blocking(process.stdout.fileno(), False)
        self._rest = b""

    def take(self) -> list[list[GpuReading]]:
        """The readings since the last call. One with no GPUs in it has failed."""
        try:
            data = os.read(self._process.stdout.fileno(), 2**16)
        except BlockingIOError:
            return []
        if not data:
            return [[]]
        *lines, self._rest = (self._rest + data).split(b"\n")
        return [[GpuReading(*row) for row in json.loads(line)] for line in lines if line.startswith(b"[")]

    def close(self) -> None:
        self._process.stdin.close()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            self._process.wait(1)


class GpuMeter:
    def __init__(self, long_idle: float) -> None:
        """Only stretches of `long_idle` seconds or more count towards the time spent idle."""
        self.latest: list[GpuReading] = []
        self.idle: float | None = None  # seconds since they last worked, less the excused; None while unknown
        self.has_worked = False
        self._long_idle = long_idle
        self._read_at = 0.0
        self._readings = 0
        self._fresh: set[str | None] = set()  # the verdicts since the clock last moved
        self._recent: list[float] = []  # utilisations since the last report
        self._work_seconds = self._seconds = self._earlier_idle = 0.0
        self._since_first_work = self._while_working = (0, 0.0)  # readings, and the sum of their utilisations
        self._least: dict[int, float] = {}
        self._peak: float | None = None
        self._has_held_memory = False

    def add(self, gpus: list[GpuReading], now: float) -> None:
        self.latest = gpus
        self._fresh |= {verdict(gpu) for gpu in gpus} or {None}
        for number, gpu in enumerate(gpus):
            if gpu.memory is not None:
                self._least[number] = min(gpu.memory, self._least.get(number, gpu.memory))
                self._peak = max(gpu.memory, self._peak or 0)
                self._has_held_memory |= gpu.memory > self._least[number] + USED_BYTES
        if gpus and all(gpu.utilization is not None for gpu in gpus):
            share = sum(0 if verdict(gpu) == STUCK else gpu.utilization or 0 for gpu in gpus) / len(gpus)
            seconds = min(now - self._read_at, STALE_SECONDS) if self._readings else 1
            self._work_seconds += share * seconds
            self._seconds += seconds
            self._recent.append(share)
            readings, work = self._since_first_work
            if share or readings:
                self._since_first_work = (readings + 1, work + share)
            if share:
                self._while_working = self._since_first_work
            self._readings += 1
        self._read_at = now

    def advance(self, now: float, seconds: float, cores: float, written: float, *, is_loading: bool = False) -> None:
        """Moves the idle clock on by `seconds`, in which the processes used these cores, and wrote these bytes."""
        verdicts, self._fresh = self._fresh or {verdict(gpu) for gpu in self.latest}, set()
        if verdicts & {BUSY, STARVED}:
            self._end_stretch(0)
            self.has_worked = True
        elif not verdicts or None in verdicts or now - self._read_at > STALE_SECONDS:
            self._end_stretch(None)
        elif self.idle is None or is_loading or written >= DOWNLOAD_BYTES_A_SECOND * seconds:
            self.idle = self.idle or 0  # it downloads, installs or saves
        else:
            # A process that waits for a stuck GPU also keeps a core busy.
            is_evaluating = self.has_worked and cores >= EVALUATING_CORES and STUCK not in verdicts
            self.idle += seconds / EVALUATION_PATIENCE if is_evaluating else seconds

    def _end_stretch(self, idle: float | None) -> None:
        self._earlier_idle, self.idle = self._idle_in_all(), idle

    def _idle_in_all(self) -> float:
        return self._earlier_idle + (self.idle if self.idle and self.idle >= self._long_idle else 0)

    def report(self) -> dict[str, Any]:
        """Memory is the fullest GPU's, and power is that of them all."""
        recent, self._recent = self._recent, []
        gpus = self.latest if time.monotonic() - self._read_at <= STALE_SECONDS else []
        memories = [gpu.memory for gpu in gpus if gpu.memory is not None]
        watts = [gpu.watts for gpu in gpus if gpu.watts is not None]
        found: dict[str, Any] = {
            "gpu": sum(recent) / len(recent) if recent else None,
            "gpu_memory": max(memories, default=None),
            "gpu_watts": sum(watts) if watts else None,
            "peak_gpu_memory": self._peak,
            "idle": self.idle,
            "is_stuck": any(verdict(gpu) == STUCK for gpu in gpus) or None,
        }
        if self._readings:
            found.update(mean_gpu=self._work_seconds / (self._seconds or 1), all_idle=self._idle_in_all())
        readings, work = self._while_working  # without the start and the end, when no GPU is expected to work
        found["is_starved"] = (readings >= 5 and work / readings < STARVED_BELOW) or None
        if self._readings >= 3 and self._peak is not None:
            # Short bursts can fall between readings, but the memory that CUDA takes stays in sight.
            found["is_unused"] = not (self._work_seconds or self._has_held_memory or found["is_stuck"]) or None
        return found
