"""What a target provides so that models and pages can be served there.

`rollout.py` calls a host in this order, and holds all the policy:

    repository(publish) -> deploy_server -> server_status, until READY or FAILED -> repository(finalize)

A rollback asks the repository to `roll_back`, and calls `switch_version` in place of `deploy_server`.

Every step may be repeated after a crash, on another object in another process. The programs that run on the
target are in `runtime/serving`; `shipping.py` packs them, and `probe.py` asks a running one how it is.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

from airflow_trainjobs.core.errors import BadConfig, TrainJobError
from airflow_trainjobs.core.patch import apply_patches
from airflow_trainjobs.core.registry import declarations
from airflow_trainjobs.core.spec import Owner
from airflow_trainjobs.engine.backend import Backend
from airflow_trainjobs.runtime.serving import inference

# Given a server's or page's name, and its owner's mark if it has one.
MayStop = Callable[[str, str | None], bool]


def any_owner(_name: str, _mark: str | None) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Deployment:
    name: str  # a DNS label of at most 46 characters; deploying under the same name replaces in place
    model_name: str
    # Its `instance` owns what is deployed. That outlives its task, so the reaper must not list it.
    owner: Owner
    image: str | None = None
    # The task's own `patch`, never the target's, which describes jobs. It is empty in `*_status` calls.
    patch: dict[str, Any] = field(default_factory=dict)

    def patched(self, rendered: Any, *names: str) -> Any:
        """Apply the patches filed under a backend's or kind's names, in that order."""
        return apply_patches(rendered, self.patch, names)


@dataclass(frozen=True, kw_only=True)
class ServerSpec(Deployment):
    """An inference server. Several models may share one."""

    gpus: float = 0
    revision: str | None = None
    replaces: int | None = None  # a higher version, which takes the requests for as long as it is loaded


@dataclass(frozen=True, kw_only=True)
class AppSpec(Deployment):
    """A page in front of a server, which may be on another target."""

    server_url: str
    model_version: int | None = None  # None follows whichever version is serving
    prefix: str = ""  # "" or "a/b", with no slash at either end
    port: int | None = None  # None leaves the choice to the host

    @property
    def path(self) -> str:
        return f"/{self.prefix}/" if self.prefix else "/"

    @property
    def config(self) -> dict[str, Any]:
        """For `runtime/serving/webapp.py`."""
        keys = ("server_url", "model_name", "model_version", "prefix")
        return {key: getattr(self, key) for key in keys}


class Phase(StrEnum):
    WAITING = "waiting"
    READY = "ready"
    FAILED = "failed"  # on evidence only, such as a load error or a crash


class Readiness(NamedTuple):
    phase: Phase
    message: str = ""  # why it waits, or why it failed. Each change is logged.
    url: str = ""  # needed with READY: the server's base (what comes before /v2), or the page
    is_unknown: bool = False  # with WAITING: the target could not be asked, so this says nothing of the server


class ServingBackend(ABC):
    """Like a backend, it raises `Unavailable` or `TrainJobError`, holds no policy and never blocks the event loop."""

    poll_seconds: ClassVar[float] = 3
    ready_seconds: ClassVar[float] = 1800  # how long a server or page may take to answer
    runs_images: ClassVar[bool] = True

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.target = backend.target

    def root(self, server: ServerSpec) -> str:
        """The server's folder as the target's jobs see it. Triton's model repository is `models` under it."""
        if not self.target.workspace:
            raise BadConfig(
                f"Target {self.target.name!r} has no workspace to keep models in. "
                'Set one in the connection\'s extra: {"trainjobs": {"workspace": "..."}}.'
            )
        return f"{self.target.workspace}/serving/{server.name}"

    def mark(self, instance: str) -> str:
        """How what is deployed here names the Airflow that owns it."""
        return instance

    def check_owner(self, spec: Deployment, mark: str | None) -> None:
        """Call it before publishing and before deploying. What has no mark, as the first release's, is adopted."""
        if mark in (None, self.mark(spec.owner.instance)):
            return
        kind, setting = ("page", "prefix") if isinstance(spec, AppSpec) else ("server", "server_name")
        raise BadConfig(
            f"The {kind} {spec.name!r} on target {self.target.name!r} belongs to another Airflow ({mark}). "
            f"Choose another {setting}. If that Airflow no longer needs it, first run: "
            f"trainjobs stop {self.target.name} {spec.name} --any-owner"
        )

    def render_server(self, server: ServerSpec, version: int) -> Any:
        """For `trainjobs render`: what `deploy_server` would send, as JSON. It contacts nothing. None cannot tell."""
        return None

    def render_app(self, app: AppSpec) -> Any:
        """The same, for `deploy_app`."""
        return None

    async def switch_version(self, server: ServerSpec, version: int) -> str | None:
        """As `deploy_server`, with the server's settings left as they are. Most follow their repository unasked."""
        return None

    async def url_of(self, server: ServerSpec) -> str:
        """The base of a running server."""
        raise BadConfig(f"Target {self.target.name!r} cannot be asked for predictions. Call its server's URL.")

    async def predict(self, server: ServerSpec, instances: list[Any]) -> list[Any]:
        """From the version that serves."""
        question = {"url": await self.url_of(server), "model_name": server.model_name, "instances": instances}
        return predictions_in(await asyncio.to_thread(inference.answer, question))

    async def remove_failed_app(self, app: AppSpec) -> None:
        await self.stop(app.name)

    @abstractmethod
    async def repository(self, server: ServerSpec, request: dict[str, Any], model_uri: str | None) -> dict[str, Any]:
        """Carry out one request of `runtime/serving/repository.py` where the storage is, and return its reply.

        On a disk, call its `handle`, or `shipping.ask_repository`. Elsewhere, give its `carry_out` a `Storage`.
        `model_uri` comes with "publish" only. Refuse here what this host cannot honour, since nothing exists yet.
        If the request has `files_here`, it is a folder on this machine, and not on the target.
        Check the server's owner before "publish" and "roll_back".
        """

    @abstractmethod
    async def deploy_server(self, server: ServerSpec, version: int) -> str | None:
        """Have a server load this published version, without waiting and without interrupting the one it serves.

        It may return a name for this very deployment, which `server_status` then gets as `server.revision`.
        """

    @abstractmethod
    async def server_status(self, server: ServerSpec, version: int) -> Readiness:
        """READY once this very version answers."""

    @abstractmethod
    async def deploy_app(self, app: AppSpec) -> None:
        """Create or update the page, without waiting."""

    @abstractmethod
    async def app_status(self, app: AppSpec) -> Readiness:
        """READY once the page answers with this spec's settings and reaches its model."""

    @abstractmethod
    async def stop(self, name: str | None = None, may_stop: MayStop = any_owner) -> list[str]:
        """Take down our server or page of that name, or all of ours here, and return their names. Models stay."""


def predictions_in(answer: dict[str, Any]) -> list[Any]:
    """`answer` is from `runtime/serving/inference.py`."""
    if "error" in answer:
        raise BadConfig(answer["error"]) if answer["lasting"] else TrainJobError(answer["error"])
    return answer["predictions"]


def serving_of(backend: Backend) -> ServingBackend:
    """Blocks on imports."""
    classes = {one.name: one.serving for one in declarations().values() if one.serving}
    if backend.name not in classes:
        target = backend.target.name
        raise BadConfig(f"Target {target!r} runs jobs, but cannot serve. Use one that is {', '.join(classes)}.")
    return resolve_name(classes[backend.name])(backend)
