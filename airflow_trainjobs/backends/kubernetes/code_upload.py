"""The Job that carries large code to the target's volume."""

from __future__ import annotations

import copy
import math

from airflow_trainjobs.backends.kubernetes import placement, pods, program
from airflow_trainjobs.backends.kubernetes.client import Json
from airflow_trainjobs.backends.kubernetes.kinds import JOB, dig, main_container
from airflow_trainjobs.backends.kubernetes.labels import KUEUE_QUEUE
from airflow_trainjobs.backends.kubernetes.snapshot import UPLOAD_SUFFIX
from airflow_trainjobs.core.patch import merge
from airflow_trainjobs.core.spec import JobSpec
from airflow_trainjobs.core.uris import has_scheme

_CHUNKS = "/trainjob/chunks"
_KUEUE_LABELS = (KUEUE_QUEUE, "kueue.x-k8s.io/priority-class")
_SMALL = {"cpu": "100m", "memory": "128Mi"}


def code_upload_name(spec: JobSpec) -> str:
    return spec.name + UPLOAD_SUFFIX


def code_upload_job(spec: JobSpec, lead: Json, workspace: str | None, job: Json | None = None) -> list[Json]:
    """A short Job that joins large code from ConfigMaps onto the volume, which Airflow cannot see, and its parts.

    It runs in the lead's pod template, whose user, pull secrets and nodes suit the volume. The job waits for the file.
    """
    destination = program.large_code_uri(spec, workspace)
    if destination is None or has_scheme(destination):
        return []
    parts = [
        pods.core_object(
            "ConfigMap", f"{code_upload_name(spec)}-{index}", immutable=True, binaryData={f"{index:04d}": "<code>"}
        )
        for index in range(math.ceil(spec.code_size / program.CONFIG_MAP_BYTES))
    ]
    command = [program.python_of(spec), f"{program.FILES}/{program.ENTRY}", "--join", _CHUNKS, destination]
    given = dig(job, "metadata", "labels") or {}
    queue_labels = {key: given[key] for key in _KUEUE_LABELS if key in given}
    changes = {"name": "main", "command": list(map(pods.literal, command)), "args": None, "env": None}
    container = merge(main_container(lead), changes)
    if resources := _small_resources(container.pop("resources", None), is_queued=bool(queue_labels)):
        container["resources"] = resources
    pod = copy.deepcopy(lead["spec"] | {"containers": [container], "restartPolicy": "Never"})
    placement.tolerate(pod, placement.devices_of(lead))
    sources = [{"configMap": {"name": part["metadata"]["name"]}} for part in parts]
    pods.mount(pod, "trainjob-chunks", {"projected": {"sources": sources}}, _CHUNKS)
    template = {"metadata": copy.deepcopy(lead.get("metadata") or {}), "spec": pod}
    body = {"backoffLimit": 3, "ttlSecondsAfterFinished": 30, "template": template}
    upload = pods.core_object("Job", code_upload_name(spec), apiVersion=JOB.api_version, spec=body)
    upload["metadata"]["labels"] = queue_labels
    return [upload, *parts]


def _small_resources(leads: Json | None, *, is_queued: bool) -> Json:
    """A quota may demand each amount that the lead states."""
    if is_queued and not dig(leads, "limits", "cpu"):  # which we never set, so no quota demands it
        return {}  # the job may hold its queue's whole share while it waits for this very upload
    resources = {}
    for section in ("requests", "limits"):
        if amounts := {name: amount for name, amount in _SMALL.items() if dig(leads, section, name)}:
            resources[section] = amounts
    return resources
