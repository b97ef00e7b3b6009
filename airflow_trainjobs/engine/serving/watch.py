"""Waiting for a server or a page: briefly on a worker, and from then on in the triggerer."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from airflow_trainjobs.core.codec import VERSION, Stored
from airflow_trainjobs.core.conditions import Condition, time_is
from airflow_trainjobs.core.errors import TrainJobError, Unavailable
from airflow_trainjobs.engine.serving.backend import AppSpec, Phase, Readiness, ServerSpec, ServingBackend
from airflow_trainjobs.engine.wait import wait

FIRST_PAUSE, LONGEST_PAUSE = 2, 30  # while the target does not answer

ConnectHost = Callable[[str], contextlib.AbstractAsyncContextManager[ServingBackend]]


@dataclass(frozen=True)
class ServerWatch(Stored):
    """What is awaited: a page, a server's `model_version`, or, for a server with no version, only the time."""

    title = "serving trigger"

    spec: ServerSpec | AppSpec
    until: float
    model_version: int | None = None
    is_pending: bool = False  # the version must be settled afterwards
    is_news: bool = False  # this task is the one that promotes it
    deployed_at: float | None = None
    version: int = VERSION

    def to_json(self) -> dict[str, Any]:
        # A patch can hold secrets, and a status needs none of it.
        stored = Stored.to_json(dataclasses.replace(self, spec=dataclasses.replace(self.spec, patch={})))
        if stored["spec"].get("replaces") is None:
            stored["spec"].pop("replaces", None)  # the first release refuses fields that it does not know
        return stored

    @classmethod
    def from_json(cls, data: Any) -> ServerWatch:
        """The stored form does not name the spec's class, so its fields must tell."""
        kind = _AppWatch if "server_url" in data.get("spec", {}) else _ServerWatch
        if cls is kind:
            return super().from_json(data)
        return ServerWatch(**vars(kind.from_json(data)))


@dataclass(frozen=True)
class _ServerWatch(ServerWatch):
    spec: ServerSpec


@dataclass(frozen=True)
class _AppWatch(ServerWatch):
    spec: AppSpec


def _unknown(target: str, error: Exception) -> Readiness:
    """A refusal, such as of a token that has expired, says no more about a server than silence does."""
    return Readiness(Phase.WAITING, f"{target} does not answer ({error})", is_unknown=True)


async def get_readiness(host: ServingBackend, watch: ServerWatch) -> Readiness:
    try:
        if isinstance(watch.spec, AppSpec):
            return await host.app_status(watch.spec)
        if watch.model_version is None:
            return Readiness(Phase.WAITING, "another task is publishing a version of this model")
        return await host.server_status(watch.spec, watch.model_version)
    except (Unavailable, TrainJobError) as error:
        return _unknown(host.target.name, error)


class ServerFollower:
    """What the wait needs of a server or a page."""

    def __init__(self, watch: ServerWatch, target: str, connect: ConnectHost, log: Callable[[str], object]) -> None:
        self._watch, self._target, self._connect, self._log = watch, target, connect, log
        self._until = watch.until
        self._connection = contextlib.AsyncExitStack()
        self._host: ServingBackend | None = None
        self._outage_pause = FIRST_PAUSE
        self._previous = self._latest = Readiness(Phase.WAITING)

    async def run(self, at_most_until: float = math.inf) -> Readiness:
        """The first verdict, or else the reason for still waiting when the time is up."""
        self._until = min(self._until, at_most_until)
        async with self._connection:
            await wait(self)
        return self._latest

    def conditions(self, now: float) -> list[Condition]:
        phase = self._latest.phase
        return [
            Condition(phase is Phase.READY),
            # A failure counts once it is seen twice, since the first may be left over from what we have just replaced.
            Condition(phase is self._previous.phase is Phase.FAILED),
            time_is(self._until if phase is Phase.WAITING else None, now),
        ]

    async def refresh(self) -> float:
        self._previous = self._latest
        try:
            self._host = self._host or await self._connection.enter_async_context(self._connect(self._target))
            self._latest = await get_readiness(self._host, self._watch)
        except (Unavailable, TrainJobError) as error:
            self._latest = _unknown(self._target, error)
        if self._latest.phase is Phase.WAITING and self._latest.message != self._previous.message:
            self._log(f"Waiting: {self._latest.message}")
        if self._host and not self._latest.is_unknown:
            return time.time() + self._host.poll_seconds
        # The connection is read afresh, since someone may have mended it.
        await self._connection.aclose()
        self._host, pause = None, self._outage_pause
        self._outage_pause = min(2 * pause, LONGEST_PAUSE)
        return time.time() + pause
