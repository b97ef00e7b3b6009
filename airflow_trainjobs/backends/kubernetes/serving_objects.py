"""The Kubernetes objects of a Triton server and of a page. Pure."""

from __future__ import annotations

import base64
import difflib
import hashlib
import json
import posixpath
from collections.abc import Mapping
from pathlib import Path

from airflow_trainjobs.backends.kubernetes import pods
from airflow_trainjobs.backends.kubernetes.client import Json
from airflow_trainjobs.backends.kubernetes.kinds import dig
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.patch import merge
from airflow_trainjobs.engine.serving import shipping
from airflow_trainjobs.engine.serving.backend import AppSpec, Deployment, ServerSpec
from airflow_trainjobs.runtime.serving import mirror, package, reporter

TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:26.07-py3"
TRITON_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
PAGE_PORT = 8080
REPORTER = "reporter"
POLL_SECONDS = 3
REPORT_LAG_SECONDS = mirror.POLL_SECONDS + POLL_SECONDS + reporter.PAUSE_SECONDS + 1

OURS = {"app.kubernetes.io/managed-by": "airflow-trainjobs"}
INSTANCE = "app.kubernetes.io/instance"
COMPONENT = "app.kubernetes.io/component"
COMPONENTS = {ServerSpec: "inference-server", AppSpec: "web-app"}
# On a pod: which template it was made from.
REVISION = "airflow-trainjobs/revision"
# The id of the Airflow that owns an object. No label, since a selector cannot change; and on no pod, so that adopting
# a server restarts nothing.
OWNER = "airflow-trainjobs/instance-id"
_CODE_FOLDER = "/opt/trainjobs"
_PAGE_PACKAGE = "trainjobs_serving"
_MIRROR_FOLDER = "/repository"


def labels(spec: Deployment) -> dict[str, str]:
    return {**OURS, INSTANCE: spec.name, COMPONENT: COMPONENTS[type(spec)]}


def _jobs_pod(target_patch: Json) -> Json:
    """What a target's `patch` gives its Jobs' pods, such as the pull secrets that its image needs."""
    pod = dig(target_patch, "Pod", "spec") or {}
    for key in ("kubernetes", "Job"):
        pod = merge(pod, dig(target_patch, key, "spec", "template", "spec") or {})
    return pod


def triton_image(wanted: list[Json]) -> str:
    """After any patch."""
    containers = dig(wanted[-1], "spec", "template", "spec", "containers") or []
    return next((str(one.get("image")) for one in containers if dig(one, "name") == "triton"), "")


def server_objects(
    server: ServerSpec, root: str, volume: pods.Volume | None, python_image: str, target_patch: Json
) -> list[Json]:
    """Nothing in them names a model, so a new version or another model restarts nothing.

    With no `volume`, `root` is in an object store, and each pod keeps a copy.
    """
    models = f"{root if volume else _MIRROR_FOLDER}/models"
    flags = {
        "model-repository": models,
        "model-control-mode": "poll",
        "repository-poll-secs": POLL_SECONDS,
        # One model that cannot load must not take the others out of service.
        "exit-on-error": "false",
        "strict-readiness": "false",
    }
    triton: Json = {
        "name": "triton",
        "image": server.image or TRITON_IMAGE,
        "command": ["tritonserver"],
        "args": [pods.literal(f"--{flag}={value}") for flag, value in flags.items()],
        "ports": [{"name": name, "containerPort": port} for name, port in TRITON_PORTS.items()],
        "readinessProbe": _probe("/v2/health/ready"),
        "resources": pods.resources(gpus=server.gpus),
    }
    index = f"http://127.0.0.1:{TRITON_PORTS['http']}/v2/repository/index"
    pod: Json = {"containers": [triton, _reporter(python_image, "POST", index)]}
    config_maps = []
    if volume:
        # Only the models, since whatever Triton loads can read all that it sees.
        sub_path = posixpath.join(volume.sub_path or "", posixpath.relpath(models, volume.mount_path))
        pods.mount(pod, "workspace", volume.source, models, sub_path)
    else:
        pods.mount(pod, "workspace", {"emptyDir": {}}, _MIRROR_FOLDER)
        config_maps.append(_add_mirror(pod, server, root, python_image, _jobs_pod(target_patch)))
    triton["volumeMounts"][0]["readOnly"] = True
    pods.mount(pod, "shared-memory", {"emptyDir": {"medium": "Memory"}}, "/dev/shm")
    return [*config_maps, _service(server, TRITON_PORTS), _deployment(server, pod, target_patch)]


def _add_mirror(pod: Json, server: ServerSpec, root: str, image: str, jobs_pod: Json) -> Json:
    """It signs in to the store as the target's jobs do. Returns the ConfigMap with its code."""
    program: Json = next(iter(jobs_pod.get("containers") or []), {})
    mounts = [{"name": "workspace", "mountPath": _MIRROR_FOLDER}, {"name": "code", "mountPath": _CODE_FOLDER}]
    copier: Json = {
        "name": "mirror",
        "image": image,
        "command": ["python3", "-m", f"{shipping.PACKAGE}.mirror", pods.literal(root), _MIRROR_FOLDER],
        "env": [*program.get("env", []), {"name": "PYTHONPATH", "value": f"{_CODE_FOLDER}/code.zip"}],
        "envFrom": program.get("envFrom", []),
        "volumeMounts": [*mounts, *program.get("volumeMounts", [])],
        "resources": {"requests": {"cpu": "20m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
    }
    pod["containers"].append(copier)
    # So that a new pod has its models before it takes requests.
    pod["initContainers"] = [{**copier, "name": "first-copy", "command": [*copier["command"], "--once"]}]
    pod["volumes"] += [{"name": "code", "configMap": {"name": server.name}}, *jobs_pod.get("volumes", [])]
    if "serviceAccountName" in jobs_pod:
        pod["serviceAccountName"] = jobs_pod["serviceAccountName"]
    code = {"code.zip": base64.b64encode(package.archive()).decode()}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": _metadata(server), "binaryData": code}


def app_objects(app: AppSpec, python_image: str, target_patch: Json) -> list[Json]:
    image, config = app.image or python_image, json.dumps({**app.config, "host": "0.0.0.0", "port": PAGE_PORT})
    page = {
        "name": "page",
        "image": image,
        "command": ["python3", "-m", f"{_PAGE_PACKAGE}.webapp", pods.literal(config)],
        "workingDir": _CODE_FOLDER,
        "ports": [{"name": "http", "containerPort": PAGE_PORT}],
        "readinessProbe": _probe(app.path),
        "resources": pods.resources(cpus=0.05),
    }
    health = f"http://127.0.0.1:{PAGE_PORT}{app.path}api/health"
    # The page keeps nothing, so there is nothing to wait for.
    pod: Json = {"containers": [page, _reporter(image, "GET", health)], "terminationGracePeriodSeconds": 5}
    pods.mount(pod, "code", {"configMap": {"name": app.name}}, f"{_CODE_FOLDER}/{_PAGE_PACKAGE}")
    code = {name: data.decode() for name, data in shipping.page_files().items()}
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": _metadata(app), "data": code}
    return [config_map, _service(app, {"http": app.port or PAGE_PORT}), _deployment(app, pod, target_patch, code)]


def _metadata(spec: Deployment) -> Json:
    return {"name": spec.name, "labels": labels(spec), "annotations": {OWNER: spec.owner.instance}}


def _patched(spec: Deployment, plain: Json, *other_names: str) -> Json:
    kind = plain["kind"]
    # Other keys may be another backend's kinds, so only a near miss counts as a mistake.
    for key in difflib.get_close_matches(kind, map(str, spec.patch), cutoff=0.8):
        if key != kind:
            raise BadConfig(f"patch has an unknown key {key!r}. Did you mean {kind!r}?")
    patched = spec.patched(plain, *other_names, kind)
    if merge(patched, {"kind": kind, "metadata": plain["metadata"]}) != patched:
        raise BadConfig(f"patch= cannot change the {kind}'s name or owner, or the labels by which it is found again.")
    return patched


def _probe(path: str) -> Json:
    return {"httpGet": {"path": path, "port": "http"}, "periodSeconds": 5, "timeoutSeconds": 5}


def _reporter(image: str, method: str, url: str) -> Json:
    return {
        "name": REPORTER,
        "image": image,
        "command": ["python3", "-c", pods.literal(Path(reporter.__file__).read_text("utf-8")), method, url],
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "200m", "memory": "128Mi"}},
    }


def _service(spec: Deployment, ports: Mapping[str, int]) -> Json:
    exposed = [{"name": name, "port": port, "targetPort": name} for name, port in ports.items()]
    body = {"selector": labels(spec), "ports": exposed}
    return _patched(spec, {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(spec), "spec": body})


def _deployment(spec: Deployment, pod: Json, target_patch: Json, code: Json | None = None) -> Json:
    if pull_secrets := _jobs_pod(target_patch).get("imagePullSecrets"):
        pod = pod | {"imagePullSecrets": list(pull_secrets)}
    # `replicas` is left out, so that deploying again does not undo a person's or an autoscaler's choice.
    body = {
        "selector": {"matchLabels": labels(spec)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "revisionHistoryLimit": 3,
        "template": {"metadata": {"labels": labels(spec)}, "spec": {**pod, "automountServiceAccountToken": False}},
    }
    plain = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": _metadata(spec), "spec": body}
    patched = _patched(spec, plain, "kubernetes")
    digest = hashlib.sha256(json.dumps([patched.get("spec", {}).get("template"), code], sort_keys=True).encode())
    return merge(patched, {"spec": {"template": {"metadata": {"annotations": {REVISION: digest.hexdigest()[:16]}}}}})
