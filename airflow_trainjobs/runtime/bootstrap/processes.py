"""The processes below this one, as Linux shows them. Elsewhere a process seems to have no children.

Run as a script, it reads process ids until its input closes, and then kills those processes and all below them.
"""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import sys
from pathlib import Path

PROC = Path("/proc")


def status_fields(pid: int) -> list[str]:
    """The state, the parent, and so on. They follow the name, which may hold anything."""
    try:
        return (PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def is_alive(pid: int) -> bool:
    return state_of(pid) not in ("", "Z", "X")


def state_of(pid: int) -> str:
    return "".join(status_fields(pid)[:1])


def parent_of(pid: int) -> int:
    return int("".join(status_fields(pid)[1:2]) or 0)


def environment(pid: int) -> dict[str, str]:
    """As it was when the process started."""
    try:
        entries = os.fsdecode((PROC / f"{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def catches(pid: int, signum: int) -> bool:
    """Or ignores it."""
    masks = status_fields(pid)[30:32]
    return any(int(mask) >> (signum - 1) & 1 for mask in masks)


def children_by_parent() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for folder in PROC.glob("[0-9]*"):
        status = status_fields(int(folder.name))
        if status and status[0] != "Z":
            found.setdefault(int(status[1]), []).append(int(folder.name))
    return found


def with_descendants(roots: list[int]) -> list[int]:
    children, found = children_by_parent(), list(roots)
    for pid in found:
        found += children.get(pid, [])
    return found


def command_line(pid: int) -> list[str]:
    try:
        return os.fsdecode((PROC / f"{pid}/cmdline").read_bytes()).split("\0")[:-1]
    except OSError:
        return []


def pipe_at(pid: int, descriptor: int) -> int | None:
    """What tells that pipe from others, if the descriptor is one."""
    with contextlib.suppress(OSError):
        found = (PROC / f"{pid}/fd/{descriptor}").stat()
        if stat.S_ISFIFO(found.st_mode):
            return found.st_ino
    return None


def files_being_written(pids: list[int]) -> set[Path]:
    found = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for link in (PROC / f"{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if link.lstat().st_mode & stat.S_IWUSR:
                        found.add(link.resolve())
    return found


def send(pids: list[int], signum: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, signum)


def kill_trees(leaders: list[int]) -> None:
    """Launchers give their workers groups of their own, and a group can outlive its leader, so both are killed."""
    send(with_descendants(leaders), signal.SIGKILL)
    send([-leader for leader in leaders], signal.SIGKILL)


def _start_time(pid: int) -> str:
    """Empty once the process has gone."""
    return "".join(status_fields(pid)[19:20])


def _guard() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    started = {int(line): _start_time(int(line)) for line in sys.stdin}
    # One may have ended long ago, and its id have gone to a stranger.
    kill_trees([pid for pid, at in started.items() if _start_time(pid) in ("", at)])


if __name__ == "__main__":
    _guard()
