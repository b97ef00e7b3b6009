"""What went wrong with each pod, and which replicas are to blame for a job's failure."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from airflow_trainjobs.backends.kubernetes.kinds import RAY_CLUSTER_LABEL
from airflow_trainjobs.backends.kubernetes.records import ControllerStatus, Exit, JobRecord, PodRecord
from airflow_trainjobs.core.errors import Cause

_AFTERMATH_SECONDS = 600  # how long after losing a peer a replica's crash is still put down to that
NEVER_STARTS = ("InvalidImageName", "ErrImageNeverPull")
_BY_WEIGHT = (Cause.BAD_CONFIG, Cause.PREEMPTED, Cause.OUT_OF_MEMORY, Cause.LOST, Cause.PROGRAM_ERROR)


@dataclass(frozen=True)
class Fault:
    cause: Cause
    reason: str
    at: float
    pod: PodRecord
    code: int | None = None


def _is_own_crash(pod: PodRecord, ended: Exit) -> bool:
    """As opposed to an end that deleting the pod brought about. Times are in whole seconds."""
    if pod.deleted_at is None or ended.at < pod.deleted_at or ended.reason == "OOMKilled":
        return ended.code != 0
    return ended.at == pod.deleted_at and ended.code not in (0, 137, 143)


def _fault(pod: PodRecord) -> Fault | None:
    code = pod.exit.code if pod.exit else None
    if pod.waiting.startswith(NEVER_STARTS):
        return Fault(Cause.BAD_CONFIG, f"cannot start ({pod.waiting})", pod.created_at, pod)
    if pod.disruption:
        return Fault(Cause.PREEMPTED, f"was disrupted ({pod.disruption[0]})", pod.disruption[1], pod, code)
    for ended in (pod.exit, pod.earlier_exit):
        if ended and _is_own_crash(pod, ended):
            return _crash(pod, ended)
    if (pod.deleted_at or pod.is_gone) and code != 0:
        return Fault(Cause.LOST, "had its pod deleted", pod.deleted_at or float("inf"), pod, code)
    return None


def _crash(pod: PodRecord, ended: Exit) -> Fault:
    if ended.reason == "OOMKilled":
        why = f"at its {pod.memory_limit} limit" if pod.memory_limit else "when its node ran out of memory"
        return Fault(Cause.OUT_OF_MEMORY, f"was killed {why} (OOMKilled, exit {ended.code})", ended.at, pod, ended.code)
    reason = f"exited with code {ended.code}"
    if ended.reason in ("StartError", "ContainerCannotRun"):
        reason = f"could not be started ({ended.message.strip()[:300]})"
    elif ended.reason not in ("", "Error"):
        reason += f" ({ended.reason})"
    if pod.started_at is None and ended.reason == "Error":
        reason += f" in container {pod.container}"
    return Fault(Cause.PROGRAM_ERROR, reason, ended.at, pod, ended.code)


def replica_faults(job: JobRecord, replicas: dict[str, list[PodRecord]], verdict: ControllerStatus) -> dict[str, Fault]:
    """Each replica's most telling fault. While the job goes on, only those that it has not got over."""
    found = {}
    for name, pods in replicas.items():
        faults = _faults_at_end(pods, verdict) if verdict.state.is_over else _current_faults(pods)
        if not faults:
            continue
        telling = min(reversed(_recent(faults)), key=lambda fault: (fault.cause is Cause.LOST, _weight(fault)))
        if not _is_ray_shutdown(telling, job):
            found[name] = telling
    return found


def _faults_at_end(pods: list[PodRecord], verdict: ControllerStatus) -> list[Fault]:
    """Deletions say nothing once the pod is replaced, or when the controller makes them on giving up."""
    gave_up = "specified backoff limit" in verdict.message and "BackoffLimitExceeded" not in verdict.message
    faults = []
    for pod in pods:
        fault = _fault(pod)
        if fault is None:
            continue
        if fault.cause is not Cause.LOST or (pod is pods[-1] and fault.at <= (verdict.at or 0) and not gave_up):
            faults.append(fault)
    return faults


def _current_faults(pods: list[PodRecord]) -> list[Fault]:
    """That of the latest pod to have run, unless it was only deleted."""
    ran = [pod for pod in pods if pod.started_at or pod.exit]
    fault = _fault(ran[-1]) if ran else None
    return [fault] if fault and fault.cause is not Cause.LOST else []


def _is_ray_shutdown(fault: Fault, job: JobRecord) -> bool:
    """KubeRay deletes a job's cluster in the very second in which the job ends, and Ray then exits with any code."""
    pod, ended_at = fault.pod, job.verdict.at
    if pod.label != RAY_CLUSTER_LABEL or pod.disruption or not (pod.deleted_at and ended_at):
        return False
    return fault.at >= pod.deleted_at >= ended_at and fault.cause is not Cause.OUT_OF_MEMORY


def _weight(fault: Fault) -> int:
    return _BY_WEIGHT.index(fault.cause)


def _recent(faults: Collection[Fault]) -> list[Fault]:
    last = max(fault.at for fault in faults)
    return [fault for fault in faults if fault.at >= last - _AFTERMATH_SECONDS]


def to_blame(faults: dict[str, Fault], settled: Cause | None) -> dict[str, Fault]:
    """When one replica goes its peers crash too, so the weightiest cause stands, and its earliest fault is first."""
    recent = _recent(faults.values()) if faults else []
    first_other = min((fault.at for fault in recent if fault.cause is not Cause.LOST), default=float("inf"))
    recent = [fault for fault in recent if fault.cause is not Cause.LOST or fault.at < first_other]
    cause = settled or (min(recent, key=_weight).cause if recent else None)
    blamed = {name: fault for name, fault in faults.items() if fault in recent and fault.cause is cause}
    return dict(sorted(blamed.items(), key=lambda item: item[1].at))


def failed_nodes(replicas: dict[str, list[PodRecord]]) -> list[Fault]:
    """Crashes and evictions. A pod that was only deleted may have been suspended by Kueue, and then comes back."""
    faults = [_fault(pod) for name, pods in replicas.items() if name.startswith("node:") for pod in pods]
    return [fault for fault in faults if fault and fault.cause is not Cause.LOST and fault.pod.started_at]


def crashed_ray_nodes(pods: Sequence[PodRecord]) -> list[Fault]:
    """KubeRay would replace for ever a node that has no Ray, or that cannot install the job's requirements."""
    faults = [_fault(pod) for pod in pods if pod.label == RAY_CLUSTER_LABEL and pod.started_at]
    return [fault for fault in faults if fault and fault.cause in (Cause.PROGRAM_ERROR, Cause.OUT_OF_MEMORY)]
