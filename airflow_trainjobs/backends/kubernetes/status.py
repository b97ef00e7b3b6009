"""A job's status, from what its controller says and what its pods show."""

from __future__ import annotations

from airflow_trainjobs.backends.kubernetes.admission import lasting_refusal
from airflow_trainjobs.backends.kubernetes.faults import (
    NEVER_STARTS,
    Fault,
    crashed_ray_nodes,
    failed_nodes,
    replica_faults,
    to_blame,
)
from airflow_trainjobs.backends.kubernetes.kinds import JOB, RAY_CLUSTER_LABEL, RAY_JOB, TRAIN_JOB
from airflow_trainjobs.backends.kubernetes.records import ControllerStatus, JobRecord, PodRecord
from airflow_trainjobs.backends.kubernetes.snapshot import UPLOAD_SUFFIX, JobSnapshot
from airflow_trainjobs.backends.kubernetes.workers import needed_workers, with_workers
from airflow_trainjobs.core.errors import Cause
from airflow_trainjobs.core.status import JobStatus, Replica, State

_SOLE_DECIDERS = ("master:0", "chief:0", "launcher:0")
_MAX_EVENTS = 20
_FRESH_SECONDS = 60


def job_status(seen: JobSnapshot, now: float) -> JobStatus:
    job, replicas = seen.job, seen.pods_by_replica()
    has_live_resources = bool(seen.live_pods())
    if job is None or (job.is_gone and not job.verdict.state.is_over):
        # Kubernetes forgets nothing, so a job that was there has been deleted.
        if seen.was_created or job or seen.pods:
            return JobStatus(State.MISSING, Cause.CANCELLED, "It was deleted.", has_live_resources=has_live_resources)
        return JobStatus(State.MISSING, Cause.LOST, "The cluster has no such job.")

    if job.unreadable:
        raise job.unreadable.with_traceback(None)
    verdict = with_workers(job.verdict, job, replicas)
    if _is_ended_by_deletion(job, verdict):
        verdict = ControllerStatus(State.FAILED, "It was deleted.", Cause.CANCELLED, job.deleted_at)
    elif not verdict.state.is_over:
        verdict = with_workers(_unfinished(seen, job, replicas, now), job, replicas)
        has_live_resources = True
    if verdict.state is State.SUCCEEDED and (evicted := _cut_short(job, replicas, verdict)):
        message = f"The program in {evicted.name} exited with code 0 on being told to stop, so it has not finished."
        verdict = ControllerStatus(State.FAILED, message, Cause.PREEMPTED, verdict.at)
    faults = replica_faults(job, replicas, verdict) if verdict.state is not State.SUCCEEDED else {}
    cause, message = verdict.cause, verdict.message
    if verdict.state is State.FAILED:
        faults = to_blame(faults, cause)
        cause = cause or next((fault.cause for fault in faults.values()), None)
        if cause is None and (preempted := [one.text for one in seen.events if one.text.startswith("Preempted")]):
            cause, message = Cause.PREEMPTED, preempted[-1]
        if cause is Cause.PROGRAM_ERROR and _has_given_up_on_master(job, replicas, faults):
            cause, message = Cause.NO_CAPACITY, "The master had not started when a worker's init-pytorch gave up on it."
    if verdict.state.is_over and not seen.pods and cause is None and job.kind is not RAY_JOB:
        message = f"{message}\nIts pods are gone, so their logs and exit codes are missing.".strip()
    has_run = verdict.state is not State.PENDING or (job.kind is not RAY_JOB and _gang_has_started(job, replicas))
    started_at = _started_at(job, replicas) if has_run else None
    is_being_deleted = job.deleted_at is not None and not job.is_gone
    return JobStatus(
        state=verdict.state,
        cause=(cause or Cause.PROGRAM_ERROR) if verdict.state is State.FAILED else None,
        message=message,
        replicas=[_replica(name, pods, faults.get(name), verdict.state) for name, pods in replicas.items()],
        events=[*job.conditions, *_warnings(seen)],
        started_at=started_at,
        finished_at=max(verdict.at, started_at or 0) if verdict.at else None,
        has_live_resources=verdict.state.is_over and (has_live_resources or is_being_deleted),
        is_suspended=verdict.state is State.PENDING and bool(job.suspension),
    )


def _has_given_up_on_master(job: JobRecord, replicas: dict[str, list[PodRecord]], faults: dict[str, Fault]) -> bool:
    has_run = job.has_run or any(pod.started_at for pod in replicas.get("master:0", []))
    return not has_run and bool(faults) and all(fault.pod.container == "init-pytorch" for fault in faults.values())


def _is_ended_by_deletion(job: JobRecord, verdict: ControllerStatus) -> bool:
    """It is being deleted, and has not ended, or failed only once that had begun."""
    if not job.deleted_at:
        return False
    return not verdict.state.is_over or (verdict.state is State.FAILED and (verdict.at or 0) > job.deleted_at)


def _cut_short(job: JobRecord, replicas: dict[str, list[PodRecord]], success: ControllerStatus) -> PodRecord | None:
    """A controller counts any exit code 0 as success, even from a program that only saved its work when evicted."""
    needs_all = job.kind is JOB or job.fails_at_first_fault
    deciders = [] if job.kind is RAY_JOB else list(replicas.values())[: None if needs_all else 1]
    deciders += needed_workers(job, replicas).values()
    for pod in (pods[-1] for pods in deciders if pods):
        if pod.disruption and pod.exit and pod.exit.code == 0:
            why, at = pod.disruption
            # A kubelet may mark a pod only after ending it.
            if at <= pod.exit.at or (why.startswith("TerminationByKubelet") and at <= (success.at or 0)):
                return pod
    return None


def _gang_has_started(job: JobRecord, replicas: dict[str, list[PodRecord]]) -> bool:
    """A TrainJob's initializers only fetch data, and MPI's workers idle until their launcher starts."""
    started = {name for name, pods in replicas.items() if any(pod.started_at for pod in pods)}
    is_launched = "launcher:0" in started or "launcher:0" not in replicas
    return is_launched and sum("initializer:" not in name for name in started) >= job.gang


def _started_at(job: JobRecord, replicas: dict[str, list[PodRecord]]) -> float | None:
    """When the last of its gang started, since the others only wait until then."""
    starts = {}
    for name, pods in replicas.items():
        times = [pod.started_at for pod in pods if pod.started_at and pod.label != RAY_CLUSTER_LABEL]
        if times:
            starts[name] = min(times)
    if not starts or not _gang_has_started(job, replicas):
        return min(starts.values(), default=None)
    gang = sorted(at for name, at in starts.items() if "initializer:" not in name)[: job.gang]
    return max([*gang, starts.get("launcher:0", min(starts.values()))])


def _unfinished(
    seen: JobSnapshot, job: JobRecord, replicas: dict[str, list[PodRecord]], now: float
) -> ControllerStatus:
    """The controller's word counts for little here: an unschedulable Job is "active"."""
    if job.suspension:
        return ControllerStatus(State.PENDING, job.suspension)
    latest = {name: pods[-1] for name, pods in replicas.items() if pods and not pods[-1].is_gone}
    if any(pod.waiting.startswith(NEVER_STARTS) for pod in latest.values()):
        return ControllerStatus(State.FAILED, "A container can never start.", Cause.BAD_CONFIG)
    if refusal := _refusal(seen, job, len(latest), now):
        return refusal
    if job.fails_at_first_fault and (faults := failed_nodes(replicas)):
        return ControllerStatus(State.FAILED, "A node has failed.", at=min(fault.at for fault in faults))
    if job.has_result_in_log and not replicas.get("submitter:0") and (faults := crashed_ray_nodes(seen.pods)):
        return ControllerStatus(State.FAILED, "A Ray node could not start.", at=min(fault.at for fault in faults))
    if job.kind is TRAIN_JOB and not seen.pods:
        refusals = [one.text for one in seen.events if one.text.startswith("TrainJobResourcesCreationFailed")]
        if refusals and "denied the request" in refusals[-1]:  # JobSet's webhook, which will never think again
            return ControllerStatus(State.FAILED, refusals[-1], Cause.BAD_CONFIG)
        if refusals:
            return ControllerStatus(State.PENDING, refusals[-1])
    deadline = seen.sidecar_deadline()
    if deadline and now >= deadline and job.kind is not RAY_JOB and (ended := _despite_sidecars(job, replicas, latest)):
        return ended
    if job.kind is RAY_JOB or not seen.pods:
        is_running = job.verdict.state is State.RUNNING
    else:
        # A pod that has just ended is about to end the job or be replaced, which is no reason to call it waiting.
        is_running = _gang_has_started(job, replicas) and any(pod.started_at for pod in latest.values())
    if is_running:
        return ControllerStatus(State.RUNNING)
    why = [f"{name} cannot start: {pod.waiting}" for name, pod in latest.items() if pod.waiting]
    if not why and len(latest) < job.gang:
        why = [event.text for event in reversed(seen.events) if event.text.startswith("Failed")]
    return ControllerStatus(State.PENDING, why[0] if why else "")


def _refusal(seen: JobSnapshot, job: JobRecord, pod_count: int, now: float) -> ControllerStatus | None:
    """An event outlasts what it tells of, so it counts only while pods are lacking and none has come since."""
    for event in reversed(seen.events):
        if not event.text.startswith("FailedCreate"):
            continue
        if event.about == f"{job.token}{UPLOAD_SUFFIX}":  # whose pods we do not follow
            is_current = now - event.at < _FRESH_SECONDS
        else:
            is_current = pod_count < job.gang and all(pod.created_at <= event.at for pod in seen.pods)
        if is_current and (message := lasting_refusal(event.text)):
            return ControllerStatus(State.FAILED, message, Cause.BAD_CONFIG)
    return None


def _despite_sidecars(
    job: JobRecord, replicas: dict[str, list[PodRecord]], latest: dict[str, PodRecord]
) -> ControllerStatus | None:
    """A pod ends only with its last container, so a proxy that stays up would keep the job open for ever."""
    for pod in latest.values():
        if pod.sidecars and pod.exit and pod.exit.code and not pod.is_restartable and not pod.deleted_at:
            return ControllerStatus(State.FAILED, _outlived(pod), at=pod.exit.at)
    lead = next(iter(replicas))
    role = lead.partition(":")[0] if job.kind in (JOB, TRAIN_JOB) or lead not in _SOLE_DECIDERS else None
    names = [name for name in replicas if job.kind is JOB or name == lead or name.partition(":")[0] == role]
    deciders = [pod for name in names for pod in replicas[name] if pod is latest.get(name) or pod.is_live]
    blocked = [pod for pod in deciders if pod.sidecars]
    if sum(pod.exit.code == 0 for pods in replicas.values() for pod in pods if pod.exit) < job.completions:
        return None
    if blocked and set(names) <= set(latest) and all(pod.exit and pod.exit.code == 0 for pod in deciders):
        return ControllerStatus(
            State.SUCCEEDED, _outlived(blocked[0]), at=max(pod.exit.at for pod in deciders if pod.exit)
        )
    return None


def _outlived(pod: PodRecord) -> str:
    return f"The program in {pod.name} has ended, and container {', '.join(pod.sidecars)} keeps the pod open."


def _replica(name: str, pods: list[PodRecord], fault: Fault | None, job_state: State) -> Replica:
    pod = pods[-1] if pods else None
    if fault:
        has_recovered = fault.pod.is_running and not fault.pod.disruption and not job_state.is_over
        reason = fault.reason + (f", and was restarted ({fault.pod.restarts} so far)" if has_recovered else "")
        state = State.RUNNING if has_recovered else State.FAILED
        return Replica(name, state, fault.code, reason, f"pod {fault.pod.name}")
    where = f"pod {pod.name}" if pod else ""
    if pod and pod.exit and pod.exit.code == 0:
        return Replica(name, State.SUCCEEDED, 0, where=where)
    if pod and pod.is_live:
        return Replica(name, State.RUNNING if pod.is_running else State.PENDING, where=where)
    return Replica(name, State.MISSING if job_state.is_over else State.PENDING, where=where)


def _warnings(seen: JobSnapshot) -> list[str]:
    texts = [f"{event.about}: {event.text}" for event in seen.events]
    texts += [_outlived(pod) for pod in seen.pods if pod.sidecars and pod.is_live]
    return list(dict.fromkeys(texts))[-_MAX_EVENTS:]
