"""What planned jobs would take and cost: each task's past times, at today's sizes and prices."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from airflow_trainjobs.cli.quote.planning import TaskPlan
from airflow_trainjobs.core.estimate import LEAST_HISTORY, Range, estimate_total
from airflow_trainjobs.core.money import HOUR, Bill, Tariff
from airflow_trainjobs.tracking.record import Experiment
from airflow_trainjobs.tracking.spending import bills_of

RECENT = 50  # task instances, since a task changes over time

History = Sequence[tuple[Any, Experiment]]  # each task instance with its record, the oldest first


def price(plans: Mapping[str, TaskPlan], history: History) -> dict[str, Any]:
    notes: list[str] = []
    tasks = [
        _price_task(task_id, plan, [pair for pair in history if pair[0].task_id == task_id], notes)
        for task_id, plan in plans.items()
    ]
    return {
        **{key: sum(task[key] for task in tasks) for key in ("jobs_to_run", "jobs_reused")},
        **{key: _total([task[key] for task in tasks]) for key in ("gpu_hours", "cost")},
        "tasks": tasks,
        "notes": notes,
    }


def _total(ranges: list[dict[str, float] | None]) -> dict[str, float] | None:
    known = [amounts for amounts in ranges if amounts]
    if len(known) < len(ranges):
        return None
    return {end: round(sum(one[end] for one in known), 6) for end in Range._fields}


def _successes(history: History) -> list[list[Bill]]:
    """Each with all that it took, its restarts and retries included. A job counts once, however often it was reused."""
    by_job: dict[str, list[Bill]] = {}
    for task, record in history:
        if task.state != "success":
            continue
        if bills := bills_of(record):
            by_job[record.job] = bills
        elif record.reused_from and record.job in record.spent:
            by_job.setdefault(record.job, [Bill(Tariff(), record.spent[record.job][0])])
    return list(by_job.values())


def _price_task(task_id: str, plan: TaskPlan, history: History, notes: list[str]) -> dict[str, Any]:
    past = _successes(history)[-RECENT:]
    to_run, is_counted = list(plan.to_run), True
    if plan.unexpanded:
        sizes = Counter(task.run_id for task, _ in history)
        if sizes:
            usual = round(statistics.median(sizes.values()))
            to_run += [None] * (usual * plan.unexpanded)
            guess = f"It is counted as {usual} jobs a run, as before."
        else:
            is_counted, guess = False, "Its jobs are not counted."
        notes.append(f"{task_id} is mapped over a result that only a run has. {guess}")
    last_tariff = past[-1][-1].tariff if past else Tariff()
    tariffs = [tariff or last_tariff for tariff in to_run]

    def estimate(seconds_of: Callable[[Bill], float], hourly: list[float | None]) -> dict[str, float] | None:
        hours = [sum(map(seconds_of, bills)) / HOUR for bills in past]
        weights = sorted(weight for weight in hourly if weight is not None)
        most, least = estimate_total(hours, weights), estimate_total(hours, weights[: len(weights) - plan.repeats])
        if None in hourly or not (is_counted and most and least):
            return None
        return {"low": round(least.low, 6), "high": round(most.high, 6)}

    if to_run and len(past) < LEAST_HISTORY:
        notes.append(
            f"{task_id} has too little history for an estimate: {len(past)} of its jobs have succeeded, and it takes "
            f"{LEAST_HISTORY}. Backfill a few dates first."
        )
    if any(tariff and tariff.rate is None for tariff in to_run):
        notes.append(f"{task_id} has no cost, since its target has no price for it.")
    if plan.depends_on:
        others = ", ".join(sorted(plan.depends_on))
        notes.append(f"{task_id} depends on what {others} will return, so more of it may be reused.")
    if plan.repeats:
        notes.append(
            f"{plan.repeats} of {task_id}'s jobs do the same work as another, and reuse it if that ends first."
        )
    return {
        "task": task_id,
        "jobs_to_run": len(to_run),
        "jobs_reused": plan.reused,
        "history": len(past),
        "gpu_hours": estimate(lambda bill: bill.seconds, [tariff.gpus for tariff in tariffs]),
        "cost": estimate(lambda bill: bill.charged_seconds, [tariff.rate for tariff in tariffs]),
    }
