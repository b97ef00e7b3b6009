"""Asking a replica's Python processes where they are. `inside/stacks.py` answers."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from pathlib import Path
from typing import Any

from . import processes
from .group import is_launcher

ANSWER_SECONDS = 0.5
PATIENCE_SECONDS = 10  # for all of them together
MOST_STACKS = 24
MOST_FRAMES = 40
_FRAME = re.compile(r'File "(.*?)", line (\d+) in (\S+)')
_HELPER = re.compile(r"kubernetes_entry\.py --mpi |from multiprocessing\.resource_tracker import")

Frame = Any  # [file, line, function]


def gather(pids: list[int], file: Path) -> list[dict[str, Any]]:
    """One entry for each place, with the processes that are there. The innermost frame comes first."""
    asked = [pid for pid in pids if _holds(pid, file) and not _is_helper(pid)]
    if not asked:
        return []
    answers = _ask(asked, file)
    places: dict[str, dict[str, Any]] = {}
    for pid in asked:
        role, rank = _identify(pid, asked)
        frames = _shorten(answers.get(pid, []))
        place = places.setdefault(repr((role, frames)), {"role": role, "ranks": [], "frames": frames})
        if rank not in place["ranks"]:
            place["ranks"].append(rank)
    return sorted(places.values(), key=lambda place: place["role"] != "rank")[:MOST_STACKS]


def _holds(pid: int, file: Path) -> bool:
    with contextlib.suppress(OSError):
        target = str(file.resolve())
        for link in (processes.PROC / f"{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(link) == target:  # noqa: PTH115  Path.readlink needs Python 3.9
                    return True
    return False


def _is_helper(pid: int) -> bool:
    """Where these wait says nothing of the program."""
    return bool(_HELPER.search(" ".join(processes.command_line(pid))))


def _ask(pids: list[int], file: Path) -> dict[int, list[Frame]]:
    os.truncate(file, 0)
    began = time.monotonic()
    answers: dict[int, list[Frame]] = {}
    processes.send(pids, signal.SIGURG)
    while set(pids) - answers.keys() and time.monotonic() < began + ANSWER_SECONDS:
        time.sleep(0.02)
        for pid, text in re.findall(r"^pid (\d+)\t(.*)\n", file.read_text("utf-8", "replace"), re.MULTILINE):
            answers[int(pid)] = _frames(text)
    for pid in pids:
        # One that is stopped, or waits for a disk, would answer late, in another's turn.
        if pid not in answers and processes.state_of(pid) in ("R", "S") and time.monotonic() < began + PATIENCE_SECONDS:
            answers[pid] = _insist(pid, file)
    return answers


def _insist(pid: int, file: Path) -> list[Frame]:
    """`faulthandler` does not say whose stack it writes, so the processes take turns."""
    os.truncate(file, 0)
    processes.send([pid], signal.SIGWINCH)
    give_up_at, text = time.monotonic() + ANSWER_SECONDS, ""
    while time.monotonic() < give_up_at:
        time.sleep(0.03)
        before, text = text, file.read_text("utf-8", "replace")
        if text == before and '  File "' in text:
            break
    return _frames("\n".join(line for line in text.splitlines() if line.startswith("  File ")))


def _frames(text: str) -> list[Frame]:
    return [[file, int(line), function] for file, line, function in _FRAME.findall(text)]


def _shorten(frames: list[Frame]) -> list[Frame]:
    kept, here = [], f"{Path.cwd()}{os.sep}"
    for file, line, function in frames:
        if function == "_bootstrap" and file.endswith("multiprocessing/process.py"):
            break  # the rest is where its parent was when it forked
        if file.startswith(here):
            file = file[len(here) :]
        file = re.sub(r"^.*/(?=(site|dist)-packages/)", "", file)
        kept.append([file[-120:], line, function[:50]])
    # The program's own frames are the outermost, and may lie under many of a library's.
    return kept if len(kept) <= MOST_FRAMES else kept[: MOST_FRAMES // 2] + kept[-MOST_FRAMES // 2 :]


def _identify(pid: int, asked: list[int]) -> tuple[str, int | None]:
    """Its role, and the rank that it is or works for."""
    own, parent = processes.environment(pid), processes.parent_of(pid)
    text = own.get("OMPI_COMM_WORLD_RANK") or own.get("RANK") or ""
    rank = int(text) if text.isdecimal() else None
    if is_launcher(processes.command_line(pid)):
        return "launcher", None
    if parent not in asked or is_launcher(processes.command_line(parent)):
        return "rank", rank
    above = processes.environment(parent)
    if own.get("RANK") != above.get("RANK"):
        return "rank", rank
    if own.get("LOCAL_RANK") != above.get("LOCAL_RANK"):
        with contextlib.suppress(KeyError, ValueError):  # Lightning leaves its processes their parent's RANK
            first = int(own.get("NODE_RANK", "0")) * int(own.get("LOCAL_WORLD_SIZE", "0"))
            return "rank", first + int(own["LOCAL_RANK"])
    return "child", rank
