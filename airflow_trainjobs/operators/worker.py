"""A try on a worker: Airflow's side of the lifecycle, and the loop that defers or waits."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Protocol

from airflow.sdk.log import mask_secret

from airflow_trainjobs import following, targets
from airflow_trainjobs.compat import deferring, task_api, vault
from airflow_trainjobs.compat.instance_id import instance_id
from airflow_trainjobs.compat.lookups import find_variable
from airflow_trainjobs.compat.off_loop import off_loop
from airflow_trainjobs.compat.operators import cancel_airflows_timeout
from airflow_trainjobs.compat.outages import patiently
from airflow_trainjobs.compat.xcoms import fit_for_xcom, publish
from airflow_trainjobs.core.errors import BadConfig, TrainJobError
from airflow_trainjobs.core.keys import STATE_KEY
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.redaction import Masker
from airflow_trainjobs.core.spec import JobRef, JobSpec, Owner
from airflow_trainjobs.core.task_state import Try
from airflow_trainjobs.core.transcript import Transcript
from airflow_trainjobs.core.watch import MISSED, Watch
from airflow_trainjobs.engine.backend import Backend
from airflow_trainjobs.engine.events import Listener, describe_error
from airflow_trainjobs.engine.lifecycle import Outcome
from airflow_trainjobs.engine.task_context import TaskContext
from airflow_trainjobs.exceptions import for_airflow
from airflow_trainjobs.links import JobLink, MlflowLink
from airflow_trainjobs.operators.base import WaitsForJob, as_list
from airflow_trainjobs.operators.state_store import StateStore
from airflow_trainjobs.pruning.notes import leave_note
from airflow_trainjobs.runtime.inside.function_types import TYPED
from airflow_trainjobs.tracking.changes import ChangeFinder
from airflow_trainjobs.tracking.masking import find_secrets, mask_args
from airflow_trainjobs.tracking.mlflow.tracker import MlflowTracker
from airflow_trainjobs.tracking.recorder import ExperimentRecorder
from airflow_trainjobs.tracking.reuser import ResultReuser
from airflow_trainjobs.tracking.stats import StatsReporter
from airflow_trainjobs.tracking.storage import digest_inputs
from airflow_trainjobs.triggers import TrainJobTrigger


class Steps(Protocol):
    progress: Progress

    async def begin(self) -> Outcome: ...

    async def resume(self) -> Outcome: ...

    def delivered(self) -> None: ...


def _without_typed_copies(result: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A decorated function's job adds one for each output that is not plain JSON."""
    outputs = {name: value for name, value in result["outputs"].items() if not name.startswith(TYPED)}
    typed = {name.removeprefix(TYPED): value for name, value in result["outputs"].items() if name not in outputs}
    return {**result, "outputs": outputs}, typed


class WorkerTask(TaskContext):
    def __init__(self, operator: WaitsForJob, context: Any, *, owns_job: bool = False) -> None:
        self.operator = operator
        self._owns_job = owns_job
        self.context = context
        self.store = StateStore(context["task_state_store"])
        self._ti = ti = context["ti"]
        map_index = -1 if ti.map_index is None else ti.map_index
        self.owner = Owner("", ti.dag_id, ti.task_id, ti.run_id, map_index)
        self.attempt = Try(ti.try_number, ti.max_tries, operator.retries or 0)
        self._backends: dict[str, Backend] = {}
        self._watch: Watch | None = None
        self._recorder: ExperimentRecorder | None = None
        self._last_progress: dict[str, Any] = {}
        self._secrets: set[str] = set()
        self._spec_secrets: list[str] = []
        self._mlflow = MlflowTracker(self.store, ti, lambda url: self._push(MlflowLink().xcom_key, url))

    def listeners(self) -> list[Listener]:
        self._recorder = ExperimentRecorder(self.store, self._save_progress)
        return [self._recorder, ResultReuser(self.store), ChangeFinder(), StatsReporter(), self._mlflow]

    def job_owner(self) -> Owner:
        return dataclasses.replace(self.owner, instance=instance_id())

    def mask_args(self, masker: Masker, args: Any) -> Any:
        return super().mask_args(masker, mask_args(args))

    def job_variables(self) -> dict[str, str]:
        usual = {name: value for name, value in os.environ.items() if name.startswith("AIRFLOW_CTX_")}
        return {**usual, "AIRFLOW_CTX_MAP_INDEX": str(self.owner.map_index)}

    def load_state(self) -> dict[str, Any] | None:
        state = self.store.get(STATE_KEY)
        if state and "secrets" in state:
            self._mask_spec_secrets(state["secrets"])
        return state

    def save_state(self, state: dict[str, Any]) -> None:
        self.store.set(STATE_KEY, state)
        leave_note(state, self.log)

    def announce(self, job: JobRef, link: str | None) -> None:
        self._watch = Watch(job, self.owner, owns_job=self._owns_job)
        self._push("job", job.name)
        self._push("target", job.target)
        self._push(JobLink().xcom_key, link or "")

    def _push(self, key: str, value: Any) -> None:
        patiently(off_loop, self._ti.xcom_push, key, value)

    def _save_progress(self, progress: dict[str, Any]) -> None:
        self._last_progress = following.without_airflows_secrets(progress)
        off_loop(task_api.save_progress, self.owner, self._last_progress)

    def _end_try(self, error: TrainJobError | None) -> None:
        if self._recorder is None:
            return
        try:
            target = str(getattr(self.operator, "target", ""))[:200]
            self._recorder.end_try(self.attempt, target, self._last_progress, error)
        except Exception as trouble:
            self.log(f"This try may be missing from the Training Job tab: {describe_error(trouble)}.")

    async def fingerprint_inputs(self, target: str, spec: JobSpec) -> dict[str, str]:
        return await digest_inputs(await self.backend(target), spec)

    def secret(self, key: str) -> str:
        value = patiently(find_variable, key)
        if value is None:
            raise BadConfig(f"secret_env names the Airflow Variable {key!r}, which does not exist. Create it.")
        self._mask(str(value))
        return str(value)

    def secrets_in(self, drafts: list[tuple[str, JobSpec]]) -> list[str]:
        self._mask_spec_secrets(sorted({value for _, draft in drafts for value in find_secrets(draft)}))
        return self._spec_secrets

    def masker_for(self, sealed_secrets: str | None) -> Masker:
        """For a job that another task submitted."""
        if sealed_secrets:
            self._mask_spec_secrets(vault.unseal(sealed_secrets) or [])
        return Masker(found_in_spec=self._spec_secrets)

    def _mask_spec_secrets(self, values: list[str]) -> None:
        self._spec_secrets = values
        for value in values:
            self._mask(value)

    def _mask(self, value: str) -> None:
        if value not in self._secrets:
            self._secrets.add(value)
            mask_secret(value)

    def log(self, line: str) -> None:
        self.operator.log.info("%s", line)

    def call_sla_callbacks(self, status: str, deadline: float, estimate: float | None) -> None:
        due, expected = (at and datetime.fromtimestamp(at, UTC) for at in (deadline, estimate))
        outlook = f"; the job should finish at {expected:%F %T} UTC" if expected else ""
        verdict = "was missed" if status == MISSED else "is at risk"
        self.operator.log.warning("%s", f"The SLA of {due:%F %T} UTC {verdict}{outlook}. The job runs on.")
        for callback in as_list(self.operator.on_sla_miss):
            try:
                callback({**self.context, "trainjob_sla": {"status": status, "deadline": due, "estimate": expected}})
            except (Exception, SystemExit):
                self.operator.log.exception("An on_sla_miss callback raised. The job is not affected.")

    async def backend(self, target: str) -> Backend:
        if target not in self._backends:
            self._backends[target] = await asyncio.to_thread(
                lambda: targets.build_backend(patiently(targets.find_target, target))
            )
        return self._backends[target]

    def saved_progress(self, event: dict[str, Any] | None) -> Progress:
        """The event holds the newest of everything but the curves and the transcript, which are too long to log."""
        if event is None:
            return Progress("")
        progress = Progress.from_json(event)
        saved = (patiently(task_api.load_progress, self.owner) or Progress("")).following(progress.job)
        progress.curves, progress.usage_curves, progress.transcript = saved.curves, saved.usage_curves, saved.transcript
        progress.clock, progress.last_lines = saved.clock, saved.last_lines
        if saved.shown_bytes < progress.shown_bytes:  # the trigger's last save failed
            progress.transcript = dataclasses.replace(progress.transcript or Transcript(), has_gap=True)
        return progress

    def run(self, make_steps: Callable[[], Steps], *, resuming: bool) -> dict[str, Any]:
        """Returns the result, raises the failure, or defers."""
        if self.operator.execution_timeout:
            cancel_airflows_timeout()
        try:
            steps = make_steps()
            outcome = asyncio.run(self._drive(steps, resuming))
        except TrainJobError as error:
            self._push("cause", str(error.cause))
            if error.diagnosis:
                self._push("diagnosis", error.diagnosis)
            self._end_try(error)
            raise for_airflow(error) from None
        if isinstance(outcome, Watch):
            deferring.before_worker_exits(self._stop_job_if_unwanted)
            trigger = TrainJobTrigger(self._sealed(outcome).to_json(), deferring.prepare(self._ti))
            self.operator.defer(trigger=trigger, method_name="execute_complete")
        assert isinstance(outcome, dict)
        if "handle" in outcome["details"] and self._spec_secrets:  # for the sensor that will follow the job
            outcome["details"]["sealed_secrets"] = vault.seal(self._spec_secrets)
        outcome["details"] = {**outcome["details"], **self._mlflow.details()}
        if self.operator.do_xcom_push:
            outcome = fit_for_xcom(outcome, self._ti)
        outcome, typed = _without_typed_copies(outcome)
        if self.operator.do_xcom_push:
            self.operator._publish_outputs(outcome["outputs"], typed, self._push)
            publish(outcome, self._push)
        self._end_try(None)
        steps.delivered()
        return outcome

    def _sealed(self, watch: Watch) -> Watch:
        """With what its follower must mask, and the MLflow run that it feeds."""
        watch = dataclasses.replace(watch, tracked=self._mlflow.run)
        if not self._spec_secrets:
            return watch
        return dataclasses.replace(watch, sealed_secrets=vault.seal(self._spec_secrets))

    def _stop_job_if_unwanted(self) -> None:
        """A task that was marked or cleared since the worker last looked gets no trigger, and so no `on_kill`."""
        if self._watch:
            asyncio.run(self._stop_if_unwanted(self._watch))

    async def _stop_if_unwanted(self, watch: Watch) -> None:
        await following.stop_if_unwanted(dataclasses.replace(watch, tracked=self._mlflow.run), self.log)

    async def _drive(self, steps: Steps, resuming: bool) -> Outcome:
        loop, current = asyncio.get_running_loop(), asyncio.current_task()
        assert current is not None
        self.operator._interrupt = lambda: loop.call_soon_threadsafe(current.cancel)
        try:
            if self.operator._was_killed and not resuming:
                raise asyncio.CancelledError
            outcome = await (steps.resume() if resuming else steps.begin())
            while isinstance(outcome, Watch):
                self._watch = outcome
                if self.operator.deferrable:
                    break
                steps.progress = await following.follow(self._sealed(outcome), self.log, steps.progress)
                outcome = await steps.resume()
            return outcome
        except asyncio.CancelledError:
            current.uncancel()
            if self._watch:
                # Again as the worker exits, for a submit that was still on its way.
                deferring.before_worker_exits(self._stop_job_if_unwanted)
                await self._stop_if_unwanted(self._watch)
            raise RuntimeError("The worker was told to stop. A retry reattaches to the job if it lives.") from None
        finally:
            self.operator._interrupt = None
            with contextlib.suppress(Exception):
                if steps.progress.status or steps.progress.curves:
                    self._save_progress(Masker(self._secrets).stored_progress(steps.progress))
            for backend in self._backends.values():
                await backend.close()
