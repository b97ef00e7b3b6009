"""Running Slurm's commands, and reading what they say of jobs."""

from __future__ import annotations

import os
import re
import subprocess
import threading
import time
from typing import Any

QUEUE_SECONDS = 5  # the least time between two calls of squeue
COMMAND_SECONDS = 120
_EVERYONE_SECONDS = 60
# In a profile, these would hide jobs that live, or make sbatch start something other than one job here.
_MISLEADING = re.compile("S(QUEUE|CANCEL|ACCT|INFO)_|SBATCH_(ARRAY_INX|CLUSTERS|WAIT)$")
_BETWEEN = "\x1f"
# Ours -> squeue's, sacct's. The name comes last, since it may hold anything.
_FIELDS = {
    "id": ("JobID", "JobIDRaw"),
    "array_id": ("JobArrayID", "JobID"),
    "state": ("State", "State"),
    "reason": ("Reason", None),
    "started_at": ("StartTime", "Start"),
    "ended_at": ("EndTime", "End"),
    "preempted_at": ("PreemptTime", None),
    "exit": ("exit_code", "ExitCode"),
    "nodes": ("NodeList", "NodeList"),
    "partition": ("Partition", None),
    "limit": ("TimeLimit", "Timelimit"),
    "uid": ("UserID", "UID"),
    "folder": ("WorkDir", "WorkDir"),
    "output": ("STDOUT", None),
    "user": ("UserName", "User"),
    "name": ("Name", "JobName"),
}
# Any other state, one that we do not know included, may yet run.
ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED"),
    *("NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "DEADLINE"),
)
FORGOTTEN = "FORGOTTEN"  # ours: it has left the queue, and no accounting knows it


class NoAnswer(Exception):
    pass


def run(words: list[str]) -> tuple[int, str, str]:
    """The exit code, the output and the errors. There is no shell, so every word stays a word."""
    env = {name: value for name, value in os.environ.items() if not _MISLEADING.match(name)}
    if words[0] != "sbatch":  # which hands its environment on to the job
        env["SLURM_TIME_FORMAT"] = "%s"
    try:
        done = subprocess.run(
            words,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=COMMAND_SECONDS,
            start_new_session=True,  # a dropped connection must not cut it short
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{words[0]} gave no answer in {COMMAND_SECONDS} s.") from None
    return done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace").strip()


def ask(words: list[str]) -> str:
    code, output, errors = run(words)
    if code:
        raise NoAnswer(errors or f"{words[0]} exited with code {code}.")
    return output


def read_rows(text: str, names: list[str]) -> list[dict[str, Any]]:
    """A site's wrapper may print lines of its own among them."""
    rows = []
    for line in text.split("\n"):
        values = line.split(_BETWEEN, len(names) - 1)
        if len(values) < len(names):
            continue
        row: dict[str, Any] = dict(zip(names, (value.strip(f" \r{_BETWEEN}") for value in values)))
        row["state"] = row["state"].partition(" ")[0]  # sacct says "CANCELLED by 1000"
        for name in ("started_at", "ended_at", "preempted_at"):
            row[name] = int(row[name]) if row.get(name, "").isdigit() else None
        code, has_signal, number = row.pop("exit").partition(":")
        status = int(code) if code.isdigit() else 0
        row["exit_code"], row["signal"] = (status, int(number)) if has_signal else (status >> 8 & 255, status & 127)
        rows.append(row)
    return rows


def is_same_job(row: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two rows with one id, which Slurm gives out again."""
    return (row["uid"], row["name"]) == (other["uid"], other["name"])


def accounted(ids: list[str]) -> list[dict[str, Any]]:
    """Of those jobs, the ones that accounting saw end. Many sites have none."""
    fields = {name: theirs for name, (_, theirs) in _FIELDS.items() if theirs}
    words = ["sacct", "--allocations", "--allusers", "--noheader", "--parsable2", f"--delimiter={_BETWEEN}"]
    try:
        text = ask([*words, f"--jobs={','.join(ids)}", f"--format={','.join(fields.values())}"])
    except (NoAnswer, OSError):
        return []
    return [row for row in read_rows(text, list(fields)) if row["state"] in ENDED]


class Queue:
    """What the controller holds, shared by all who ask within a few seconds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: list[dict[str, Any]] = []
        self._error: Exception | None = None
        self._asked_at = self._answered_at = self._everyone_until = 0.0
        self._has_everyone = False

    def rows(self, *, of_everyone: bool = False, is_fresh: bool = False) -> tuple[list[dict[str, Any]], float]:
        """The jobs, and when they were asked for. `is_fresh` waits for a listing that is newer than this call."""
        called_at = time.time()
        with self._lock:
            if of_everyone:
                self._everyone_until = called_at + _EVERYONE_SECONDS
            left = min(QUEUE_SECONDS, self._answered_at + QUEUE_SECONDS - time.time())
            is_lacking = (is_fresh and self._asked_at < called_at) or (of_everyone and not self._has_everyone)
            if left <= 0 or is_lacking:
                time.sleep(max(0, left))
                self._refresh()
            if self._error:
                raise self._error.with_traceback(None)
            return self._rows, self._asked_at

    def _refresh(self) -> None:
        self._asked_at = time.time()
        self._has_everyone = self._asked_at < self._everyone_until
        columns = ",".join(f"{theirs}:0{_BETWEEN}" for theirs, _ in _FIELDS.values())
        words = ["squeue", "--all", "--array", "--states=all", "--noheader", f"--Format={columns}"]
        try:
            text = ask(words if self._has_everyone else [*words, f"--user={os.getuid()}"])
            self._rows, self._error = read_rows(text, list(_FIELDS)), None
        except (NoAnswer, OSError) as error:
            self._error = error
        self._answered_at = time.time()
