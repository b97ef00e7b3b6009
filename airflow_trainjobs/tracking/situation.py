"""What can honestly be said of a record's job, from what Airflow has stored. Pure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_trainjobs.core.notes import StopNote
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.status import JobStatus, State
from airflow_trainjobs.core.watch import AT_RISK, MISSED
from airflow_trainjobs.tracking.record import Experiment

FOLLOWING_STATES = ("scheduled", "queued", "running", "deferred", "up_for_retry", "up_for_reschedule")
SUBMITTED, STOPPED, LEFT_RUNNING, MAY_BE_ALIVE = "submitted", "stopped", "left running", "may be alive"


@dataclass
class JobObservation:
    """What tasks last saw of one job: its own task, or a sensor."""

    progress: Progress | None = None
    is_sensed: bool = False  # a sensor follows it now
    stop: StopNote | None = None


class Situation(NamedTuple):
    state: str
    finished_at: float | None = None
    seconds: float | None = None  # that a job with no bill is known to have run
    is_followed: bool = False

    @property
    def may_run(self) -> bool:
        return self.state in (State.PENDING, State.RUNNING, SUBMITTED, LEFT_RUNNING, MAY_BE_ALIVE)


def situation_of(record: Experiment, task: Any, seen: JobObservation | None, now: float) -> Situation:
    """`task` has Airflow's `state`, `max_tries` and `end_date`."""
    seen = seen or JobObservation()
    status = seen.progress.status if seen.progress else None
    if record.job in record.spent:
        return Situation(State.FAILED if record.cause else State.SUCCEEDED, _finished_at(record, status, task))
    progress = seen.progress or Progress(record.job)

    def ran_until(end: float | None) -> float | None:
        if progress.started_at is None or end is None:
            return None
        return max(0, (progress.paused_at or end) - progress.started_at - progress.suspended_seconds)

    is_followed = seen.is_sensed or (task.state in FOLLOWING_STATES and task.max_tries == record.max_tries)
    if seen.stop and seen.stop.has_stopped:
        state = State.SUCCEEDED if seen.stop.had_succeeded else STOPPED
        return Situation(state, seen.stop.at, ran_until(seen.stop.at))
    if status and status.has_stopped:
        return Situation(status.state, status.finished_at, ran_until(status.finished_at), is_followed)
    if is_followed:
        return Situation(status.state if status else SUBMITTED, None, ran_until(now), is_followed=True)
    # The last state seen may no longer hold.
    if record.is_detached:
        return Situation(LEFT_RUNNING, None, ran_until(progress.read_at))
    return Situation(MAY_BE_ALIVE, None, ran_until(_task_ended_at(task)))


def _finished_at(record: Experiment, status: JobStatus | None, task: Any) -> float | None:
    if record.jobs and record.jobs[-1].finished_at:
        return record.jobs[-1].finished_at
    if status and status.finished_at:
        return status.finished_at
    return _task_ended_at(task)


def _task_ended_at(task: Any) -> float | None:
    return task.end_date.timestamp() if task.end_date else None


def sla_verdict(deadline: float, situation: Situation, estimate: float | None, now: float) -> str:
    """Empty where it cannot be told."""
    if situation.state == State.SUCCEEDED and situation.finished_at:
        return "met" if situation.finished_at < deadline else MISSED
    unfinished_until = now if situation.is_followed else situation.finished_at or 0
    if unfinished_until >= deadline:
        return MISSED
    if estimate:
        return AT_RISK if estimate > deadline else "on_track"
    return ""
