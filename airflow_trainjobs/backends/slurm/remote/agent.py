"""Answers Airflow's requests on the login node: one JSON object a line, each way, until its input ends.

Users' text and secrets arrive as data, so they pass through no shell and show in no process's arguments.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from . import controller
from .controller import ENDED, FORGOTTEN, NoAnswer, is_same_job
from .folder import ClusterFolder

MARK = "trainjobs-agent "
CLOCK_SLACK = 10  # seconds, between login nodes
DOUBT_SECONDS = 30  # for which a controller may still take a request that timed out
KILL_MARGIN = 30
_WAS_NOT_SENT = re.compile("Unable to contact slurm controller \\(connect failure")
_MAY_HAVE_ARRIVED = re.compile("timed out|Unable to contact|Zero Bytes|Connection|Unexpected m|Message re|Message se")
_queue = controller.Queue()
_submit_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
_making_lock = threading.Lock()


def submit(workspace: str, name: str, options: list[str], files: dict[str, str]) -> dict[str, Any]:
    """The job's `id`, or else sbatch's `refusal`."""
    with _making_lock:
        lock = _submit_locks.setdefault(name, threading.Lock())
    with lock:
        return _submit(ClusterFolder(workspace, name), options, files)


def _submit(folder: ClusterFolder, options: list[str], files: dict[str, str]) -> dict[str, Any]:
    if "requested.json" in folder.names():
        if "id" in folder.names():
            return {"id": _find_id(folder, [])}
        rows, listed_at = _queue.rows(is_fresh=True)
        if job_id := _find_id(folder, _own(rows).get(folder.name, [])):
            return _keep_id(folder, job_id)
        if _is_in_doubt(folder, listed_at):
            raise NoAnswer("An earlier sbatch may yet be answered.")
    folder.create()
    for name, data in files.items():
        folder.write(name, base64.b64decode(data))
    # Written first, so that whoever comes after a lost reply looks for the job before asking again.
    folder.write_json("requested.json", {"until": time.time() + controller.COMMAND_SECONDS + DOUBT_SECONDS})
    try:
        code, output, errors = controller.run(["sbatch", "--parsable", *options, str(folder.path / "job.sh")])
    except OSError:
        shutil.rmtree(folder.path)
        raise
    if found := re.search(r"^(\d+)(;.*)?$", output, re.MULTILINE):
        return _keep_id(folder, found[1])
    if code <= 0 or (_MAY_HAVE_ARRIVED.search(errors) and not _WAS_NOT_SENT.search(errors)):
        folder.write_json("requested.json", {"until": time.time() + DOUBT_SECONDS})
        raise NoAnswer(errors or "sbatch gave no job id.")
    shutil.rmtree(folder.path)
    if _WAS_NOT_SENT.search(errors):
        raise NoAnswer(errors)
    return {"refusal": errors}


def _keep_id(folder: ClusterFolder, job_id: str) -> dict[str, Any]:
    """Accounting is asked by id, once the controller has forgotten the job."""
    folder.write("id", job_id.encode())
    folder.write_json("requested.json", {"until": time.time()})
    return {"id": job_id}


def _own(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """By name. Ours are never used twice, whereas Slurm gives an id out again."""
    found: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        was_refused = row["state"] == "FAILED" and row["nodes"] in ("", "None assigned")  # even that leaves a record
        if row["uid"] == str(os.getuid()) and not was_refused:
            found.setdefault(row["name"], []).append(row)
    return found


def _find_id(folder: ClusterFolder, rows: list[dict[str, Any]]) -> str | None:
    """A job that has run says so itself, which outlasts Slurm's memory of it."""
    if "claim" in folder.names():
        return os.readlink(folder.path / "claim")  # noqa: PTH115 (Python 3.8)
    return folder.read_text("id") or (rows[0]["id"] if rows else None)


def _is_in_doubt(folder: ClusterFolder, listed_at: float) -> bool:
    """Whether a job could have come into being since that listing."""
    requested = folder.read_json("requested.json")
    return bool(requested) and listed_at < requested["until"] + CLOCK_SLACK


def find_jobs(workspace: str, names: list[str] | None, ids: list[str]) -> dict[str, Any]:
    """What is known of our jobs with those names, or of all of them, and of anyone's jobs with those ids."""
    rows, listed_at = _queue.rows(of_everyone=bool(ids))
    own, jobs = _own(rows), {}
    if names is None:
        names = sorted(ClusterFolder(workspace, "").names())
    for name in names:
        try:
            jobs[name] = _read_job(ClusterFolder(workspace, name), own.get(name, []), listed_at)
        except OSError as error:
            jobs[name] = {"problem": str(error), "is_anothers": isinstance(error, PermissionError)}
    forgotten = {name: job for name, job in jobs.items() if job.get("id") and not (job["record"] or job["is_new"])}
    others = {job_id: [row for row in rows if _has_id(row, job_id)] for job_id in ids}
    # The controller forgets an array's tasks one by one.
    unsure = [job_id for job_id, found in others.items() if all(_is_ended_task(row, job_id) for row in found)]
    wanted = [*(job["id"] for job in forgotten.values()), *unsure]
    accounted = controller.accounted(wanted) if wanted else []
    for name, job in forgotten.items():
        found = [row for row in _own(accounted).get(name, []) if row["id"] == job["id"]]
        job["record"] = found[-1] if found else {"id": job["id"], "state": FORGOTTEN, "ended_at": time.time()}
        _close(ClusterFolder(workspace, name), job["record"])
    for job_id in unsure:
        found = [row for row in accounted if _has_id(row, job_id)]
        if listed := others[job_id]:
            found = [row for row in found if is_same_job(row, listed[0])]
        # Accounting lags, so it may lack the last task to end. Without it, only a failure is certain.
        if found or any(row["state"] != "COMPLETED" for row in others[job_id]):
            found = others[job_id] + found  # first, since only the controller knows where the output is
        others[job_id] = found
    return {"jobs": jobs, "others": others, "now": time.time()}


def _has_id(row: dict[str, Any], job_id: str) -> bool:
    return job_id in (row["id"], row["array_id"], row["array_id"].partition("_")[0])


def _is_ended_task(row: dict[str, Any], job_id: str) -> bool:
    return row["state"] in ENDED and row["array_id"].startswith(f"{job_id}_")


def _read_job(folder: ClusterFolder, rows: list[dict[str, Any]], listed_at: float) -> dict[str, Any]:
    present, job_id = folder.names(), _find_id(folder, rows)
    # A second job of this name, from a request that arrived very late, ends by itself without running anything.
    live = [row for row in rows if row["state"] not in ENDED]
    mine = [row for row in rows if row["id"] == job_id]
    record = folder.read_json("slurm.json") if "slurm.json" in present else None
    if record is None and (mine or live):
        record = (mine if "claim" in present and mine else live or mine)[0]
        if record["state"] in ENDED and present:
            _close(folder, record)
    job = {"id": job_id, "labels": folder.read_text("job.json"), "record": record}
    job["is_new"] = record is None and _is_in_doubt(folder, listed_at)
    if record is None or record["state"] in (*ENDED, FORGOTTEN):
        job["ending"] = folder.read_json("ending.json")
        job["output"] = folder.tail("slurm.out") if "slurm.out" in present else None
        job["has_run"], job["was_cancelled"] = "claim" in present, "cancelled.json" in present
    return job


def _close(folder: ClusterFolder, record: dict[str, Any]) -> None:
    """The controller forgets a job within minutes."""
    with contextlib.suppress(OSError):
        folder.remove("environment.json")
        folder.write_json("slurm.json", record)


def cancel(workspace: str, name: str, remove: bool) -> None:
    folder = ClusterFolder(workspace, name)
    if "slurm.json" not in folder.names():
        _stop(folder)
    if remove and "job.json" in folder.names():
        job = find_jobs(workspace, [name], [])["jobs"][name]
        if "problem" in job:  # so it may still live
            raise NoAnswer(job["problem"])
        if "slurm.json" in folder.names() or not (job["id"] or job["is_new"]):
            shutil.rmtree(folder.path)


def _stop(folder: ClusterFolder) -> None:
    """A plain scancel signals every process, and allows only the site's KillWait. So the job is first asked."""
    launch, asked = folder.read_json("launch.json"), folder.read_json("cancelled.json")
    if launch and not asked:
        with contextlib.suppress(OSError):  # a full disk must not keep a job alive
            asked = {"at": time.time()}
            folder.write_json("cancelled.json", asked)
    words = _scancel(folder)
    if not (launch and asked) or launch["is_script"] or time.time() > asked["at"] + launch["grace"] + KILL_MARGIN:
        _send(words)
    else:
        _send([*words, "--state=PENDING"])
        _send([*words, "--state=RUNNING", "--batch", "--signal=TERM"])


def _scancel(folder: ClusterFolder) -> list[str]:
    return ["scancel", "--quiet", f"--user={os.getuid()}", f"--name={folder.name}"]


def _send(words: list[str]) -> None:
    code, _, errors = controller.run(words)
    if code and errors and not re.search("Invalid job id|already complet|No active jobs", errors):
        raise NoAnswer(errors)


def cancel_by_id(job_id: str, seen: dict[str, Any] | None) -> None:
    """`seen` is an earlier record of the job, since Slurm may have given its id to another."""
    if seen:
        rows, _ = _queue.rows(of_everyone=True)
        if not any(_has_id(row, job_id) and is_same_job(row, seen) for row in rows):
            return
    _send(["scancel", job_id])


def request_stacks(workspace: str, name: str) -> None:
    _send([*_scancel(ClusterFolder(workspace, name)), "--state=RUNNING", "--batch", "--signal=USR2"])


def read(places: list[tuple[str, int]], most: int, tail: int | None = None) -> list[dict[str, Any] | None]:
    """From each (path, offset), up to so many bytes. `tail` jumps ahead to that many last lines."""
    return [_read(Path(path), offset, most, tail) for path, offset in places]


def _read(path: Path, offset: int, most: int, tail: int | None) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        start = offset if offset <= size else 0  # a job that is requeued starts its output again
        if tail is not None:
            file.seek(max(start, size - most))
            lines = file.read(most).splitlines(keepends=True)
            is_cut = size - most > start and len(lines) > 1
            start = file.tell() - sum(map(len, lines[int(is_cut) :][-tail:]))
        file.seek(start)
        data = file.read(most)
    is_over = path.name.startswith("log-") and path.with_name("ending.json").exists()
    return {"start": start, "data": base64.b64encode(data).decode(), "size": size, "is_over": is_over}


def list_files(path: str) -> dict[str, int]:
    """Each file's size, by its path from there."""
    root = Path(path)
    root.stat()
    return {str(file.relative_to(root)): file.stat().st_size for file in root.rglob("*") if file.is_file()}


def try_workspace(workspace: str) -> None:
    folder = ClusterFolder(workspace, f".check-{os.getpid()}")
    folder.create()
    folder.path.rmdir()


REQUESTS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        submit,
        find_jobs,
        cancel,
        cancel_by_id,
        request_stacks,
        read,
        list_files,
        try_workspace,
        controller.run,
    )
}


def _answer(request: dict[str, Any], lock: threading.Lock) -> None:
    reply: dict[str, Any] = {"id": request["id"]}
    try:
        reply["result"] = REQUESTS[request["name"]](**request["arguments"])
    except OSError as error:
        reply["error"] = {"text": error.strerror or str(error), "errno": error.errno, "path": error.filename}
    except Exception as error:
        reply["error"] = {"text": str(error) if isinstance(error, NoAnswer) else repr(error)}
    with lock, contextlib.suppress(OSError):
        sys.stdout.write(f"\n{MARK}{json.dumps(reply)}\n")
        sys.stdout.flush()


def main() -> None:
    """Work that has begun is finished even if the connection drops."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    lock = threading.Lock()
    with ThreadPoolExecutor(8) as reads, ThreadPoolExecutor(8) as others:  # a slow controller holds up no log
        for line in sys.stdin:
            if line.endswith("\n"):
                request = json.loads(line)
                (reads if request["name"] == "read" else others).submit(_answer, request, lock)
