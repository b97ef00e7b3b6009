"""What to wait for on a job, and whether it has happened. A trigger stores exactly this."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

from airflow_trainjobs.core.codec import VERSION, Stored
from airflow_trainjobs.core.conditions import Condition, time_is
from airflow_trainjobs.core.errors import Cause
from airflow_trainjobs.core.money import Budget
from airflow_trainjobs.core.progress import BEST_CASE, Progress
from airflow_trainjobs.core.search import Trial
from airflow_trainjobs.core.spec import JobRef, Owner
from airflow_trainjobs.core.status import State

AT_RISK = "at_risk"
MISSED = "missed"
STOPPING = "stopping"  # a known state: we asked the job to stop, and it may be saving
_EVIDENCE = 0.02  # the least share of the SLA over which the pace must have been seen


@dataclass(frozen=True)
class Sla:
    started_at: float
    seconds: float
    sent: list[str] = field(default_factory=list)

    @property
    def deadline(self) -> float:
        return self.started_at + self.seconds

    def due(self, progress: Progress, now: float) -> str | None:
        """The call that is owed now, if any."""
        status = progress.status
        succeeded = status is not None and status.state == State.SUCCEEDED
        if MISSED in self.sent:
            return None
        finished_at = status.finished_at if status and succeeded else None
        if (finished_at or now) >= self.deadline:
            return MISSED
        if AT_RISK in self.sent or succeeded or (estimate := progress.estimate()) is None:
            return None
        first_time, _, last_time, _ = progress.pace
        known_until = last_time + progress.silence()
        late = known_until + BEST_CASE * (estimate - known_until) > self.deadline
        return AT_RISK if late and known_until - first_time >= _EVIDENCE * self.seconds else None

    def having_sent(self, status: str) -> Sla:
        return dataclasses.replace(self, sent=[*self.sent, status])


@dataclass(frozen=True)
class TrackedRun:
    """A run in MLflow."""

    conn_id: str
    run_id: str


@dataclass(frozen=True)
class Watch(Stored):
    """Times are absolute, so it does not matter how often the wait is restarted."""

    title = "trigger"
    added_fields = ("sealed_secrets", "metrics", "suspended_at", "idle_timeout", "budget", "trial", "tracked")

    job: JobRef
    owner: Owner  # the waiting task
    logs: str | None = None
    secret_keys: list[str] = field(default_factory=list)  # Airflow Variables whose values must be masked
    start_by: float | None = None
    deadline: float | None = None
    stall_timeout: float | None = None
    sla: Sla | None = None
    until_running: bool = False
    owns_job: bool = False  # whether killing the task stops the job
    known_state: str | None = None  # what the task saw before it began to wait
    sleep_until: float | None = None  # only wait for this time, as there is nothing to follow yet
    sealed_secrets: str | None = None  # more values to mask, encrypted
    metrics: dict[str, str] = field(default_factory=dict)  # name -> a regular expression for the lead's lines
    suspended_at: float | None = None  # `start_by` counts from this, for a job that ran and is back in its queue
    idle_timeout: float | None = None
    budget: Budget | None = None
    trial: Trial | None = None
    tracked: TrackedRun | None = None
    version: int = VERSION

    @property
    def reads_logs(self) -> bool:
        limits = (self.stall_timeout, self.sla, self.idle_timeout, self.budget, self.trial)
        return bool(self.logs or self.metrics or self.tracked or any(limits))

    @property
    def follows_a_stop(self) -> bool:
        """Whether to read what the job prints until it has stopped, or `sleep_until` has come."""
        return self.known_state == STOPPING and self.reads_logs

    def conditions(self, progress: Progress, now: float) -> list[Condition]:
        """Any of these gives the task something to do. Of two limits that have passed, the first is the cause."""
        state = progress.status.state if progress.status else None
        is_queued = state is not None and progress.started_at is None
        # A worker sets the time to start again in, as it does for the first start.
        is_newly_suspended = self.owns_job and progress.suspended_at not in (None, self.suspended_at)
        if state == State.PENDING and progress.suspended_at and progress.suspended_at == self.suspended_at:
            is_queued = True
        # Measured to the last good read, so that a log that cannot be reached is not taken for silence.
        quiet = (progress.read_at or 0) - (progress.output_at or math.inf)
        idle = progress.idle_seconds() if self.idle_timeout and state == State.RUNNING else None
        return [
            time_is(self.deadline, now, Cause.TIMEOUT),
            time_is(self.budget.runs_out_at(progress) if self.budget else None, now, Cause.OVER_BUDGET),
            Condition(is_queued and now >= (self.start_by or math.inf), self.start_by, Cause.NO_CAPACITY),
            Condition(state == State.RUNNING and quiet >= (self.stall_timeout or math.inf), cause=Cause.STALLED),
            Condition((idle or 0) >= (self.idle_timeout or math.inf), cause=Cause.IDLE),
            Condition(bool(progress.pruned), cause=Cause.PRUNED),
            Condition(state is not None and state.is_over),
            Condition(is_newly_suspended),
            Condition(state == State.RUNNING and self.until_running),
            Condition(bool(self.sla.due(progress, now)), self.sla.deadline) if self.sla else Condition(False),
        ]

    def broken_limit(self, progress: Progress, now: float) -> Cause | None:
        return next((each.cause for each in self.conditions(progress, now) if each.is_met and each.cause), None)
