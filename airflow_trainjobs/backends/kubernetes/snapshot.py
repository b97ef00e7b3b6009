"""One job with its pods and events, as they are known at one moment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from airflow_trainjobs.backends.kubernetes.kinds import JOB_LABEL, RAY_CLUSTER_LABEL, RAY_JOB, Kind
from airflow_trainjobs.backends.kubernetes.records import Event, JobRecord, PodRecord

UPLOAD_SUFFIX = "-code"  # of the Job that carries large code


@dataclass(frozen=True)
class JobSnapshot:
    job: JobRecord | None
    pods: Sequence[PodRecord] = ()  # oldest first, with those seen to go
    events: Sequence[Event] = ()
    was_created: bool = False  # known even if the job is gone

    def pods_by_replica(self) -> dict[str, list[PodRecord]]:
        """The lead first. Ray's workers have no index, so they are numbered by age."""
        names = self.job.replicas if self.job else ()
        found: dict[str, list[PodRecord]] = {name: [] for name in names}
        ray_workers = 0
        for pod in self.pods:
            name = f"{pod.role}:{pod.index}"
            if pod.label == RAY_CLUSTER_LABEL and pod.role == "worker":
                name, ray_workers = f"worker:{ray_workers}", ray_workers + 1
            elif pod.label == JOB_LABEL and self.job and self.job.kind is RAY_JOB:
                name = "submitter:0"
            elif pod.label == JOB_LABEL and names[:1] == ("master:0",):
                name = f"worker:{pod.index - 1}" if pod.index else "master:0"
            found.setdefault(name, []).append(pod)
        if "launcher:0" in found:  # a Trainer runtime for MPI
            found = {"launcher:0": found["launcher:0"]} | found
        return found

    def live_pods(self) -> list[PodRecord]:
        """A Ray cluster is for KubeRay to stop, which would only replace its pods."""
        is_kept = self.job is not None and not self.job.is_gone
        return [pod for pod in self.pods if pod.is_live and not (is_kept and pod.label == RAY_CLUSTER_LABEL)]

    def sidecar_deadline(self) -> float | None:
        """When the sidecars that outlive their programs have had their time."""
        ends = [pod.exit.at for pod in self.pods if pod.exit and pod.sidecars and pod.is_live]
        return max(ends) + self.job.sidecar_seconds if ends and self.job else None


def related_names(kind: Kind, name: str, cluster: str | None = None) -> list[str]:
    """The objects whose events tell why a job has no pods."""
    child = {"TrainJob": f"{name}-node-0", "MPIJob": f"{name}-launcher"}.get(kind.name, cluster)
    return [name, child] if child else [name]
