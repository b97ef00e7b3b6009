"""What jobs that have ended cost, by day, DAG and target.

Reading every record takes seconds, so each API server process keeps the few figures that this needs of each, and reads
again only those that have changed.
"""

from __future__ import annotations

import bisect
import threading
import time
from collections import defaultdict
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Any, NamedTuple

from sqlalchemy.orm import Session

from airflow_trainjobs.compat import listings
from airflow_trainjobs.tracking.promotions import MayRead
from airflow_trainjobs.tracking.record import Experiment
from airflow_trainjobs.tracking.spending import SAVED, WASTED, Spending, add, bills_of, spending_of

MAX_DAYS = 90
_OVERLAP = timedelta(minutes=2)  # a record is stamped before it is committed, and perhaps by another machine's clock


class Charge(NamedTuple):
    dag_id: str
    target: str
    at: float
    kind: str
    cost: float
    gpu_hours: float
    unpriced: float


def charges_of(dag_id: str, record: Experiment, written_at: float) -> list[Charge]:
    """A job counts on the day that it ended. What no job accounts for counts when the record was last written."""
    rest = spending_of(record, bills_of(record))
    charges = []
    for entry in record.jobs:
        for kind, amounts in entry.spent.items():
            charges.append(Charge(dag_id, entry.target, entry.finished_at or written_at, kind, *amounts))
            add(rest, {kind: [-amount for amount in amounts]})
    for kind, amounts in rest.items():
        if any(amount > 0 for amount in amounts):
            charges.append(Charge(dag_id, record.target, written_at, kind, *(max(0, amount) for amount in amounts)))
    return charges


class Charges:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_record: dict[int, list[Charge]] = {}
        self._read_at: datetime | None = None
        self._count = self._newest = 0

    def load(self, session: Session) -> list[list[Charge]]:
        with self._lock:
            now, (count, newest) = datetime.now(UTC), listings.count_records(session)
            if self._read_at and count != self._count + listings.count_records_after(session, self._newest, newest):
                self._by_record, self._read_at = {}, None  # some were deleted
            since = self._read_at - _OVERLAP if self._read_at else now - timedelta(days=MAX_DAYS + 1)
            for stored in listings.load_records_since(session, since):
                if record := Experiment.from_text(stored.value):
                    self._by_record[stored.id] = charges_of(stored.dag_id, record, stored.updated_at.timestamp())
            self._read_at, self._count, self._newest = now, count, newest
            return list(self._by_record.values())


_charges = Charges()


def load_spending(session: Session, may_read: MayRead, days: int, zone: tzinfo) -> dict[str, Any]:
    return summarize(_charges.load(session), may_read, days, zone, time.time())


def summarize(records: list[list[Charge]], may_read: MayRead, days: int, zone: tzinfo, now: float) -> dict[str, Any]:
    today = datetime.fromtimestamp(now, zone).date()
    dates: list[date] = [today - timedelta(back) for back in reversed(range(days))]
    midnights = [datetime(day.year, day.month, day.day, tzinfo=zone).timestamp() for day in dates]
    sums: dict[tuple[str, str, int, str], list[float]] = defaultdict(lambda: [0, 0, 0])
    for charges in records:
        for dag_id, target, at, kind, cost, hours, unpriced in charges:
            if at >= midnights[0]:
                amounts = sums[dag_id, target, bisect.bisect(midnights, at) - 1, kind]
                amounts[0] += cost
                amounts[1] += hours
                amounts[2] += unpriced
    groups: dict[str, dict[str, Spending]] = {"days": {str(day): {} for day in dates}, "dags": {}, "targets": {}}
    total: Spending = {}
    for (dag_id, target, day, kind), amounts in sums.items():
        if may_read(dag_id):
            add(total, {kind: amounts})
            for group, name in (("days", str(dates[day])), ("dags", dag_id), ("targets", target)):
                add(groups[group].setdefault(name, {}), {kind: amounts})
    lines = {group: [_line(name, spent) for name, spent in found.items()] for group, found in groups.items()}
    for group in ("dags", "targets"):
        lines[group].sort(key=lambda line: (-line["cost"]["spent"], -line["gpu_hours"]["spent"], line["name"]))
    return {**lines, "total": _line("", total)}


def _line(name: str, spending: Spending) -> dict[str, Any]:
    def in_unit(part: int) -> dict[str, float]:
        by_kind = {kind: spending.get(kind, [0, 0])[part] for kind in ("useful", *WASTED, SAVED)}
        wasted = sum(by_kind[kind] for kind in WASTED)
        return {**by_kind, "wasted": wasted, "spent": by_kind["useful"] + wasted}

    unpriced = sum(amounts[2] for kind, amounts in spending.items() if kind != SAVED)
    return {"name": name, "cost": in_unit(0), "gpu_hours": in_unit(1), "unpriced": int(unpriced)}
