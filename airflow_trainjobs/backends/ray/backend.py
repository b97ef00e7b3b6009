"""The five verbs, over Ray's Jobs API."""

from __future__ import annotations

import asyncio
import contextlib
import glob
import json
import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from airflow_trainjobs.backends.ray import checks, status, versions
from airflow_trainjobs.backends.ray.client import JobDetails, RayClient
from airflow_trainjobs.backends.ray.connection import read_connection
from airflow_trainjobs.backends.ray.logs import LogFile, read_numbered, read_plain
from airflow_trainjobs.backends.ray.request import ABOUT, package_uri, render_request, with_secrets
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable, Unreadable
from airflow_trainjobs.core.logs import LogPage
from airflow_trainjobs.core.money import Footprint
from airflow_trainjobs.core.redaction import MASK
from airflow_trainjobs.core.spec import JobRef, JobSpec
from airflow_trainjobs.core.status import JobStatus, State
from airflow_trainjobs.core.uris import plain_address
from airflow_trainjobs.engine import bootstrap, code
from airflow_trainjobs.engine.backend import Backend, CheckResult, JobOutputs, OwnedJob, Payload, Plan, UnreadableJob
from airflow_trainjobs.engine.target import Target

FEW_JOBS = 3  # up to this many are asked for by name, since a listing holds the cluster's whole history
_LONGEST_PAUSE = 30
_ACTOR_SECONDS = 15  # between looks for a waiting job's actors
# For a few seconds after a job ends, Ray's monitor takes its deletion for a crash, and writes a failed record of it.
_MONITOR_SECONDS = 5
_RECENT_SECONDS = 30  # allows for the head's clock
_WITHDRAW = (
    "import ray, sys; ray.init(logging_level='ERROR'); "
    "ray.kill(ray.get_actor('_ray_internal_job_actor_' + sys.argv[1], namespace='SUPERVISOR_ACTOR_RAY_NAMESPACE'))"
)
# Which nodes hold a job's replicas is not on record, so each is asked.
_REQUEST_STACKS = """
import glob, os, sys, tempfile, ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init(logging_level='ERROR')
touch = ray.remote(num_cpus=0)(lambda name: [os.utime(path) for path in glob.glob(f'{tempfile.gettempdir()}/{name}')])
nodes = [On(node['NodeID'], soft=False) for node in ray.nodes() if node['Alive']]
tasks = [touch.options(scheduling_strategy=node).remote(sys.argv[1]) for node in nodes]
ray.wait(tasks, num_returns=len(tasks), timeout=60)
"""


class _Seen(NamedTuple):
    """What `logs` needs of a job's record, so that it need not ask again."""

    at: float
    state: State
    file: LogFile | None
    was_queued: bool


class RayBackend(Backend):
    name = "ray"
    poll_seconds = 2

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.endpoint = read_connection(target.connection)
        self.client = RayClient(target.name, self.endpoint)
        self._runtime = bootstrap.archive()
        self._runtime_uri = package_uri(code.digest(self._runtime))
        self._seen: dict[str, _Seen] = {}
        self._actors_due: dict[str, float] = {}
        self._may_come_back: dict[str, float] = {}  # deleted jobs, and until when
        self._pause: float = self.poll_seconds

    def render(self, spec: JobSpec) -> Plan:
        elsewhere = {"image": spec.image, "namespace": spec.namespace, "kind": spec.kind}
        notes = [f"{key}={value!r} does not apply on Ray." for key, value in elsewhere.items() if value]
        if spec.memory:
            notes.append("Ray places a job by its memory, and does not hold it to that amount.")
        with self.redactor.errors():
            return Plan(spec, self._handle(spec.name), render_request(spec, self._runtime_uri), notes)

    async def submit(self, plan: Plan, payload: Payload) -> JobRef:
        await self.client.upload(self._runtime_uri, self._runtime)
        if plan.spec.code_digest and payload.code is not None:
            await self.client.upload(package_uri(plan.spec.code_digest), payload.code)
        with self.redactor.errors():
            await self.client.submit(with_secrets(plan.request, payload.secrets))
        # The task logs a plan's notes once it is submitted.
        if (warning := versions.too_old(await self.client.version())) and warning not in plan.notes:
            plan.notes.append(warning)
        return plan.job

    async def observe(self, jobs: Collection[JobRef]) -> dict[JobRef, JobStatus]:
        names = {job.name for job in jobs}
        if len(names) <= FEW_JOBS:
            records = {name: await self.client.call_job("GET", name) for name in names}
            if len(self._seen) <= FEW_JOBS:
                self._pause = self.poll_seconds
        else:
            began = time.monotonic()
            listed = {item[key]: item for item in await self._list() for key in ("job_id", "submission_id")}
            records = {name: listed.get(name) for name in names}
            # However long the history grows, listing it takes about a tenth of the head's time.
            self._pause = min(max(self.poll_seconds, 10 * (time.monotonic() - began)), _LONGEST_PAUSE)
        statuses, errors = await self._read(records)
        if errors and not statuses:
            raise next(iter(errors.values()))
        now = time.monotonic()
        for name, found in statuses.items():
            record, earlier = records[name], self._seen.get(name)
            was_queued = found.state is State.PENDING or bool(earlier and earlier.was_queued)
            self._seen[name] = _Seen(now, found.state, self._log_file(record) if record else None, was_queued)
        return self.redactor.statuses({job: statuses[job.name] for job in jobs if job.name in statuses})

    async def location(self) -> str:
        return plain_address(self.endpoint.url)

    async def wait_for_change(self) -> None:
        await asyncio.sleep(self._pause)

    def forget(self, job: JobRef) -> None:
        self._seen.pop(job.name, None)
        self._actors_due.pop(job.name, None)

    async def logs(
        self, job: JobRef, replicas: Sequence[str], cursor: Mapping[str, Any], *, tail: int | None = None
    ) -> LogPage:
        seen = self._seen.get(job.name)
        if not seen or (seen.state is State.PENDING and time.monotonic() - seen.at > 3 * self._pause):
            await self.observe([job])
            seen = self._seen[job.name]
        if not replicas or not seen.file or seen.state is State.PENDING:
            return LogPage(cursor=dict(cursor))
        if seen.file.is_numbered:
            return await read_numbered(seen.file, replicas, cursor, tail)
        return await read_plain(seen.file, replicas[0], cursor, tail, final=seen.state.is_over)

    async def cancel(self, job: JobRef, *, remove: bool = False) -> None:
        record = await self.client.call_job("GET", job.name)
        if record and record["status"] in ("PENDING", "RUNNING"):
            await self.client.call_job("POST", job.name, "/stop")
            if record["status"] == "PENDING":
                await self._withdraw(job.name)
        elif record and remove:
            await self._delete_if_over(_withdrawal_job_name(job.name))
            await self._delete_if_over(_stacks_job_name(job.name))
            await self.client.call_job("DELETE", job.name)
            if time.time() - (record.get("end_time") or 0) / 1000 < _RECENT_SECONDS:
                self._may_come_back[job.name] = time.monotonic() + _MONITOR_SECONDS

    async def request_stacks(self, job: JobRef) -> None:
        """Ray's Jobs API cannot reach into a job, so a tiny second job does."""
        record = await self.client.call_job("GET", job.name)
        if not (record and status.is_driven(record)):
            raise BadConfig("This Ray job runs with nothing of ours around it, so it cannot be asked.")
        await self._delete_if_over(_stacks_job_name(job.name))
        files = f"trainjob-*.{glob.escape(job.name)}/{bootstrap.REQUEST_FILE}"
        entrypoint = shlex.join(["python", "-c", _REQUEST_STACKS, files])
        await self.client.submit({"submission_id": _stacks_job_name(job.name), "entrypoint": entrypoint})

    async def collect(self, job: JobRef) -> JobOutputs:
        if (record := await self.client.call_job("GET", job.name)) is None:
            raise TrainJobError(status.MISSING.message, Cause.LOST)
        verdict, file = status.find_verdict(record), self._log_file(record)
        if not verdict and status.is_driven(record) and record["status"] == "SUCCEEDED":
            log = b"".join([line async for batch in file.last(8, longest=2**24) for line in batch]) if file else b""
            if not (verdict := status.find_verdict(record, log.decode(errors="replace"))):
                raise TrainJobError("The job succeeded, but its results went with its node.", Cause.LOST)
        shown = {**record, "metadata": {**(record.get("metadata") or {})}}
        shown["metadata"].pop(status.VERDICT, None)
        if variables := (record.get("runtime_env") or {}).get("env_vars"):
            shown["runtime_env"] = {**record["runtime_env"], "env_vars": dict.fromkeys(variables, MASK)}
        return JobOutputs(
            outputs=verdict.get("outputs", {}),
            metrics=verdict.get("metrics", {}),
            details={"job_id": record.get("job_id"), "node_id": record.get("driver_node_id"), "url": self.link(job)},
            final_job=json.dumps(self.redactor.json(shown), indent=2),
        )

    async def list_all_jobs(self) -> list[OwnedJob | UnreadableJob]:
        ours = {
            item["submission_id"]: item
            for item in await self._list()
            if item["submission_id"] and ABOUT in (item.get("metadata") or {})
        }
        statuses, errors = await self._read(ours)
        found: list[OwnedJob | UnreadableJob] = [UnreadableJob(self._handle(name), errors[name]) for name in errors]
        for name, job_status in statuses.items():
            if owner := status.about(ours[name]).owner:
                found.append(OwnedJob(self._handle(name), owner, job_status))
        return found

    def fetched_code(self, spec: JobSpec) -> dict[str, str]:
        runtime_env = spec.options.get(self.name, {}).get("runtime_env", {})
        places = {"working_dir": runtime_env.get("working_dir")}
        places |= {f"py_modules[{index}]": uri for index, uri in enumerate(runtime_env.get("py_modules", []))}
        # Ray names its own packages after their contents.
        return {name: str(uri) for name, uri in places.items() if uri and not str(uri).startswith("gcs://_ray_pkg_")}

    def count_gpus(self, spec: JobSpec) -> float | None:
        return super().count_gpus(spec) or self.render(spec).request.get("entrypoint_num_gpus", 0)

    def footprint(self, spec: JobSpec) -> Footprint:
        return Footprint(spec.replicas, self._about(spec).needs.get("CPU", 0) * spec.replicas)

    def why_not_sampled(self, spec: JobSpec) -> str | None:
        return None if self._about(spec).driven else "With image_uri or container, Ray runs nothing of ours in the job."

    def _about(self, spec: JobSpec) -> status.About:
        return status.about(self.render(spec).request)

    def title(self, job: JobRef) -> str:
        return f"Ray job {job.name}"

    def link(self, job: JobRef) -> str:
        return f"{self.endpoint.dashboard_url}/#/jobs/{quote(job.name, safe='')}"

    def inspect_hint(self, job: JobRef) -> str:
        return shlex.join(["ray", "job", "logs", "--address", self.endpoint.dashboard_url, job.name])

    async def check(self) -> list[CheckResult]:
        connection = await checks.check_connection(self.client, self.endpoint.url)
        results = [connection]
        if connection.ok and (warning := versions.too_old(await self.client.version())):
            results.append(CheckResult("version", False, warning))
        if connection.ok and self.target.workspace:
            results.append(await checks.check_workspace(self, self.target.workspace))
        return results

    async def close(self) -> None:
        try:
            with contextlib.suppress(TrainJobError, Unavailable):
                await self._delete_what_came_back()
        finally:
            await self.client.close()

    async def _delete_what_came_back(self) -> None:
        """Such a record has no owner, so the reaper would never take it."""
        deleted, self._may_come_back = self._may_come_back, {}
        for name, until in deleted.items():
            await asyncio.sleep(until - time.monotonic())
            record = await self.client.call_job("GET", name)
            if record and status.was_deleted(record):
                await self.client.call_job("DELETE", name)

    def _handle(self, name: str) -> JobRef:
        return JobRef(self.target.name, name, token=name)

    def _log_file(self, record: JobDetails) -> LogFile | None:
        if not (node := record.get("driver_node_id")):
            return None
        return LogFile(self.client, record["submission_id"], node, is_numbered=status.is_driven(record))

    async def _list(self) -> list[JobDetails]:
        return await self.client.call("GET", "/api/jobs/")

    async def _read(
        self, records: Mapping[str, JobDetails | None]
    ) -> tuple[dict[str, JobStatus], dict[str, Unreadable]]:
        statuses, errors = {}, {}
        for index, (name, record) in enumerate(records.items()):
            seen = self._seen.get(name)
            try:
                if record is None or status.was_deleted(record):
                    statuses[name] = status.MISSING
                elif (seen and seen.state is State.RUNNING) or not status.awaits_placement(record):
                    statuses[name] = status.read_status(record, was_queued=bool(seen and seen.was_queued))
                else:
                    statuses[name] = status.read_status(record, placed=await self._has_actors(name, record))
            except Unreadable as error:
                errors[name] = error
            if index % 200 == 199:
                await asyncio.sleep(0)
        return statuses, errors

    async def _has_actors(self, name: str, record: JobDetails) -> bool:
        """For a driver that files no start, such as the first release's. It makes actors only once all have room."""
        if not record.get("job_id") or time.monotonic() < self._actors_due.get(name, 0):
            return False
        # Ray applies this filter before it cuts the list, as it does for no filter on placement groups.
        if await self.client.query("actors", "job_id", record["job_id"]):
            return True
        self._actors_due[name] = time.monotonic() + _ACTOR_SECONDS
        return False

    async def _withdraw(self, name: str) -> None:
        """Ray cannot stop a pending job: it keeps asking for nodes, and starts later. A tiny job ends its actor."""
        await self._delete_if_over(_withdrawal_job_name(name))
        request = {
            "submission_id": _withdrawal_job_name(name),
            "entrypoint": shlex.join(["python", "-c", _WITHDRAW, name]),
            # On the head, and at most three at a time.
            "entrypoint_resources": {"node:__internal_head__": 0.3},
        }
        await self.client.submit(request)

    async def _delete_if_over(self, name: str) -> None:
        record = await self.client.call_job("GET", name)
        if record and record["status"] not in ("PENDING", "RUNNING"):
            await self.client.call_job("DELETE", name)


def _stacks_job_name(name: str) -> str:
    return f"stacks-{name}"


def _withdrawal_job_name(name: str) -> str:
    return f"withdraw-{name}"
