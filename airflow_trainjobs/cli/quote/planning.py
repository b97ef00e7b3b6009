"""Which jobs a DAG's runs would submit and which they would reuse, by rendering each task as its run would."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from airflow_trainjobs import settings
from airflow_trainjobs.cli.render.dry_run import expanding, render_task
from airflow_trainjobs.cli.render.results import Results
from airflow_trainjobs.compat import mapping
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.money import Tariff
from airflow_trainjobs.core.spec import Owner
from airflow_trainjobs.engine.billing import tariff_for
from airflow_trainjobs.engine.job_request import draft_for
from airflow_trainjobs.engine.project import Project
from airflow_trainjobs.operators.job import TrainJobOperator
from airflow_trainjobs.targets import build_backend, find_target
from airflow_trainjobs.tracking import reuse
from airflow_trainjobs.tracking.masking import mask_text


@dataclass
class TaskPlan:
    """One task, over all the runs."""

    to_run: list[Tariff | None] = field(default_factory=list)  # None where the job cannot be rendered yet
    reused: int = 0
    repeats: int = 0  # of `to_run`, those that do the same work as an earlier one, and may yet reuse it
    unexpanded: int = 0  # runs in which it is mapped over a result that is not known
    depends_on: set[str] = field(default_factory=set)  # the other tasks whose results are not known


class Planner:
    def __init__(self, dag: Any, run_conf: Mapping[str, Any]) -> None:
        tasks = dag.topological_sort()
        self._tasks = [task for task in tasks if issubclass(mapping.operator_class(task), TrainJobOperator)]
        if not self._tasks:
            raise BadConfig(f"DAG {dag.dag_id!r} has no task that runs a job, so there is nothing to quote.")
        self.plans = {task.task_id: TaskPlan() for task in self._tasks}
        self._conf = run_conf
        self._backend = cache(lambda name: build_backend(find_target(name)))
        self._cache = reuse.ResultCache(settings.records_location())
        self._projects: dict[str, Project] = {}
        self._planned: set[str] = set()

    def add_run(self, dag_run: Any, earlier: Mapping[str, Any]) -> None:
        """`earlier` has what this date's tasks returned before. Those that are no jobs are taken to do so again."""
        known = {task_id: value for task_id, value in earlier.items() if task_id not in self.plans}
        for task in self._tasks:
            try:
                self._add_task(task, dag_run, known)
            except BadConfig as error:
                raise BadConfig(mask_text(f"Task {task.task_id!r} would fail in {dag_run.run_id}: {error}")) from None

    def _add_task(self, task: Any, dag_run: Any, known: dict[str, Any]) -> None:
        plan, results = self.plans[task.task_id], Results(known)
        try:
            with expanding(task):
                count = mapping.count_instances(task, results.require)
        except BadConfig:
            if not results.lacking:
                raise
            plan.unexpanded += 1
            return
        indexes = [-1] if count is None else range(count)
        found = [self._add_job(task, index, dag_run, known) for index in indexes]
        if None not in found:
            known[task.task_id] = found[0] if count is None else found

    def _add_job(self, task: Any, index: int, dag_run: Any, known: Mapping[str, Any]) -> dict[str, Any] | None:
        """Returns the result that it would reuse."""
        plan, results = self.plans[task.task_id], Results(known)
        try:
            rendered, context, _ = render_task(copy.copy(task), self._conf, None, index, results, dag_run)
            arguments, pack = rendered._resolve(context)
            may_reuse = arguments.policy.reuse and not results.placeholders
            if may_reuse or task.task_id not in self._projects:  # only the key of reuse needs this very run's code
                self._projects[task.task_id] = pack(log=lambda _: None)
            owner, archive = Owner("", task.dag_id, task.task_id, dag_run.run_id), self._projects[task.task_id].archive
            backends = [self._backend(name) for name in arguments.targets]
            drafts = [(backend, draft_for(backend, arguments, owner, archive)) for backend in backends]
            tariff = tariff_for(*drafts[0])
        except BadConfig:
            if not results.placeholders:
                raise
            plan.to_run.append(None)  # a stand-in for another task's result did not fit
            plan.depends_on |= set(results.placeholders.values()) - self.plans.keys()
            return None
        keys = []
        if may_reuse:
            for backend, draft in drafts:
                with contextlib.suppress(reuse.Miss):
                    keys.append(reuse.describe_work(backend, draft))
                    if finished := self._cache.find(backend, keys[-1]):
                        plan.reused += 1
                        return finished.result
        plan.to_run.append(tariff)
        plan.repeats += any(repr(key) in self._planned for key in keys)
        self._planned.update(map(repr, keys))
        if arguments.policy.reuse:
            plan.depends_on |= set(results.placeholders.values()) - self.plans.keys()
        return None
