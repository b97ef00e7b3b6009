"""`KubernetesBackend`."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from airflow_trainjobs.backends.kubernetes import access, gpus, labels, results
from airflow_trainjobs.backends.kubernetes.adapt import adapt
from airflow_trainjobs.backends.kubernetes.client import ApiRefusal, Json, KubernetesClient
from airflow_trainjobs.backends.kubernetes.deletion import delete_job
from airflow_trainjobs.backends.kubernetes.kinds import (
    JOB,
    KINDS,
    RAY_JOB,
    Kind,
    dig,
    leaves_result,
    main_container,
    nest,
    runs_our_entry,
)
from airflow_trainjobs.backends.kubernetes.logs import Sources
from airflow_trainjobs.backends.kubernetes.namespace import Namespace
from airflow_trainjobs.backends.kubernetes.pods import Volume
from airflow_trainjobs.backends.kubernetes.program import SCRATCH, needs_python
from airflow_trainjobs.backends.kubernetes.render import render
from airflow_trainjobs.backends.kubernetes.snapshot import JobSnapshot
from airflow_trainjobs.backends.kubernetes.status import job_status
from airflow_trainjobs.backends.kubernetes.submit import submit
from airflow_trainjobs.backends.kubernetes.tracker import (
    Followed,
    KubernetesTracker,
    result_annotation,
    verdict_annotation,
)
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable, Unreadable
from airflow_trainjobs.core.logs import LogPage
from airflow_trainjobs.core.money import Footprint
from airflow_trainjobs.core.redaction import MASK, without_named_secrets
from airflow_trainjobs.core.spec import JobRef, JobSpec, Owner
from airflow_trainjobs.core.status import JobStatus, State
from airflow_trainjobs.core.uris import has_scheme, is_under
from airflow_trainjobs.engine.backend import Backend, CheckResult, JobOutputs, OwnedJob, Payload, Plan, UnreadableJob
from airflow_trainjobs.engine.bootstrap import REQUEST_FILE
from airflow_trainjobs.engine.labels import StoredResult, read_label
from airflow_trainjobs.engine.target import Target

_KEPT_AFTER_COLLECTING = 60  # seconds, in case the worker dies before it has stored the result


class KubernetesBackend(Backend):
    name = "kubernetes"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.client = KubernetesClient(target)
        self._tracker = KubernetesTracker(self.client)

    def render(self, spec: JobSpec) -> Plan:
        with self.redactor.errors():
            return render(spec, self.target)

    async def adapt(self, plan: Plan, requested: JobRef | None) -> Plan:
        with self.redactor.errors():
            return await adapt(self.client, plan, requested)

    async def submit(self, plan: Plan, payload: Payload) -> JobRef:
        with self.redactor.errors():
            return await submit(self.client, plan, payload)

    async def observe(self, jobs: Collection[JobRef]) -> dict[JobRef, JobStatus]:
        return self.redactor.statuses(await self._tracker.observe(jobs))

    async def location(self) -> str:
        return await self.client.address()

    async def wait_for_change(self) -> Collection[JobRef]:
        return await self._tracker.wait_for_change()

    def announce_lines(self, job: JobRef, wake: Callable[[], None]) -> bool:
        return self._tracker.streams.follow(job, job.namespace or self.client.namespace, wake)

    def streams_next_read(self, job: JobRef) -> bool:
        return self._tracker.streams.promise(job)

    def forget(self, job: JobRef) -> None:
        self._tracker.forget(job)

    async def logs(
        self, job: JobRef, replicas: Sequence[str], cursor: Mapping[str, Any], *, tail: int | None = None
    ) -> LogPage:
        if (followed := await self._tracker.follow(job)) is None:
            return LogPage(cursor=dict(cursor))
        followed.reads_logs, namespace = True, followed.namespace
        # A look at the last lines, from no cursor, is not the follower's own read.
        streams = self._tracker.streams.of(job) if cursor or tail is None else None
        only_streams = bool(streams and streams.begin_read())
        seen = namespace.cache.snapshot(job, followed.kind)
        if seen.job is None or not namespace.is_current(job, followed.kind):
            _, seen = await namespace.ask(job, followed.kind)
        rescues = dict(followed.rescued or {})
        if ending := [rescues[pod.uid].task for pod in seen.pods if pod.is_gone and pod.uid in rescues]:
            await asyncio.wait(ending, timeout=2)
        sources = Sources({uid: rescue.lines for uid, rescue in rescues.items()}, streams, only_streams)
        return await self._tracker.reader.page(namespace.name, seen.pods_by_replica(), replicas, cursor, tail, sources)

    async def cancel(self, job: JobRef, *, remove: bool = False) -> None:
        """A job that has not finished is deleted. One that has is kept, and loses only the pods that still run."""
        if (followed := await self._tracker.follow(job)) is None:
            return
        found, seen = await followed.namespace.ask(job, followed.kind)
        if found and seen.job:
            status = job_status(seen, time.time())
            is_open = not seen.job.verdict.state.is_over  # as far as its controller knows
            cannot_be_closed = is_open and not followed.kind.heeds_new_deadline
            if remove or not status.state.is_over or cannot_be_closed or seen.job.deleted_at:
                path = followed.kind.path(followed.namespace.name, job.name)
                has_drained = bool(seen.job.deleted_at) and not seen.live_pods()
                await delete_job(self.client, followed.kind, path, seen.job.uid, has_drained=has_drained)
                return
            if status.state is not State.SUCCEEDED or not _has_lost_its_result(followed.kind, found, seen):
                result: Json = {}
                with contextlib.suppress(TrainJobError):  # a result that is not whole must not keep the job alive
                    result = await self._result(followed, found, seen)
                await self._release(followed, found, seen, status, result)
            if is_open:
                return
        for pod in seen.live_pods():
            if pod.deleted_at is None:
                await self.client.delete(f"{followed.namespace.pods_path}/{pod.name}", pod.uid, "Background")

    async def collect(self, job: JobRef) -> JobOutputs:
        followed = await self._tracker.follow(job)
        found, seen = await followed.namespace.ask(job, followed.kind) if followed else (None, JobSnapshot(None))
        # Someone else's job, known only by its name, promised no result and may delete itself as it ends.
        if job.token and not found:
            raise TrainJobError("The job was deleted, and its results went with it.", Cause.LOST)
        if followed is None:
            return JobOutputs()
        status, owner = job_status(seen, time.time()), labels.owner_of(found or {})
        if found and status.state is State.SUCCEEDED and _has_lost_its_result(followed.kind, found, seen):
            raise TrainJobError("The job succeeded, but its results went with its pods.", Cause.LOST)
        result = await self._result(followed, found or {}, seen)
        # A sensor or a person only looks, unless the job was left for one to collect.
        if found and owner and status.state.is_over and (job.token or owner.detached):
            await self._release(followed, found, seen, status, result)
        details = {
            "kind": followed.kind.name,
            "namespace": followed.namespace.name,
            "uid": seen.job and seen.job.uid,
            "pods": {name: pods[-1].name for name, pods in seen.pods_by_replica().items() if pods},
        }
        shown = results.shown(self.redactor.json(_without_variables(found))) if found else ""
        return JobOutputs(result["outputs"], result["metrics"], details, final_job=shown)

    async def _result(self, followed: Followed, found: Json, seen: JobSnapshot) -> Json:
        if saved := labels.decode(found, labels.RESULT, StoredResult):
            return {"outputs": saved.outputs, "metrics": saved.metrics}
        # From `found`, since `seen` may be newer, and know of a good copy that was saved a moment ago.
        was_too_large = labels.annotation(found, labels.RESULT) is not None
        try:
            return await results.read_result(self.client, followed.namespace.name, seen, was_too_large=was_too_large)
        except Unavailable:
            if was_too_large or results.has_left_result(seen):
                raise
            return {"outputs": {}, "metrics": {}}  # a dead node's log must not hold back a job that promised nothing

    async def _release(
        self, followed: Followed, found: Json, seen: JobSnapshot, status: JobStatus, result: Json
    ) -> None:
        """Its task has what it needs, so the job's TTL may run and its name may be used again."""
        owner, path = labels.owner_of(found), followed.kind.policy
        annotations: Json = {}
        policy: Json = {}
        if owner and not labels.annotation(found, labels.COLLECTED):
            annotations = result_annotation(result) | {labels.COLLECTED: "true"}
            if path and dig(found, *path, "ttlSecondsAfterFinished") is None:
                policy["ttlSecondsAfterFinished"] = _ttl(found, owner, status)
        if seen.job and not seen.job.verdict.state.is_over and followed.kind.heeds_new_deadline:
            # Deleted pods would be replaced. A deadline in the past makes the controller stop them, and keeps the job.
            annotations |= verdict_annotation(status)
            policy["activeDeadlineSeconds"] = 1
        await self._tracker.amend(followed, seen, annotations, nest(path, policy) if path and policy else None)

    async def role_specs(self, job: JobRef) -> dict[str, Any]:
        """Each role's part of the job as the cluster holds it, with secrets masked."""
        if (followed := await self._tracker.follow(job)) is None:
            return {}
        found, _ = await followed.namespace.ask(job, followed.kind)
        return without_named_secrets(followed.kind.role_specs(found)) if found else {}

    async def list_all_jobs(self) -> list[OwnedJob | UnreadableJob]:
        """In every namespace if the connection may, and otherwise in the target's own."""
        namespaces: dict[str, Namespace] = {}
        found: list[tuple[JobRef, Kind, str]] = []
        for kind in KINDS:

            def take(item: Json, kind: Kind = kind) -> None:
                metadata, owner = item["metadata"], labels.annotation(item, labels.OWNER)
                # Controllers copy labels and annotations to the Jobs that they make.
                is_child = any(one.get("controller") for one in metadata.get("ownerReferences") or [])
                if owner is not None and not is_child:
                    name, extra = metadata["namespace"], {"api_version": kind.api_version, "uid": metadata["uid"]}
                    if name not in namespaces:
                        namespaces[name] = Namespace(self.client, name)
                    namespaces[name].cache.put_job(kind, item)
                    job = JobRef(self.target.name, metadata["name"], name, kind.name, labels.token_of(item), extra)
                    found.append((job, kind, owner))

            for path in (f"/apis/{kind.api_version}/{kind.plural}", kind.path(self.client.namespace)):
                try:
                    await self.client.list_each(path, take, {"labelSelector": labels.TOKEN})
                    break
                except ApiRefusal:  # not installed, or not granted
                    if kind is JOB and "/namespaces/" in path and not found:
                        raise
        for namespace in namespaces.values():
            await self.client.list_each(namespace.pods_path, namespace.cache.put_pod, {})
        now = time.time()
        listing: list[OwnedJob | UnreadableJob] = []
        for job, kind, owner in found:
            seen = namespaces[str(job.namespace)].cache.snapshot(job, kind)
            try:
                listing.append(OwnedJob(job, read_label(Owner, owner, "job's owner"), job_status(seen, now)))
            except Unreadable as error:
                listing.append(UnreadableJob(job, error))
        return listing

    def reaches(self, uri: str) -> bool:
        """Without a `volume`, a path is the image's or a patch's business."""
        volume, workspace = Volume.of(self.target), self.target.workspace
        return has_scheme(uri) or volume is None or volume.holds(uri) or bool(workspace and is_under(uri, workspace))

    def count_gpus(self, spec: JobSpec) -> float | None:
        return gpus.count_gpus(self.render(spec).request[0])

    def footprint(self, spec: JobSpec) -> Footprint:
        return gpus.footprint(self.render(spec).request[0])

    def why_not_sampled(self, spec: JobSpec) -> str | None:
        if spec.manifest is not None:
            return super().why_not_sampled(spec)
        if self.render(spec).job.kind == RAY_JOB.name:
            return "A RayJob's workers run with nothing of ours around them. Choose another kind=."
        if not needs_python(spec):
            return "This job's image need not have Python, so nothing of ours runs in it. Give code= or framework=."
        return None if spec.gpus else "A pod does not know of GPUs that a patch gave it. Ask for them with gpus=."

    async def request_stacks(self, job: JobRef) -> None:
        raise BadConfig(
            "Kubernetes' only way into a pod is exec, which the provider does not use. If you may, run this for each "
            f"of the job's pods, and then ask again: kubectl -n {job.namespace or self.client.namespace} exec POD -- "
            f"find {SCRATCH} -maxdepth 2 -name {REQUEST_FILE} -exec touch {{}} +"
        )

    def title(self, job: JobRef) -> str:
        return f"{self._tracker.kind_of(job) or 'Job'} {job.namespace or self.client.namespace}/{job.name}"

    def inspect_hint(self, job: JobRef) -> str:
        if (kind := self._tracker.kind_of(job)) is None:
            return super().inspect_hint(job)
        return f"kubectl -n {job.namespace or self.client.namespace} describe {kind.lower()} {job.name}"

    async def check(self) -> list[CheckResult]:
        try:
            findings = await access.check_cluster(self.client)
        except (Unavailable, TrainJobError) as error:
            findings = [CheckResult("credentials", False, str(error))]
        return [*findings, self._check_workspace()]

    def _check_workspace(self) -> CheckResult:
        workspace = self.target.workspace
        try:
            volume = Volume.of(self.target)
        except TrainJobError as error:
            return CheckResult("workspace", False, str(error))
        if workspace is None:
            return CheckResult("workspace", True, "There is none, so jobs get no output or checkpoint folder.")
        if has_scheme(workspace):
            return CheckResult(
                "workspace", True, f"{workspace} is an object store, which pods reach with their own rights."
            )
        if volume and volume.holds(workspace):
            return CheckResult("workspace", True, f"{workspace} is on the target's volume.")
        return CheckResult(
            "workspace", False, f"{workspace} would vanish with each pod. Give a volume mounted above it."
        )

    async def close(self) -> None:
        try:
            await self._tracker.close()
        finally:
            await self.client.close()


def _has_lost_its_result(kind: Kind, job: Json, seen: JobSnapshot) -> bool:
    """Our entry, and our wrapper if it reads files, leave one in the lead's pod. Nothing else promises any."""
    lead = next(iter(seen.pods_by_replica().values()), [])
    if lead or labels.annotation(job, labels.RESULT) or labels.annotation(job, labels.COLLECTED):
        return False
    if runs_our_entry(kind, job):
        return True
    commands = [main_container(template).get("command") or [] for template in kind.templates(job).values()]
    return any(map(leaves_result, commands))


def _without_variables(value: Any) -> Any:
    """A job does not say which are secret, and the patch that set one may have changed since."""
    if isinstance(value, list):
        return [_without_variables(item) for item in value]
    if not isinstance(value, dict):
        return value
    shown = {key: _without_variables(item) for key, item in value.items()}
    if isinstance(value.get("env"), list):
        shown["env"] = [one | {"value": MASK} if dig(one, "value") else one for one in value["env"]]
    return shown


def _ttl(job: Json, owner: Owner, status: JobStatus) -> int:
    held = labels.annotation(job, labels.HELD_TTL) or ""
    wanted = int(held) if held.isdecimal() else owner.keep_for
    now = time.time()
    return min(math.ceil(max(wanted, now - (status.finished_at or now) + _KEPT_AFTER_COLLECTING)), 2**31 - 1)
