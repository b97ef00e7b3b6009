"""Serving on Kubernetes: Triton over the target's volume or object store, and the page beside it.

Airflow may see neither that volume nor the cluster's network. So a short job publishes, and each pod has a small
second container that prints what the first one answers, which is read here as a log.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from airflow_trainjobs.backends.kubernetes import serving_objects as objects
from airflow_trainjobs.backends.kubernetes.admission import lasting_refusal
from airflow_trainjobs.backends.kubernetes.backend import KubernetesBackend
from airflow_trainjobs.backends.kubernetes.client import STRICT, ApiRefusal, Json, resource_path
from airflow_trainjobs.backends.kubernetes.placement import HELPER
from airflow_trainjobs.backends.kubernetes.pods import Volume
from airflow_trainjobs.core.errors import BadConfig, TrainJobError, Unavailable
from airflow_trainjobs.core.uris import is_remote
from airflow_trainjobs.engine.serving import shipping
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
from airflow_trainjobs.engine.serving.probe import read_health, read_index
from airflow_trainjobs.engine.serving.triton import newest_onnx

PYTHON_IMAGE = "python:3.12-slim"
_API_VERSIONS = {"Deployment": "apps/v1"}
_APPLY = {"fieldManager": "airflow-trainjobs", "force": "true"}
_DRY_RUN = {"dryRun": "All"}
# A pull that merely timed out may yet succeed.
_NO_SUCH_IMAGE = re.compile("not found|manifest unknown|denied|unauthorized|invalid reference", re.IGNORECASE)


class KubernetesServing(ServingBackend):
    def __init__(self, backend: KubernetesBackend) -> None:
        super().__init__(backend)
        self._client = backend.client
        self._namespace = self._client.namespace
        self._python_image = self.target.defaults.get("image", PYTHON_IMAGE)
        self._patch = self.target.defaults.get("patch", {})
        self._fresh_at = 0.0  # when pods will have had time to report on what was last deployed
        self._failures: dict[Hashable, Readiness] = {}

    def root(self, server: ServerSpec) -> str:
        volume, workspace = self._volume(), self.target.workspace
        if volume is None or (workspace and volume.holds(workspace)):
            return super().root(server)
        return f"{volume.mount_path.rstrip('/')}/trainjobs/serving/{server.name}"

    def render_server(self, server: ServerSpec, version: int) -> list[Json]:
        return objects.server_objects(server, self.root(server), self._volume(), self._python_image, self._patch)

    def render_app(self, app: AppSpec) -> list[Json]:
        return objects.app_objects(app, self._python_image, self._patch)

    async def repository(self, server: ServerSpec, request: dict[str, Any], model_uri: str | None) -> dict[str, Any]:
        if request["action"] == "publish":
            wanted = await self._server_objects(server)
            await self._check(server, wanted)
            request = {**request, "newest": newest_onnx(objects.triton_image(wanted))}
        elif request["action"] == "roll_back":
            held = await self._client.get(self._path("Deployment", server.name))
            self.check_owner(server, _owner(held) if held else None)
        elif request["action"] == "finalize":
            request = {**request, "is_polled": True}
        return await shipping.ask_repository(self, server, request, model_uri, **self._helper_fields)

    async def switch_version(self, server: ServerSpec, version: int) -> None:
        self._expect_change()

    async def url_of(self, server: ServerSpec) -> str:
        if not (url := await self._origin(server)):
            raise TrainJobError(f"The server {server.name!r} cannot be asked: {self._no_service(server).message}.")
        return url

    async def predict(self, server: ServerSpec, instances: list[Any]) -> list[Any]:
        return await shipping.ask_server(self, server, instances, **self._helper_fields)

    async def remove_failed_app(self, app: AppSpec) -> None:
        """Unless the pod of an earlier page at this address still serves."""
        deployment = await self._client.get(self._path("Deployment", app.name))
        latest = deployment and _revision(deployment["spec"]["template"])
        pods = await self._list("Pod", labelSelector=_selector(objects.labels(app)))
        if not any(_is_live(pod) and _is_ready(pod) and _revision(pod) != latest for pod in pods):
            await self.stop(app.name)

    async def deploy_server(self, server: ServerSpec, version: int) -> None:
        await self._deploy(server, await self._server_objects(server))

    async def server_status(self, server: ServerSpec, version: int) -> Readiness:
        if not (url := await self._origin(server)):
            return self._no_service(server)
        seen = await self._status(server, list, lambda index: read_index(index, server, version, url))
        return self._steadied((server.name, server.model_name, version), seen)

    async def deploy_app(self, app: AppSpec) -> None:
        await self._deploy(app, await asyncio.to_thread(self.render_app, app))

    async def app_status(self, app: AppSpec) -> Readiness:
        if not (origin := await self._origin(app)):
            return self._no_service(app)
        url = origin + app.path
        return self._steadied(app.name, await self._status(app, dict, lambda health: read_health(health, app, url)))

    async def stop(self, name: str | None = None, may_stop: MayStop = any_owner) -> list[str]:
        selector = f"{_selector(objects.OURS)},{objects.COMPONENT} in ({','.join(objects.COMPONENTS.values())})"
        found = await self._list("Deployment", labelSelector=selector)
        owners = {item["metadata"]["name"]: _owner(item) for item in found}
        names = [each for each in sorted(owners) if name in (None, each) and may_stop(each, owners[each])]
        for each in names:
            # The Deployment goes last, since it is how a second attempt finds the rest.
            for kind in ("Service", "ConfigMap", "Deployment"):
                held = await self._client.get(self._path(kind, each))
                if held and _has_labels(held, {**objects.OURS, objects.INSTANCE: each}):
                    await self._client.delete(self._path(kind, each), held["metadata"]["uid"])
        return names

    def _volume(self) -> Volume | None:
        """None where the models lie in an object store."""
        volume = Volume.of(self.target)
        if not volume and not is_remote(self.target.workspace or ""):
            raise BadConfig(
                f"Target {self.target.name!r} has no volume for Triton to read models from, and no workspace in an "
                "object store. Set either in the connection's extra, as in "
                '{"trainjobs": {"volume": {"claim": "ml-data", "mount_path": "/data"}}}.'
            )
        return volume

    @property
    def _helper_fields(self) -> Json:
        place = {"kind": "Job", "image": self._python_image, "namespace": self._namespace}
        return {**place, "patch": self._patch, "options": HELPER}

    async def _server_objects(self, server: ServerSpec) -> list[Json]:
        return await asyncio.to_thread(self.render_server, server, 1)  # nothing in them names a version

    def _path(self, kind: str, name: str | None = None) -> str:
        return resource_path(_API_VERSIONS.get(kind, "v1"), f"{kind.lower()}s", self._namespace, name)

    async def _list(self, kind: str, **params: str) -> list[Json]:
        return (await self._client.request("GET", self._path(kind), params=params))["items"]

    async def _deploy(self, spec: Deployment, wanted: list[Json]) -> None:
        await self._check(spec, wanted)
        for body in wanted:
            await self._apply(spec, body, {})
        self._expect_change()

    def _expect_change(self) -> None:
        self._fresh_at, self._failures = time.monotonic() + objects.REPORT_LAG_SECONDS, {}

    async def _apply(self, spec: Deployment, body: Json, params: Mapping[str, str]) -> None:
        path, kind = self._path(body["kind"], spec.name), "application/apply-patch+yaml"
        await self._client.request("PATCH", path, body, params={**_APPLY, **params}, content_type=kind)

    async def _check(self, spec: Deployment, wanted: list[Json]) -> None:
        """Have the API server refuse whatever it would refuse, before anything is changed."""
        for body in wanted:
            kind, title = body["kind"], f"{body['kind']} {self._namespace}/{spec.name}"
            held = await self._client.get(self._path(kind, spec.name))
            if held and not _has_labels(held, objects.labels(spec)):
                setting = "server_name" if isinstance(spec, ServerSpec) else "prefix"
                raise BadConfig(f"{title} exists and serves something else. Choose another {setting}, or delete it.")
            if held and "deletionTimestamp" in held["metadata"]:
                raise Unavailable(f"{title} is still being deleted")
            if held:
                self.check_owner(spec, _owner(held))
            try:
                # Only a strict create names a misspelt field: an apply answers it with a 500.
                await self._client.request("POST", self._path(kind), body, params=STRICT | _DRY_RUN)
            except TrainJobError as error:
                if not held or (isinstance(error, ApiRefusal) and error.status == 400):
                    raise
            await self._apply(spec, body, _DRY_RUN)

    async def _origin(self, spec: Deployment) -> str | None:
        """With the port that the Service really has, since a patch may have changed it."""
        if not (service := await self._client.get(self._path("Service", spec.name))):
            return None
        ports = service["spec"]["ports"]
        port = next((port for port in ports if port.get("name") == "http"), ports[0])["port"]
        return f"http://{spec.name}.{self._namespace}.svc:{port}"

    def _no_service(self, spec: Deployment) -> Readiness:
        return Readiness(Phase.FAILED, f"Service {self._namespace}/{spec.name} has been deleted")

    def _steadied(self, key: Hashable, seen: Readiness) -> Readiness:
        """Triton and the kubelet keep retrying what failed, so a failure stands until something answers."""
        if seen.phase is Phase.READY:
            self._failures.pop(key, None)
        elif seen.phase is Phase.FAILED:
            if time.monotonic() < self._fresh_at:
                return Readiness(Phase.WAITING, "the pods have yet to take up the change")
            self._failures[key] = seen
        return self._failures.get(key, seen)

    async def _status(self, spec: Deployment, shape: type, read: Callable[[Any], Readiness]) -> Readiness:
        """READY when a pod of the latest template is, and so is every other pod that the Service sends clients to."""
        title = f"Deployment {self._namespace}/{spec.name}"
        deployment = await self._client.get(self._path("Deployment", spec.name))
        if not deployment or "deletionTimestamp" in deployment["metadata"]:
            return Readiness(Phase.FAILED, f"{title} has been deleted")
        found = await self._list("Pod", labelSelector=_selector(objects.labels(spec)))
        live = [pod for pod in found if _is_live(pod)]
        latest = [pod for pod in live if _revision(pod) == _revision(deployment["spec"]["template"])]
        if not latest:
            refusal = _condition(deployment, "ReplicaFailure").get("message")
            observed = deployment.get("status", {}).get("observedGeneration")
            is_current = observed == deployment["metadata"].get("generation")
            if refusal and is_current and (message := lasting_refusal(refusal)):
                return Readiness(Phase.FAILED, message)
            scaled_down = "is scaled to zero" if not deployment["spec"]["replicas"] else "has no pod yet"
            return Readiness(Phase.WAITING, refusal or f"{title} {scaled_down}")
        if not any(map(_is_ready, latest)):
            return await self._why_not_ready(latest[0])
        verdicts = []
        for pod in filter(_is_ready, live):
            reply = await self._report(pod)
            silent = Readiness(Phase.WAITING, f"pod {pod['metadata']['name']} has not answered yet")
            verdict = read(reply) if isinstance(reply, shape) else silent
            if verdict.phase is Phase.FAILED and pod not in latest:
                verdict = Readiness(Phase.WAITING, f"{title} is still replacing its pods")
            verdicts.append(verdict)
        return min(verdicts, key=lambda verdict: (Phase.FAILED, Phase.WAITING, Phase.READY).index(verdict.phase))

    async def _report(self, pod: Json) -> Any:
        # The runtime stores a long line in pieces, and each piece counts towards the tail.
        for line in reversed((await self._tail(pod, objects.REPORTER, 50)).splitlines()):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                return json.loads(line)["reply"]
        return None

    async def _tail(self, pod: Json, container: str, lines: int) -> str:
        path = f"{self._path('Pod', pod['metadata']['name'])}/log"
        params = {"container": container, "tailLines": str(lines)}
        try:
            async with self._client.stream("GET", path, params=params) as log:
                return (await log.read()).decode(errors="replace")
        except ApiRefusal as error:
            if error.status in (400, 404):  # it has not started, or has just gone
                return ""
            raise

    async def _why_not_ready(self, pod: Json) -> Readiness:
        name, status = pod["metadata"]["name"], pod["status"]
        for container in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]:
            subject, waiting = f"container {container['name']} of pod {name}", container["state"].get("waiting", {})
            reason, message = waiting.get("reason", ""), waiting.get("message", "")
            if reason == "CrashLoopBackOff":
                ended = container.get("lastState", {}).get("terminated", {})
                text = await self._tail(pod, container["name"], 20) or ended.get("message", "")
                lines = "".join(f"\n    {line[:500]}" for line in text.splitlines())
                how = f"{ended.get('reason')}, exit {ended.get('exitCode')}"
                return Readiness(Phase.FAILED, f"{subject} keeps stopping ({how}). Its last lines:{lines}")
            if "Image" in reason and _NO_SUCH_IMAGE.search(message):
                return Readiness(Phase.FAILED, f"{subject} has no image: {message}. Check image= and its pull secret.")
            if message:
                return Readiness(Phase.WAITING, f"{subject}: {reason}: {message}")
        if unschedulable := _condition(pod, "PodScheduled").get("message"):
            return Readiness(Phase.WAITING, f"pod {name} has no node: {unschedulable}")
        events = await self._list("Event", fieldSelector=f"involvedObject.uid={pod['metadata']['uid']},type=Warning")
        return Readiness(Phase.WAITING, f"pod {name} is starting" + (f": {events[-1]['message']}" if events else ""))


def _selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def _has_labels(held: Json, labels: Mapping[str, str]) -> bool:
    return labels.items() <= held["metadata"].get("labels", {}).items()


def _owner(held: Json) -> str | None:
    return held["metadata"].get("annotations", {}).get(objects.OWNER)


def _revision(pod: Json) -> str | None:
    return pod["metadata"].get("annotations", {}).get(objects.REVISION)


def _condition(held: Json, kind: str) -> Json:
    return next((one for one in held.get("status", {}).get("conditions", []) if one["type"] == kind), {})


def _is_live(pod: Json) -> bool:
    return "deletionTimestamp" not in pod["metadata"] and pod["status"].get("phase") not in ("Failed", "Succeeded")


def _is_ready(pod: Json) -> bool:
    return _condition(pod, "Ready").get("status") == "True"
