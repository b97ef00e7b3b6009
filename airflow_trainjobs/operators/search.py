"""`search`: a plan, a mapped task of trials whose values Optuna chooses, and the best of them."""

from __future__ import annotations

import contextlib
import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from airflow.sdk import TaskGroup, XComArg
from airflow.sdk.exceptions import AirflowSkipException

from airflow_trainjobs.compat.templates import TextKeepingOperator
from airflow_trainjobs.core.arguments import Arguments, is_known, parse_targets
from airflow_trainjobs.core.codec import decode
from airflow_trainjobs.core.command import build_command
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError
from airflow_trainjobs.core.keys import TRIAL_KEY
from airflow_trainjobs.core.reports import finite, read_number
from airflow_trainjobs.core.search import MAX_TRIALS, Trial, TrialReport, check_metric_is_reported, parse_space
from airflow_trainjobs.core.values import is_list, is_unset, parse_count, parse_flag, parse_text, read_structure
from airflow_trainjobs.exceptions import for_airflow
from airflow_trainjobs.operators.best import PickBestOperator
from airflow_trainjobs.operators.job import TrainJobOperator
from airflow_trainjobs.tracking.best import parse_direction

if TYPE_CHECKING:
    from airflow.sdk import Context

_REPORTED_POINTS = 50


def search(
    *,
    task_id: str,
    space: Any,
    trials: int | str,
    metric: str,
    better: str,
    parallel: int = 4,
    prune: bool | str = True,
    seed: int | str | None = None,
    **job: Any,
) -> XComArg:
    """Add a group of tasks that searches for the best arguments, and return the best trial's result.

    :param task_id: The group's id. Its tasks are `plan`, `trial` and `best`.
    :param space: An argument's name -> a list of choices, or a dict of `low`, `high` and perhaps `log` or `step`.
    :param trials: How many to run.
    :param metric: The metric to optimise, which the program reports.
    :param better: "higher" or "lower".
    :param parallel: How many trials run at once. It alone is not templated.
    :param prune: Whether to stop the trials whose curves fall behind.
    :param seed: For the choice of values.
    :param job: For each trial's `TrainJobOperator`. The trial's values are added to its `args`.
    """
    if job.get("manifest") is not None or job.get("wait") is False:
        raise BadConfig("A search adds values to args= and waits for each job, so it takes no manifest or wait=False.")
    if isinstance(parallel, str) and "{" in parallel:
        raise BadConfig("parallel cannot be a template, since Airflow's scheduler reads it. Give a number.")
    dag = {"dag": job.pop("dag")} if "dag" in job else {}
    limit = {"max_active_tis_per_dagrun": parse_count("parallel", parallel, 1)}
    settings = {"space": space, "trials": trials, "metric": metric, "better": better, "prune": prune, "seed": seed}
    place = {name: job[name] for name in ("target", "tracking") if name in job}
    group = TaskGroup(task_id, **dag, **({"parent_group": job.pop("task_group")} if "task_group" in job else {}))
    inside: dict[str, Any] = {**dag, "task_group": group}
    inside |= {name: job.pop(name) for name in ("queue", "executor") if name in job}
    start = {"trigger_rule": job.pop("trigger_rule")} if "trigger_rule" in job else {}
    plan = PlanOperator(task_id="plan", **settings, **place, **start, **inside)
    trial = TrialOperator.partial(task_id="trial", **limit, **job, **inside).expand(plan=plan.output)
    return BestTrialOperator(task_id="best", trials=trial.output, metric=metric, better=better, **inside).output


def _parse_metric(value: object) -> str:
    if not (metric := parse_text(value)):
        raise BadConfig("metric is empty. Give the name of one that the program reports, such as 'loss'.")
    return metric


_SETTINGS: dict[str, Any] = {
    "space": parse_space,
    "trials": lambda value: parse_count("trials", value, 1, MAX_TRIALS),
    "metric": _parse_metric,
    "better": parse_direction,
    "prune": lambda value: parse_flag("prune", value),
    "seed": lambda value: None if is_unset(value) else parse_count("seed", value),
}


class PlanOperator(TextKeepingOperator):
    """Each time that it runs, a new search begins."""

    template_fields: Sequence[str] = (*_SETTINGS, "target", "tracking")
    ui_color = "#f7efd8"

    def __init__(
        self,
        *,
        space: Any,
        trials: Any,
        metric: Any,
        better: Any,
        prune: Any,
        seed: Any,
        target: Any = "local",
        tracking: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.space = space
        self.trials = trials
        self.metric = metric
        self.better = better
        self.prune = prune
        self.seed = seed
        self.target = target
        self.tracking = tracking
        for name, parse in _SETTINGS.items():
            if is_known(getattr(self, name)):
                parse(getattr(self, name))

    def _read_rendered(self, field: str, text: str, value: Any) -> Any:
        return value if field == "space" else text

    def execute(self, context: Context) -> list[dict[str, Any]]:
        from airflow_trainjobs.operators.state_store import StateStore
        from airflow_trainjobs.tracking.mlflow import searches

        try:
            plan = {name: parse(getattr(self, name)) for name, parse in _SETTINGS.items()}
            import_module("airflow_trainjobs.tracking.study")  # so that a missing Optuna fails one task, not them all
            plan["search"] = uuid.uuid4().hex
            target = parse_targets("target", self.target)[0]
            store = StateStore(context["task_state_store"])
            searches.begin(context["ti"], store, plan["search"], target, self.tracking, self.log.warning)
        except TrainJobError as error:
            raise for_airflow(error) from None
        return [{**plan, "number": number} for number in range(plan.pop("trials"))]


class TrialOperator(TrainJobOperator):
    """A job whose values are chosen when it first runs, and then kept."""

    _report: TrialReport | None = None  # a dry run has none

    def __init__(self, *, plan: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan = plan

    @property
    def _trial(self) -> Trial:
        return decode(Trial, self.plan, "plan of a search")

    def _translate_for(self, context: Mapping[str, Any]) -> dict[str, Any]:
        values, args = self._report.values if self._report else {}, read_structure(self.args)
        if is_list(args):
            arg_style = (parse_text(self._given()["arg_style"]) or "").lower()
            return {"args": [*args, *build_command(None, values, arg_style)]}
        if isinstance(args, Mapping) or is_unset(args):
            return {"args": {**(args or {}), **values}}
        return {}  # parsing says what is wrong with it

    def _resolve(self, context: Context) -> tuple[Arguments, Any]:
        arguments, pack = super()._resolve(context)
        return dataclasses.replace(arguments, policy=dataclasses.replace(arguments.policy, trial=self._trial)), pack

    def _run(self, context: Context, event: dict[str, Any] | None, *, resuming: bool) -> Any:
        try:
            self._report = self._begin(context, resuming=resuming)
        except TrainJobError as error:
            context["ti"].xcom_push("cause", str(error.cause))
            raise for_airflow(error) from None
        try:
            result = super()._run(context, event, resuming=resuming)
        except TrainJobError as error:
            self._conclude(context, "pruned" if error.cause == Cause.PRUNED else "failed", {})
            if error.cause == Cause.PRUNED:
                self.log.info("%s", error)  # Airflow leaves a skip's reason out of the log's text
                raise AirflowSkipException(str(error)) from None
            raise
        self._conclude(context, "succeeded", result["metrics"])
        return result

    def _begin(self, context: Context, *, resuming: bool) -> TrialReport:
        from airflow_trainjobs.compat.outages import patiently
        from airflow_trainjobs.operators.state_store import StateStore
        from airflow_trainjobs.tracking.trials import read_reports

        trial, store, ti = self._trial, StateStore(context["task_state_store"]), context["ti"]
        stored = store.get(TRIAL_KEY)
        if stored and (resuming or stored["search"] == trial.search):
            report = TrialReport.from_json(stored)
        else:
            from airflow_trainjobs.tracking.study import choose_values

            others = patiently(read_reports, ti, trial.search)
            check_metric_is_reported(trial.metric, others)
            values = choose_values(trial, self.plan["space"], self.plan["seed"], others)
            report = TrialReport(trial.search, trial.number, values)
            store.set(TRIAL_KEY, report.to_json())
        if not resuming:
            self.log.info("Trial %s has the values %s.", trial.number, report.values)
            patiently(ti.xcom_push, TRIAL_KEY, report.to_json())
        return report

    def _conclude(self, context: Context, state: str, metrics: dict[str, Any]) -> None:
        """The search can do without this trial's word, so no trouble here changes its outcome."""
        from airflow_trainjobs.compat import task_api
        from airflow_trainjobs.compat.outages import patiently

        assert self._report
        report, metric, ti = dataclasses.replace(self._report, state=state), self._trial.metric, context["ti"]
        with contextlib.suppress(Exception):
            progress = patiently(task_api.load_progress, ti)
            points = progress.curves[metric].points if progress and metric in progress.curves else []
            stride = 1 + len(points) // _REPORTED_POINTS
            report.curve = points[::-stride][::-1]  # thinned from the end, so that the last point stays
            report.score = finite(read_number(metrics.get(metric)))
            names = {*metrics, *(progress.metrics if progress else ())}
            report.reported = sorted(names, key=lambda name: name != metric)[:20]  # the search's own metric first
            patiently(ti.xcom_push, TRIAL_KEY, report.to_json())


class BestTrialOperator(PickBestOperator):
    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_trainjobs.tracking.mlflow import searches

        ti, best = context["ti"], None
        plan = f"{ti.task_id.rpartition('.')[0]}.plan"
        if ti.get_ti_count(ti.dag_id, task_ids=[plan], run_ids=[ti.run_id], states=["skipped"]):
            raise AirflowSkipException("The search was skipped.")
        try:
            best = super().execute(context)
            return best
        finally:
            searches.end(ti, best, self.log.warning)
