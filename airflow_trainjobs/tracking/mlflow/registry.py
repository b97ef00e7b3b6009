"""MLflow's model registry: following what serves, and giving the model behind a `models:/` URI."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable
from airflow_trainjobs.core.reports import finite
from airflow_trainjobs.tracking.mlflow.client import MlflowClient, MlflowError, find_server

WAIT_SECONDS = 30
DOWNLOAD_SECONDS = 6 * 3600
_REFUSALS = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
_SERVED_TAG = "trainjobs.served_as"
_URI = re.compile(r"models:/+(?P<name>[^/@]+)(?:/(?P<version>\d+|latest)|@(?P<alias>[^/]+))/?")


class Registered(NamedTuple):
    name: str
    version: str
    run_id: str | None
    metrics: dict[str, float | None]
    uri: str  # where its files are


def follow(origin: dict[str, Any], model_name: str, served_as: str, log: Callable[[str], object]) -> None:
    """Register the version that now serves, unless it is there, and give it the alias.

    `origin` has `conn_id`, and perhaps the `run_id` that made the model, or the `name` and `version` that it came as.
    """

    async def run() -> None:
        server = await asyncio.to_thread(find_server, origin["conn_id"])
        async with server.client(max(WAIT_SECONDS, server.first_wait)) as client:
            is_own = origin.get("name") == model_name
            version = origin["version"] if is_own else await _register(client, model_name, served_as, origin)
            await client.post("registered-models/alias", name=model_name, alias=server.alias, version=version)
            log(f"In MLflow, models:/{model_name}@{server.alias} is now its version {version}.")

    try:
        asyncio.run(run())
    except (MlflowError, TrainJobError, Unavailable) as error:
        log(f"The model serves, and MLflow's registry does not say so: {error}. Clearing the serving task tries again.")


async def _register(client: MlflowClient, name: str, served_as: str, origin: dict[str, Any]) -> str:
    query = f"name = '{name}' and tags.`{_SERVED_TAG}` = '{served_as}'"
    for found in (await client.get("model-versions/search", filter=query)).get("model_versions", []):
        if found.get("run_id", "") == (origin.get("run_id") or ""):  # a new workspace numbers its versions anew
            return found["version"]
    try:
        await client.post("registered-models/create", name=name)
    except MlflowError as error:
        if error.code != "RESOURCE_ALREADY_EXISTS":
            raise
    version = {"name": name, "source": served_as, "tags": [{"key": _SERVED_TAG, "value": served_as}]}
    run = {"run_id": origin["run_id"]} if origin.get("run_id") else {}
    return (await client.post("model-versions/create", **version, **run))["model_version"]["version"]


def look_up(conn_id: str, uri: str) -> Registered:
    if not (parts := _URI.fullmatch(uri)):
        raise BadConfig(f"model is {uri!r:.200}. Give models:/NAME/VERSION or models:/NAME@ALIAS.")
    name = unquote(parts["name"])

    async def read(client: MlflowClient) -> Registered:
        if parts["alias"]:
            found = (await client.get("registered-models/alias", name=name, alias=parts["alias"]))["model_version"]
        elif parts["version"] == "latest":
            latest = (await client.post("registered-models/get-latest-versions", name=name)).get("model_versions")
            if not latest:
                raise BadConfig(f"MLflow's model {name!r} has no version yet. Register one.")
            found = max(latest, key=lambda version: int(version["version"]))
        else:
            found = (await client.get("model-versions/get", name=name, version=parts["version"]))["model_version"]
        place = await client.get("model-versions/get-download-uri", name=name, version=found["version"])
        metrics = {}
        if run_id := found.get("run_id"):
            with contextlib.suppress(MlflowError):  # the run may have been deleted
                data = (await client.get("runs/get", run_id=run_id))["run"]["data"]
                metrics = {metric["key"]: finite(metric["value"]) for metric in data.get("metrics", [])}
        return Registered(name, found["version"], run_id or None, metrics, place["artifact_uri"])

    return _needing(conn_id, uri, WAIT_SECONDS, read)


def is_kept_by_mlflow(uri: str) -> bool:
    return uri.startswith("mlflow-artifacts:")


def download(conn_id: str, uri: str, folder: Path) -> None:
    _needing(conn_id, uri, DOWNLOAD_SECONDS, lambda client: client.download(urlsplit(uri).path.strip("/"), folder))


def _needing(conn_id: str, uri: str, seconds: float, step: Callable[[MlflowClient], Any]) -> Any:
    async def run() -> Any:
        async with server.client(seconds) as client:
            return await step(client)

    try:
        server = find_server(conn_id)
        return asyncio.run(run())
    except (MlflowError, Unavailable) as error:
        is_refusal = isinstance(error, MlflowError) and error.code in _REFUSALS
        cause = Cause.BAD_CONFIG if is_refusal else Cause.TIMEOUT
        raise TrainJobError(f"The model {uri} cannot be had. {error}", cause) from None
