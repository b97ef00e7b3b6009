"""What a job costs an hour on its target, what each of a task's jobs has cost, and what is left of its budget."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from typing import Any

from airflow_trainjobs.core import money, notices, usage
from airflow_trainjobs.core.arguments import Policy
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.spec import JobSpec
from airflow_trainjobs.core.status import JobStatus
from airflow_trainjobs.core.task_state import Failure, TaskState
from airflow_trainjobs.engine.backend import Backend
from airflow_trainjobs.engine.task_context import TaskContext

_EXAMPLE = '{"trainjobs": {"price": {"gpu_hour": 2.5}}}'


def read_prices(backend: Backend) -> dict[str | None, money.Price]:
    given = backend.target.defaults.get("price", {})
    return money.parse_prices(backend.target.name, given, by_machine=backend.has_machine_types)


def tariff_for(backend: Backend, spec: JobSpec) -> money.Tariff:
    """Raises only for a price that is not valid."""
    prices, gpus, rate = read_prices(backend), None, None
    with contextlib.suppress(TrainJobError, ValueError, TypeError):  # a manifest may hold anything
        gpus = backend.count_gpus(spec)
        rate = money.hourly_rate(prices, backend.footprint(spec), gpus) if prices else None
    return money.Tariff(gpus, rate)


def check_limits(backend: Backend, spec: JobSpec, policy: Policy) -> None:
    """Refuse a limit that could never be enforced there."""
    tariff, target = tariff_for(backend, spec), backend.target.name
    if policy.max_cost and not tariff.rate:
        lack = "no price above 0 for what this job holds" if backend.target.defaults.get("price") else "no price"
        raise BadConfig(
            f"max_cost needs a price, and target {target!r} has {lack}. "
            f"Add one to its connection's extra, as in {_EXAMPLE}, or remove max_cost=."
        )
    if policy.idle_timeout and tariff.gpus == 0:
        raise BadConfig("idle_timeout watches a job's GPUs, and this job has none. Set gpus=, or use stall_timeout=.")
    if policy.idle_timeout and (reason := backend.why_not_sampled(spec)):
        raise BadConfig(f"idle_timeout needs samples of the job's GPUs. {reason} Otherwise use stall_timeout=.")


def note_tariff(backend: Backend, state: TaskState) -> None:
    """Once for each job, so that a later change of price does not reach back."""
    if state.tariff is None and not state.sealed:
        with contextlib.suppress(BadConfig):  # a price that was spoilt since must not fail a job that exists
            state.tariff = tariff_for(backend, state.spec)


def _spent_before(state: TaskState) -> float:
    return sum(bill.cost or 0 for job, bill in state.bills.items() if job != state.job.name)


def budget_for(state: TaskState, policy: Policy) -> money.Budget | None:
    if not (policy.max_cost and state.tariff and state.tariff.rate):
        return None
    return money.Budget(policy.max_cost, _spent_before(state), state.tariff.rate)


def refusal(state: TaskState, policy: Policy) -> Failure | None:
    """For a job that has not been asked for, when the ones before it have used the budget up."""
    spent = _spent_before(state)
    if state.requested or not policy.max_cost or spent < policy.max_cost:
        return None
    amounts = f"{money.format_cost(spent)}, and its max_cost is {money.format_cost(policy.max_cost)}"
    return Failure(Cause.OVER_BUDGET, f"No new job was started, since the task has cost {amounts}.")


def open_bill(state: TaskState, progress: Progress, cause: Cause | None) -> None:
    """As the job ends, or is about to be stopped. One that was never seen to run has no bill."""
    status, now = progress.status, time.time()
    if progress.started_at is None or status is None:
        return
    until = progress.paused_at or status.finished_at or now
    seconds = max(0, until - progress.started_at - progress.suspended_seconds)
    idle = min((sample.all_idle or 0 for sample in progress.samples.values() if sample.has_gpus), default=0)
    state.bills[state.job.name] = money.Bill(
        state.tariff or money.Tariff(),
        round(seconds, 3),
        cause and str(cause),
        usage.measure(progress.samples, state.spec.replicas),
        idle_seconds=round(min(idle, seconds), 3),
        queued_seconds=round(max(0, progress.started_at - state.spec.submitted_at), 3),
        counted_to=None if status.state.is_over or progress.paused_at else now,
    )


async def close_bill(backend: Backend, state: TaskState, ending: JobStatus | None) -> None:
    """Once the job has stopped. The time that it took to save is paid for too."""
    if (bill := state.bills.get(state.job.name)) is None:
        return
    seconds, billed = bill.seconds, None
    if bill.counted_to:
        seconds += max(0, ((ending and ending.finished_at) or time.time()) - bill.counted_to)
    if bill.tariff.rate is not None:
        with contextlib.suppress(TrainJobError, Unavailable):  # the time that it ran will do
            billed = await backend.billed_seconds(state.job)
    closed = dataclasses.replace(bill, seconds=round(seconds, 3), billed_seconds=billed, counted_to=None)
    state.bills[state.job.name] = closed


async def finalize(
    task: TaskContext, backend: Backend, state: TaskState, progress: Progress, result: dict[str, Any]
) -> None:
    """For a job that succeeded: its result gets the usage and the cost of all the task's jobs."""
    open_bill(state, progress, None)
    await close_bill(backend, state, progress.status)
    if state.job.name in state.bills:
        bills = state.bills.values()
        result.update(usage=money.total_usage(bills), cost=money.total_cost(bills))
    if result["cost"] is not None:
        over = f", over {len(state.bills)} jobs" if len(state.bills) > 1 else ""
        task.log(f"The task cost {money.format_cost(result['cost'])}{over}.")
    for line in notices.closing_advice(progress, state.spec.replicas, state.spec.memory):
        task.log(line)
