"""From Ray's record of a job to our status."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated, Any, Required, TypedDict

from msgspec import Meta

from airflow_trainjobs.backends.ray.client import JobDetails, last_line
from airflow_trainjobs.backends.ray.request import ABOUT
from airflow_trainjobs.core.errors import Cause
from airflow_trainjobs.core.spec import Owner
from airflow_trainjobs.core.status import JobStatus, Replica, State
from airflow_trainjobs.core.usage import is_measurement
from airflow_trainjobs.core.values import format_size
from airflow_trainjobs.engine.labels import read_label
from airflow_trainjobs.runtime.ray_job.driver import STARTED, TOO_LATE, VERDICT

MISSING = JobStatus(State.MISSING, Cause.LOST, "Ray has no record of the job. A head that restarts forgets every job.")
_CAUSES = {
    "RUNTIME_ENV_SETUP_FAILURE": Cause.BAD_CONFIG,
    "JOB_SUPERVISOR_ACTOR_START_FAILURE": Cause.BAD_CONFIG,
    "JOB_SUPERVISOR_ACTOR_START_TIMEOUT": Cause.NO_CAPACITY,
    "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE": Cause.NO_CAPACITY,
    "JOB_SUPERVISOR_ACTOR_DIED": Cause.LOST,
    "JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE": Cause.LOST,
}
# Ray 2.49 and earlier give no `error_type`, but start the message with words of their own.
_OPENINGS = {
    "runtime_env setup failed": "RUNTIME_ENV_SETUP_FAILURE",
    "Failed to start supervisor actor": "JOB_SUPERVISOR_ACTOR_START_FAILURE",
    "Job supervisor actor failed to start within": "JOB_SUPERVISOR_ACTOR_START_TIMEOUT",
    "Job supervisor actor could not be scheduled": "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE",
    "Unexpected error occurred": "JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE",
    "Job entrypoint command failed": "JOB_ENTRYPOINT_COMMAND_ERROR",
}
# What Ray says of an actor that died. It is never looked for in a program's own output.
_DEATHS = (
    (re.compile(r"killed by `ray\.kill`"), Cause.CANCELLED),
    (re.compile(r"node running (low on|out of) memory|NODE_OUT_OF_MEMORY"), Cause.OUT_OF_MEMORY),
    (re.compile(r"preempted", re.IGNORECASE), Cause.PREEMPTED),
)


@dataclass(frozen=True)
class About:
    """What we stored with the job."""

    owner: Owner | None
    replicas: Annotated[list[str], Meta(min_length=1)]
    needs: dict[str, float]
    driven: bool


class ReplicaExit(TypedDict, total=False):
    name: Required[str]
    exit_code: Required[int | None]
    where: str | None


class DriverReport(TypedDict, total=False):
    started_at: float
    cause: Cause
    blame: str
    message: str
    replicas: list[ReplicaExit]
    outputs: dict[str, Any]
    metrics: dict[str, Any]


_FOREIGN = About(None, ["worker:0"], {}, driven=False)


def about(record: JobDetails) -> About:
    """What stands in for it, where someone else submitted the job."""
    text = (record.get("metadata") or {}).get(ABOUT)
    return _FOREIGN if text is None else read_label(About, text, "Ray job")


def is_driven(record: JobDetails) -> bool:
    return about(record).driven


def was_deleted(record: JobDetails) -> bool:
    """Whether this is what Ray's monitor wrote in place of a record that had gone."""
    return record.get("entrypoint") == "Entrypoint not found."


def _filed_start(record: JobDetails) -> float | None:
    try:
        return float((record.get("metadata") or {})[STARTED])
    except (KeyError, ValueError):
        return None


def find_verdict(record: JobDetails, log: str = "") -> DriverReport:
    """The driver's last word: from the metadata, or else from the end of the log, where it falls back on."""
    text = (record.get("metadata") or {}).get(VERDICT)
    if not text:
        printed = re.findall(rf"^{re.escape(VERDICT)} (\{{.*\}})$", log or record.get("message") or "", re.MULTILINE)
        text = printed[-1] if printed and is_driven(record) else None
    if not text:
        return {}
    return read_label(DriverReport, text, "Ray job's result")


def awaits_placement(record: JobDetails) -> bool:
    """Ray calls a job of several replicas running as soon as its driver is. The driver files when they start."""
    ending = VERDICT in (record.get("metadata") or {}) and "started_at" in find_verdict(record)
    started = ending or _filed_start(record) is not None
    return record["status"] == "RUNNING" and len(about(record).replicas) > 1 and not started


def read_status(record: JobDetails, *, placed: bool = True, was_queued: bool = False) -> JobStatus:
    """Ray's `start_time` is when the job was submitted, so it stands in for the start only as a last resort."""
    ours, phase = about(record), record["status"]
    submitted_at, finished_at = (record.get(key) and record[key] / 1000 for key in ("start_time", "end_time"))
    if phase == "RUNNING" and placed:
        running = [Replica(name, State.RUNNING) for name in ours.replicas]
        # With no start, its follower takes the time at which it saw the job run. A sensor may have come much later.
        guess = submitted_at if ours is _FOREIGN and not was_queued else None
        return JobStatus(State.RUNNING, replicas=running, started_at=_filed_start(record) or guess)
    if phase not in ("SUCCEEDED", "FAILED", "STOPPED"):
        waiting = [Replica(name) for name in ours.replicas]
        return JobStatus(State.PENDING, message=_why_pending(record, ours), replicas=waiting)

    verdict = find_verdict(record)
    cause, message = _why_failed(record, verdict) if phase != "SUCCEEDED" else (None, "")
    # The driver of several replicas runs while they still wait.
    ran = record.get("driver_node_id") and cause is not Cause.NO_CAPACITY and len(ours.replicas) == 1
    return JobStatus(
        State.FAILED if cause else State.SUCCEEDED,
        cause,
        message,
        replicas=_replicas(record, ours.replicas, verdict, cause),
        started_at=verdict.get("started_at") or _filed_start(record) or (submitted_at if ran or not cause else None),
        finished_at=finished_at or None,
    )


def _why_pending(record: JobDetails, ours: About) -> str:
    needs = ", ".join(
        f"{format_size(int(amount))} of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in ours.needs.items()
    )
    if len(ours.replicas) > 1:
        return f"Waiting for Ray to place {len(ours.replicas)} replicas at once, each with {needs}."
    return " ".join(filter(None, [record.get("message"), needs and f"It needs {needs}."]))


def _error_type(record: JobDetails) -> str:
    message = record.get("message") or ""
    return record.get("error_type") or next(
        (name for words, name in _OPENINGS.items() if message.startswith(words)), ""
    )


def _why_failed(record: JobDetails, verdict: DriverReport) -> tuple[Cause, str]:
    if record["status"] == "STOPPED":
        return Cause.CANCELLED, "The job was stopped."
    message = record.get("message") or ""
    lines, error_type = message.splitlines(), _error_type(record)
    # Ray adds the log's last lines. They are all there is to go by only when our driver itself crashed.
    if lines and error_type == "JOB_ENTRYPOINT_COMMAND_ERROR" and (verdict or not is_driven(record)):
        own = [line.partition("] ")[2] for line in lines if line.startswith(f"[{verdict.get('blame')} ")]
        last = last_line("\n".join(line for line in (own if verdict else lines[1:]) if not is_measurement(line)))
        message = ": ".join(filter(None, [lines[0].partition(", last available logs")[0], last]))
    if "cause" in verdict:
        cause, message = Cause(verdict["cause"]), verdict.get("message") or message
    elif TOO_LATE in lines:
        cause, message = Cause.NO_CAPACITY, TOO_LATE
    else:
        cause = _CAUSES.get(error_type, Cause.PROGRAM_ERROR)
    if cause is Cause.BAD_CONFIG and "failed to get job supervisor" in message:
        cause = Cause.LOST
    if cause is Cause.LOST:
        cause = next((named for evidence, named in _DEATHS if evidence.search(message)), cause)
    return cause, message


def _replicas(record: JobDetails, names: list[str], verdict: DriverReport, cause: Cause | None) -> list[Replica]:
    endings = {one["name"]: one for one in verdict.get("replicas", [])}
    blame = verdict.get("blame") or (names[0] if cause is Cause.PROGRAM_ERROR else None)
    replicas = []
    for name in names:
        own_code = record.get("driver_exit_code") if len(names) == 1 else None
        ending = endings.get(name) or ReplicaExit(name=name, exit_code=own_code)
        code, where = ending["exit_code"], ending.get("where") or ""
        if name == blame:
            reason = "was lost" if code is None else f"exited with code {code}"
            replicas.append(Replica(name, State.FAILED, code, reason, where))
        elif cause is None or code == 0:
            replicas.append(Replica(name, State.SUCCEEDED, code, where=where))
        else:
            replicas.append(Replica(name, State.MISSING, where=where))
    return replicas
