"""`TrainJobSensor`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator
from airflow.sdk.exceptions import AirflowSensorTimeout, AirflowSkipException

from airflow_trainjobs.core.arguments import check_early
from airflow_trainjobs.core.errors import BadConfig, TrainJobError, suggest
from airflow_trainjobs.core.logs import LEAD, parse_selector
from airflow_trainjobs.core.metric_patterns import parse_metric_patterns
from airflow_trainjobs.core.result import check_result
from airflow_trainjobs.core.spec import JobRef
from airflow_trainjobs.core.values import is_unset, parse_seconds, parse_text, read_structure
from airflow_trainjobs.operators.base import SlaCallbacks, WaitsForJob, check_sla_callbacks

if TYPE_CHECKING:
    from airflow.sdk import Context

_UNTIL = ("finished", "running")


class TrainJobSensor(WaitsForJob, BaseSensorOperator):
    """Wait for a job that something else submitted, and return its result. It never stops the job.

    :param job: The job's name, or the result of a task that had `wait=False`, which also supplies the target.
    :param target: The connection id. Default: "local".
    :param namespace: On Kubernetes, where the job is. Default: the target's.
    :param kind: On Kubernetes, what the job is, such as "PyTorchJob".
    :param until: "finished" or "running".
    :param logs: Whose lines reach the task's log: "lead", "all", "ROLE:all", "ROLE:INDEX" or None.
    :param finish_within: The SLA. Missing it stops nothing.
    :param on_sla_miss: Functions or notifiers to call when the SLA is at risk, and when it is missed.
    :param deferrable: False waits on the worker.
    """

    template_fields: Sequence[str] = ("target", "job", "namespace", "kind", "logs", "finish_within")

    def __init__(
        self,
        *,
        job: Any,
        target: str | None = None,
        namespace: str | None = None,
        kind: str | None = None,
        until: str = "finished",
        logs: str | None = LEAD,
        finish_within: timedelta | float | str | None = None,
        on_sla_miss: SlaCallbacks = None,
        deferrable: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if until not in _UNTIL:
            raise BadConfig(f"until={until!r} is not valid. {suggest(until, _UNTIL)}")
        check_sla_callbacks(on_sla_miss, finish_within)
        check_early({"logs": logs, "finish_within": finish_within})
        self.job = job
        self.target = target
        self.namespace = namespace
        self.kind = kind
        self.until = until
        self.logs = logs
        self.finish_within = finish_within
        self.on_sla_miss = on_sla_miss
        self.deferrable = deferrable

    def _read_rendered(self, field: str, text: str, value: Any) -> Any:
        return text

    def _submitted(self) -> Mapping[str, Any]:
        job = read_structure(self.job)
        return check_result(job) if isinstance(job, Mapping) else {"job": job}

    def _job(self) -> JobRef:
        submitted = self._submitted()
        if handle := submitted.get("details", {}).get("handle"):
            return JobRef.from_json(handle)
        if not (name := parse_text(submitted.get("job"))):
            raise BadConfig(f"job={self.job!r} names no job. Give its name, or the submitting task's output.")
        target = parse_text(self.target) or submitted.get("target") or "local"
        return JobRef(target, name, parse_text(self.namespace), parse_text(self.kind))

    def _sla_seconds(self) -> float | None:
        return None if is_unset(self.finish_within) else parse_seconds("finish_within", self.finish_within)

    def _run(self, context: Context, event: dict[str, Any] | None, *, resuming: bool) -> Any:
        from airflow_trainjobs.core.watch import Watch
        from airflow_trainjobs.engine.observer import JobObserver, SensorTimeout
        from airflow_trainjobs.operators.worker import WorkerTask

        task = WorkerTask(self, context)
        limits = [self.timeout, *([self.execution_timeout.total_seconds()] if self.execution_timeout else [])]

        def make_observer() -> JobObserver:
            submitted = self._submitted()
            details = submitted.get("details", {})
            patterns = parse_metric_patterns("metrics", details.get("metric_patterns", {}))
            logs, until_running = parse_selector(self.logs), self.until == "running"
            return JobObserver(
                task,
                Watch(self._job(), task.owner, logs, until_running=until_running, metrics=patterns),
                task.saved_progress(event),
                timeout=min(limits),
                finish_within=self._sla_seconds(),
                output_uri=submitted.get("output_uri"),
                masker=task.masker_for(details.get("sealed_secrets")),
            )

        try:
            return task.run(make_observer, resuming=resuming)
        except (SensorTimeout, TrainJobError) as error:
            if self.soft_fail or self.never_fail:
                raise AirflowSkipException(str(error)) from None
            raise error if isinstance(error, TrainJobError) else AirflowSensorTimeout(str(error)) from None
