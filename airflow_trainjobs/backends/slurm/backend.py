"""Jobs on a Slurm cluster. Each has a folder in the workspace, which an agent on the login node reads for us."""

from __future__ import annotations

import asyncio
import base64
import dataclasses
import json
import math
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow_trainjobs.api import (
    Backend,
    BadConfig,
    Cause,
    CheckResult,
    JobOutputs,
    JobRef,
    JobSpec,
    JobStatus,
    LogLine,
    LogPage,
    OwnedJob,
    Payload,
    Plan,
    ResultReader,
    State,
    Target,
    TrainJobError,
    Unavailable,
    Unreadable,
    UnreadableJob,
    build_bootstrap,
    read_label,
    split_lines,
)
from airflow_trainjobs.backends.slurm import batch_script, checks, refusals, request, status
from airflow_trainjobs.backends.slurm.login import login_for
from airflow_trainjobs.backends.slurm.partitions import Partition, find_partitions
from airflow_trainjobs.backends.slurm.remote.controller import QUEUE_SECONDS, is_same_job
from airflow_trainjobs.backends.slurm.session import Session, remote_source

PAGE_BYTES = 256 * 1024
CHUNK_BYTES = 4 * 2**20
REPORTS_BYTES = 64 * 2**20  # how much of the end of a script's output is searched for report lines
_JOB_ID = re.compile(r"\d+(_\d+)?")
_NAME = re.compile(r"[a-z][a-z0-9-]*")


class SlurmBackend(Backend):
    name = "slurm"
    poll_seconds = QUEUE_SECONDS

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.workspace = request.workspace_of(target)
        self.login = login_for(target, request.python_of(target))
        self._session: Session | None = None
        self._replicas: dict[str, list[str]] = {}
        self._others: dict[str, status.Record] = {}  # the record of each job that is followed by its id
        self._node_program = remote_source("node").encode()

    async def call(self, name: str, /, **arguments: Any) -> Any:
        self._session = self._session or Session.join(self.login)
        with self.redactor.errors():
            return await self._session.call(name, **arguments)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.leave()

    def render(self, spec: JobSpec) -> Plan:
        with self.redactor.errors():
            rendered, notes = request.render(spec, self.target)
        labels = request.Labels(spec.owner, spec.replica_names)
        rendered["labels"] = json.dumps(dataclasses.asdict(labels))
        return Plan(spec, JobRef(self.target.name, spec.name, token=spec.name), rendered, notes)

    async def submit(self, plan: Plan, payload: Payload) -> JobRef:
        in_script = batch_script.options_in(plan.request["job.sh"]).get("partition")
        partitions = await self.partitions(plan.request["sbatch"].get("partition"), in_script)
        longest = max((partition.minutes or math.inf for partition in partitions), default=math.inf)
        options = request.sbatch_words(plan.request, None if math.isinf(longest) else longest)
        files = await asyncio.to_thread(self._files, plan, payload)
        reply = await self.call("submit", workspace=self.workspace, name=plan.job.name, options=options, files=files)
        if "refusal" in reply:
            raise refusals.as_error(self.redactor.text(reply["refusal"]))
        return dataclasses.replace(plan.job, extra={**plan.job.extra, "id": reply["id"]})

    def _files(self, plan: Plan, payload: Payload) -> dict[str, str]:
        rendered = plan.request
        files = {
            "job.json": rendered["labels"].encode(),
            "job.sh": rendered["job.sh"].encode(),
            "node.py": self._node_program,
            "launch.json": json.dumps({"version": 1, **rendered["launch"]}).encode(),
        }
        if rendered["script"]:
            files["script"] = rendered["script"].encode()
        else:
            files |= build_bootstrap(plan.spec).files
            files["environment.json"] = json.dumps({**rendered["environment"], **payload.secrets}).encode()
        if payload.code:
            files["code.zip"] = payload.code
        return {name: base64.b64encode(data).decode() for name, data in files.items()}

    async def partitions(self, names: object, in_script: str | None = None) -> list[Partition]:
        """As sbatch chooses: by its arguments, the login's environment, the script's lines, or else the default."""
        if names is None:
            _, in_profile, _ = await self.call("run", words=["printenv", "SBATCH_PARTITION"])
            names = in_profile.strip() or in_script
        code, listing, errors = await self.call("run", words=Partition.COMMAND)
        if code:
            raise Unavailable(f"{self.login.address}: {errors}")
        return find_partitions(listing, None if names is None else str(names))

    async def _find_jobs(self, names: list[str] | None, ids: Sequence[str] = ()) -> dict[str, Any]:
        return await self.call("find_jobs", workspace=self.workspace, names=names, ids=list(ids))

    async def observe(self, jobs: Collection[JobRef]) -> dict[JobRef, JobStatus]:
        names = {job.name for job in jobs}
        seen = await self._find_jobs(sorted(filter(_NAME.fullmatch, names)), sorted(filter(_JOB_ID.fullmatch, names)))
        statuses, problem = {}, None
        for job in jobs:
            found: JobStatus | None = status.MISSING
            try:
                if job.name in seen["others"]:
                    found = self._others_status(job.name, seen["others"][job.name])
                elif job.name in seen["jobs"]:
                    found = self._own_status(job.name, seen["jobs"][job.name], seen["now"])
            except Unreadable as error:
                found, problem = None, error
            if found:
                statuses[job] = found
        if problem and not statuses:
            raise problem
        return self.redactor.statuses(statuses)

    def _own_status(self, name: str, job: status.Record, now: float) -> JobStatus | None:
        if "problem" in job:
            raise Unreadable(f"This job's folder cannot be read as {self.login.address}: {job['problem']}.")
        if job["labels"] is not None:
            self._replicas[name] = _read_labels(job["labels"]).replicas
        return status.own_status(job, self._replicas.get(name, status.ONE_REPLICA), now)

    def _others_status(self, job_id: str, records: list[status.Record]) -> JobStatus:
        first = self._others.get(job_id)
        if first:
            records = [one for one in records if is_same_job(one, first)]
        if records:
            # An array's log is that of its first task, in whichever order Slurm lists them.
            lead = min(records, key=lambda one: (len(one["array_id"]), one["array_id"]))
            if not first:
                self._others[job_id] = lead
            elif lead["array_id"] == first["array_id"]:
                self._others[job_id] = first | lead  # accounting does not say where the output is
        return status.others_status(records)

    def forget(self, job: JobRef) -> None:
        self._replicas.pop(job.name, None)
        self._others.pop(job.name, None)

    def _path(self, job: JobRef, file: str) -> str:
        return f"{self.workspace}/jobs/{job.name}/{file}"

    async def _log_paths(self, job: JobRef) -> dict[str, str]:
        """By replica."""
        if _JOB_ID.fullmatch(job.name):
            if job.name not in self._others:
                await self.observe([job])
            record = self._others.get(job.name)
            return {status.ONE_REPLICA[0]: status.output_path(record)} if record else {}
        if job.name not in self._replicas:
            labels = await self._read_file(self._path(job, "job.json")) if _NAME.fullmatch(job.name) else None
            if labels is None:
                return {}
            self._replicas[job.name] = _read_labels(labels).replicas
        return {name: self._path(job, f"log-{rank}") for rank, name in enumerate(self._replicas[job.name])}

    async def logs(
        self, job: JobRef, replicas: Sequence[str], cursor: Mapping[str, Any], *, tail: int | None = None
    ) -> LogPage:
        paths = await self._log_paths(job)
        names = [name for name in replicas if name in paths]
        places = [(paths[name], cursor.get(name, 0)) for name in names]
        most = max(PAGE_BYTES // max(1, len(names)), 64 * 1024) if tail is None else 4 * PAGE_BYTES
        pieces = await self.call("read", places=places, most=most, tail=tail) if places else []
        has_ended = self._others.get(job.name, {}).get("state") in status.ENDED
        lines, after, more, skipped = [], dict(cursor), False, 0
        for name, piece in zip(names, pieces, strict=True):
            if piece is None:
                continue
            data = base64.b64decode(piece["data"])
            is_whole = piece["start"] + len(data) >= piece["size"]
            texts, used = split_lines(data, final=is_whole and (piece["is_over"] or has_ended))
            lines += [LogLine(name, text) for text in texts]
            skipped += max(0, piece["start"] - cursor.get(name, 0))
            after[name], more = piece["start"] + used, more or not is_whole
        return LogPage(lines, after, more, skipped)

    async def cancel(self, job: JobRef, *, remove: bool = False) -> None:
        if _JOB_ID.fullmatch(job.name):
            await self.call("cancel_by_id", job_id=job.name, seen=self._others.get(job.name))
        elif _NAME.fullmatch(job.name):
            await self.call("cancel", workspace=self.workspace, name=job.name, remove=remove)

    async def collect(self, job: JobRef) -> JobOutputs:
        if _JOB_ID.fullmatch(job.name):
            return await self._read_reports(job)
        launch, record, ending = [
            json.loads(await self._read_file(self._path(job, name)) or "null")
            for name in ("launch.json", "slurm.json", "ending.json")
        ]
        if launch is None:
            raise TrainJobError(f"Its folder, {self._path(job, '')}, is gone, and its results with it.", Cause.LOST)
        has_succeeded = bool(ending) and not (ending["stopped"] or ending["blamed"])
        found = await (
            self._read_reports(job) if launch["is_script"] else self._read_results(job, launch, has_succeeded)
        )
        details = {"slurm_job_id": record["id"]} if record else {}
        return dataclasses.replace(found, details=details, final_job=self.redactor.text(json.dumps(record, indent=2)))

    async def _read_results(self, job: JobRef, launch: dict[str, Any], must_exist: bool) -> JobOutputs:
        found = JobOutputs()
        for rank in reversed(range(launch["replicas"])):  # so that the lead's outputs stand
            try:
                result = json.loads(await self._read_file(self._path(job, f"result-{rank}.json")) or "")
            except ValueError:
                if must_exist:
                    raise TrainJobError(f"Its result-{rank}.json is gone or damaged.", Cause.LOST) from None
                continue
            found = JobOutputs(found.outputs | result["outputs"], result["metrics"] if rank == 0 else {})
        return found

    async def _read_reports(self, job: JobRef) -> JobOutputs:
        """Of a job that runs without our bootstrap, and so has only its log."""
        reader = ResultReader()
        for path in (await self._log_paths(job)).values():
            try:
                (found,) = await self.call("read", places=[(path, 0)], most=0)
            except BadConfig:  # another user's file
                continue
            rest = b""
            async for chunk in self._chunks(path, max(0, found["size"] - REPORTS_BYTES) if found else 0):
                texts, used = split_lines(rest + chunk, final=not chunk)
                rest = (rest + chunk)[used:]
                for text in texts:
                    reader.read(text)
        if problem := reader.problem():
            raise problem
        return JobOutputs(reader.outputs, reader.metrics)

    async def _chunks(self, path: str, start: int = 0) -> AsyncIterator[bytes]:
        """The last is empty. A file that does not exist has none."""
        while piece := (await self.call("read", places=[(path, start)], most=CHUNK_BYTES))[0]:
            data = base64.b64decode(piece["data"])
            start = piece["start"] + len(data)
            if data:
                yield data
            if start >= piece["size"]:
                yield b""
                return

    async def _read_file(self, path: str) -> bytes | None:
        chunks = [chunk async for chunk in self._chunks(path)]
        return b"".join(chunks) if chunks else None

    async def download(self, uri: str, folder: Path) -> None:
        for name in await self.call("list_files", path=uri):
            path = folder / name
            if ".." in path.parts or not path.is_relative_to(folder):
                raise BadConfig(f"{uri} holds {name!r}, which would land outside its folder.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                async for chunk in self._chunks(f"{uri}/{name}"):
                    await asyncio.to_thread(file.write, chunk)

    async def list_all_jobs(self) -> list[OwnedJob | UnreadableJob]:
        seen, listed = await self._find_jobs(None), list[OwnedJob | UnreadableJob]()
        for name, found in seen["jobs"].items():
            if found.get("is_anothers") or found.get("labels", "") is None:
                continue
            job = JobRef(self.target.name, name, token=name)
            try:
                state = self._own_status(name, found, seen["now"]) or JobStatus(State.PENDING)
                listed.append(OwnedJob(job, _read_labels(found["labels"]).owner, self.redactor.statuses({0: state})[0]))
            except Unreadable as error:
                listed.append(UnreadableJob(job, error))
        return listed

    async def location(self) -> str:
        return f"{self.workspace} on {self.login.address}"

    def count_gpus(self, spec: JobSpec) -> float | None:
        is_patched = any("gpu" in str(key) or "gres" in str(key) for key in spec.patch.get("slurm") or {})
        if spec.manifest is not None or (is_patched and not spec.gpus):
            return None
        return math.ceil(spec.gpus) * spec.replicas

    async def request_stacks(self, job: JobRef) -> None:
        launch = await self._read_file(self._path(job, "launch.json")) if _NAME.fullmatch(job.name) else None
        if launch is None or json.loads(launch)["is_script"]:
            raise BadConfig("A batch script runs with nothing of ours around it, so there is no way into it.")
        await self.call("request_stacks", workspace=self.workspace, name=job.name)

    def title(self, job: JobRef) -> str:
        return f"Slurm job {job.name}"

    async def check(self) -> list[CheckResult]:
        return await checks.check(self, self.login.address, self.partitions, self.call)

    async def most_gpus(self) -> float | None:
        partitions = await self.partitions(request.partition_of(self.target))
        return max((partition.gpus for partition in partitions), default=None)


def _read_labels(text: str | bytes) -> request.Labels:
    return read_label(request.Labels, text, "job's job.json")
