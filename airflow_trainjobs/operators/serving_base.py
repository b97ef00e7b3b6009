"""What the tasks that serve a model and a page share: parsing, the roll-out, and deferring."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import XComArg

from airflow_trainjobs.compat.operators import fresh_only
from airflow_trainjobs.compat.templates import TextKeepingOperator
from airflow_trainjobs.core import serving_arguments
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable
from airflow_trainjobs.core.keys import DEPLOYMENT_KEY
from airflow_trainjobs.core.notes import DeploymentNote
from airflow_trainjobs.core.serving_arguments import CandidateModel
from airflow_trainjobs.core.values import is_unset, parse_flag, parse_text
from airflow_trainjobs.exceptions import for_airflow

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_trainjobs.engine.serving.rollout import Rollout, Waited

# Deferring costs a few seconds, and a server that is already up answers sooner than this.
WORKER_SECONDS = 15


def _is_literal(value: object) -> bool:
    """Whether it can be checked when the DAG is parsed."""
    if isinstance(value, Mapping):
        return all(map(_is_literal, value.values()))
    if isinstance(value, list):
        return all(map(_is_literal, value))
    if isinstance(value, str):
        return "{{" not in value and "{%" not in value
    return value is None or isinstance(value, int | float)


class TakesResults(TextKeepingOperator):
    """Its `model` and `metrics` may be other tasks' results. One left over from before a clear counts as none."""

    model: Any
    metrics: Any
    _wants_metrics = False

    def _read_rendered(self, field: str, text: str, value: Any) -> Any:
        return value if field in ("patch", "model", "metrics") else text

    def render_template(self, content: Any, *args: Any, **kwargs: Any) -> Any:
        if content is self.metrics and isinstance(content, XComArg):
            self._wants_metrics = True
        is_result = content is self.model or content is self.metrics
        return super().render_template(fresh_only(content) if is_result else content, *args, **kwargs)

    def read_candidate(self) -> CandidateModel:
        if self._wants_metrics and is_unset(self.metrics):
            raise BadConfig("metrics is empty. Give the result of a task that has succeeded, such as evaluate.output.")
        return serving_arguments.with_metrics(serving_arguments.parse_model(self.model), self.metrics)


class ServingOperator(TextKeepingOperator):
    ui_color = "#d9f2e6"
    template_fields_renderers: ClassVar[dict[str, str]] = {"patch": "json"}
    _parsers: ClassVar[dict[str, Callable[[Any], Any]]]
    _deploys: ClassVar[str]
    _facts: Mapping[str, Any] = {}  # what is known so far of the model

    target: Any
    model_name: Any
    model_version: Any
    image: Any
    patch: Any
    deferrable: Any
    _data_read: Sequence[str] = ()
    _data_written: Sequence[str] = ()

    def get_openlineage_facets_on_complete(self, _task_instance: Any) -> Any:
        from airflow_trainjobs.tracking.lineage import lineage

        return lineage(self._data_read, self._data_written)

    def _read_rendered(self, field: str, text: str, value: Any) -> Any:
        return value if field == "patch" else text

    def _keeps_final_newline(self, field: str) -> bool:
        return field == "patch"

    def execute(self, context: Context, event: dict[str, Any] | None = None) -> dict[str, Any]:
        from airflow_trainjobs.engine.serving.backend import Phase, Readiness
        from airflow_trainjobs.engine.serving.rollout import Waited
        from airflow_trainjobs.engine.serving.watch import ServerWatch

        try:
            waited = None
            if event:
                readiness = Readiness(
                    Phase(event["phase"]), event["message"], event["url"], event.get("is_unknown", False)
                )
                waited = Waited(ServerWatch.from_json(event["watch"]), readiness)
            return self._serve(context, self._parse(), waited)
        except TrainJobError as error:
            context["ti"].xcom_push("cause", str(error.cause))
            self._note(context, outcome="failed", reason=str(error))
            raise for_airflow(error) from None

    def _serve(self, context: Context, given: dict[str, Any], waited: Waited | None) -> dict[str, Any]:
        raise NotImplementedError

    def _note(self, context: Context, reason: str = "", **facts: Any) -> None:
        """For the Training Job tab."""
        from airflow_trainjobs.compat.task_api import save_note
        from airflow_trainjobs.hooks.caller import owner_of
        from airflow_trainjobs.tracking.masking import mask_text

        with contextlib.suppress(Exception):  # what was deployed matters more
            target, model_name = (mask_text(str(text)).strip() for text in (self.target, self.model_name))
            note = DeploymentNote(self._deploys, target, model_name, reason=mask_text(reason), **self._facts, **facts)
            save_note(owner_of(context["ti"]), DEPLOYMENT_KEY, note.to_json())

    def _parse(self) -> dict[str, Any]:
        return {key: parse(getattr(self, key)) for key, parse in self._parsers.items()}

    def _check_literals(self) -> None:
        serving_arguments.check_depth("patch", self.patch)
        for key, parse in self._parsers.items():
            if _is_literal(getattr(self, key)):
                parse(getattr(self, key))

    def _roll_out(
        self, context: Context, given: dict[str, Any], waited: Waited | None, step: Callable[[Rollout], Awaitable[Any]]
    ) -> Any:
        from airflow_trainjobs.engine.serving.rollout import Rollout, retry_outages
        from airflow_trainjobs.engine.serving.watch import ServerWatch
        from airflow_trainjobs.targets import open_serving

        target = given["target"]

        async def run() -> Any:
            async with contextlib.AsyncExitStack() as stack:
                host = await retry_outages(
                    lambda: stack.enter_async_context(open_serving(target)), target, self.log.info, 1
                )
                patience = WORKER_SECONDS if given["deferrable"] else float("inf")
                return await step(Rollout(host, self.log.info, time.time() + patience))

        try:
            result = asyncio.run(run())
        except Unavailable as error:
            raise _interrupted(target, error) from None
        except TrainJobError as error:
            # These settings have been accepted once, or there would be no resuming and no retry.
            if error.cause.is_final and (waited or self._is_retry(context["ti"])):
                raise _interrupted(target, error) from None
            raise
        if isinstance(result, ServerWatch):
            from airflow_trainjobs.compat import deferring
            from airflow_trainjobs.triggers import ServingTrigger

            trigger = ServingTrigger(target, result.to_json(), deferring.prepare(context["ti"]))
            self.defer(trigger=trigger, method_name="execute", timeout=self.execution_timeout)
        return result

    def _is_retry(self, ti: Any) -> bool:
        return ti.try_number > ti.max_tries - (self.retries or 0) + 1


def _interrupted(target: str, error: Exception) -> TrainJobError:
    message = f"Gave up waiting for target {target!r}: {error}\n  A retry or a clear carries on from here."
    return TrainJobError(message, Cause.TIMEOUT)


def parse_target(value: object) -> str:
    if isinstance(value, list | tuple) or not (target := parse_text(value)):
        raise BadConfig("A server or page has one target. Give a connection id, such as train.output['target'].")
    return target


SHARED_PARSERS: dict[str, Callable[[Any], Any]] = {
    "target": parse_target,
    "model_name": serving_arguments.parse_model_name,
    "model_version": serving_arguments.parse_version,
    "image": parse_text,
    "patch": serving_arguments.parse_patch,
    "deferrable": lambda value: parse_flag("deferrable", value),
}
