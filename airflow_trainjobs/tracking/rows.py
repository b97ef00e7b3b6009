"""Experiments as rows, for the API server and the command line."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Iterable
from datetime import UTC
from typing import Any

from sqlalchemy.orm import Session

from airflow_trainjobs.compat import database, listings
from airflow_trainjobs.core.money import total_cost, total_usage
from airflow_trainjobs.core.notes import StopNote
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.reports import read_number
from airflow_trainjobs.core.usage import Usage
from airflow_trainjobs.tracking.columns import Row
from airflow_trainjobs.tracking.promotions import MayRead, anyone, load_serving_remarks
from airflow_trainjobs.tracking.record import COMMIT, Experiment
from airflow_trainjobs.tracking.situation import FOLLOWING_STATES, JobObservation, Situation, situation_of
from airflow_trainjobs.tracking.spending import bills_of, spending_of

CLEARED = "cleared"
REMEMBERED_ROWS = 20_000


def load_rows(session: Session, dag_id: str, may_read: MayRead = anyone) -> list[Row]:
    """One for each task instance that has had a job, or was refused one."""
    rows, unfinished = [], []
    for task in listings.load_dag_records(session, dag_id):
        found = _finished_row(task)
        if isinstance(found, Experiment):
            unfinished.append((task, found))
        elif found:
            rows.append(dict(found))
    observations = load_observations(session, unfinished)
    rows += [_row(task, record, observations.get(record.job)) for task, record in unfinished]
    remarks, winners = load_serving_remarks(session, may_read), database.load_winners(session, dag_id)
    by_key = {"page": remarks.pages, "promoted": remarks.promoted, "not_promoted": remarks.turned_down}
    for row in rows:
        job = row["job"]
        row["serving"] = remarks.serving.get(job)
        for key, by_job in by_key.items():
            if job in by_job:
                row[key] = by_job[job]
        if metric := winners.get((row["run"], job)):
            row["winner"] = metric
    return rows


@functools.lru_cache(REMEMBERED_ROWS)
def _finished_row(task: Any) -> Row | Experiment | None:
    """An open tab asks every few seconds, and most rows never change again. The others give their record."""
    record = Experiment.from_text(task.value)
    return _row(task, record, None) if record and record.job in record.spent else record


def load_observations(session: Session, records: Iterable[tuple[Any, Experiment]]) -> dict[str, JobObservation]:
    """By job. They have no curves."""
    wanted = {record.job: task for task, record in records}
    found: dict[str, JobObservation] = {}
    for note in listings.load_notes_of_jobs(session, {task.dag_run_id for task in wanted.values()}, set(wanted)):
        job = note.value["job"]
        observation, is_own = found.setdefault(job, JobObservation()), note.task_id == wanted[job].task_id
        if "has_stopped" in note.value:
            observation.stop = StopNote.from_json(note.value)
        elif observation.progress is None or not is_own:  # a sensor has seen more than a task that did not wait
            observation.progress = Progress.from_json(note.value)
            observation.is_sensed = not is_own and note.state in FOLLOWING_STATES
    return found


def figures(record: Experiment, situation: Situation) -> Row:
    """Time, use and cost over every job since the last clear. A figure that is not known is left out."""
    bills = bills_of(record, situation.seconds, _fate(situation))
    spent = list(record.spent.values())
    if situation.seconds is not None:
        spent.append([situation.seconds, record.gpus])
    used, cost = total_usage(bills), total_cost(bills)
    gpu_hours = used.pop("gpu_hours")
    if gpu_hours is None and spent and all(gpus is not None for _, gpus in spent):
        gpu_hours = 0  # it was reused, or never ran
    if record.reused_from:
        # Reuse costs nothing more, and what this task had spent before stays on record.
        used = dataclasses.asdict(record.reused_usage or Usage())
        cost, gpu_hours = (sum(amounts[part] for amounts in record.cleared.values()) for part in (0, 1))
        cost = cost if record.saved and record.saved[0] is not None else None
    return {
        "duration_seconds": round(sum(seconds for seconds, _ in spent), 3) if spent and record.job else None,
        **{name: value for name, value in {**used, "cost": cost}.items() if value is not None},
        "gpu_hours": gpu_hours,
        "spending": spending_of(record, bills),
    }


def _fate(situation: Situation) -> str:
    """What has come so far of a job that no worker has billed."""
    if situation.is_followed:
        return "running"
    return "useful" if situation.state == "succeeded" else "failed"


def _row(task: Any, record: Experiment, seen: JobObservation | None) -> Row:
    situation = situation_of(record, task, seen, time.time())
    is_open, is_cleared = record.job not in record.spent, record.max_tries != task.max_tries
    metrics = seen.progress.metrics if is_open and seen and seen.progress else record.metrics
    date = task.partition_date or task.logical_date or task.run_after
    row = {
        "date": date.astimezone(UTC).isoformat(timespec="seconds"),
        "run": task.run_id,
        "task": task.task_id if task.map_index < 0 else f"{task.task_id}[{task.map_index}]",
        "task_id": task.task_id,
        "map_index": task.map_index,
        "state": task.state or CLEARED,
        "serving": None,
        **{f"args.{name}": value for name, value in record.arguments.items() if name != COMMIT},
        "args.target" if "target" not in record.arguments else "args.job.target": record.target,
        **{f"metrics.{name}": read_number(value) for name, value in metrics.items() if not is_cleared},
        **figures(record, situation),
        "cause": None if is_cleared else record.cause,
        "job": record.job or None,
        "reused": record.reused_from is not None and not is_cleared,
    }
    earlier = record.jobs if is_cleared else record.jobs[:-1]
    optional = {
        "diagnosis": not is_cleared and record.diagnosis,
        "commit": record.arguments.get(COMMIT),
        "job_state": is_open and not situation.is_followed and situation.state,
        "tries": earlier and task.try_number,
        "earlier": ", ".join(entry.outcome or "unknown" for entry in earlier),
    }
    return row | {key: value for key, value in optional.items() if value}
