"""What we know of one namespace's jobs, pods and warnings, whether from a watch or from asking."""

from __future__ import annotations

from collections.abc import Callable

from airflow_trainjobs.backends.kubernetes.client import Json
from airflow_trainjobs.backends.kubernetes.job_reading import read_job
from airflow_trainjobs.backends.kubernetes.kinds import JOB, RAY_CLUSTER_LABEL, Kind
from airflow_trainjobs.backends.kubernetes.pod_reading import read_pod
from airflow_trainjobs.backends.kubernetes.records import Event, JobRecord, PodRecord, read_event
from airflow_trainjobs.backends.kubernetes.snapshot import UPLOAD_SUFFIX, JobSnapshot, related_names
from airflow_trainjobs.core.spec import JobRef

_MAX_GONE_PODS = 3  # for each replica
_MAX_EVENTS = 10  # for each object


class InformerCache:
    """Deleted jobs and pods are remembered while someone follows them, since they are the evidence."""

    def __init__(
        self,
        on_change: Callable[[JobRef], None] = lambda _: None,
        on_pod: Callable[[JobRef, PodRecord], None] = lambda *_: None,
    ) -> None:
        self.jobs: dict[Kind, dict[str, JobRecord]] = {}
        self.pods: dict[str, dict[str, PodRecord]] = {}  # by the name in their label, then by UID
        self.events: dict[str, dict[str, Event]] = {}  # by their object's name, then by UID
        self.followed: dict[JobRef, Kind] = {}
        self._interested: dict[str, tuple[JobRef, ...]] = {}
        self._on_change, self._on_pod = on_change, on_pod

    def follow(self, job: JobRef, kind: Kind) -> None:
        if job not in self.followed:
            self.followed[job] = kind
            self._note_interest(job)

    def forget(self, job: JobRef) -> None:
        for name in self._names(job):
            if others := tuple(other for other in self._interested.pop(name, ()) if other != job):
                self._interested[name] = others
                continue
            for pod in [pod for pod in self.pods.get(name, {}).values() if pod.is_gone]:
                self.drop_pod(pod)
            if (record := self.jobs.get(self.followed[job], {}).get(name)) and record.is_gone:
                self.drop_job(record)
        del self.followed[job]

    def _names(self, job: JobRef) -> list[str]:
        kind = self.followed[job]
        record = self.jobs.get(kind, {}).get(job.name)
        return related_names(kind, job.name, record.cluster if record else None)

    def _note_interest(self, job: JobRef) -> None:
        for name in self._names(job):
            if job not in (interested := self._interested.get(name, ())):
                self._interested[name] = (*interested, job)

    def _touch(self, name: str) -> None:
        for job in self._interested.get(name, ()):
            self._on_change(job)

    def put_job(self, kind: Kind, item: Json, is_gone: bool = False) -> str:
        record, jobs = read_job(kind, item), self.jobs.setdefault(kind, {})
        known = jobs.get(record.name)
        if known is None or record.version > known.version:
            jobs[record.name] = record
            if record.cluster:
                for job in self._interested.get(record.name, ()):
                    self._note_interest(job)
            self._touch(record.name)
        if is_gone and jobs[record.name].uid == record.uid:
            self.drop_job(jobs[record.name])
        return record.uid

    def drop_job(self, record: JobRecord) -> None:
        if record.name not in self._interested:
            del self.jobs[record.kind][record.name]
        elif not record.is_gone:
            record.is_gone = True
            self._touch(record.name)

    def put_pod(self, item: Json, is_gone: bool = False) -> str:
        if (pod := read_pod(item)) is None:
            return ""
        pods = self.pods.setdefault(pod.group, {})
        known = pods.get(pod.uid)
        if known is None or pod.version > known.version:
            if known and known.deleted_at:
                # The kubelet's final deletion moves the timestamp to after the container's end, as if it had crashed.
                pod.deleted_at = known.deleted_at
            pods[pod.uid] = pod
            self._touch(pod.group)
            if not is_gone:
                for job in self._interested.get(pod.group, ()):
                    self._on_pod(job, pod)
        if is_gone:
            self.drop_pod(pods[pod.uid])
        return pod.uid

    def drop_pod(self, pod: PodRecord) -> None:
        pods = self.pods.get(pod.group, {})
        if pod.group not in self._interested:
            pods.pop(pod.uid, None)
            if not pods:
                self.pods.pop(pod.group, None)
        elif not pod.is_gone:
            pod.is_gone = True
            gone = [one for one in pods.values() if one.is_gone and (one.role, one.index) == (pod.role, pod.index)]
            for old in gone[:-_MAX_GONE_PODS]:
                del pods[old.uid]
            self._touch(pod.group)

    def put_event(self, item: Json, is_gone: bool = False) -> str:
        event, uid = read_event(item), item["metadata"]["uid"]
        events = self.events.setdefault(event.about, {})
        known, events[uid] = events.get(uid), event
        if is_gone or len(events) > _MAX_EVENTS:
            self.drop_event(event.about, uid if is_gone else next(iter(events)))
        if not is_gone and (known is None or known.text != event.text):
            name = event.about  # a pod's name is its job's, and up to four more words
            for _ in range(5):
                self._touch(name)
                name = name.rpartition("-")[0]
        return uid

    def drop_event(self, about: str, uid: str) -> None:
        del self.events[about][uid]
        if not self.events[about]:
            del self.events[about]

    def snapshot(self, job: JobRef, kind: Kind) -> JobSnapshot:
        uid, record = job.extra.get("uid"), self.jobs.get(kind, {}).get(job.name)
        if record and ((job.token and record.token != job.token) or (uid and record.uid != uid)):
            record = None  # another job of the same name
        pods = [pod for pod in self.pods.get(job.name, {}).values() if _belongs(pod, job, kind, record)]
        if record and record.cluster:
            pods += [pod for pod in self.pods.get(record.cluster, {}).values() if pod.label == RAY_CLUSTER_LABEL]
        pods.sort(key=lambda pod: (pod.created_at, not pod.is_gone, pod.name))
        # Only a sensor's job can finish and go before it is collected.
        if record is None or (record.is_gone and job.token):
            return JobSnapshot(None, pods, was_created=bool(record or uid))
        events: list[Event] = []
        for name in related_names(kind, job.name, record.cluster):
            is_only_ours = name == job.name and (kind is JOB or kind.roles_key)
            events += [
                event
                for event in self.events.get(name, {}).values()
                if (event.about_uid == record.uid if is_only_ours else event.at >= record.created_at)
            ]
        events += [one for one in self.events.get(job.name + UPLOAD_SUFFIX, {}).values() if one.at >= record.created_at]
        events += [one for pod in pods for one in self.events.get(pod.name, {}).values() if one.about_uid == pod.uid]
        return JobSnapshot(record, pods, sorted(events, key=lambda event: event.at))


def _belongs(pod: PodRecord, job: JobRef, kind: Kind, record: JobRecord | None) -> bool:
    # Kubeflow's kinds share a label, and a TFJob may have the name of a PyTorchJob.
    if pod.label != kind.pod_label or (kind.roles_key and pod.owner and pod.owner[0] not in (kind.name, JOB.name)):
        return False
    uid = record.uid if record else job.extra.get("uid")
    if uid and pod.owner and pod.owner[0] == kind.name:
        return pod.owner[1] == uid
    token = record.token if record else job.token
    if token and pod.token:
        return pod.token == token
    return record is not None and not (pod.token and pod.token != token) and pod.created_at >= record.created_at
