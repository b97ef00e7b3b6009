"""What a target's ledgers say of its models, and the `trainjobs://` URIs that name them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from airflow_trainjobs.core.errors import BadConfig, suggest
from airflow_trainjobs.core.redaction import without_credentials
from airflow_trainjobs.core.serving_arguments import DEFAULT_SERVER, ModelUri
from airflow_trainjobs.core.spec import Owner
from airflow_trainjobs.engine.serving.backend import ServerSpec, ServingBackend
from airflow_trainjobs.engine.serving.rollout import ask_repository


@dataclasses.dataclass
class Catalog:
    """It only reads. Where Airflow cannot see the storage, each question is a short job."""

    host: ServingBackend
    owner: Owner
    log: Callable[[str], object]

    async def models(self) -> list[dict[str, Any]]:
        """The version that each one serves."""
        listed = await self._list("")
        return [_version(model, model["current"]) for model in listed if model["current"] is not None]

    async def versions(self, model_name: str, server_name: str | None) -> list[dict[str, Any]]:
        """Lowest first. Empty if it has never been published."""
        found = [model for model in await self._list(model_name) if server_name in (None, model["server_name"])]
        if len(found) > 1:
            servers = ", ".join(model["server_name"] for model in found)
            raise BadConfig(f"Several servers have a model {model_name!r}: {servers}. Name one as the server.")
        return [_version(model, number) for model in found for number in sorted(map(int, model["versions"]))]

    async def server_of(self, model_name: str, server_name: str | None) -> ServerSpec:
        """Raises if no version of that model serves."""
        for version in await self.versions(model_name, server_name):
            if version["serving"]:
                return ServerSpec(name=version["server_name"], model_name=model_name, owner=self.owner)
        raise await self.unknown(model_name, server_name)

    async def unknown(self, model_name: str, server_name: str | None) -> BadConfig:
        names = [model["model_name"] for model in await self.models() if server_name in (None, model["server_name"])]
        where = f"Server {server_name!r} on target" if server_name else "Target"
        fix = suggest(model_name, names) or "Publish one with ServeModelOperator."
        return BadConfig(f"{where} {self.host.target.name!r} serves no model {model_name!r}. {fix}")

    async def locate(self, uri: ModelUri) -> tuple[str, int | None]:
        """The folder, and the version in it."""
        server = ServerSpec(name=uri.server_name, model_name=uri.model_name, owner=self.owner)
        request = {"action": "locate", "version": uri.version, "optional": uri.optional}
        reply = await ask_repository(self.host, server, request, self.log)
        return reply["uri"], reply["version"]

    async def _list(self, model_name: str) -> list[dict[str, Any]]:
        any_server = ServerSpec(name=DEFAULT_SERVER, model_name=model_name, owner=self.owner)
        return (await ask_repository(self.host, any_server, {"action": "list"}, self.log))["models"]


def _version(model: dict[str, Any], number: int) -> dict[str, Any]:
    item = model["versions"][str(number)]
    origin = item.get("origin") or {"uri": without_credentials(item.get("source") or "") or None}
    return {
        "model_name": model["model_name"],
        "server_name": model["server_name"],
        "version": number,
        "serving": number == model["current"],
        "state": _state(model, number, item),
        "format": item.get("format"),
        "metrics": item.get("metrics") or {},
        "data_time": _time(item.get("data_time")),
        "published_at": _time(item.get("published_at")),
        "uri": origin.get("uri"),
        "job": origin.get("job"),
    }


def _state(model: dict[str, Any], number: int, item: dict[str, Any]) -> str:
    for role, state in (("current", "serving"), ("pending", "pending")):
        if model[role] == number:
            return state
    for flag in ("removed", "rolled_back"):
        if item.get(flag):
            return flag
    return "withdrawn" if item["state"] == "withdrawn" else "replaced"


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
