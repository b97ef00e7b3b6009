"""Whether Airflow is set up to wait for jobs and to clean up after them. Import it only after `load_airflow`."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from airflow_trainjobs.cli.check import storage
from airflow_trainjobs.cli.check.result import Level, SetupResult
from airflow_trainjobs.compat.database import check_readable
from airflow_trainjobs.compat.deployment import AirflowSetup, Janitor, load_deployment, remote_executors
from airflow_trainjobs.compat.time_limit import within
from airflow_trainjobs.core.arguments import parse_targets
from airflow_trainjobs.core.errors import BadConfig, TrainJobError, Unavailable
from airflow_trainjobs.core.values import parse_flag, parse_number
from airflow_trainjobs.targets import LOCAL, find_target, open_backend

DATABASE_SECONDS = 10
DEFAULT_POOL = "default_pool"
_NAMES_SHOWN = 3


def check_airflow(target: str) -> list[SetupResult]:
    """It raises nothing, so that no trouble here hides what was found of the target."""
    deployment = None
    try:
        within(DATABASE_SECONDS, check_readable)
        deployment = load_deployment()
        results = [check_triggerer(deployment), check_janitor(deployment, target), *check_pools(deployment)]
        results += check_gpus(deployment, target)
    except Exception as error:
        # Not the error's text, which may quote the database's password.
        why = "gives no answer" if isinstance(error, TimeoutError) else "cannot be read from here"
        if not isinstance(error, BadConfig | TimeoutError):
            why += f" ({type(error).__name__})"
        message = (
            f"Airflow's database {why}, so the triggerer, the janitor and pools were not checked. "
            "Once Airflow runs, repeat this where its triggerer does."
        )
        results = [SetupResult("database", Level.SKIPPED, message)]
    try:
        results += _check_storage(target, deployment)
    except Exception as error:
        message = f"The executor or a storage setting cannot be read ({type(error).__name__}). Try `airflow info`."
        results.append(SetupResult("settings", Level.SKIPPED, message))
    return results


def check_triggerer(deployment: AirflowSetup) -> SetupResult:
    if deployment.triggerers:
        return SetupResult("triggerer", Level.OK, f"Alive on {_some(deployment.triggerers)}.")
    if deployment.schedulers:
        message = "None is alive, so a task that waits for a job will never end. Start `airflow triggerer`."
    else:
        message = "Airflow is not running. `airflow standalone` starts one. `airflow dags test` needs none."
    return SetupResult("triggerer", Level.WARNING, message)


def check_janitor(deployment: AirflowSetup, target: str) -> SetupResult:
    for janitor in deployment.janitors:
        if not _why_idle(janitor, target):
            what = target if _targets(janitor.targets) else "the targets that its templates give"
            return SetupResult("janitor", Level.OK, f"DAG {janitor.dag_id} reaps {what}.")
    reasons = [_why_idle(janitor, target) for janitor in deployment.janitors]
    fix = " ".join(reasons) or "Copy dags/trainjobs_janitor.py to your DAG folder, list your targets, and unpause it."
    return SetupResult("janitor", Level.WARNING, f"Nothing stops a job that Airflow leaves running on {target}. {fix}")


def _why_idle(janitor: Janitor, target: str) -> str:
    """Empty if it reaps that target."""
    fixes, targets = [], _targets(janitor.targets)
    if targets and target not in targets:
        fixes.append(f"add {target!r} to its targets")
    if not janitor.is_scheduled:
        fixes.append("give it a schedule")
    if _is_on(janitor.dry_run_only):
        fixes.append("turn off its dry run")
    if janitor.is_paused:
        fixes.append(f"run `airflow dags unpause {janitor.dag_id}`")
    return f"For DAG {janitor.dag_id}, {', and '.join(fixes)}." if fixes else ""


def check_pools(deployment: AirflowSetup) -> list[SetupResult]:
    """The default pool is passed over, since nobody chose it to limit jobs."""
    results = []
    for pool in sorted({task.pool for task in deployment.tasks} - {DEFAULT_POOL}):
        if deployment.pools.get(pool):
            continue
        users = _some([task.name for task in deployment.tasks if task.pool == pool])
        if pool in deployment.pools:
            trouble = f"ignores deferred tasks, so it does not limit the running jobs of {users}"
        else:
            trouble = f"does not exist, so {users} will never start"
        fix = f"airflow pools set {pool} SLOTS DESCRIPTION --include-deferred"
        results.append(SetupResult("pools", Level.WARNING, f"Pool {pool} {trouble}. Run `{fix}`."))
    return results or [SetupResult("pools", Level.OK, "No job's task names a pool that ignores deferred tasks.")]


def check_gpus(deployment: AirflowSetup, target: str) -> list[SetupResult]:
    async def ask() -> float | None:
        async with open_backend(target) as backend:
            return await backend.most_gpus()

    wanted = {}
    for task in deployment.tasks:
        with contextlib.suppress(BadConfig):  # a template
            if task.gpus and target in _targets(task.target):
                wanted[task.name] = parse_number("gpus", task.gpus)
    most = None
    with contextlib.suppress(TrainJobError, Unavailable):  # the target's own check has said so
        most = asyncio.run(ask()) if wanted else None
    if most is None:
        return []
    greedy = [name for name, gpus in wanted.items() if gpus > most]
    if not greedy:
        return []
    fix = "Lower gpus=, and raise replicas= to use several nodes."
    message = f"A node of {target} has at most {most:g}, too few for {_some(greedy)}. {fix}"
    return [SetupResult("GPUs", Level.WARNING, message)]


def _check_storage(name: str, deployment: AirflowSetup | None) -> list[SetupResult]:
    spread = _why_spread(deployment)
    tasks = deployment.tasks if deployment else []
    results = [storage.check_records(spread, has_database=deployment is not None)]
    if spread:
        results += storage.check_airflows_folders(spread)
    with contextlib.suppress(TrainJobError, Unavailable):  # the target's own check has said so
        target = find_target(name)
        if target.declaration.is_local:
            results += storage.check_local_target(target, spread, "Jobs")
        elif reusing := [task.name for task in tasks if _is_on(task.reuse) and name in _targets(task.target)]:
            results += storage.check_reuse(target, _some(reusing))
    # A task that names no target is easily left behind on a move to a cluster.
    local_tasks = [task.name for task in tasks if LOCAL in _targets(task.target)]
    if spread and local_tasks and name != LOCAL:
        with contextlib.suppress(TrainJobError, Unavailable):
            results += storage.check_local_target(find_target(LOCAL), spread, f"The jobs of {_some(local_tasks)}")
    return results


def _why_spread(deployment: AirflowSetup | None) -> str:
    """The evidence that Airflow runs on several machines. Empty if there is none."""
    if executors := remote_executors():
        return f"Airflow uses {executors[0]}"
    hosts = sorted({*deployment.schedulers, *deployment.triggerers}) if deployment else []
    return f"Airflow runs on {_some(hosts)}" if len(hosts) > 1 else ""


def _targets(argument: Any) -> Sequence[str]:
    """Empty if only a run can tell."""
    if not argument or "{{" in str(argument) or not isinstance(argument, str | list | tuple):
        return []
    try:
        return parse_targets("target", argument)
    except BadConfig:
        return []


def _is_on(argument: Any) -> bool:
    try:
        return bool(argument) and parse_flag("flag", argument)
    except BadConfig:  # a template
        return False


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
