"""How this Airflow is set up, for `trainjobs check`: its executors, live processes, pools and parsed DAGs.

Only the REST API tells these publicly, and the command has no login for it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from airflow.executors.executor_loader import ExecutorLoader
from airflow.jobs.job import Job
from airflow.models import DagModel, Pool
from airflow.models.serialized_dag import SerializedDagModel
from sqlalchemy import select
from sqlalchemy.orm import Session

from airflow_trainjobs.compat.database import command_session

# A parsed DAG keeps no base classes, so our operators and their subclasses are known by their templated fields.
_JOB_FIELDS = {"target", "command", "stall_timeout"}
_JANITOR_FIELDS = {"targets", "dry_run_only"}
_PARAM = re.compile(r"\{\{\s*params\.(\w+)\s*\}\}")
_DAGS_AT_ONCE = 100


@dataclass(frozen=True)
class JobTask:
    """Each argument is as written, or is the default of the param that it names."""

    name: str
    pool: str
    target: Any
    reuse: Any
    gpus: Any = 0


@dataclass(frozen=True)
class Janitor:
    dag_id: str
    is_paused: bool
    is_scheduled: bool
    targets: Any
    dry_run_only: Any


@dataclass(frozen=True)
class AirflowSetup:
    schedulers: list[str]  # the host of each that is alive
    triggerers: list[str]
    pools: dict[str, bool]  # whether each holds a deferred task's slots, or has no limit
    tasks: list[JobTask]
    janitors: list[Janitor]


def remote_executors() -> list[str]:
    """Those that run tasks on other machines than the scheduler's."""
    found = []
    for name in ExecutorLoader.get_executor_names(validate_teams=False):
        # Every provider's is remote, and importing one takes seconds.
        is_providers = name.module_path.startswith("airflow.providers.")
        if is_providers or not ExecutorLoader.import_executor_cls(name)[0].is_local:
            found.append(name.module_path.rpartition(".")[2])
    return found


def load_deployment() -> AirflowSetup:
    with command_session() as session:
        pools = {str(pool.pool): pool.include_deferred or pool.slots < 0 for pool in session.scalars(select(Pool))}
        schedulers, triggerers = _live_hosts(session, "SchedulerJob"), _live_hosts(session, "TriggererJob")
        return AirflowSetup(schedulers, triggerers, pools, *_our_tasks(session))


def _live_hosts(session: Session, kind: str) -> list[str]:
    running = session.scalars(select(Job).where(Job.job_type == kind, Job.state == "running"))
    return sorted(str(job.hostname) for job in running if job.is_alive())


def _our_tasks(session: Session) -> tuple[list[JobTask], list[Janitor]]:
    query = select(DagModel.dag_id, DagModel.is_paused).where(~DagModel.is_stale)
    paused = {dag_id: is_paused for dag_id, is_paused in session.execute(query)}
    dag_ids, tasks, janitors = sorted(paused), [], []
    for start in range(0, len(dag_ids), _DAGS_AT_ONCE):
        batch = dag_ids[start : start + _DAGS_AT_ONCE]
        for row in SerializedDagModel.get_latest_serialized_dags(dag_ids=batch, session=session):
            if not _has_our_tasks(row.data or {}):
                continue
            dag = row.dag
            for task in dag.tasks:
                if _JOB_FIELDS.issubset(task.template_fields):
                    given = _argument(task, "target", "local"), _argument(task, "reuse", False)
                    gpus = 0 if _argument(task, "patch", None) else _argument(task, "gpus", 0)  # it may move the job
                    tasks.append(JobTask(f"{dag.dag_id}.{task.task_id}", task.pool, *given, gpus))
                elif _JANITOR_FIELDS.issubset(task.template_fields):
                    given = _argument(task, "targets", None), _argument(task, "dry_run_only", False)
                    janitors.append(Janitor(dag.dag_id, paused[dag.dag_id], dag.timetable.can_be_scheduled, *given))
    return tasks, janitors


def _has_our_tasks(serialized: dict[str, Any]) -> bool:
    """Told from the JSON, since loading a DAG is slow and may need another team's plugin."""
    for task in serialized["dag"]["tasks"]:
        fields = task["__var"].get("template_fields", ())
        if _JOB_FIELDS.issubset(fields) or _JANITOR_FIELDS.issubset(fields):
            return True
    return False


def _argument(task: Any, name: str, default: Any) -> Any:
    """None for one that differs between a mapped task's instances."""
    if not task.is_mapped:
        value = getattr(task, name, default)
    else:
        expanded = task._get_specified_expand_input().value
        may_vary = not isinstance(expanded, dict) or name in expanded
        value = task.partial_kwargs.get(name, None if may_vary else default)
    if isinstance(value, str) and (named := _PARAM.fullmatch(value.strip())):
        return {**task.dag.params.dump(), **task.params.dump()}.get(named[1], value)
    return value
