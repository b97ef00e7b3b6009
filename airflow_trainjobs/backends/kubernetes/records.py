"""The little that we keep of each job, pod and event. The objects themselves are ten times the size."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from airflow_trainjobs.backends.kubernetes import labels
from airflow_trainjobs.backends.kubernetes.client import Json
from airflow_trainjobs.backends.kubernetes.kinds import (
    JOB,
    JOB_LABEL,
    JOBSET_LABEL,
    KUBEFLOW_LABEL,
    RAY_CLUSTER_LABEL,
    RAY_JOB,
    TRAIN_JOB,
    Kind,
    dig,
    main_container,
    runs_our_entry,
)
from airflow_trainjobs.core.errors import Cause, Unreadable
from airflow_trainjobs.core.status import State

SIDECAR_SECONDS = 60
_MAX_LISTED = 512  # replicas of one role that are listed before they have pods
_MESSAGE_CHARACTERS = 1000
_STARTING = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_GENERATED_POD = re.compile(r'(?<=pods) "[^"]+"')


class ControllerStatus(NamedTuple):
    """What a job's controller says of it."""

    state: State = State.PENDING
    message: str = ""
    cause: Cause | None = None  # only where its reason settles that
    at: float | None = None


@dataclass(frozen=True)
class _StoredVerdict:
    """Our own verdict, as an annotation holds it."""

    state: State
    message: str
    cause: Cause | None
    at: float | None


class Exit(NamedTuple):
    code: int
    reason: str
    at: float
    message: str  # the program's results, or after a crash its last lines


class Event(NamedTuple):
    about: str  # the object's name
    about_uid: str | None
    text: str
    at: float


@dataclass(slots=True)
class JobRecord:
    kind: Kind
    name: str
    uid: str
    version: int
    token: str | None
    created_at: float
    deleted_at: float | None
    verdict: ControllerStatus
    conditions: tuple[str, ...]
    replicas: tuple[str, ...]  # the lead first
    gang: int  # how many must have started for the job to count as running
    suspension: str  # why it is held, if it is
    completions: int  # how many of a Job's pods must succeed
    cluster: str | None  # a RayJob's own, and never one that it shares
    sidecar_seconds: float
    has_result: bool
    fails_at_first_fault: bool = False  # a TrainJob from arguments, whose runtime would restart a crashed node
    has_result_in_log: bool = False  # a RayJob from arguments, whose driver runs in no container of its own
    has_run: bool = False  # by a Kubeflow controller's word, which outlasts the pods
    needs_workers: bool = False  # its controller calls it a success without them
    has_unstarted_workers: bool = False  # by the controller's count, which stops at the job's end
    unreadable: Unreadable | None = None
    is_gone: bool = False


@dataclass(slots=True)
class PodRecord:
    name: str
    uid: str
    version: int
    label: str  # which label names its job, and that name
    group: str
    owner: tuple[str, str] | None  # kind and UID
    token: str | None
    role: str
    index: int
    created_at: float
    deleted_at: float | None
    container: str  # the main one, or an init container that failed
    memory_limit: str | None
    is_finished: bool
    restarts: int
    is_restartable: bool
    started_at: float | None
    is_running: bool
    exit: Exit | None  # of the container's latest run
    earlier_exit: Exit | None
    waiting: str
    disruption: tuple[str, float] | None
    sidecars: tuple[str, ...]  # still running, after the main container's end
    is_gone: bool = False

    @property
    def is_live(self) -> bool:
        return not (self.is_gone or self.is_finished)


def moment(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def _words(item: Json) -> str:
    parts = dict.fromkeys(filter(None, (item.get("reason"), item.get("message"))))
    return ": ".join(parts).strip()[:_MESSAGE_CHARACTERS]


def _deleted_at(metadata: Json) -> float | None:
    """When deletion was asked for. The timestamp itself is when the grace period ends."""
    ends = moment(metadata.get("deletionTimestamp"))
    return ends and ends - (metadata.get("deletionGracePeriodSeconds") or 0)


def read_job(kind: Kind, job: Json) -> JobRecord:
    metadata, spec, status = job["metadata"], job.get("spec") or {}, job.get("status") or {}
    holding = [one for one in status.get("conditions") or [] if one.get("status") == "True"]
    conditions = [f"{one['type']} since {one.get('lastTransitionTime')}: {_words(one)}".rstrip(": ") for one in holding]
    if kind is RAY_JOB and status.get("jobDeploymentStatus"):
        conditions.append(f"{status['jobDeploymentStatus']}; Ray says {status.get('jobStatus') or 'nothing yet'}")
    verdict = _ray_verdict(status) if kind is RAY_JOB else _verdict(kind, status, {one["type"]: one for one in holding})
    unreadable = None
    try:
        if stored := labels.read(job, labels.VERDICT, _StoredVerdict):
            verdict = ControllerStatus(stored.state, stored.message, stored.cause, stored.at)
    except Unreadable as error:  # kept for whoever asks about this job, since a whole namespace is being read
        unreadable = error
    suspension = ""
    if spec.get("suspend") or dig(spec, "runPolicy", "suspend"):
        queue = dig(metadata, "labels", labels.KUEUE_QUEUE)
        suspension = f"Queued by Kueue, in {queue}." if queue else "Suspended."
    replicas, gang = _replicas(kind, job)
    needs_workers = labels.annotation(job, labels.NEEDS) == "worker"
    grace = (labels.annotation(job, labels.SIDECAR_SECONDS) or "").strip()
    return JobRecord(
        kind=kind,
        name=metadata["name"],
        uid=metadata["uid"],
        version=int(metadata["resourceVersion"]),
        token=labels.token_of(job),
        created_at=moment(metadata["creationTimestamp"]) or 0,
        deleted_at=_deleted_at(metadata),
        verdict=verdict,
        conditions=tuple(conditions),
        replicas=replicas,
        gang=gang,
        suspension=suspension,
        completions=spec.get("completions") or 1,
        cluster=None if spec.get("clusterSelector") else status.get("rayClusterName"),
        sidecar_seconds=int(grace) if grace.isdecimal() else SIDECAR_SECONDS,
        has_result=labels.annotation(job, labels.RESULT) is not None,
        fails_at_first_fault=kind is TRAIN_JOB and labels.annotation(job, labels.LAYOUT) is not None,
        has_result_in_log=kind is RAY_JOB and runs_our_entry(kind, job),
        has_run=any(one.get("type") == "Running" for one in status.get("conditions") or []),
        needs_workers=needs_workers,
        has_unstarted_workers=needs_workers and _has_unstarted_workers(kind, job),
        unreadable=unreadable,
    )


def _has_unstarted_workers(kind: Kind, job: Json) -> bool:
    counts = dig(job, "status", "replicaStatuses", "Worker")
    wanted = dig(kind.role_specs(job), "worker", "replicas") or 0
    return counts is not None and counts.get("active", 0) + counts.get("succeeded", 0) < wanted


def _verdict(kind: Kind, status: Json, holding: dict[str, Json]) -> ControllerStatus:
    # Succeeded and Failed can both hold. A Job gets an early condition while its pods still end, and its time stands.
    if failed := holding.get("FailureTarget") or holding.get("Failed"):
        words = _words(failed)
        cause = None
        if "DeadlineExceeded" in words or "longer than specified deadline" in words:
            cause = Cause.TIMEOUT
        elif "has condition DisruptionTarget" in words:
            cause = Cause.PREEMPTED
        elif re.search("FailedValidation|ValidationError|RuntimeNotSupported", failed.get("reason") or ""):
            cause = Cause.BAD_CONFIG
        return ControllerStatus(State.FAILED, words, cause, moment(failed.get("lastTransitionTime")))
    if done := holding.get("SuccessCriteriaMet") or holding.get("Complete") or holding.get("Succeeded"):
        return ControllerStatus(
            State.SUCCEEDED, at=moment(done.get("lastTransitionTime") or status.get("completionTime"))
        )
    active = kind is TRAIN_JOB and any(part.get("active") for part in status.get("jobsStatus") or [])
    return _RUNNING if active or "Running" in holding or status.get("ready") else _PENDING


_RUNNING, _PENDING = ControllerStatus(State.RUNNING), ControllerStatus()


def _ray_verdict(status: Json) -> ControllerStatus:
    """Only the deployment's status says whether it is over: a FAILED job may yet be retried."""
    deployment, state, at = status.get("jobDeploymentStatus"), status.get("jobStatus"), moment(status.get("endTime"))
    if deployment == "Complete" and state == "SUCCEEDED":
        return ControllerStatus(State.SUCCEEDED, at=at)
    if deployment not in ("Complete", "Failed", "ValidationFailed"):
        return _RUNNING if (deployment, state) == ("Running", "RUNNING") else _PENDING
    causes = {
        "ValidationFailed": Cause.BAD_CONFIG,
        "DeadlineExceeded": Cause.TIMEOUT,
        "PreRunningDeadlineExceeded": Cause.NO_CAPACITY,
        "STOPPED": Cause.CANCELLED,
    }
    cause = next((causes[word] for word in (deployment, status.get("reason"), state) if word in causes), None)
    return ControllerStatus(State.FAILED, _words(status) or f"{deployment}; Ray says {state}", cause, at)


@lru_cache(maxsize=256)
def _names(counts: tuple[tuple[str, int], ...]) -> tuple[str, ...]:
    return tuple(f"{role}:{index}" for role, count in counts for index in range(min(count, _MAX_LISTED)))


def _replicas(kind: Kind, job: Json) -> tuple[tuple[str, ...], int]:
    spec, together = job.get("spec") or {}, False
    if kind is JOB:
        layout = labels.annotation(job, labels.LAYOUT)
        count = (spec.get("completions") or 1) if spec.get("completionMode") == "Indexed" else 1
        counts = {"master": 1, "worker": count - 1} if layout == "pytorch" else {"worker": count}
        together = layout is not None and (spec.get("parallelism") or 1) >= count
    elif kind is RAY_JOB:
        counts = {"submitter" if spec.get("submissionMode", "K8sJobMode") == "K8sJobMode" else "head": 1}
    elif kind is TRAIN_JOB:
        counts = {"node": dig(spec, "trainer", "numNodes") or 1}
        together = labels.annotation(job, labels.LAYOUT) is not None
    else:
        given = {role: dig(value, "replicas") for role, value in kind.role_specs(job).items()}
        counts = {role: count if isinstance(count, int) else 1 for role, count in given.items()}
        together = not (spec.get("elasticPolicy") or spec.get("enableDynamicWorker") or "launcher" in counts)
        together = together or labels.annotation(job, labels.LAYOUT) == "mpi"
    names = _names(tuple(counts.items()))
    if together:
        return names, len(names)
    return names, min(2, len(names)) if "launcher" in counts else 1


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
        return _words(unscheduled)
    containers = (status.get("initContainerStatuses") or []) + (status.get("containerStatuses") or [])
    waits = [dig(one, "state", "waiting") for one in containers]
    return next((_words(wait) for wait in waits if wait and wait.get("reason") not in _STARTING), "")


def _disruption(status: Json, ended: Exit | None) -> tuple[str, float] | None:
    """Why and when the cluster took the pod away."""
    condition = _condition(status, "DisruptionTarget", "True")
    at = moment(condition.get("lastTransitionTime")) or (ended.at if ended else moment(status.get("startTime")) or 0)
    if condition:
        # Draining a node also marks pods that had ended by themselves. A kubelet may mark one after ending it.
        had_ended = status.get("phase") in ("Succeeded", "Failed") and ended is not None and ended.at < at
        return None if had_ended and condition.get("reason") != "TerminationByKubelet" else (_words(condition), at)
    # Refused or ended by its node, and not for passing a limit of its own on time or disk.
    is_by_node = status.get("phase") == "Failed" and status.get("reason") not in (None, "DeadlineExceeded")
    return (_words(status), at) if is_by_node and "exceed" not in status.get("message", "") else None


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
        deleted_at=_deleted_at(metadata),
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


def read_event(event: Json) -> Event:
    about = event.get("involvedObject") or {}
    # A Job's controller makes up a new pod name for each refused attempt.
    text = _GENERATED_POD.sub("", _words(event)) if about.get("kind") == "Job" else _words(event)
    at = moment(event.get("lastTimestamp") or event.get("eventTime") or event["metadata"].get("creationTimestamp"))
    return Event(about.get("name", ""), about.get("uid"), text, at or 0)
