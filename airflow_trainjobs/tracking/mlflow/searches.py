"""The MLflow run that a search's trials are the children of. It is known by the search's id."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from airflow_trainjobs.core.errors import TrainJobError, Unavailable
from airflow_trainjobs.core.keys import MLFLOW_KEY
from airflow_trainjobs.core.values import parse_text
from airflow_trainjobs.targets import find_target
from airflow_trainjobs.tracking.mlflow import runs
from airflow_trainjobs.tracking.mlflow.client import MlflowClient, MlflowError, Server, find_server

Log = Callable[[str], object]


def task_tags(ti: Any) -> dict[str, Any]:
    """The way back to Airflow. MLflow shows a run's note at the top of its page."""
    names = {f"airflow.{name}": getattr(ti, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
    url = str(ti.log_url).partition("?")[0]
    return {**names, "airflow.url": url, "mlflow.note.content": f"[This task in Airflow]({url})"}


def _group(ti: Any) -> str:
    return ti.task_id.rpartition(".")[0]


async def parent_run(client: MlflowClient, experiment: str, ti: Any, search: str) -> str:
    return await runs.find_or_create(client, experiment, search, f"{_group(ti)} {ti.run_id}", task_tags(ti))


def begin(ti: Any, store: Any, search: str, target: str, tracking: object, log: Log) -> None:
    """Before the trials, which would race to make it."""
    try:
        conn_id = parse_text(tracking) or find_target(target).defaults.get("tracking")
        server = find_server(conn_id) if conn_id else None
    except Unavailable as error:
        log(f"The search's MLflow run is left to its first trial: {error}")
        return
    if server:
        earlier, note = store.get(MLFLOW_KEY), {"version": 1, "conn_id": conn_id, "search": search}
        store.set(MLFLOW_KEY, note)
        ti.xcom_push(MLFLOW_KEY, note)
        if earlier and earlier["conn_id"] == conn_id:
            _with_parent(server, server.first_wait, ti, earlier["search"], _end_if_open, log)
        _with_parent(server, server.first_wait, ti, search, lambda *_: asyncio.sleep(0), log)


async def _end_if_open(client: MlflowClient, run_id: str) -> None:
    """A search that was cleared halfway never came to its last task."""
    if (await client.get("runs/get", run_id=run_id))["run"]["info"]["status"] == "RUNNING":
        await runs.set_status(client, run_id, "KILLED")


def end(ti: Any, best: dict[str, Any] | None, log: Log) -> None:
    async def conclude(client: MlflowClient, run_id: str) -> None:
        await runs.set_status(client, run_id, "FINISHED" if best else "FAILED")
        if best:
            arguments = best.get("arguments")
            tags = {"trainjobs.job": best["job"], "trainjobs.output_uri": best["output_uri"]}
            await runs.describe(client, run_id, arguments if isinstance(arguments, dict) else {}, tags)
            await runs.send_figures(client, run_id, best["metrics"])

    try:
        if note := ti.xcom_pull(f"{_group(ti)}.plan", key=MLFLOW_KEY):
            server = find_server(note["conn_id"])
            _with_parent(server, max(30, server.first_wait), ti, note["search"], conclude, log)
    except (TrainJobError, Unavailable) as error:
        log(f"The search's MLflow run was not ended: {error}")


def _with_parent(
    server: Server, seconds: float, ti: Any, search: str, step: Callable[[MlflowClient, str], Awaitable[None]], log: Log
) -> None:
    async def run() -> None:
        async with server.client(seconds) as client:
            experiment = await runs.experiment_id(client, server.experiment or ti.dag_id)
            await step(client, await parent_run(client, experiment, ti, search))

    try:
        asyncio.run(run())
    except MlflowError as error:
        log(f"The search's MLflow run is not up to date: {error}.")
