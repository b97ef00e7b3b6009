"""The Training page's list of jobs that run, wait or may still be alive, in every DAG that the user may read."""

from __future__ import annotations

import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy.orm import Session

from airflow_trainjobs.compat import listings
from airflow_trainjobs.core.money import Tariff
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.status import State
from airflow_trainjobs.core.watch import AT_RISK, MISSED
from airflow_trainjobs.tracking.promotions import MayRead
from airflow_trainjobs.tracking.record import Experiment
from airflow_trainjobs.tracking.rows import load_observations
from airflow_trainjobs.tracking.situation import (
    FOLLOWING_STATES,
    LEFT_RUNNING,
    MAY_BE_ALIVE,
    JobObservation,
    situation_of,
    sla_verdict,
)

UNFOLLOWED_DAYS = 30  # a job of which nothing has been stored for this long is no longer listed
IDLE_SECONDS = 300
CONCERNS = ("no_task", "idle", "missed", "at_risk")  # the most pressing first


def load_live_jobs(session: Session, may_read: MayRead, span: slice) -> dict[str, Any]:
    since, now = datetime.now(UTC) - timedelta(days=UNFOLLOWED_DAYS), time.time()
    records = []
    for task in listings.load_open_records(session, FOLLOWING_STATES, since):
        record = Experiment.from_text(task.value) if may_read(task.dag_id) else None
        if record and record.job not in record.spent:
            records.append((task, record))
    observations = load_observations(session, records)
    described = [_describe(task, record, observations.get(record.job), now) for task, record in records]
    jobs = sorted(filter(None, described), key=_urgency)
    running = [job for job in jobs if job["state"] == State.RUNNING]
    rates = [job["rate"] for job in running if job["rate"] is not None]
    states = Counter(job["state"] for job in jobs)
    return {
        "jobs": jobs[span],
        "total": len(jobs),
        "running": len(running),
        "queued": len(jobs) - len(running) - states[MAY_BE_ALIVE] - states[LEFT_RUNNING],
        "needing_attention": sum(bool(job["concern"]) for job in jobs),
        "gpus": sum(job["gpus"] or 0 for job in running),
        "cost_an_hour": sum(rates) if rates else None,
        "cost_so_far": sum(job["cost"] or 0 for job in running) if rates else None,
        "live": bool(jobs),
    }


def _describe(task: Any, record: Experiment, seen: JobObservation | None, now: float) -> dict[str, Any] | None:
    situation = situation_of(record, task, seen, now)
    if not situation.may_run:
        return None
    progress = seen.progress if seen and seen.progress else Progress(record.job)
    is_running = situation.state == State.RUNNING
    estimate = progress.estimate() if is_running else None
    verdict = sla_verdict(record.due_at, situation, estimate, now) if record.due_at else ""
    shares = [sample.mean_gpu for sample in progress.samples.values() if sample.mean_gpu is not None]
    idle_seconds = progress.idle_seconds() if is_running else None
    concerns = {
        "no_task": situation.state == MAY_BE_ALIVE,
        "idle": (idle_seconds or 0) >= IDLE_SECONDS,
        "missed": verdict == MISSED,
        "at_risk": verdict == AT_RISK,
    }
    is_unknown = situation.seconds is None and situation.state in (LEFT_RUNNING, MAY_BE_ALIVE)
    cost = None if is_unknown else Tariff(record.gpus, record.rate).cost(situation.seconds or 0)
    return {
        **{name: getattr(task, name) for name in ("dag_id", "run_id", "task_id", "map_index")},
        **{name: getattr(record, name) for name in ("job", "target", "gpus", "rate")},
        "state": situation.state,
        "concern": next((name for name in CONCERNS if concerns[name]), None),
        "seconds": situation.seconds,
        "gpu_utilization": sum(shares) / len(shares) if shares else None,
        "idle_seconds": idle_seconds,
        "step": progress.step,
        "total": progress.total,
        "estimate": estimate,
        "sla": {"deadline": record.due_at, "verdict": verdict} if record.due_at else None,
        "cost": None if cost is None else cost + sum(bill.cost or 0 for bill in record.bills.values()),
    }


def _urgency(job: dict[str, Any]) -> tuple[Any, ...]:
    rank = CONCERNS.index(job["concern"]) if job["concern"] else len(CONCERNS)
    return rank, job["state"] != State.RUNNING, -(job["rate"] or 0), -(job["gpus"] or 0), job["job"]
