"""What experiments cost, and what came of that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from airflow_trainjobs.core.errors import Cause
from airflow_trainjobs.core.money import Bill, Tariff, format_cost
from airflow_trainjobs.tracking.record import Experiment

TITLES = {
    "useful": "useful",
    "failed": "failed",
    "preempted": "lost to pre-emption",
    "idle": "idle",
    "running": "still running",
}
SAVED = "saved"
WASTED = ("failed", "preempted", "idle")
_RUNNING = "running"
# A pruned trial told its search something.
_KINDS: dict[object, str] = {
    **dict.fromkeys((None, "useful", Cause.PRUNED), "useful"),
    **dict.fromkeys((Cause.PREEMPTED, Cause.LOST), "preempted"),
    _RUNNING: _RUNNING,
}

Spending = dict[str, list[float]]  # what came of it -> [cost, GPU-hours, jobs with no known cost]


def bills_of(record: Experiment, running_seconds: float | None = None, fate: str = _RUNNING) -> list[Bill]:
    """One for each job since the last clear. An earlier release kept only a job's seconds and GPUs.

    `running_seconds` are those of a job that no worker has billed, and `fate` is what has come of it so far.
    """
    if record.reused_from:
        return []
    bills = []
    for job, (seconds, gpus) in record.spent.items():
        cause = record.cause if job == record.job else Cause.PROGRAM_ERROR
        if job not in record.bills and seconds:
            bills.append(Bill(Tariff(gpus), seconds, cause))
    bills += record.bills.values()
    if running_seconds is not None and record.job not in record.bills:
        bills.append(Bill(Tariff(record.gpus, record.rate), running_seconds, fate))
    return bills


def split(bills: Iterable[Bill]) -> Spending:
    spending: Spending = {}
    for bill in bills:
        idle = bill.idle_seconds / bill.seconds if bill.seconds else 0
        cost, hours = bill.cost or 0, bill.gpu_hours or 0
        add(spending, {_KINDS.get(bill.cause, "failed"): [cost * (1 - idle), hours * (1 - idle), bill.cost is None]})
        if idle:
            add(spending, {"idle": [cost * idle, hours * idle, 0]})
    return spending


def add(spending: Spending, more: Mapping[str, list[float]]) -> Spending:
    for kind, amounts in more.items():
        before = spending.get(kind, [0, 0, 0])
        spending[kind] = [round(one + other, 6) for one, other in zip(before, amounts, strict=True)]
    return spending


def spending_of(record: Experiment, bills: Iterable[Bill]) -> Spending:
    """`bills` are the record's own. To them it adds what was spent before the last clear, and what reuse saved."""
    spending = add(split(bills), record.cleared)
    if record.reused_from:
        cost, hours = record.saved or [None, None]
        add(spending, {SAVED: [cost or 0, hours or 0, cost is None]})
    return spending


def totals(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """`cost` is None if no job had a price. `unpriced` counts the jobs that it leaves out."""
    parts: dict[str, list[list[float]]] = {}
    for row in rows:
        for kind, amounts in row.get("spending", {}).items():
            parts.setdefault(kind, []).append(amounts)
    spending: Spending = {}
    for kind, of_each_row in parts.items():
        add(spending, {kind: [sum(column) for column in zip(*of_each_row, strict=True)]})
    has_cost = any(cost for cost, _, _ in spending.values())
    return {
        "cost": {kind: spending.get(kind, [0])[0] for kind in (*TITLES, SAVED)} if has_cost else None,
        "gpu_hours": {kind: spending.get(kind, [0, 0])[1] for kind in (*TITLES, SAVED)},
        "unpriced": int(sum(amounts[2] for kind, amounts in spending.items() if kind != SAVED)),
    }


def describe_totals(found: Mapping[str, Any]) -> str:
    """In money if there are prices, or else in GPU-hours. Empty if there is neither."""
    amounts, unit = (found["cost"], "") if found["cost"] else (found["gpu_hours"], " GPU-hours")
    if not any(amounts.values()):
        return ""
    parts = [f"{format_cost(amounts[kind])} {title}" for kind, title in TITLES.items() if amounts[kind]]
    text = f"Spent {format_cost(sum(amounts[kind] for kind in TITLES))}{unit}"
    if parts:
        text += f": {', '.join(parts)}"
    text += "."
    if amounts[SAVED]:
        text += f" Reuse saved {format_cost(amounts[SAVED])}{unit}."
    if found["cost"] and found["unpriced"]:
        text += f" That leaves out {found['unpriced']} with no price."
    return text
