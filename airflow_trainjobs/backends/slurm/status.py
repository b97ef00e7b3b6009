"""From what Slurm and a job's own files say to its status. Pure."""

from __future__ import annotations

import re
from typing import Any

from airflow_trainjobs.api import Cause, JobStatus, Replica, State
from airflow_trainjobs.backends.slurm.remote.controller import ENDED, FORGOTTEN

Record = dict[str, Any]

LATE_FILES_SECONDS = 120  # a network disk may show a node's files this much later
ONE_REPLICA = ["worker:0"]
_RUNNING = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING")
_NEVER_STARTS = re.compile(r"PartitionTimeLimit|PartitionConfig|NotAllowed|NeverSatisfied|Max\w*Per(Job|Node)")
_OUT_OF_MEMORY = re.compile(r"oom[-_]kill|Out Of Memory|exceeded (job |step )?memory limit", re.I)
_TIME_LIMIT = "It reached its time limit on Slurm{}, before the task's own."
_CAUSES = {
    "NODE_FAIL": (Cause.LOST, "One of its nodes failed."),
    "BOOT_FAIL": (Cause.LOST, "One of its nodes did not boot."),
    "OUT_OF_MEMORY": (Cause.OUT_OF_MEMORY, "It passed its memory limit."),
    "DEADLINE": (Cause.NO_CAPACITY, "It could not start in time for its --deadline."),
    "CANCELLED": (Cause.CANCELLED, "It was cancelled."),
}
MISSING = JobStatus(State.MISSING, Cause.LOST, "Slurm has no such job.")


def own_status(job: Record, replicas: list[str], now: float) -> JobStatus | None:
    """`job` is what the agent found. None means that it is too soon to tell."""
    record = job["record"]
    if record is None and job["id"]:
        return _waiting({"id": job["id"], "state": "PENDING"}, replicas)  # it is newer than the listing
    if record is None:
        return None if job["is_new"] else MISSING
    if record["state"] not in (*ENDED, FORGOTTEN):
        if _never_starts(record):
            message = f"Job {record['id']} can never start: {record['reason']}. Ask for less, or choose another place."
            return JobStatus(State.FAILED, Cause.BAD_CONFIG, message, has_live_resources=True)
        return _live(record, replicas)
    if job["labels"] is None:
        return MISSING  # it was removed
    ending = job["ending"] or {}
    if record["state"] == "COMPLETED" and not ending and now < (record["ended_at"] or 0) + LATE_FILES_SECONDS:
        return None
    cause, message = _verdict(record, job, ending)
    started_at = ending.get("started_at") or (record.get("started_at") if job["has_run"] and not ending else None)
    return JobStatus(
        State.FAILED if cause else State.SUCCEEDED,
        cause,
        f"Job {record['id']}: {message}" if cause else "",
        [_replica(name, str(rank), ending, cause) for rank, name in enumerate(replicas)],
        started_at=started_at,
        finished_at=ending.get("finished_at") or record["ended_at"],
    )


def _never_starts(record: Record) -> bool:
    # Of several partitions, Slurm gives the reason of the last that it tried. Another may yet take the job.
    is_waiting_for_one = record["state"] == "PENDING" and "," not in record["partition"]
    return is_waiting_for_one and bool(_NEVER_STARTS.search(record["reason"]))


def _verdict(record: Record, job: Record, ending: Record) -> tuple[Cause | None, str]:
    state, stopped, blamed = record["state"], ending.get("stopped"), ending.get("blamed")
    if ending and state in ("COMPLETED", FORGOTTEN) and not (stopped or blamed or record.get("preempted_at")):
        return None, ""
    if stopped == "deadline":
        return Cause.TIMEOUT, "It reached the task's execution_timeout."
    if stopped == "too_late":
        return Cause.NO_CAPACITY, "It got its nodes only after its start_timeout, so its program was not started."
    if job["was_cancelled"] and (stopped == "told" or not ending):
        return _CAUSES["CANCELLED"]
    if state != "OUT_OF_MEMORY" and _OUT_OF_MEMORY.search(job["output"] or ""):
        return _CAUSES["OUT_OF_MEMORY"]
    if by_slurm := _ended_by_slurm(record):
        return by_slurm
    if stopped == "preempted":
        return Cause.PREEMPTED, "It was pre-empted."
    if stopped == "warned":
        return Cause.PREEMPTED, _TIME_LIMIT.format(_limit(record)) if state != FORGOTTEN else "Slurm gave it notice."
    if blamed:
        return Cause.PROGRAM_ERROR, f"It ended as {state}. {_own_words(job)}".strip()
    if state == "FAILED" and not job["has_run"]:
        return Cause.BAD_CONFIG, _why_it_never_ran(record, job)
    if stopped:
        return Cause.LOST, "It was stopped from outside."
    return Cause.LOST, f"It ended, and left no record of how. {_own_words(job)}".strip()


def _ended_by_slurm(record: Record) -> tuple[Cause, str] | None:
    # One that exits 0 within its grace time is COMPLETED.
    if record["state"] == "PREEMPTED" or record.get("preempted_at"):
        return Cause.PREEMPTED, "It was pre-empted."
    if record["state"] == "TIMEOUT":
        return Cause.PREEMPTED, _TIME_LIMIT.format(_limit(record))
    return _CAUSES.get(record["state"])


def _limit(record: Record) -> str:
    return f" ({record['limit']})" if record.get("limit") else ""


def _own_words(job: Record) -> str:
    """Slurm's, and those of whatever stood between it and the bootstrap."""
    return " ".join((job["output"] or "").strip().splitlines()[-3:])


def _why_it_never_ran(record: Record, job: Record) -> str:
    if job["output"] is None:
        return (
            f"It left nothing in its folder, so {record['nodes'] or 'its node'} does not see the workspace. Set the "
            "target's workspace to a folder that the login node and all nodes share."
        )
    return f"Python did not start on {record['nodes']}: {_own_words(job)} Set the target's default `python`."


def _replica(name: str, rank: str, ending: Record, cause: Cause | None) -> Replica:
    found = ending.get("replicas", {}).get(rank, {})
    code, where = found.get("exit_code"), f"on {found['node']}" if found.get("node") else ""
    if cause in (Cause.PROGRAM_ERROR, Cause.OUT_OF_MEMORY) and rank == ending.get("blamed"):
        return Replica(name, State.FAILED, code, f"exited with code {code}", where)
    if code == 0:
        return Replica(name, State.SUCCEEDED, code, where=where)
    return Replica(name, State.MISSING, reason="was stopped", where=where)


def _live(record: Record, replicas: list[str]) -> JobStatus:
    if record["state"] not in _RUNNING:
        return _waiting(record, replicas)
    # A job that is ending gives its nodes up one by one, which is no news.
    where = f"job {record['id']}" if record["state"] != "RUNNING" else f"job {record['id']} on {record['nodes']}"
    running = [Replica(name, State.RUNNING) for name in replicas]
    return JobStatus(State.RUNNING, message=f"It is {where}.", replicas=running, started_at=record["started_at"])


def _waiting(record: Record, replicas: list[str]) -> JobStatus:
    reason = record.get("reason") if record["state"] == "PENDING" else record["state"]
    why = "" if reason in (None, "", "None") else f" Slurm's reason: {reason}."
    message, is_suspended = f"It is job {record['id']}.{why}", record["state"] in ("SUSPENDED", "STOPPED")
    return JobStatus(State.PENDING, None, message, [Replica(name) for name in replicas], is_suspended=is_suspended)


def others_status(records: list[Record]) -> JobStatus:
    """Of a job that is known only by its id. An array has a record for each task."""
    if not records:
        return MISSING
    live = [record for record in records if record["state"] not in ENDED]
    if live:
        return _live(min(live, key=lambda record: record["state"] not in _RUNNING), ONE_REPLICA)
    started_at = min((record["started_at"] for record in records if record["started_at"]), default=None)
    times: Record = {"started_at": started_at, "finished_at": max(record["ended_at"] or 0 for record in records)}
    for record in records:
        by_slurm = _ended_by_slurm(record)
        if record["state"] == "TIMEOUT":
            by_slurm = Cause.TIMEOUT, f"It reached its time limit{_limit(record)}."
        if by_slurm or record["state"] != "COMPLETED":
            cause, message = by_slurm or (Cause.PROGRAM_ERROR, f"It ended as {record['state']}.")
            code = record["exit_code"] or (128 + record["signal"] if record["signal"] else None)
            replica = Replica(ONE_REPLICA[0], State.FAILED, code, f"exited with code {code}" if code else "was ended")
            return JobStatus(State.FAILED, cause, f"Job {record['array_id']}: {message}", [replica], **times)
    return JobStatus(State.SUCCEEDED, replicas=[Replica(ONE_REPLICA[0], State.SUCCEEDED, 0)], **times)


def output_path(record: Record) -> str:
    """Where a job that is known by its id writes. Accounting does not say, and then it is Slurm's default."""
    array, _, task = record["array_id"].partition("_")
    pattern = record.get("output") or ("slurm-%A_%a.out" if task else "slurm-%j.out")
    values = {"j": record["id"], "A": array, "a": task, "x": record["name"], "u": record["user"], "%": "%"}
    path = re.sub(r"%(\d*)([jAaxu%])", lambda found: values[found[2]].zfill(int(found[1] or 0)), pattern)
    return path if path.startswith("/") else f"{record['folder']}/{path}"
