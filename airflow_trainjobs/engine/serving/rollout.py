"""From a trained model to one that serves, on any host. The ledger decides whether it may; this sees it through."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import tenacity

from airflow_trainjobs.core import codec
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable
from airflow_trainjobs.core.values import format_seconds
from airflow_trainjobs.engine.serving.backend import AppSpec, Deployment, Phase, Readiness, ServerSpec, ServingBackend
from airflow_trainjobs.engine.serving.watch import ServerFollower, ServerWatch, get_readiness

OUTAGE_SECONDS = 300
# By now the task that published a version has had its chance to settle it, and may have died.
ABANDONED_SECONDS = 60
T = TypeVar("T")


class Waited(NamedTuple):
    watch: ServerWatch
    readiness: Readiness


@dataclass(frozen=True)
class Promotion:
    """As the ledger lists it."""

    version: int
    published_at: float
    publisher: str | None
    metrics: dict[str, Any]
    origin: dict[str, Any] | None  # `uri` and `job`, unless the first release published it


class Served(NamedTuple):
    url: str
    version: int | None = None
    is_news: bool = False  # this task published it
    deployed_at: float | None = None
    promotion: Promotion | None = None  # of this version, if the ledger lists one
    others: Sequence[Promotion] = ()

    @property
    def is_latest(self) -> bool:
        """A task may resume after another has promoted a later version."""
        return all(self.promotion and one.published_at <= self.promotion.published_at for one in self.others)


class Skipped(NamedTuple):
    reason: str
    promotions: list[Promotion]


async def retry_outages(call: Callable[[], Awaitable[T]], target: str, log: Callable[[str], object], pause: float) -> T:
    def complain(attempt: tenacity.RetryCallState) -> None:
        log(f"{target} does not answer ({attempt.outcome and attempt.outcome.exception()}). Asking again.")

    async def ask() -> T:  # tenacity awaits only a coroutine function
        return await call()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        stop=tenacity.stop_after_delay(OUTAGE_SECONDS),
        wait=tenacity.wait_exponential(pause, max=30),
        before_sleep=complain,
        reraise=True,
    )
    return await retrying(ask)


async def ask_repository(
    host: ServingBackend, server: ServerSpec, request: dict[str, Any], log: Callable[[str], object]
) -> dict[str, Any]:
    whole, source = {**request, "model_name": server.model_name}, request.get("files_here") or request.get("source")
    reply = await retry_outages(
        lambda: host.repository(server, whole, source), host.target.name, log, host.poll_seconds
    )
    if reply["outcome"] == "refused":
        raise BadConfig(reply["message"])
    if reply.get("warning"):
        log(reply["warning"])
    return reply


def _promotions(reply: dict[str, Any]) -> list[Promotion]:
    return codec.decode(list[Promotion], reply.get("promotions", []), "model ledger")


@dataclass
class Rollout:
    """Its methods return a `ServerWatch` to say: wait for this elsewhere, and call again with what came of it."""

    host: ServingBackend
    log: Callable[[str], object]
    hand_over_at: float  # when to stop waiting here

    async def model(
        self, server: ServerSpec, request: dict[str, Any], waited: Waited | None = None
    ) -> Served | Skipped | ServerWatch:
        """`request` is as `runtime/serving/ledger.py` has it. Its `action` may be "roll_back"."""
        if waited is None:
            self._note_unused(server)
        else:
            waited = await self._recheck(waited)
        while waited is None or waited.watch.model_version is None:
            step = await self._publish(server, request)
            if isinstance(step, Skipped):
                return step
            if (waited := await self._wait(step)) is None:
                return step
        watch, readiness = waited
        assert watch.model_version is not None
        if readiness.is_unknown:
            raise Unavailable(readiness.message)  # so the version is not withdrawn
        answered, kept = readiness.phase is Phase.READY, ""
        reply = {}
        # Settling a version again changes nothing, and gives the list of promotions.
        if watch.is_pending or answered:
            reply = await self._finalize(server, watch.model_version, answered, request.get("keep_versions"))
            if answered and reply["outcome"] == "withdrawn":
                answered, readiness = False, Readiness(Phase.FAILED, "it took so long that another task withdrew it")
            if reply["outcome"] == "withdrawn" and reply["current"]:
                fate = "Version" if request.get("action") == "roll_back" else "It is withdrawn, and version"
                kept = f"\n  {fate} {reply['current']} stays the current one."
        if not answered:
            raise self._failure(f"Version {watch.model_version} of {server.model_name}", readiness, kept)
        promotions = _promotions(reply)
        own = {one.version: one for one in promotions}.get(watch.model_version)
        others = [one for one in promotions if one is not own]
        return Served(readiness.url, watch.model_version, watch.is_news, watch.deployed_at, own, others)

    async def page(self, app: AppSpec, waited: Waited | None = None) -> Served | ServerWatch:
        if waited is None:
            self._note_unused(app)
            await self._retry_outages(lambda: self.host.deploy_app(app))
            watch = ServerWatch(app, time.time() + self.host.ready_seconds)
            if (waited := await self._wait(watch)) is None:
                return watch
        else:
            waited = await self._recheck(waited)
        if waited.readiness.phase is not Phase.READY:
            if not waited.readiness.is_unknown:
                with contextlib.suppress(Unavailable, TrainJobError):  # the failure itself matters more
                    await self.host.remove_failed_app(app)
            raise self._failure(f"The page for {app.model_name}", waited.readiness)
        return Served(waited.readiness.url)

    async def _recheck(self, waited: Waited) -> Waited:
        """The triggerer may have been cut off from a server that answers."""
        if waited.readiness.phase is Phase.READY:
            return waited
        now = await get_readiness(self.host, waited.watch)
        return Waited(waited.watch, now) if now.phase is Phase.READY else waited

    def _note_unused(self, spec: Deployment) -> None:
        if spec.image and not self.host.runs_images:
            self.log(f"image={spec.image!r} has no effect on target {self.host.target.name!r}.")

    async def _publish(self, server: ServerSpec, request: dict[str, Any]) -> ServerWatch | Skipped:
        hold = {"action": "publish", "hold_seconds": self.host.ready_seconds + OUTAGE_SECONDS}
        reply = await ask_repository(self.host, server, {**hold, **request}, self.log)
        if reply["outcome"] == "skipped":
            return Skipped(reply["message"], _promotions(reply))
        version, is_pending = reply["version"], reply["outcome"] == "pending"
        if reply["outcome"] == "busy":
            if "current" in reply:  # a rollback must not undo the version that it now waits for
                request.setdefault("leaving", reply["current"])
            return ServerWatch(server, time.time() + await self._pause_for_turn(server, reply))
        if request.get("action") == "roll_back":
            deploy, news = self.host.switch_version, "Going back to"
        else:
            deploy, news = self.host.deploy_server, "Published" if is_pending else "This model is already"
        self.log(f"{news} version {version} of {server.model_name}")
        try:
            revision = await self._retry_outages(lambda: deploy(server, version))
        except TrainJobError as error:
            # An earlier try may have deployed it, and a target that refuses even a look has not judged it.
            if reply.get("is_repeat") or (await get_readiness(self.host, ServerWatch(server, 0, version))).is_unknown:
                raise Unavailable(str(error)) from None
            if is_pending:
                await self._finalize(server, version, answered=False)
            raise
        # A retry finds its own version unchanged, and still has to announce it.
        is_news = is_pending or reply.get("publisher") == request["publisher"]
        deployed, now = replace(server, revision=revision, replaces=reply.get("replaces")), time.time()
        return ServerWatch(deployed, now + self.host.ready_seconds, version, is_pending, is_news, now)

    async def _pause_for_turn(self, server: ServerSpec, busy: dict[str, Any]) -> float:
        if busy["age"] > ABANDONED_SECONDS:
            phase, message, _, is_unknown = await get_readiness(self.host, ServerWatch(server, 0, busy["version"]))
            if is_unknown and busy["overdue"]:
                raise Unavailable(message)
            # A server that its task has yet to deploy looks failed too, so that verdict needs far longer.
            has_failed = phase is Phase.FAILED and busy["age"] > 10 * ABANDONED_SECONDS
            if phase is Phase.READY or has_failed or busy["overdue"]:
                await self._finalize(server, busy["version"], phase is Phase.READY)
                return 0
        return min(busy["age"] / 2, 120)

    async def _finalize(
        self, server: ServerSpec, version: int, answered: bool, keep_versions: int | None = None
    ) -> dict[str, Any]:
        request = {"action": "finalize", "version": version, "answered": answered, "keep_versions": keep_versions}
        try:
            return await ask_repository(self.host, server, request, self.log)
        except TrainJobError as error:
            raise Unavailable(str(error)) from None  # the version stands, so no refusal is final

    async def _wait(self, watch: ServerWatch) -> Waited | None:
        follower = ServerFollower(watch, self.host.target.name, lambda _: contextlib.nullcontext(self.host), self.log)
        readiness = await follower.run(self.hand_over_at)
        is_over = readiness.phase is not Phase.WAITING or watch.until <= self.hand_over_at
        return Waited(watch, readiness) if is_over else None

    async def _retry_outages(self, call: Callable[[], Awaitable[T]]) -> T:
        return await retry_outages(call, self.host.target.name, self.log, self.host.poll_seconds)

    def _failure(self, what: str, readiness: Readiness, after: str = "") -> TrainJobError:
        where = f"on {self.host.target.name}"
        if readiness.phase is Phase.FAILED:
            return TrainJobError(f"{what} failed {where}: {readiness.message}{after}")
        limit = format_seconds(self.host.ready_seconds)
        return TrainJobError(f"{what} did not answer {where} within {limit}: {readiness.message}{after}", Cause.TIMEOUT)
