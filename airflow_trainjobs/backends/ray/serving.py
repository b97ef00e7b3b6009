"""Servers and pages as Ray Serve applications, over a model repository in the cluster's workspace."""

from __future__ import annotations

import asyncio
import hashlib
import json
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from airflow_trainjobs.backends.ray import versions
from airflow_trainjobs.backends.ray.backend import RayBackend
from airflow_trainjobs.backends.ray.client import RayError
from airflow_trainjobs.backends.ray.request import VISIBLE_GPUS, check_gpus, chooses_gpus
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.patch import merge
from airflow_trainjobs.core.spec import Owner
from airflow_trainjobs.core.uris import as_path, is_remote
from airflow_trainjobs.engine import code
from airflow_trainjobs.engine.serving import probe, shipping
from airflow_trainjobs.engine.serving.backend import (
    AppSpec,
    Deployment,
    MayStop,
    Phase,
    Readiness,
    ServerSpec,
    ServingBackend,
    any_owner,
)
from airflow_trainjobs.engine.short_job import run_short_job

_PREFIX = "trainjobs-"
_DEPLOYMENT = "TrainJobs"  # with the prefix, this marks an application as ours
_SETTINGS = "TRAINJOBS_SETTINGS"  # a replica's variable, holding a hash of all that it was deployed with
_OWNER = "TRAINJOBS_OWNER"  # another, holding the id of the Airflow that owns it
_DEPLOYER = {"deploy.py": code.runtime_file("ray_job/deploy.py")}
_SMALL = 0.1  # CPUs: enough to keep off a head that takes no work, and to fit beside training


class RayServing(ServingBackend):
    backend: RayBackend
    runs_images = False

    async def repository(self, server: ServerSpec, request: dict[str, Any], model_uri: str | None) -> dict[str, Any]:
        check_gpus(server.gpus)
        if request["action"] in ("publish", "roll_back"):
            await self._find(server, _route(server))
        patch = {"ray": {"runtime_env": {"env_vars": self._store_variables}}} if self._store_variables else {}
        return await shipping.ask_repository(self, server, request, model_uri, cpus=_SMALL, patch=patch)

    def root(self, server: ServerSpec) -> str:
        return as_path(super().root(server))

    def render_server(self, server: ServerSpec, version: int) -> dict[str, Any]:
        check_gpus(server.gpus)
        program = {"module": "server", "factory": "create_app", "argument": f"{self.root(server)}/models"}
        actor: dict[str, Any] = {"num_cpus": _SMALL, "num_gpus": server.gpus}
        if self._store_variables:
            actor["runtime_env"] = {"env_vars": self._store_variables}
        return self._request(server, program, actor)

    async def deploy_server(self, server: ServerSpec, version: int) -> None:
        await self._deploy(server, await asyncio.to_thread(self.render_server, server, version))

    async def server_status(self, server: ServerSpec, version: int) -> Readiness:
        return await self._status(server) or await probe.model_readiness(await self.url_of(server), server, version)

    async def url_of(self, server: ServerSpec) -> str:
        return self.backend.endpoint.serve_url + _route(server)

    def render_app(self, app: AppSpec) -> dict[str, Any]:
        if app.port not in (None, port := self._http["port"]):
            raise BadConfig(f"On Ray every page is on Serve's own port, {port}. Remove port=, and use prefix=.")
        program = {"module": "webapp", "factory": "WebApp", "argument": app.config}
        return self._request(app, program, {"num_cpus": _SMALL})

    async def deploy_app(self, app: AppSpec) -> None:
        await self._deploy(app, await asyncio.to_thread(self.render_app, app))

    async def app_status(self, app: AppSpec) -> Readiness:
        url = self.backend.endpoint.serve_url + app.path
        return await self._status(app) or await probe.app_readiness(url, app)

    async def stop(self, name: str | None = None, may_stop: MayStop = any_owner) -> list[str]:
        names = []
        for key, found in sorted((await self._applications()).items()):
            one = key.removeprefix(_PREFIX)
            if _is_ours(found) and name in (None, one) and may_stop(one, _owner(found)):
                names.append(one)
        if names:
            await self._run(Owner("", "", "stop", ""), {"delete": [_PREFIX + one for one in names]})
        return names

    @property
    def _store_variables(self) -> dict[str, str]:
        """Those that the target's patch gives its jobs, which may be how they sign in to an object store."""
        if not is_remote(self.target.workspace or ""):
            return {}
        runtime_env = self.target.defaults.get("patch", {}).get("ray", {}).get("runtime_env") or {}
        return {name: str(value) for name, value in (runtime_env.get("env_vars") or {}).items()}

    @property
    def _http(self) -> dict[str, Any]:
        """Where Serve listens, if we are the ones to start it."""
        parts = urlsplit(self.backend.endpoint.serve_url)
        is_local = parts.hostname in ("localhost", "127.0.0.1")
        return {"host": "127.0.0.1" if is_local else "0.0.0.0", "port": parts.port or 8000}

    async def _applications(self) -> dict[str, Any]:
        try:
            return (await self.backend.client.call("GET", "/api/serve/applications/"))["applications"]
        except RayError as error:
            if error.status == HTTPStatus.NOT_IMPLEMENTED:
                raise BadConfig("This cluster has no Ray Serve. Install ray[serve] on every node.") from None
            raise

    async def _find(self, what: Deployment, route: str) -> dict[str, Any] | None:
        """Our application of that name, if any. Raises if another has its name or route, or if Ray is too old."""
        if versions.is_before(version := await self.backend.client.version(), versions.OLDEST_THAT_SERVES):
            raise BadConfig(f"Ray {version} cannot serve our models or pages. {versions.UPGRADE}")
        applications = await self._applications()
        for name, found in applications.items():
            if name == _PREFIX + what.name and not _is_ours(found):
                raise BadConfig(f"Someone else's Serve application is named {name!r}. Choose another name for ours.")
            if name != _PREFIX + what.name and found.get("route_prefix") == route:
                raise BadConfig(f"The Serve application {name!r} is already at {route}. Choose another prefix.")
        if ours := applications.get(_PREFIX + what.name):
            self.check_owner(what, _owner(ours))
        return ours

    def _request(self, what: Deployment, program: dict[str, Any], resources: dict[str, Any]) -> dict[str, Any]:
        options = what.patched({"max_ongoing_requests": 100, "ray_actor_options": resources}, "ray")
        request = {"name": _PREFIX + what.name, "route": _route(what), "package": shipping.PACKAGE, **program}
        version, owner = code.digest(shipping.runtime_archive()), what.owner.instance
        settings = hashlib.sha256(json.dumps([request, options, version, owner], sort_keys=True).encode()).hexdigest()
        variables = {_SETTINGS: settings, _OWNER: owner}
        ours = {"name": _DEPLOYMENT, "ray_actor_options": {"runtime_env": {"env_vars": variables}}}
        deployment = merge(options, ours)
        actor = deployment["ray_actor_options"]
        if not actor.get("num_gpus") and not chooses_gpus(actor["runtime_env"]["env_vars"]):
            actor["runtime_env"]["env_vars"][VISIBLE_GPUS] = ""
        return {**request, "deployment": deployment, "http": self._http}

    async def _deploy(self, what: Deployment, request: dict[str, Any]) -> None:
        settings = request["deployment"]["ray_actor_options"]["runtime_env"]["env_vars"][_SETTINGS]
        found = await self._find(what, request["route"])
        # A running server takes up new versions from the repository, and deploying again would interrupt it.
        if found and found["status"] in ("RUNNING", "DEPLOYING") and settings in json.dumps(found["deployments"]):
            return
        await self._run(what.owner, request)

    async def _run(self, owner: Owner, request: dict[str, Any]) -> None:
        command = ["python", "deploy.py", shipping.json_word(request)]
        job = await asyncio.to_thread(shipping.short_job, "serve", owner, command, _DEPLOYER, cpus=_SMALL)
        outputs = (await run_short_job(self.backend, *job)).outputs
        if "refused" in outputs:
            raise BadConfig(f"Ray Serve refused the application: {outputs['refused']}")

    async def _status(self, what: Deployment) -> Readiness | None:
        """What Serve says of an application, unless that it runs."""
        found = (await self._applications()).get(_PREFIX + what.name)
        if found is None:
            return Readiness(Phase.FAILED, "Ray Serve no longer has it. It was deleted, or the head restarted.")
        if found["status"] == "RUNNING":
            return None
        messages = [found["message"], *(deployment["message"] for deployment in found["deployments"].values())]
        phase = Phase.FAILED if found["status"] == "DEPLOY_FAILED" else Phase.WAITING
        return Readiness(phase, " ".join(filter(None, [f"Ray Serve says {found['status']}.", *messages])))


def _route(what: Deployment) -> str:
    return f"/{what.prefix}" if isinstance(what, AppSpec) else f"/trainjobs/{what.name}"


def _is_ours(application: dict[str, Any]) -> bool:
    return application["name"].startswith(_PREFIX) and set(application["deployments"]) <= {_DEPLOYMENT}


def _owner(application: dict[str, Any]) -> str | None:
    found = application["deployments"]
    for key in (_DEPLOYMENT, "deployment_config", "ray_actor_options", "runtime_env", "env_vars"):
        found = found.get(key) or {}
    return found.get(_OWNER)
