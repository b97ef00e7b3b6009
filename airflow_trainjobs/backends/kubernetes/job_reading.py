"""Reads a job of any kind into its record."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from airflow_trainjobs.backends.kubernetes import labels
from airflow_trainjobs.backends.kubernetes.client import Json
from airflow_trainjobs.backends.kubernetes.kinds import JOB, RAY_JOB, TRAIN_JOB, Kind, dig, runs_our_entry
from airflow_trainjobs.backends.kubernetes.records import ControllerStatus, JobRecord, deletion_time, in_words, moment
from airflow_trainjobs.core.errors import Cause, Unreadable
from airflow_trainjobs.core.status import State

SIDECAR_SECONDS = 60
_MAX_LISTED = 512  # replicas of one role that are listed before they have pods


@dataclass(frozen=True)
class _StoredVerdict:
    """Our own verdict, as an annotation holds it."""

    state: State
    message: str
    cause: Cause | None
    at: float | None


def read_job(kind: Kind, job: Json) -> JobRecord:
    metadata, spec, status = job["metadata"], job.get("spec") or {}, job.get("status") or {}
    holding = [one for one in status.get("conditions") or [] if one.get("status") == "True"]
    conditions = [
        f"{one['type']} since {one.get('lastTransitionTime')}: {in_words(one)}".rstrip(": ") for one in holding
    ]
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
        deleted_at=deletion_time(metadata),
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
        words = in_words(failed)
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
    return ControllerStatus(State.FAILED, in_words(status) or f"{deployment}; Ray says {state}", cause, at)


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
