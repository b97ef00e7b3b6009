"""Prints readings of this replica's GPUs, a JSON line each, until its input closes.

It runs as a process of its own, since a broken driver can hang or crash whoever calls it. A reading has, for each GPU:
the share of time that it ran a kernel, the share that it used its memory, bytes in use, watts, and its limit in watts.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import subprocess
import sys
import time
from typing import Any, NamedTuple

CPU_SHARE = 1 / 300  # of a core, at most, however many GPUs there are
FIRST_SECONDS = 10  # are read once a second, so that a short job is seen too
_FIELDS = "index,uuid,name,utilization.gpu,utilization.memory,memory.used,power.draw,power.limit"


class Device(NamedTuple):
    number: str
    uuid: str
    name: str
    source: Any  # NVML's handle, or nvidia-smi's figures


def choose(devices: list[Device]) -> list[Device]:
    """Those that CUDA gives the program, or none if that cannot be told."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return devices
    # CUDA counts the fastest first, and the driver's tools count by bus. They agree when all the GPUs are alike.
    same_order = len({device.name for device in devices}) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    chosen = []
    for word in (word.strip() for word in listed.split(",")):
        by_number = [device for device in devices if same_order and device.number == word]
        found = by_number or [device for device in devices if word.startswith("GPU-") and device.uuid.startswith(word)]
        if len(found) != 1:
            return []
        chosen += found
    return chosen


class Nvml:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libnvidia-ml.so.1")
        if self._library.nvmlInit_v2():
            raise OSError("NVML did not start")
        count, devices = ctypes.c_uint(), []
        self._library.nvmlDeviceGetCount_v2(ctypes.byref(count))
        for number in range(count.value):
            handle = ctypes.c_void_p()
            if not self._library.nvmlDeviceGetHandleByIndex_v2(number, ctypes.byref(handle)):
                devices.append(Device(str(number), self._text("UUID", handle), self._text("Name", handle), handle))
        self._handles = [device.source for device in choose(devices)]
        self._limits = [self._watts("EnforcedPowerLimit", handle) for handle in self._handles]

    def _text(self, what: str, handle: Any) -> str:
        text = ctypes.create_string_buffer(96)
        getattr(self._library, f"nvmlDeviceGet{what}")(handle, text, len(text))
        return text.value.decode(errors="replace")

    def _get(self, what: str, handle: Any, kind: Any, count: int) -> list[Any]:
        """Each of NVML's structures here is a row of numbers of one type."""
        values = (kind * count)()
        return [None] * count if getattr(self._library, f"nvmlDeviceGet{what}")(handle, values) else list(values)

    def _watts(self, what: str, handle: Any) -> float | None:
        (milliwatts,) = self._get(what, handle, ctypes.c_uint, 1)
        return None if milliwatts is None else milliwatts / 1000

    def read(self) -> list[list[float | None]]:
        rows = []
        for handle, limit in zip(self._handles, self._limits):
            shares = [_scaled(percent, 0.01) for percent in self._get("UtilizationRates", handle, ctypes.c_uint, 2)]
            _total, _free, used = self._get("MemoryInfo", handle, ctypes.c_ulonglong, 3)
            rows.append([*shares, used, self._watts("PowerUsage", handle), limit])
        return rows


def read_smi() -> list[list[float | None]]:
    command = ["nvidia-smi", "--format=csv,noheader,nounits", f"--query-gpu={_FIELDS}"]
    text = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True).stdout
    return [device.source for device in choose(parse_smi(text.decode(errors="replace")))]


def parse_smi(text: str) -> list[Device]:
    devices = []
    for line in text.splitlines():
        words = [word.strip() for word in line.split(",")]
        if len(words) >= 8 and words[0].isdecimal():
            figures = [_scaled(word, unit) for word, unit in zip(words[-5:], (0.01, 0.01, 2**20, 1, 1))]
            devices.append(Device(words[0], words[1], words[2], figures))
    return devices


def _scaled(value: Any, unit: float) -> float | None:
    try:
        number = float(value) * unit
    except (TypeError, ValueError):  # such as [N/A], on a part of a GPU
        return None
    return number if 0 <= number < 1e15 else None


def main(pause: float) -> None:
    try:
        read: Any = Nvml().read
    except (OSError, AttributeError):
        read = read_smi
    began = time.monotonic()
    while True:
        cpu_before = _cpu_seconds()
        try:
            rows = read()
        except (OSError, subprocess.SubprocessError):
            rows = []
        print(json.dumps(rows), flush=True)
        wait = max(pause, (_cpu_seconds() - cpu_before) / CPU_SHARE)
        if time.monotonic() < began + FIRST_SECONDS:
            wait = min(1, pause)
        if select.select([sys.stdin], [], [], wait)[0]:
            return


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


if __name__ == "__main__":
    main(float(sys.argv[1]))
