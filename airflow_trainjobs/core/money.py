"""Prices, what each job cost, and a task's budget. Amounts are in whatever currency the prices are."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_trainjobs.core.errors import BadConfig, suggest
from airflow_trainjobs.core.progress import BEST_CASE, Progress
from airflow_trainjobs.core.usage import Usage, combine
from airflow_trainjobs.core.values import is_unset, parse_number

HOUR = 3600
UNITS = ("gpu_hour", "cpu_hour", "replica_hour")
MOST = 1e9

Price = dict[str, float]


class Footprint(NamedTuple):
    """What a whole job holds while it runs. None where that cannot be told."""

    replicas: float | None
    cpus: float | None
    machine: str | None = None  # the type, on a platform whose prices are keyed by it


@dataclass(frozen=True)
class Tariff:
    gpus: float | None = None
    rate: float | None = None  # the whole job's cost for an hour

    def cost(self, seconds: float) -> float | None:
        return None if self.rate is None else round(self.rate * seconds / HOUR, 6)


@dataclass(frozen=True)
class Bill:
    """What one job took."""

    tariff: Tariff
    seconds: float
    cause: str | None = None  # None if it succeeded
    usage: Usage = field(default_factory=Usage)
    idle_seconds: float = 0
    queued_seconds: float | None = None
    billed_seconds: float | None = None  # where the platform itself says
    counted_to: float | None = None  # set while it may still run, as it does while it saves

    @property
    def charged_seconds(self) -> float:
        return self.seconds if self.billed_seconds is None else self.billed_seconds

    @property
    def cost(self) -> float | None:
        return self.tariff.cost(self.charged_seconds)

    @property
    def gpu_hours(self) -> float | None:
        return None if self.tariff.gpus is None else self.seconds * self.tariff.gpus / HOUR


@dataclass(frozen=True)
class Budget:
    limit: float
    spent: float  # by the task's earlier jobs
    rate: float

    def runs_out_at(self, progress: Progress) -> float | None:
        if progress.started_at is None or progress.paused_at:
            return None
        return progress.started_at + progress.suspended_seconds + (self.limit - self.spent) / self.rate * HOUR

    def expected_cost(self, progress: Progress, now: float) -> float | None:
        """The task's, if its pace shows clearly that it will pass the limit."""
        estimate, runs_out_at = progress.estimate(), self.runs_out_at(progress)
        if estimate is None or runs_out_at is None or now + BEST_CASE * (estimate - now) <= runs_out_at:
            return None
        return self.limit + (estimate - runs_out_at) * self.rate / HOUR


def parse_prices(target: str, given: Mapping[str, Any], *, by_machine: bool) -> dict[str | None, Price]:
    """Each type of machine's price, and under None that of any other."""

    def number(name: str, value: object) -> float:
        try:
            return parse_number(name, value, maximum=MOST)
        except BadConfig as error:
            raise BadConfig(f"In the price of connection {target!r}, {error}") from None

    def unit(name: str) -> str:
        if name not in UNITS:
            raise BadConfig(f"The price of connection {target!r} has an unknown key {name!r}. {suggest(name, UNITS)}")
        return name

    prices: dict[str | None, Price] = {}
    for written, value in given.items():
        if is_unset(value):
            continue
        key = written.strip()
        if not (by_machine and "." in key):
            prices.setdefault(None, {})[unit(key)] = number(key, value)
        else:
            parts = value if isinstance(value, Mapping) else {"replica_hour": value}
            prices[key.lower()] = {unit(name): number(f"{key}.{name}", part) for name, part in parts.items()}
    return prices


def hourly_rate(prices: Mapping[str | None, Price], footprint: Footprint, gpus: float | None) -> float | None:
    """None unless a price applies to something that the job holds, and all that is priced can be counted."""
    machine = footprint.machine or ""
    price = prices.get(machine) or prices.get(machine.partition(".")[2]) or prices.get(None, {})
    held = {"gpu_hour": gpus, "cpu_hour": footprint.cpus, "replica_hour": footprint.replicas}
    counts = [held[unit] for unit in price]
    if None in counts or not any(counts):
        return None
    return sum(price[unit] * (held[unit] or 0) for unit in price)


def total_cost(bills: Collection[Bill]) -> float | None:
    return _sum([bill.cost for bill in bills])


def total_usage(bills: Collection[Bill]) -> dict[str, Any]:
    """As a task's result has it."""
    usage = combine([(bill.seconds, bill.usage) for bill in bills])
    return {**vars(usage), "gpu_hours": _sum([bill.gpu_hours for bill in bills])}


def _sum(values: list[float | None]) -> float | None:
    return None if None in values or not values else round(sum(filter(None, values)), 6)


def format_cost(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 or not cost else f"{cost:.3g}"
