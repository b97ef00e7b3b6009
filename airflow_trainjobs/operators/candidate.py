"""From a serving task's `model` to files that its target can publish, wherever the URI says that they are."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_trainjobs.compat.outages import patiently
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable
from airflow_trainjobs.core.serving_arguments import CandidateModel
from airflow_trainjobs.core.uris import as_path, is_remote
from airflow_trainjobs.targets import find_target, open_backend

_REGISTRY = "models:/"


def tracking_of(model: CandidateModel, target: str, tracking: str | None) -> str | None:
    """The task's own connection, or that of the model's job, or the target's."""
    with contextlib.suppress(TrainJobError, Unavailable):  # the roll-out says what is wrong with the target
        return tracking or model.mlflow.get("conn_id") or find_target(target).defaults.get("tracking")
    return None


def is_in_registry(model: CandidateModel) -> bool:
    return model.uri.startswith(_REGISTRY)


def looked_up(model: CandidateModel, conn_id: str | None) -> tuple[CandidateModel, str]:
    """With what MLflow knows of it, and where its files are."""
    if not is_in_registry(model):
        is_tracked_there = model.mlflow.get("conn_id") == conn_id
        return model._replace(mlflow=model.mlflow if is_tracked_there else {}), model.uri
    if not conn_id:
        raise BadConfig(f"model is {model.uri}, and no MLflow is named. Give tracking= the id of an mlflow connection.")
    from airflow_trainjobs.tracking.mlflow import registry

    found = registry.look_up(conn_id, model.uri)
    origin = {"run_id": found.run_id, "name": found.name, "version": found.version}
    pinned = f"{_REGISTRY}{found.name}/{found.version}"
    return CandidateModel(pinned, found.metrics | model.metrics, scored=model.scored, mlflow=origin), found.uri


@contextlib.contextmanager
def fetched(source: str, conn_id: str | None, trained_on: str | None) -> Iterator[dict[str, Any]]:
    """More for the publish request. What only Airflow can reach, in MLflow or on a cluster, passes through here."""
    from airflow_trainjobs.tracking.mlflow import registry

    with tempfile.TemporaryDirectory(prefix="trainjobs-model-") as folder:
        if conn_id and registry.is_kept_by_mlflow(source):
            registry.download(conn_id, source, Path(folder))
        elif trained_on and not is_remote(source) and _downloads(trained_on):
            asyncio.run(_download(trained_on, as_path(source), Path(folder)))
        else:
            yield {}
            return
        yield {"files_here": folder}


def _downloads(target: str) -> bool:
    with contextlib.suppress(BadConfig):  # a result may outlive its target's connection
        return patiently(find_target, target).declaration.downloads
    return False


async def _download(target: str, path: str, folder: Path) -> None:
    try:
        async with open_backend(target) as backend:
            await backend.download(path, folder)
    except Unavailable as error:
        raise TrainJobError(f"The model could not be fetched from target {target!r}: {error}", Cause.LOST) from None
