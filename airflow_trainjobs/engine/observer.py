"""A sensor's side of a job: it looks and reports, and never stops or restarts anything."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

from airflow_trainjobs.core.codec import VERSION, Stored
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.redaction import Masker
from airflow_trainjobs.core.result import job_result
from airflow_trainjobs.core.status import State
from airflow_trainjobs.core.task_state import Try
from airflow_trainjobs.core.watch import Sla, Watch
from airflow_trainjobs.engine import outcomes
from airflow_trainjobs.engine.explanation import explain
from airflow_trainjobs.engine.lifecycle import PAUSE_SECONDS, REFUSED_PAUSE_SECONDS, Outcome
from airflow_trainjobs.engine.log_copy import write_log_copy
from airflow_trainjobs.engine.task_context import TaskContext


class SensorTimeout(Exception):
    pass


@dataclass(frozen=True)
class SensorState(Stored):
    title = "sensor state"
    added_fields = ("has_seen_job",)

    attempt: Try
    started_at: float
    sla_sent: list[str] = field(default_factory=list)
    has_seen_job: bool = False
    version: int = VERSION


class _NoSuchJob(BadConfig):
    pass


class JobObserver:
    def __init__(
        self,
        task: TaskContext,
        watch: Watch,
        progress: Progress,
        *,
        timeout: float,
        finish_within: float | None,
        output_uri: str | None,
        masker: Masker,
    ) -> None:
        self._task = task
        self._watch = watch
        self._timeout = timeout
        self._finish_within = finish_within
        self._output_uri = output_uri
        self._masker = masker
        self.progress = progress.following(watch.job.name)

    async def begin(self) -> Outcome:
        state = self._load()
        if state is None or not self._task.attempt.is_retry_of(state.attempt):
            state = SensorState(self._task.attempt, time.time())
        self._task.save_state(dataclasses.replace(state, attempt=self._task.attempt).to_json())
        await self._task.announce_with_link(self._watch.job)
        return await self.resume()

    async def resume(self) -> Outcome:
        if (state := self._load()) is None:
            return await self.begin()
        await write_log_copy(self._task, self._watch, self.progress, self._masker)
        started_at = state.started_at
        sla = Sla(started_at, self._finish_within, state.sla_sent) if self._finish_within else None
        watch = dataclasses.replace(self._watch, deadline=started_at + self._timeout, sla=sla)
        result: dict[str, Any] | None = None
        try:
            result = await self._result_if_ready(watch)
        except Unavailable as error:
            self._task.log(f"Target {watch.job.target!r} gave no answer, so we will ask again: {error}")
            watch = dataclasses.replace(watch, sleep_until=time.time() + PAUSE_SECONDS)
        except BadConfig as error:
            if isinstance(error, _NoSuchJob) or not (state.has_seen_job or self.progress.status):
                raise
            self._task.log(f"The job cannot be looked at, so we will ask again until this is corrected: {error}")
            watch = dataclasses.replace(watch, sleep_until=time.time() + REFUSED_PAUSE_SECONDS)
        sla = self._task.send_due_sla_call(sla, self.progress, time.time())
        has_seen_job = state.has_seen_job or self.progress.status is not None
        latest = dataclasses.replace(state, sla_sent=sla.sent if sla else [], has_seen_job=has_seen_job)
        if latest != state:
            self._task.save_state(latest.to_json())
        if result is None and time.time() >= started_at + self._timeout:
            raise SensorTimeout(f"The sensor's timeout passed. Job {watch.job.name} is left running.")
        return result or dataclasses.replace(watch, sla=sla)

    async def _result_if_ready(self, watch: Watch) -> dict[str, Any] | None:
        task, progress, job = self._task, self.progress, watch.job
        backend, was_seen = await task.backend(job.target), progress.started_at is not None
        await outcomes.refresh(task, backend, watch, progress, self._masker)
        status = progress.status
        if status is None or status.state == State.PENDING:
            return None
        if status.state == State.RUNNING:
            return job_result(job, self._output_uri, progress, {}, {}, {}) if watch.until_running else None
        if status.state == State.SUCCEEDED:
            return await outcomes.collect(task, backend, job, self._output_uri, progress, self._masker, watch.metrics)
        if status.state == State.MISSING and not was_seen:
            raise _NoSuchJob(f"Target {job.target!r} has no job {job.name!r}. Check job=, and namespace= and kind=.")
        cause = status.cause or Cause.PROGRAM_ERROR
        failure = await explain(task, backend, watch, progress, self._masker, cause)
        raise TrainJobError(failure.message, cause, failure.diagnosis)

    def delivered(self) -> None:
        """A sensor trains nothing, so a clear may always look again."""

    def _load(self) -> SensorState | None:
        stored = self._task.load_state()
        return SensorState.from_json(stored) if stored else None
