"""Making, filling and ending one MLflow run. Each step can be repeated, and keeps nothing but what MLflow has."""

from __future__ import annotations

import contextlib
import json
import math
import re
import time
from collections.abc import Collection, Mapping
from typing import Any

from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.tracking.mlflow.client import MlflowClient, MlflowError

KEY_TAG = "trainjobs.key"
_OUR_METRICS_TAG = "trainjobs.metrics"
_BATCH = {"metrics": 900, "params": 100, "tags": 100}


def _now() -> int:
    return round(1000 * time.time())


def _pairs(values: Mapping[str, Any]) -> list[dict[str, str]]:
    return [{"key": legal(key), "value": str(value)[:5000]} for key, value in values.items() if value is not None]


def legal(name: str) -> str:
    """MLflow refuses a whole batch for one name that holds other characters, or that reads as an odd path."""
    parts = re.sub(r"[^\w .:/-]", "_", name)[:250].split("/")
    return "/".join(re.sub(r"^\.\.?|^$", "_", part) for part in parts)


async def experiment_id(client: MlflowClient, name: str) -> str:
    with contextlib.suppress(MlflowError):
        return (await client.get("experiments/get-by-name", experiment_name=name))["experiment"]["experiment_id"]
    try:
        return (await client.post("experiments/create", name=name))["experiment_id"]
    except MlflowError as error:
        if error.code != "RESOURCE_ALREADY_EXISTS":
            raise
    return (await client.get("experiments/get-by-name", experiment_name=name))["experiment"]["experiment_id"]


async def find_or_create(client: MlflowClient, experiment: str, key: str, name: str, tags: Mapping[str, Any]) -> str:
    """`key` is how a run is found whose making we never heard of."""
    query = {"filter": f"tags.`{KEY_TAG}` = '{key}'", "order_by": ["attributes.start_time ASC"], "max_results": 1}
    if found := (await client.post("runs/search", experiment_ids=[experiment], **query)).get("runs"):
        return found[0]["info"]["run_id"]
    new = {"experiment_id": experiment, "run_name": name, "start_time": _now(), "tags": _pairs({**tags, KEY_TAG: key})}
    return (await client.post("runs/create", **new))["run"]["info"]["run_id"]


async def describe(client: MlflowClient, run_id: str, arguments: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
    """Arguments get a prefix, since a script that logs a param of the same name in other words would be refused."""
    await _log(client, run_id, "tags", _pairs(tags))
    params = _pairs({f"args.{name}": value for name, value in arguments.items()})
    try:
        await _log(client, run_id, "params", list({param["key"]: param for param in params}.values()))
    except MlflowError as error:
        if error.code != "INVALID_PARAMETER_VALUE":
            raise
        await _log(client, run_id, "tags", params)  # a param never changes, and a retry's arguments may have


async def send_curves(
    client: MlflowClient, run_id: str, progress: Progress, names: Collection[str] | None = None
) -> None:
    """The points past those that MLflow has. A metric that the script logs for itself is left to it."""
    data = (await client.get("runs/get", run_id=run_id))["run"]["data"]
    latest = {metric["key"]: int(metric.get("step", 0)) for metric in data.get("metrics", [])}
    values = {metric["key"]: float(metric.get("value", 0)) for metric in data.get("metrics", [])}
    tags = {tag["key"]: tag["value"] for tag in data.get("tags", [])}
    ours, points = set(json.loads(tags.get(_OUR_METRICS_TAG, "[]"))), []
    wanted = progress.metrics.keys() | progress.curves.keys() if names is None else names
    for name in wanted:
        key, last = legal(name), progress.metrics.get(name)
        if key in latest and key not in ours:
            continue
        curve: list[Any] = progress.curves[name].points if name in progress.curves else [[progress.step or 0, last]]
        by_step = {int(step): value for step, value in curve if value is not None and abs(step) < 2**63}
        if by_step and last is not None:
            by_step[max(by_step)] = last  # a curve's values are rounded
        new = {step: value for step, value in by_step.items() if key not in latest or step > latest[key]}
        if names is None and last is not None and key in latest and not new and not math.isclose(values[key], last):
            new = {latest[key]: last}  # a retry began again, and MLflow takes the furthest step's value as the last
        points += [
            {"key": key, "value": float(value), "step": step, "timestamp": _now()} for step, value in new.items()
        ]
    if (keys := ours | {point["key"] for point in points}) != ours:
        await _log(client, run_id, "tags", [{"key": _OUR_METRICS_TAG, "value": json.dumps(sorted(keys))}])
    await _log(client, run_id, "metrics", points)


async def send_figures(client: MlflowClient, run_id: str, figures: Mapping[str, float | None], step: int = 0) -> None:
    known = {name: value for name, value in figures.items() if isinstance(value, int | float)}
    points = [{"key": legal(name), "value": value, "step": step, "timestamp": _now()} for name, value in known.items()]
    await _log(client, run_id, "metrics", points)


async def set_status(client: MlflowClient, run_id: str, status: str) -> None:
    ending = {} if status == "RUNNING" else {"end_time": _now()}
    await client.post("runs/update", run_id=run_id, status=status, **ending)


async def _log(client: MlflowClient, run_id: str, kind: str, items: list[dict[str, Any]]) -> None:
    for start in range(0, len(items), _BATCH[kind]):
        await client.post("runs/log-batch", run_id=run_id, **{kind: items[start : start + _BATCH[kind]]})
