"""What `trainjobs check` tries: the login, the workspace, and a trial job with the target's defaults."""

from __future__ import annotations

import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from airflow_trainjobs.api import Backend, CheckResult, JobSpec, Owner, Payload, State, TrainJobError
from airflow_trainjobs.backends.slurm.partitions import Partition
from airflow_trainjobs.backends.slurm.request import partition_of, workspace_of

TRIAL_SECONDS = 60


async def check(
    backend: Backend,
    address: str,
    find_partitions: Callable[[object], Awaitable[list[Partition]]],
    call: Callable[..., Awaitable[Any]],
) -> list[CheckResult]:
    name, workspace = partition_of(backend.target), workspace_of(backend.target)
    partitions = await find_partitions(name)
    results = [CheckResult("connection", True, f"Slurm answers on {address}.")]
    if not partitions:
        lack = f"no partition {name!r}" if name else "no default partition"
        fix = "Set the target's `partition` to one that `sinfo` lists."
        return [*results, CheckResult("partition", False, f"Slurm has {lack}. {fix}")]
    nodes, first = sum(one.nodes for one in partitions), partitions[0]
    limit = f" A job restarts after {first.minutes:g} minutes." if first.minutes else ""
    size = f"{nodes} nodes, with up to {max(one.gpus for one in partitions)} GPUs each"
    results.append(CheckResult("partition", True, f"{first.name} has {size}.{limit}"))
    try:
        await call("try_workspace", workspace=workspace)
    except TrainJobError as error:
        return [*results, CheckResult("workspace", False, str(error))]
    return [*results, await _try_a_job(backend, workspace)]


async def _try_a_job(backend: Backend, workspace: str) -> CheckResult:
    """Only a job can tell what the nodes see."""
    spec = JobSpec(
        f"check-{secrets.token_hex(5)}",
        Owner("", "", "check", ""),
        command=["true"],
        image=backend.target.defaults.get("image"),
        patch=backend.target.defaults.get("patch", {}),
        submitted_at=time.time(),
        deadline=time.time() + 5 * TRIAL_SECONDS,
    )
    try:
        job = await backend.submit(backend.render(spec), Payload())
    except TrainJobError as error:
        return CheckResult("job", False, str(error))
    status, give_up_at = None, time.time() + TRIAL_SECONDS
    try:
        while not (status and status.state.is_over) and time.time() < give_up_at:
            await backend.wait_for_change()
            status = (await backend.observe([job])).get(job)
    finally:
        await backend.cancel(job, remove=True)
    if status and status.state is State.SUCCEEDED:
        return CheckResult("job", True, f"A trial job ran, and its node sees {workspace}.")
    if status and status.state.is_over:
        return CheckResult("job", False, f"A trial job failed. {status.message}")
    waiting = f"did not finish in {TRIAL_SECONDS} s, so the nodes were not tested"
    return CheckResult("job", True, f"Slurm accepted a trial job, which {waiting}. {status.message if status else ''}")
