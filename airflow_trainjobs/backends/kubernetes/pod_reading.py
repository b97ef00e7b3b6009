"""Reads a pod into its record."""

from __future__ import annotations

import sys

from airflow_trainjobs.backends.kubernetes import labels
from airflow_trainjobs.backends.kubernetes.client import Json
from airflow_trainjobs.backends.kubernetes.kinds import (
    JOB_LABEL,
    JOBSET_LABEL,
    KUBEFLOW_LABEL,
    RAY_CLUSTER_LABEL,
    dig,
    main_container,
)
from airflow_trainjobs.backends.kubernetes.records import Exit, PodRecord, deletion_time, in_words, moment

_STARTING = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")


def _place(labels: dict[str, str], annotations: dict[str, str]) -> tuple[str, str, str] | None:
    """The label that names the pod's job, and the pod's role and index."""
    index = annotations.get("batch.kubernetes.io/job-completion-index", "0")
    if KUBEFLOW_LABEL in labels:
        role = labels.get("training.kubeflow.org/replica-type") or labels.get("training.kubeflow.org/job-role")
        return KUBEFLOW_LABEL, role or "worker", labels.get("training.kubeflow.org/replica-index", "0")
    if JOBSET_LABEL in labels:
        return JOBSET_LABEL, labels.get("jobset.sigs.k8s.io/replicatedjob-name", "node"), index
    if RAY_CLUSTER_LABEL in labels:
        return RAY_CLUSTER_LABEL, labels.get("ray.io/node-type", "worker"), "0"
    return (JOB_LABEL, "worker", index) if JOB_LABEL in labels else None


def _exit(state: Json | None) -> Exit | None:
    # A kubelet makes up that reason, and exit code 137, for a container that was not running when its pod was stopped.
    if not (ended := dig(state, "terminated")) or ended.get("reason") == "ContainerStatusUnknown":
        return None
    at = moment(ended.get("finishedAt")) or 0
    return Exit(ended.get("exitCode", 0), ended.get("reason", ""), at, ended.get("message", ""))


def _latest_exit(container: Json) -> Exit | None:
    state = container.get("state") or {}
    return None if "running" in state else _exit(state) or _exit(container.get("lastState"))


def _has_crashed(container: Json) -> bool:
    ended = _latest_exit(container)
    return bool(ended and ended.code)


def _condition(status: Json, kind: str, value: str) -> Json:
    return next((one for one in status.get("conditions") or [] if (one["type"], one["status"]) == (kind, value)), {})


def _waiting(status: Json) -> str:
    if unscheduled := _condition(status, "PodScheduled", "False"):
        return in_words(unscheduled)
    containers = (status.get("initContainerStatuses") or []) + (status.get("containerStatuses") or [])
    waits = [dig(one, "state", "waiting") for one in containers]
    return next((in_words(wait) for wait in waits if wait and wait.get("reason") not in _STARTING), "")


def _disruption(status: Json, ended: Exit | None) -> tuple[str, float] | None:
    """Why and when the cluster took the pod away."""
    condition = _condition(status, "DisruptionTarget", "True")
    at = moment(condition.get("lastTransitionTime")) or (ended.at if ended else moment(status.get("startTime")) or 0)
    if condition:
        # Draining a node also marks pods that had ended by themselves. A kubelet may mark one after ending it.
        had_ended = status.get("phase") in ("Succeeded", "Failed") and ended is not None and ended.at < at
        return None if had_ended and condition.get("reason") != "TerminationByKubelet" else (in_words(condition), at)
    # Refused or ended by its node, and not for passing a limit of its own on time or disk.
    is_by_node = status.get("phase") == "Failed" and status.get("reason") not in (None, "DeadlineExceeded")
    return (in_words(status), at) if is_by_node and "exceed" not in status.get("message", "") else None


def read_pod(pod: Json) -> PodRecord | None:
    """None for a pod that is no job's."""
    metadata, status = pod["metadata"], pod.get("status") or {}
    if (place := _place(metadata.get("labels") or {}, metadata.get("annotations") or {})) is None:
        return None
    label, role, index = place
    if role == "worker" and metadata["labels"].get("training.kubeflow.org/operator-name") == "mpi-operator":
        index = metadata["name"].rpartition("-")[2]  # with runLauncherAsWorker, its label counts from 1
    main, containers = main_container(pod), status.get("containerStatuses") or []
    inits = status.get("initContainerStatuses") or []
    shown: Json = next((one for one in containers if one["name"] == main["name"]), {})
    runs = [*(shown.get("state") or {}).values(), *(shown.get("lastState") or {}).values()]
    starts = [moment(run.get("startedAt")) for run in runs]
    started_at = min((at for at in starts if at and at > 0), default=None)
    if not runs or (started_at is None and not _latest_exit(shown)):
        shown = next((one for one in inits if _has_crashed(one)), shown)
    exit_, is_running = _latest_exit(shown), "running" in (shown.get("state") or {})

    owner = next((one for one in metadata.get("ownerReferences") or [] if one.get("controller")), None)
    return PodRecord(
        name=metadata["name"],
        uid=metadata["uid"],
        version=int(metadata["resourceVersion"]),
        label=label,
        group=metadata["labels"][label],
        owner=(sys.intern(owner["kind"]), owner["uid"]) if owner else None,
        token=labels.token_of(pod),
        role=sys.intern(role.lower()),
        index=int(index) if index.isdecimal() else 0,
        created_at=moment(metadata["creationTimestamp"]) or 0,
        deleted_at=deletion_time(metadata),
        container=sys.intern(shown.get("name") or main["name"]),
        memory_limit=dig(main, "resources", "limits", "memory"),
        is_finished=status.get("phase") in ("Succeeded", "Failed"),
        restarts=shown.get("restartCount", 0),
        is_restartable=pod["spec"].get("restartPolicy") != "Never",
        started_at=started_at,
        is_running=is_running,
        exit=exit_,
        earlier_exit=_exit(shown.get("lastState")),
        waiting=_waiting(status),
        disruption=_disruption(status, exit_),
        sidecars=tuple(one["name"] for one in containers if exit_ and "running" in (one.get("state") or {})),
    )
