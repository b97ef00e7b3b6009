"""The listener that keeps a task's row in the Experiments tab, the history of its jobs, and a copy of each try."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

from airflow_trainjobs.core.codec import decode
from airflow_trainjobs.core.errors import Cause, TrainJobError
from airflow_trainjobs.core.keys import RECORD_KEY, SHOWN_KEY, try_key
from airflow_trainjobs.core.money import Bill, Tariff
from airflow_trainjobs.core.progress import MAX_METRIC_NAME, MAX_METRICS
from airflow_trainjobs.core.spec import JobRef, JobSpec
from airflow_trainjobs.core.status import JobStatus
from airflow_trainjobs.core.task_state import TaskState, Try
from airflow_trainjobs.core.usage import Usage
from airflow_trainjobs.engine.events import EarlierResult, JobEvent, Listener
from airflow_trainjobs.engine.task_context import TaskContext
from airflow_trainjobs.tracking.masking import describe_masked, mask_text
from airflow_trainjobs.tracking.record import COMMIT, MAX_JOBS, NO_JOB, Experiment, JobEntry, shorten
from airflow_trainjobs.tracking.spending import Spending, add, bills_of, split

POINTS_OF_AN_EARLIER_TRY = 50
_SHOWN_OF_AN_EARLIER_TRY = (
    *("version", "job", "status", "started_at", "step", "total", "metrics", "curves", "clock"),
    *("usage_curves", "last_lines"),
)


def _spent_in_all(record: Experiment) -> Spending:
    """A clear replaces the row, and gives no money back."""
    return add(split(bills_of(record)), record.cleared)


def _end_time(status: JobStatus | None) -> float:
    """Now, unless the backend has said when the job ended."""
    return status.finished_at if status and status.finished_at else time.time()


class ExperimentRecorder(Listener):
    consequence = "This job may be missing from the Experiments tab"
    _experiment: Experiment

    def __init__(self, store: Any, show_progress: Callable[[dict[str, Any]], None]) -> None:
        self._store = store
        self._show_progress = show_progress

    async def on_reused(self, task: TaskContext, state: TaskState, earlier: EarlierResult) -> None:
        result, before = earlier.result, self._load(task.attempt)
        record = Experiment(task.attempt.max_tries, result["job"], result["target"], link=earlier.link)
        record.reused_from = earlier.owner
        record.cleared = _spent_in_all(before) if before else {}
        if usage := result.get("usage"):  # an earlier release's result has none
            record.saved = [result["cost"], usage["gpu_hours"]]
            record.reused_usage = decode(Usage, usage, "job's usage")
        record.spent[result["job"]] = [result["duration_seconds"] or 0, 0]  # it cost this run no GPU
        self._begin(record, before, task.attempt, time.time())
        self._describe(state, earlier.draft)
        self._close_entry("reused", None)
        self._conclude(result["metrics"], result["output_uri"])
        self._show_progress(earlier.progress)

    async def on_job(self, event: JobEvent) -> None:
        state, attempt = event.state, event.task.attempt
        earlier = self._load(attempt)
        stored = earlier and earlier.to_json()
        if earlier and earlier.job == state.job.name:
            # A retry reattaches, and a clear may only collect the job.
            self._experiment = dataclasses.replace(earlier, max_tries=attempt.max_tries)
            self._experiment.jobs[-1].last_try = attempt.number
        else:
            backend, job = await event.task.backend(state.job.target), state.job
            record = Experiment(attempt.max_tries, job.name, job.target, link=backend.link(job))
            record.gpus, record.is_detached = backend.count_gpus(state.spec), state.spec.owner.detached
            self._begin(record, earlier, attempt, state.spec.submitted_at)
            self._describe(state, state.spec)
        record, entry = self._experiment, self._experiment.jobs[-1]
        record.rate = state.tariff.rate if state.tariff else None
        record.bills = dict(state.bills)
        record.due_at = state.sla.deadline if state.sla else None
        entry.tariff = Tariff(record.gpus, record.rate)
        entry.started_at = entry.started_at or event.progress.following(record.job).started_at
        if record.to_json() != stored:
            self._save()

    async def on_stopped(self, event: JobEvent) -> None:
        if self._experiment.bills != event.state.bills:  # it took time to stop
            self._experiment.bills = dict(event.state.bills)
            self._save()

    async def on_replaced(self, task: TaskContext, job: JobRef, ending: JobStatus) -> None:
        if (record := self._load(task.attempt)) is None:
            return
        for entry in record.jobs:
            if entry.job == job.name and entry.outcome is None:
                entry.outcome, entry.finished_at = "stopped", _end_time(ending)
                entry.started_at = ending.started_at or entry.started_at
                if entry.started_at and ending.finished_at:
                    seconds = max(0, ending.finished_at - entry.started_at)
                    entry.spent = split([Bill(entry.tariff or Tariff(), seconds, Cause.CANCELLED)])
                    add(record.cleared, entry.spent)
                self._experiment = record
                self._save()

    async def on_success(self, event: JobEvent, result: dict[str, Any]) -> None:
        self._spend((result["duration_seconds"] or 0) - event.state.earlier_seconds)
        if self._experiment.cause:  # it succeeded before it could be stopped
            self._show_failure(None, None)
        self._close_entry("succeeded", event.progress.status)
        self._conclude(result["metrics"], result["output_uri"])

    async def on_failure(self, event: JobEvent) -> None:
        progress, failure = event.progress, event.state.failure
        if failure and self._experiment.job not in self._experiment.spent:
            ended = _end_time(progress.status)
            self._spend(ended - (progress.started_at or ended))
            self._show_failure(str(failure.cause), mask_text(failure.message), failure.diagnosis)
            self._close_entry(str(failure.cause), progress.status)
            self._conclude(progress.metrics, None)

    def end_try(self, attempt: Try, target: str, progress: dict[str, Any], error: TrainJobError | None) -> None:
        """Airflow wipes a try's XComs when the next begins, so what its tab shows is kept."""
        record = self._load(attempt)
        if error and (record is None or record.try_number < attempt.number):
            refused = Experiment(attempt.max_tries, NO_JOB, mask_text(target), cause=str(error.cause))
            if record and record.job not in record.spent:  # an earlier try's job may live, and must stay in sight
                refused.spent[NO_JOB] = [0, None]
                self._keep(attempt.number, refused, {"version": 1, "failure": mask_text(str(error))}, None)
                return
            self._begin(refused, record, attempt, time.time())
            self._spend(0)
            self._close_entry(str(error.cause), None)
            self._save()
            record = refused
        if record is None:
            return
        shown = {"version": 1, **(self._store.get(SHOWN_KEY, {}) if record.job else {})}
        if error:
            shown["failure"] = mask_text(str(error))  # which has the advice
            self._store.set(SHOWN_KEY, shown)
        self._keep(attempt.number, record, shown, _thinned(progress) if progress else None)

    def _load(self, attempt: Try) -> Experiment | None:
        """A try that was marked or cleared while it waited had no worker to keep it, so that is done now."""
        stored = self._store.get(RECORD_KEY)
        if not stored:
            return None
        record = Experiment.from_json(stored)
        if not record.jobs:  # an earlier release's
            record.jobs = record.history()
            record.jobs[0].first_try = record.jobs[0].last_try = attempt.number - (record.job in record.spent)
        number = record.try_number
        if 0 < number < attempt.number and self._store.get(try_key(number), {}).get("try_number") != number:
            self._keep(number, record, self._store.get(SHOWN_KEY, {}), None)
        return record

    def _keep(self, number: int, record: Experiment, shown: dict[str, Any], progress: dict[str, Any] | None) -> None:
        brief = dataclasses.replace(record, jobs=record.jobs[-1:], arguments={})
        copy = {"version": 1, "try_number": number, "record": brief.to_json(), "shown": shown, "progress": progress}
        self._store.set(try_key(number), copy)

    def _begin(self, record: Experiment, earlier: Experiment | None, attempt: Try, submitted_at: float) -> None:
        if earlier and not record.reused_from:
            if earlier.max_tries == record.max_tries and not earlier.reused_from:
                record.spent, record.bills, record.cleared = earlier.spent, earlier.bills, earlier.cleared
            else:
                record.cleared = _spent_in_all(earlier)
        entry = JobEntry(record.job, record.target, attempt.number, attempt.number, submitted_at)
        record.jobs = [*(earlier.jobs if earlier else []), entry][-MAX_JOBS:]
        self._experiment = record

    def _close_entry(self, outcome: str, status: JobStatus | None) -> None:
        entry = self._experiment.jobs[-1]
        entry.outcome, entry.diagnosis = outcome, self._experiment.diagnosis
        entry.finished_at = _end_time(status)

    def _spend(self, seconds: float) -> None:
        self._experiment.spent[self._experiment.job] = [round(max(0, seconds), 3), self._experiment.gpus]

    def _show_failure(self, cause: str | None, message: str | None, diagnosis: str | None = None) -> None:
        self._experiment.cause, self._experiment.diagnosis = cause, diagnosis
        self._store.set(SHOWN_KEY, {**self._store.get(SHOWN_KEY, {}), "failure": message})

    def _describe(self, state: TaskState, spec: JobSpec) -> None:
        arguments, shown = describe_masked(dataclasses.replace(spec, patch=state.own_patch))
        self._experiment.arguments = shorten(arguments)
        if spec.commit:
            self._experiment.arguments[COMMIT] = shown["commit"] = spec.commit
        self._store.set(SHOWN_KEY, {"version": 1, "spec": shown})

    def _conclude(self, metrics: dict[str, Any], output_uri: str | None) -> None:
        kept = [(name, value) for name, value in metrics.items() if len(name) <= MAX_METRIC_NAME]
        self._experiment.metrics, self._experiment.output_uri = dict(kept[:MAX_METRICS]), output_uri
        self._save()

    def _save(self) -> None:
        record = self._experiment
        if record.job in record.bills:
            record.jobs[-1].spent = split([record.bills[record.job]])
        record.is_open = record.job not in record.spent
        self._store.set(RECORD_KEY, record.to_json())


def _thinned(progress: dict[str, Any]) -> dict[str, Any]:
    kept = {name: progress[name] for name in _SHOWN_OF_AN_EARLIER_TRY if name in progress}
    kept["curves"] = {}
    for name, curve in progress.get("curves", {}).items():
        stride = math.ceil(len(curve["points"]) / POINTS_OF_AN_EARLIER_TRY) or 1
        kept["curves"][name] = {"points": curve["points"][:-1:stride] + curve["points"][-1:]}
    return kept
