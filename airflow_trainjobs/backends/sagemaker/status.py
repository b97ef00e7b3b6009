"""From SageMaker's description or summary of a training job to our status. Pure."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from airflow_trainjobs.backends.sagemaker.request import FRAMEWORK_VARIABLE
from airflow_trainjobs.core.errors import Cause
from airflow_trainjobs.core.status import JobStatus, Replica, State

OVER = ("Completed", "Failed", "Stopped", "Deleting")
_RUNNING = ("Training", "Uploading")
_LIMITS = ("MaxRuntimeExceeded", "MaxWaitTimeExceeded", "MaxPendingTimeExceeded")
# What runtime/sagemaker_entry.py writes, and what the toolkit writes in script mode.
_ENTRY_EXIT = re.compile(r"algo-(\d+) exited with code (\d+)")
_ENTRY_LATE = "was not started, because its start deadline had passed"
_TOOLKIT_EXIT = re.compile(r"ExitCode (-?\d+)")


def replica_names(job: Mapping[str, Any]) -> list[str]:
    """One for each host, starting with algo-1. Empty for a summary, which does not count them."""
    if "ResourceConfig" not in job:
        return []
    resources = job["ResourceConfig"]
    count = resources.get("InstanceCount") or sum(part["InstanceCount"] for part in resources.get("InstanceGroups", []))
    if job.get("Environment", {}).get(FRAMEWORK_VARIABLE) == "pytorch":
        return ["master:0", *(f"worker:{index}" for index in range(count - 1))]
    return [f"worker:{index}" for index in range(count or 1)]


def has_succeeded(job: Mapping[str, Any]) -> bool:
    return job["TrainingJobStatus"] == "Completed" and job.get("SecondaryStatus") not in _LIMITS


def to_status(job: Mapping[str, Any], replicas: list[str]) -> JobStatus:
    """A job that ended badly must come as a description, since a summary holds no reason."""
    primary, secondary = job["TrainingJobStatus"], job.get("SecondaryStatus", "")
    steps = job.get("SecondaryStatusTransitions", [])
    started = next((step["StartTime"] for step in steps if step["Status"] == "Training"), None)
    last = steps[-1].get("StatusMessage") if steps and steps[-1]["Status"] == secondary else None
    cause, message = None, f"{secondary}: {last}" if last else secondary
    if has_succeeded(job):
        state = State.SUCCEEDED
    elif primary in OVER:
        state = State.FAILED
        cause, message = _failure(job, started is not None) if primary == "Failed" else _stop(job, started is not None)
    elif secondary in _RUNNING or (primary == "Stopping" and started):
        state = State.RUNNING
    else:
        state = State.PENDING
    finished = (job.get("TrainingEndTime") or job.get("LastModifiedTime")) if state.is_over else None
    return JobStatus(
        state,
        cause,
        message,
        _replicas(replicas, state, cause, message),
        _events(steps) or ([secondary] if secondary else []),
        started_at=started.timestamp() if started else None,
        finished_at=finished.timestamp() if finished else None,
    )


def _failure(job: Mapping[str, Any], started: bool) -> tuple[Cause, str]:
    reason = job.get("FailureReason") or "SageMaker gave no reason."
    trainings = [step for step in job.get("SecondaryStatusTransitions", []) if step["Status"] == "Training"]
    # A job that trained, and then could not be started again by SageMaker, has lost its machines.
    if reason.startswith("CapacityError"):
        return Cause.PREEMPTED if started else Cause.NO_CAPACITY, reason
    if _ENTRY_LATE in reason:  # the first release's entry says this of a restart too
        return Cause.PREEMPTED if len(trainings) > 1 else Cause.NO_CAPACITY, reason
    if reason.startswith("InternalServerError"):
        return Cause.LOST, reason
    # The toolkit calls any exit code 137 "OutOfMemory". Only SageMaker's own finding counts.
    if reason.startswith("ClientError") and "instance type with more memory" in reason:
        return Cause.OUT_OF_MEMORY, reason
    if reason.startswith("ClientError") and not started:
        return Cause.BAD_CONFIG, reason
    return Cause.PROGRAM_ERROR, reason


def _stop(job: Mapping[str, Any], started: bool) -> tuple[Cause, str]:
    secondary, limits = job.get("SecondaryStatus"), job.get("StoppingCondition", {})
    steps = [step["Status"] for step in job.get("SecondaryStatusTransitions", [])]
    if secondary == "MaxRuntimeExceeded":
        return (
            Cause.TIMEOUT,
            f"SageMaker stopped it at its limit of {limits.get('MaxRuntimeInSeconds')} s ({secondary})",
        )
    if secondary == "MaxWaitTimeExceeded":
        message = f"SageMaker stopped it after {limits.get('MaxWaitTimeInSeconds')} s on spot capacity ({secondary})"
        if not started:
            return Cause.NO_CAPACITY, message
        latest = [step for step in steps if step in ("Training", "Interrupted")][-1]
        return Cause.PREEMPTED if latest == "Interrupted" else Cause.TIMEOUT, message
    waited = (job.get("LastModifiedTime", job["CreationTime"]) - job["CreationTime"]).total_seconds()
    had_machines = started or "Downloading" in steps
    if secondary in _LIMITS or (not had_machines and waited >= limits.get("MaxPendingTimeInSeconds", float("inf"))):
        message = "SageMaker stopped it while it waited for machines (MaxPendingTimeInSeconds)"
        return Cause.PREEMPTED if started else Cause.NO_CAPACITY, message
    done = "deleted" if job["TrainingJobStatus"] == "Deleting" else "stopped"
    return Cause.CANCELLED, job.get("FailureReason") or f"It was {done} on request"


def _replicas(names: list[str], state: State, cause: Cause | None, message: str) -> list[Replica]:
    # SageMaker gives one state for all hosts. Only the reason can say which one failed.
    blamed, code = None, None
    if cause is Cause.PROGRAM_ERROR and (match := _ENTRY_EXIT.search(message)):
        blamed, code = int(match[1]), int(match[2])
    elif cause in (Cause.PROGRAM_ERROR, Cause.OUT_OF_MEMORY) and len(names) == 1:
        match = _TOOLKIT_EXIT.search(message)
        blamed, code = 1, int(match[1]) if match else None
    rest = State.MISSING if state is State.FAILED else state
    return [
        Replica(name, State.FAILED, code, "failed" if code is None else f"exited with code {code}", f"algo-{host}")
        if host == blamed
        else Replica(name, rest, where=f"algo-{host}")
        for host, name in enumerate(names, 1)
    ]


def _events(steps: list[Mapping[str, Any]]) -> list[str]:
    """A spot job goes through the same steps again, and each time should be logged."""
    seen: Counter[str] = Counter()
    events = []
    for step in steps:
        seen[step["Status"]] += 1
        name = step["Status"] + (f" (time {seen[step['Status']]})" if seen[step["Status"]] > 1 else "")
        events.append(f"{name}: {step['StatusMessage']}" if step.get("StatusMessage") else name)
    return events
