"""The jobs that one process follows on a cluster: which changed, and what must be caught before it is lost."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Collection, Coroutine
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_trainjobs.backends.kubernetes import labels, results
from airflow_trainjobs.backends.kubernetes.client import ApiRefusal, Json, KubernetesClient
from airflow_trainjobs.backends.kubernetes.kinds import Kind, kinds_named
from airflow_trainjobs.backends.kubernetes.log_streams import LogStreams
from airflow_trainjobs.backends.kubernetes.logs import LogReader
from airflow_trainjobs.backends.kubernetes.namespace import Namespace, with_events
from airflow_trainjobs.backends.kubernetes.records import Event, PodRecord
from airflow_trainjobs.backends.kubernetes.snapshot import JobSnapshot
from airflow_trainjobs.backends.kubernetes.status import job_status
from airflow_trainjobs.backends.kubernetes.validation import check_namespace, is_name
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable, Unreadable
from airflow_trainjobs.core.spec import JobRef
from airflow_trainjobs.core.status import JobStatus, State

_FEW = 2  # jobs, which cost less to ask about than to watch
_BATCH = 200  # jobs between pauses, for the event loop's sake
_AGAIN_SECONDS = 5
_SYNC_SECONDS = 30
_MAX_RESULT = 200_000  # a job's annotations hold 256 KiB in all
_IN_THE_LOG = "in-the-log"  # not JSON, so that no release reads it as a result
_MAX_RESCUED = 32  # pods of one job


class Rescue(NamedTuple):
    """The last lines of one run of a pod that is on its way out, and the task that reads them."""

    lines: bytearray
    task: asyncio.Task[None]
    restarts: int


@dataclass(slots=True)
class Followed:
    namespace: Namespace
    kind: Kind
    reads_logs: bool = False
    is_saving: bool = False
    preemptions: list[Event] | None = None  # known once its end has been looked into
    rescued: dict[str, Rescue] | None = None  # by pod UID


class KubernetesTracker:
    def __init__(self, client: KubernetesClient) -> None:
        self.reader, self.streams = LogReader(client), LogStreams(client)
        self._client = client
        self._namespaces: dict[str, Namespace] = {}
        self._followed: dict[JobRef, Followed] = {}
        self._is_watching = False
        self._changed: set[JobRef] = set()
        self._any_changed = asyncio.Event()
        self._alarms: dict[JobRef, asyncio.TimerHandle] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._saves = asyncio.Semaphore(4)

    async def follow(self, job: JobRef) -> Followed | None:
        """None when the handle leaves the kind open, and no kind has a job of that name."""
        if followed := self._followed.get(job):
            return followed
        name = job.namespace or self._client.namespace
        check_namespace(name)
        if not is_name(job.name):
            raise BadConfig(f"{job.name!r} cannot be the name of a job on Kubernetes. Check its spelling.")
        kinds = [kind for kind in kinds_named(job.kind) if job.extra.get("api_version") in (None, kind.api_version)]
        kind = kinds[0] if len(kinds) == 1 else await self._find_kind(job, name, kinds)
        if kind is None:
            return None
        if name not in self._namespaces:
            self._namespaces[name] = Namespace(self._client, name, self._touch, self._on_pod)
        self._namespaces[name].cache.follow(job, kind)
        return self._followed.setdefault(job, Followed(self._namespaces[name], kind))

    async def _find_kind(self, job: JobRef, namespace: str, kinds: list[Kind]) -> Kind | None:
        refusals = []
        for kind in kinds:
            try:
                if await self._client.get(kind.path(namespace, job.name)):
                    return kind
            except ApiRefusal as refusal:  # a Role may leave out the kinds that are not used
                refusals.append(refusal)
        if refusals and len(refusals) == len(kinds):
            raise refusals[-1]
        return None

    def forget(self, job: JobRef) -> None:
        self._changed.discard(job)
        self.streams.forget(job)
        if alarm := self._alarms.pop(job, None):
            alarm.cancel()
        if (followed := self._followed.pop(job, None)) is None:
            return
        for rescue in (followed.rescued or {}).values():
            rescue.task.cancel()
        followed.namespace.cache.forget(job)
        if not followed.namespace.cache.followed:
            self._keep(*self._namespaces.pop(followed.namespace.name).stop())

    def kind_of(self, job: JobRef) -> str | None:
        return followed.kind.name if (followed := self._followed.get(job)) else job.kind

    async def observe(self, jobs: Collection[JobRef]) -> dict[JobRef, JobStatus]:
        """Raises only when no job has an answer, so that one bad namespace or kind does not hold up the others."""
        self._is_watching = self._is_watching or len(jobs) > _FEW
        statuses: dict[JobRef, JobStatus] = {}
        errors: dict[JobRef, Exception] = {}
        groups: dict[tuple[Namespace, Kind], dict[JobRef, Followed]] = {}
        for index, job in enumerate(jobs, 1):
            try:
                if followed := await self.follow(job):
                    groups.setdefault((followed.namespace, followed.kind), {})[job] = followed
                else:
                    statuses[job] = job_status(JobSnapshot(None), 0)
                    self._set_alarm(job, _AGAIN_SECONDS)  # no watch would tell of its arrival
            except (Unavailable, TrainJobError) as error:
                errors[job] = error
            if index % _BATCH == 0:
                await asyncio.sleep(0)
        if self._is_watching:
            for namespace, kind in groups:
                self._watch(namespace, kind)
        await asyncio.gather(*(self._observe_group(*key, group, statuses, errors) for key, group in groups.items()))
        if errors and not statuses:
            raise next(iter(errors.values()))
        for job, problem in errors.items():
            if not isinstance(problem, Unreadable):  # the watch tells when such a job is mended
                self._set_alarm(job, _AGAIN_SECONDS)
        return statuses

    def _watch(self, namespace: Namespace, kind: Kind) -> None:
        if namespace.cache.followed:  # its last job may have been forgotten meanwhile
            self._keep(*namespace.watch(kind))

    async def _observe_group(
        self,
        namespace: Namespace,
        kind: Kind,
        group: dict[JobRef, Followed],
        statuses: dict[JobRef, JobStatus],
        errors: dict[JobRef, Exception],
    ) -> None:
        try:
            await asyncio.wait_for(namespace.catch_up(kind), _SYNC_SECONDS)
        except (Unavailable, TrainJobError, TimeoutError) as error:
            slow = Unavailable(f"The jobs and pods of namespace {namespace.name} are still being listed.")
            errors.update(dict.fromkeys(group, slow if isinstance(error, TimeoutError) else error))
            return
        doubtful = []
        for index, (job, followed) in enumerate(group.items(), 1):
            if namespace.is_current(job, kind):
                self._changed.discard(job)
                try:
                    status = self._status(job, followed, namespace.cache.snapshot(job, kind))
                except Unreadable as error:
                    errors[job] = error
                    continue
                # The watch may not have brought a new job yet, nor the pods that explain its end.
                if status.state is not State.MISSING and not (_is_unexplained(status) and followed.preemptions is None):
                    statuses[job] = status
            if job not in statuses:
                doubtful.append(job)
            if index % _BATCH == 0:
                await asyncio.sleep(0)

        async def ask_in_turn() -> None:
            while doubtful:
                job = doubtful.pop()
                try:
                    statuses[job] = await self._ask(job, group[job])
                except (Unavailable, TrainJobError) as error:
                    errors[job] = error

        await asyncio.gather(*(ask_in_turn() for _ in range(min(len(doubtful), 8))))

    async def _ask(self, job: JobRef, followed: Followed) -> JobStatus:
        namespace, kind = followed.namespace, followed.kind
        _, seen = await namespace.ask(job, kind, events=not namespace.is_current(job, kind))
        if _is_unexplained(status := job_status(seen, time.time())) and followed.preemptions is None:
            has_culprit = status.cause is not Cause.LOST and any(one.state is State.FAILED for one in status.replicas)
            followed.preemptions = [] if has_culprit or status.cause is None else await namespace.preemptions(seen)
        return self._status(job, followed, namespace.cache.snapshot(job, kind))

    def _status(self, job: JobRef, followed: Followed, seen: JobSnapshot) -> JobStatus:
        now = time.time()
        status = job_status(with_events(seen, followed.preemptions or []), now)
        if not status.state.is_over and (deadline := seen.sidecar_deadline()) and deadline > now:
            self._set_alarm(job, deadline - now + 0.1)
        needs_saving = status.state is State.SUCCEEDED and seen.job and seen.job.token and not seen.job.has_result
        if needs_saving and self._is_watching and not followed.is_saving and results.has_left_result(seen):
            followed.is_saving = True
            self._start(self._save_quietly(followed, seen), "save")
        is_overruled = status.state is State.FAILED and seen.job and seen.job.verdict.state is State.SUCCEEDED
        if is_overruled and seen.job and seen.job.token and self._is_watching and not followed.is_saving:
            followed.is_saving = True
            self._start(self._overrule_quietly(followed, seen, status), "save")
        return status

    async def _overrule_quietly(self, followed: Followed, seen: JobSnapshot, status: JobStatus) -> None:
        """The evicted pod is about to go, and the job alone would read as a success."""
        with contextlib.suppress(Unavailable, TrainJobError):
            await self.amend(followed, seen, verdict_annotation(status))

    async def _save_quietly(self, followed: Followed, seen: JobSnapshot) -> None:
        """The pods may be deleted before a worker is free to collect the job."""
        with contextlib.suppress(Unavailable, TrainJobError):
            async with self._saves:
                result = await results.read_result(self._client, followed.namespace.name, seen)
                # An empty one too, which would otherwise count as lost with the pods.
                await self.amend(followed, seen, result_annotation(result) or {labels.RESULT: labels.encode(result)})

    async def amend(
        self, followed: Followed, seen: JobSnapshot, annotations: Json, changes: Json | None = None
    ) -> None:
        """Patch this very job, if it is still there."""
        if seen.job and (annotations or changes):
            patch = {"metadata": {"uid": seen.job.uid, "annotations": annotations}} | (changes or {})
            try:
                await self._client.request("PATCH", followed.kind.path(followed.namespace.name, seen.job.name), patch)
            except ApiRefusal as refusal:
                if refusal.status not in (404, 409) and "metadata.uid" not in str(refusal):
                    raise

    async def wait_for_change(self) -> set[JobRef]:
        if not self._is_watching:
            self._is_watching = True
            for followed in self._followed.values():
                self._watch(followed.namespace, followed.kind)
        while not self._changed:
            self._any_changed.clear()
            await self._any_changed.wait()
        changed, self._changed = self._changed, set()
        return changed

    def _touch(self, job: JobRef) -> None:
        self._changed.add(job)
        self._any_changed.set()

    def _set_alarm(self, job: JobRef, seconds: float) -> None:
        if earlier := self._alarms.get(job):
            earlier.cancel()
        self._alarms[job] = asyncio.get_running_loop().call_later(seconds, self._touch, job)

    def _on_pod(self, job: JobRef, pod: PodRecord) -> None:
        followed = self._followed.get(job)
        if followed is None or not self._is_watching or pod.started_at is None:
            return
        self.streams.note_pod(job, pod)
        is_leaving = pod.disruption or (pod.deleted_at and followed.reads_logs)
        # Only Kubeflow's controllers delete a pod for having crashed.
        if not (is_leaving or (pod.exit and pod.exit.code and followed.kind.roles_key)):
            return
        rescued = followed.rescued = followed.rescued or {}
        if pod.uid not in rescued or rescued[pod.uid].restarts != pod.restarts:
            needs_room = pod.uid not in rescued and len(rescued) >= _MAX_RESCUED
            to_replace = next(iter(rescued)) if needs_room else pod.uid
            if replaced := rescued.pop(to_replace, None):
                replaced.task.cancel()
            lines = bytearray()
            task = self._start(self.reader.rescue(followed.namespace.name, pod, lines), "rescue")
            rescued[pod.uid] = Rescue(lines, task, pod.restarts)

    def _start(self, work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        task = asyncio.create_task(work, name=f"trainjobs {name}", context=contextvars.Context())
        self._keep(task)
        return task

    def _keep(self, *tasks: asyncio.Task[None]) -> None:
        for task in tasks:
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        await self.streams.close()
        for index, job in enumerate([*self._followed, *self._alarms], 1):
            self.forget(job)
            if index % _BATCH == 0:
                await asyncio.sleep(0)
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=10)  # results that are being saved
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)


def _is_unexplained(status: JobStatus) -> bool:
    """An end that the pods, as far as we know them, may not have caught up with."""
    if status.state is State.SUCCEEDED:
        return bool(status.replicas) and not status.replicas[0].state.is_over
    return status.state is State.FAILED and status.cause in (Cause.PROGRAM_ERROR, Cause.LOST)


def verdict_annotation(status: JobStatus) -> Json:
    ending = {"state": status.state, "cause": status.cause, "message": status.message, "at": status.finished_at}
    return {labels.VERDICT: labels.encode(ending)}


def result_annotation(result: Json) -> Json:
    """Of a result that does not fit, it notes that there was one, so that losing the pods is not taken for none."""
    if not any(result.values()):
        return {}
    text = labels.encode(result)
    return {labels.RESULT: text if len(text) <= _MAX_RESULT else _IN_THE_LOG}
