"""The listener that keeps one MLflow run for a task instance, through its restarts and retries."""

from __future__ import annotations

import asyncio
import dataclasses
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from airflow_trainjobs.core.codec import VERSION, Stored
from airflow_trainjobs.core.errors import Cause, Unavailable
from airflow_trainjobs.core.keys import MLFLOW_KEY
from airflow_trainjobs.core.money import total_cost, total_usage
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.reports import finite, read_number
from airflow_trainjobs.core.task_state import TaskState
from airflow_trainjobs.core.watch import TrackedRun
from airflow_trainjobs.engine.events import Declined, EarlierResult, JobEvent, Listener
from airflow_trainjobs.engine.task_context import TaskContext
from airflow_trainjobs.tracking.masking import describe_masked, mask_text
from airflow_trainjobs.tracking.mlflow import runs, searches
from airflow_trainjobs.tracking.mlflow.client import MlflowClient, MlflowError, Server, find_server
from airflow_trainjobs.tracking.record import shorten

LAST_WAIT_SECONDS = 30


@dataclass
class RunNote(Stored):
    title = "note of an MLflow run"

    conn_id: str
    max_tries: int  # a clear may change the arguments, which a run's params cannot, so it begins another run
    key: str
    search: str | None = None
    run_id: str | None = None
    url: str | None = None
    has_ended: bool = False
    version: int = VERSION


class MlflowTracker(Listener):
    consequence = "MLflow lacks some or all of this run"

    def __init__(self, store: Any, ti: Any, show_link: Callable[[str], None]) -> None:
        self._store, self._ti, self._show_link = store, ti, show_link
        self._note: RunNote | None = None
        self._replaced: RunNote | None = None
        self._reused: Progress | None = None

    @property
    def run(self) -> TrackedRun | None:
        return TrackedRun(self._note.conn_id, self._note.run_id) if self._note and self._note.run_id else None

    async def find_result(self, task: TaskContext, state: TaskState) -> None:
        """A connection that is missing or malformed is the DAG's fault, and is refused before anything is submitted."""
        if conn_id := await _connection_of(task, state):
            try:
                await asyncio.to_thread(find_server, conn_id)
            except Unavailable as error:
                task.log(f"The connection to MLflow cannot be checked: {error}")

    async def on_reused(self, task: TaskContext, state: TaskState, earlier: EarlierResult) -> None:
        self._reused = Progress.from_json(earlier.progress)

    async def on_job(self, event: JobEvent) -> None:
        await self._load(event)

    async def job_variables(self, event: JobEvent) -> dict[str, str]:
        if not (note := await self._load(event)):
            return {}
        server = await asyncio.to_thread(find_server, note.conn_id)
        try:
            async with server.client(server.first_wait) as client:
                run_id = await self._open(client, event, note)
                await runs.set_status(client, run_id, "RUNNING")
                await self._describe(client, event, run_id)
        except MlflowError as error:
            event.task.log(f"{error}. The job starts all the same, and what MLflow misses is sent when the task ends.")
        return {"MLFLOW_RUN_ID": note.run_id, "MLFLOW_TRACKING_URI": server.job_url} if note.run_id else {}

    async def on_end(self, event: JobEvent) -> None:
        if not (note := await self._load(event)):
            return
        state, result = event.state, event.state.result
        progress = dataclasses.replace(self._reused or event.progress)
        if result:
            progress.metrics = {name: finite(read_number(value)) for name, value in result["metrics"].items()}
        bills = list(state.bills.values())
        figures = {f"usage.{name}": value for name, value in {**total_usage(bills), "cost": total_cost(bills)}.items()}
        try:
            server = await asyncio.to_thread(find_server, note.conn_id)
            async with server.client(max(LAST_WAIT_SECONDS, server.first_wait)) as client:
                run_id = await self._open(client, event, note)
                await runs.set_status(client, run_id, _status(state))
                await self._describe(client, event, run_id)
                await runs.send_curves(client, run_id, progress)
                await runs.send_figures(client, run_id, figures, event.task.attempt.number)
        except MlflowError as error:
            raise Declined(f"{error}, so its status and its last points were not sent") from None
        note.has_ended = True
        self._store.set(MLFLOW_KEY, note.to_json())

    def details(self) -> dict[str, Any]:
        """For the task's result."""
        return {"mlflow": {**dataclasses.asdict(self.run), "url": self._note.url}} if self.run and self._note else {}

    async def _load(self, event: JobEvent) -> RunNote | None:
        if self._note is None and (conn_id := await _connection_of(event.task, event.state)):
            stored, trial = self._store.get(MLFLOW_KEY), event.state.policy and event.state.policy.trial
            fresh = RunNote(conn_id, event.task.attempt.max_tries, uuid.uuid4().hex, trial.search if trial else None)
            note = RunNote.from_json(stored) if stored else None
            if note is None or (note.max_tries, note.conn_id) != (fresh.max_tries, conn_id):
                note, self._replaced = fresh, note
                self._store.set(MLFLOW_KEY, note.to_json())
            self._note = note
            if note.url:
                self._show_link(note.url)  # each try starts with no XComs
        return self._note

    async def _open(self, client: MlflowClient, event: JobEvent, note: RunNote) -> str:
        if note.run_id:
            return note.run_id
        owner, server = event.task.owner, client.server
        experiment = await runs.experiment_id(client, server.experiment or owner.dag_id)
        tags = searches.task_tags(self._ti)
        if note.search:
            tags["mlflow.parentRunId"] = await searches.parent_run(client, experiment, self._ti, note.search)
        name = owner.task_id + (f"[{owner.map_index}]" if owner.map_index >= 0 else "")
        note.run_id = run_id = await runs.find_or_create(client, experiment, note.key, f"{name} {owner.run_id}", tags)
        note.url = f"{server.ui_url}/#/experiments/{experiment}/runs/{run_id}"
        self._store.set(MLFLOW_KEY, note.to_json())
        self._show_link(note.url)
        event.task.log(f"Its MLflow run is at {note.url}")
        await self._end_replaced(server)
        return run_id

    async def _end_replaced(self, server: Server) -> None:
        """A clear that no triggerer heard of leaves the earlier run open."""
        earlier = self._replaced
        if earlier and earlier.run_id and not earlier.has_ended and earlier.conn_id == server.conn_id:
            async with server.client(server.first_wait) as client:
                await runs.set_status(client, earlier.run_id, "KILLED")

    async def _describe(self, client: MlflowClient, event: JobEvent, run_id: str) -> None:
        state = event.state
        arguments, _ = describe_masked(dataclasses.replace(state.spec, patch=state.own_patch))
        made = state.result or {"job": state.job.name, "target": state.job.target, "output_uri": state.spec.output_uri}
        tags = {f"trainjobs.{key}": made[key] and mask_text(made[key]) for key in ("job", "target", "output_uri")}
        tags["trainjobs.cause"] = str(state.failure.cause) if state.failure and not state.result else ""
        await runs.describe(client, run_id, shorten(arguments), {**tags, "mlflow.source.git.commit": state.spec.commit})


async def _connection_of(task: TaskContext, state: TaskState) -> str | None:
    """Nobody sees the end of a job that is not waited for, so it gets no run."""
    if state.policy is None or not state.policy.wait:
        return None
    return state.policy.tracking or (await task.backend(state.job.target)).target.defaults.get("tracking")


def _status(state: TaskState) -> str:
    if state.result is not None:
        return "FINISHED"
    return "KILLED" if state.failure and state.failure.cause in (Cause.PRUNED, Cause.CANCELLED) else "FAILED"
