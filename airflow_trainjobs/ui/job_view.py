"""What the task tab shows of one try."""

from __future__ import annotations

import dataclasses
import time
from types import SimpleNamespace
from typing import Any, NamedTuple

from sqlalchemy.orm import Session

from airflow_trainjobs.compat import database
from airflow_trainjobs.core import usage
from airflow_trainjobs.core.errors import check_version
from airflow_trainjobs.core.keys import DEPLOYMENT_KEY, RECORD_KEY, SHOWN_KEY, STATE_KEY, STOP_KEY, try_key
from airflow_trainjobs.core.notes import DeploymentNote, StopNote
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.status import JobStatus, State
from airflow_trainjobs.core.task_state import TaskState
from airflow_trainjobs.tracking import rows
from airflow_trainjobs.tracking.columns import format_number
from airflow_trainjobs.tracking.promotions import MayRead, anyone, load_models, load_serving_remarks, web_address
from airflow_trainjobs.tracking.record import Experiment, JobEntry
from airflow_trainjobs.tracking.situation import STOPPED, JobObservation, Situation, situation_of, sla_verdict
from airflow_trainjobs.ui.curves import curves_by_time, curves_of, usage_curves

_ENDED = ("success", "failed", "skipped", "upstream_failed", "removed")


class Kept(NamedTuple):
    """What is stored of one try."""

    record: Experiment
    shown: dict[str, Any]
    seen: JobObservation
    state: TaskState | None = None


def load_job(
    session: Session, address: database.Address, try_number: int | None = None, may_read: MayRead = anyone
) -> dict[str, Any]:
    """`job` is None for a try that has had none. `live` says whether to ask again."""
    task = database.load_task(session, address)
    view = {"live": task is not None and task.state not in _ENDED, "task_state": task and task.state, "job": None}
    if task is None:
        return view
    stored = database.load_stored(session, address, RECORD_KEY)
    record = Experiment.from_json(stored) if stored else None
    # A task that was cleared keeps its number until it runs again.
    number = min(try_number or task.try_number, task.try_number)
    view |= {"try_number": number, "tries": task.try_number, "timeline": []}
    if record is None:
        view["deployment"] = _deployment(session, address, may_read) if number == task.try_number else None
        kept = _sensed(session, address, task) if number == task.try_number else None
    elif number == record.try_number or (not record.jobs and number == task.try_number):
        kept = _latest(session, address, task, record)
    else:
        kept = _earlier(session, address, number)
    if kept and number < task.try_number:
        task = SimpleNamespace(state="failed", max_tries=kept.record.max_tries, end_date=None)
    situation = situation_of(kept.record, task, kept.seen, time.time()) if kept else None
    if record:
        view["timeline"] = [_entry(entry, kept, situation) for entry in record.history()]
    if kept is None or situation is None:
        return view
    if record and situation.may_run:
        situation = _later_ending(record, kept.record.job) or situation
    remarks, job = load_serving_remarks(session, may_read), kept.record.job
    by_key = {"serving": remarks.serving, "page": remarks.pages, "not_promoted": remarks.turned_down}
    return view | _describe(kept, situation) | {key: by_job.get(job) for key, by_job in by_key.items()}


def _later_ending(record: Experiment, job: str) -> Situation | None:
    """Only a later try saw the end of a job that an earlier one left behind."""
    for entry in reversed(record.jobs):
        if entry.job == job and entry.outcome:
            state = entry.outcome if entry.outcome in (STOPPED, State.SUCCEEDED) else State.FAILED
            return Situation(state, entry.finished_at)
    return None


def _latest(session: Session, address: database.Address, task: Any, record: Experiment) -> Kept:
    saved = None if record.reused_from else database.load_stored(session, address, STATE_KEY)
    state = TaskState.from_json(saved) if saved else None
    shown = database.load_stored(session, address, SHOWN_KEY) or {}
    check_version("note of a job's spec", shown.get("version", 1), 1)
    progress = database.load_progress(session, address)
    seen = JobObservation(progress.following(record.job) if progress else None)
    if progress is None and (copy := _earlier(session, address, record.try_number)):  # a clear wipes XComs
        seen = copy.seen
    if (note := database.load_xcom(session, address, STOP_KEY)) and note.get("job") == record.job:
        seen.stop = StopNote.from_json(note)
    if state and state.job.name == record.job and state.spec.owner.detached:
        record.is_detached = True
        owner = SimpleNamespace(task_id=address.task_id, dag_run_id=task.dag_run_id)
        seen = rows.load_observations(session, [(owner, record)]).get(record.job, seen)
    return Kept(record, shown, seen, state if record.job else None)


def _earlier(session: Session, address: database.Address, number: int) -> Kept | None:
    copy = database.load_stored(session, address, try_key(number))
    if not copy or copy["try_number"] != number:
        return None
    check_version("copy of a try", copy["version"], 1)
    record = Experiment.from_json(copy["record"])
    progress = Progress.from_json(copy["progress"]).following(record.job) if copy["progress"] else None
    return Kept(record, copy["shown"], JobObservation(progress))


def _sensed(session: Session, address: database.Address, task: Any) -> Kept | None:
    """A sensor keeps no record, since the job is another's."""
    if (progress := database.load_progress(session, address)) is None:
        return None
    target = database.load_xcom(session, address, "target") or ""
    cause = progress.status.cause if progress.status else None
    record = Experiment(task.max_tries, progress.job, str(target).strip('"'), cause=cause, is_detached=True)
    return Kept(record, {}, JobObservation(progress))


def _deployment(session: Session, address: database.Address, may_read: MayRead) -> dict[str, Any] | None:
    if not (stored := database.load_xcom(session, address, DEPLOYMENT_KEY)):
        return None
    note = DeploymentNote.from_json(stored)
    found = {**note.to_json(), "url": note.url, "page": web_address(note.url) if note.kind == "page" else None}
    for model in load_models(session, may_read):
        if model.asset == note.asset:
            found |= {"page": model.page, "serving_version": model.current and model.current["model_version"]}
    return found


def _entry(entry: JobEntry, kept: Kept | None, situation: Situation | None) -> dict[str, Any]:
    found = {name: value for name, value in vars(entry).items() if name not in ("tariff", "spent")}
    if entry.outcome is None and kept and situation and entry.job == kept.record.job:
        started_at = entry.started_at or (kept.seen.progress and kept.seen.progress.started_at)
        found |= {"outcome": situation.state, "started_at": started_at, "finished_at": situation.finished_at}
    is_priced = entry.spent and entry.tariff and entry.tariff.rate is not None
    return {**found, "cost": sum(cost for cost, _, _ in entry.spent.values()) if is_priced else None}


def _describe(kept: Kept, situation: Situation) -> dict[str, Any]:
    record, shown, seen, state = kept
    progress = seen.progress or Progress(record.job)
    status, figures = progress.status, rows.figures(record, situation)
    estimate = progress.estimate() if situation.state == State.RUNNING else None
    metrics = record.metrics if record.job in record.spent else progress.metrics
    return {
        "job": record.job or None,
        "target": record.target,
        "link": web_address(record.link),
        "state": situation.state,
        "cause": record.cause,
        "message": _message(kept, status, situation),
        "events": status.events if status else [],
        "replicas": _replicas(progress, situation),
        "restarts": state.restarts if state else 0,
        "step": progress.step,
        "total": progress.total,
        "estimate": estimate,
        "finished_at": situation.finished_at,
        "sla": _sla(kept, situation, estimate),
        **{name: figures.get(name) for name in ("duration_seconds", "gpu_hours", "cost")},
        "max_cost": state.policy.max_cost if state and state.policy else None,
        "usage": _usage(figures, progress),
        "usage_curves": usage_curves(progress),
        "diagnosis": record.diagnosis,
        "metrics": metrics,
        "shown_metrics": {name: format_number(value) for name, value in metrics.items()},
        "curves": curves_of(progress),
        "curves_by_time": curves_by_time(progress),
        "last_lines": progress.last_lines,
        "output_uri": record.output_uri,
        "reused_from": record.reused_from,
        "spec": shown.get("spec"),
    }


def _message(kept: Kept, status: JobStatus | None, situation: Situation) -> str | None:
    if failure := kept.shown.get("failure"):
        return failure
    is_current = situation.is_followed or (status and status.state.is_over)  # or else its words are out of date
    if is_current and status and status.message:
        return status.message
    return kept.state.refusal if kept.state else None


def _sla(kept: Kept, situation: Situation, estimate: float | None) -> dict[str, Any] | None:
    deadline = kept.record.due_at
    if not deadline and kept.state and kept.state.sla:
        deadline = kept.state.sla.deadline
    if not deadline:
        return None
    return {"deadline": deadline, "verdict": sla_verdict(deadline, situation, estimate, time.time())}


def _replicas(progress: Progress, situation: Situation) -> list[dict[str, Any]]:
    """One that was last seen alive shares the fate of its job."""
    if progress.status is None:
        return []
    found = []
    for replica in progress.status.replicas:
        state: str = replica.state
        if not situation.may_run and state in (State.PENDING, State.RUNNING, State.MISSING):
            state = STOPPED
        elif not (situation.is_followed or replica.state.is_over):
            state = "unknown"
        found.append({**dataclasses.asdict(replica), "state": state})
    return found


def _usage(figures: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """A running job's own, until it has a bill."""
    live = dataclasses.asdict(usage.measure(progress.samples, len(progress.status.replicas) if progress.status else 1))
    return {name: figures.get(name, value) for name, value in live.items()}
