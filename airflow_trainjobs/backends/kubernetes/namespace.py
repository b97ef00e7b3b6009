"""Keeps a namespace's cache current: by asking about one job, or by watches that all its jobs share."""

from __future__ import annotations

import asyncio
import dataclasses
import re
from collections.abc import Callable, Iterable
from functools import partial

from airflow_trainjobs.backends.kubernetes.client import Json, KubernetesClient, resource_path
from airflow_trainjobs.backends.kubernetes.informer_cache import InformerCache
from airflow_trainjobs.backends.kubernetes.kinds import RAY_CLUSTER_LABEL, RAY_JOB, Kind
from airflow_trainjobs.backends.kubernetes.list_watch import ListWatch
from airflow_trainjobs.backends.kubernetes.records import Event, PodRecord, read_event
from airflow_trainjobs.backends.kubernetes.snapshot import JobSnapshot, related_names
from airflow_trainjobs.core.errors import Unavailable
from airflow_trainjobs.core.spec import JobRef

_WARNINGS = "type=Warning"


class Namespace:
    def __init__(
        self,
        client: KubernetesClient,
        name: str,
        on_change: Callable[[JobRef], None] = lambda _: None,
        on_pod: Callable[[JobRef, PodRecord], None] = lambda *_: None,
    ) -> None:
        self.name, self.cache = name, InformerCache(on_change, on_pod)
        self.pods_path, self._events_path = (resource_path("v1", plural, name) for plural in ("pods", "events"))
        self._client, self._on_change = client, on_change
        self._watches: dict[Kind | str, ListWatch] = {}
        self._only: JobRef | None = None

    def watch(self, kind: Kind) -> list[asyncio.Task[None]]:
        """Returns any watches that this replaced. A worker with one job does not read the whole namespace for it."""
        cache, followed, ended = self.cache, self.cache.followed, []
        start = partial(ListWatch, self._client, on_health=self._touch_all)
        if self._only and (len(followed) > 1 or self._only not in followed):
            ended = self.stop()
        if not self._watches:
            self._only = next(iter(followed)) if len(followed) == 1 and kind is not RAY_JOB else None
            pods = {"labelSelector": f"{kind.pod_label}={self._only.name}"} if self._only else {}
            warnings = {"fieldSelector": _WARNINGS}
            self._watches["pods"] = start(self.pods_path, pods, put=cache.put_pod, keep_only=self._keep_pods)
            self._watches["events"] = start(
                self._events_path, warnings, put=cache.put_event, keep_only=self._keep_events
            )
        if kind not in self._watches:
            jobs = {"fieldSelector": f"metadata.name={self._only.name}"} if self._only else {}
            put, keep_only = partial(cache.put_job, kind), partial(self._keep_jobs, kind)
            self._watches[kind] = start(kind.path(self.name), jobs, put=put, keep_only=keep_only)
        return ended

    def stop(self) -> list[asyncio.Task[None]]:
        tasks = [watch.task for watch in self._watches.values()]
        for task in tasks:
            task.cancel()
        self._watches, self._only = {}, None
        return tasks

    def _touch_all(self) -> None:
        for job in self.cache.followed:
            self._on_change(job)

    def is_current(self, job: JobRef, kind: Kind) -> bool:
        is_covered = kind in self._watches and self._only in (None, job)
        return is_covered and self._watches[kind].is_current and self._watches["pods"].is_current

    async def catch_up(self, kind: Kind) -> None:
        """Raises what keeps the watches from being current. Warnings are not worth holding a status back for."""
        watches = [self._watches[key] for key in (kind, "pods", "events") if key in self._watches]
        for watch in watches:
            await watch.has_tried.wait()
        for watch in watches[:2]:
            if not watch.is_current:
                error = watch.error or Unavailable(f"The watch on namespace {self.name} was replaced.")
                raise error.with_traceback(None)

    def _covers(self, name: str) -> bool:
        return self._only is None or self._only.name == name

    def _keep_jobs(self, kind: Kind, listed: set[str], version: int) -> None:
        for record in list(self.cache.jobs.get(kind, {}).values()):
            if record.uid not in listed and record.version <= version and self._covers(record.name):
                self.cache.drop_job(record)

    def _keep_pods(self, listed: set[str], version: int, among: Iterable[PodRecord] | None = None) -> None:
        if among is None:
            among = [pod for name, pods in self.cache.pods.items() if self._covers(name) for pod in pods.values()]
        for pod in [pod for pod in among if pod.uid not in listed and pod.version <= version]:
            self.cache.drop_pod(pod)

    def _keep_events(self, listed: set[str], _version: int) -> None:
        for key in [(about, uid) for about, events in self.cache.events.items() for uid in events if uid not in listed]:
            self.cache.drop_event(*key)

    async def ask(self, job: JobRef, kind: Kind, *, events: bool = False) -> tuple[Json | None, JobSnapshot]:
        """The job as it is now, whatever the watches have delivered; and the object itself, if it is this very job."""
        cache, known = self.cache, self.cache.jobs.get(kind, {}).get(job.name)
        found = await self._client.get(kind.path(self.name, job.name))
        if found:
            cache.put_job(kind, found)
        elif known and cache.jobs[kind].get(job.name) is known:
            cache.drop_job(known)
        cluster = record.cluster if (record := cache.jobs.get(kind, {}).get(job.name)) else None
        await self._ask_pods(kind.pod_label, job.name)
        if cluster:
            await self._ask_pods(RAY_CLUSTER_LABEL, cluster)
        # Only an event tells that its pods are refused, which ends a job.
        lacks_pods = record and not record.verdict.state.is_over and len(cache.pods.get(job.name, ())) < record.gang
        if found and (events or (lacks_pods and not self.is_current(job, kind))):
            for name in related_names(kind, job.name, cluster):
                selector = {"fieldSelector": f"{_WARNINGS},involvedObject.name={name}"}
                await self._client.list_each(self._events_path, cache.put_event, selector)
        seen = cache.snapshot(job, kind)
        return found if seen.job and found and seen.job.uid == found["metadata"]["uid"] else None, seen

    async def _ask_pods(self, label: str, name: str) -> None:
        listed: set[str] = set()
        selector = {"labelSelector": f"{label}={name}"}
        version = await self._client.list_each(
            self.pods_path, lambda pod: listed.add(self.cache.put_pod(pod)), selector
        )
        known = [pod for pod in self.cache.pods.get(name, {}).values() if pod.label == label]
        self._keep_pods(listed, int(version), known)

    async def preemptions(self, seen: JobSnapshot) -> list[Event]:
        """The scheduler's event outlasts the pod. It is no warning, so the watch does not carry it."""
        found: list[Event] = []
        if job := seen.job:
            pod_name = re.compile(rf"{re.escape(job.name)}(-node-0)?(-[a-z]+-\d+|(-\d+)?-[a-z0-9]{{5}})")

            def take(item: Json) -> None:
                if pod_name.fullmatch((event := read_event(item)).about) and event.at >= job.created_at:
                    found.append(event)

            await self._client.list_each(self._events_path, take, {"fieldSelector": "reason=Preempted"})
        return found


def with_events(seen: JobSnapshot, events: list[Event]) -> JobSnapshot:
    return dataclasses.replace(seen, events=[*seen.events, *events]) if events else seen
