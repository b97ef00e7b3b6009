"""The `local` backend."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from airflow_trainjobs.backends.local import disk, records
from airflow_trainjobs.backends.local.folder import JobFolder
from airflow_trainjobs.backends.local.launching import launch, visible_devices
from airflow_trainjobs.backends.local.processes import stop_all, this_host
from airflow_trainjobs.core.errors import BadConfig, Cause, Unavailable, Unreadable
from airflow_trainjobs.core.logs import PAGE_BYTES, LogLine, LogPage, split_lines
from airflow_trainjobs.core.spec import JobRef, JobSpec
from airflow_trainjobs.core.status import JobStatus
from airflow_trainjobs.core.uris import as_path, is_remote
from airflow_trainjobs.engine.backend import Backend, CheckResult, JobOutputs, OwnedJob, Payload, Plan, UnreadableJob
from airflow_trainjobs.engine.bootstrap import REQUEST_FILE, build_bootstrap


def _local_path(what: str, uri: str | None) -> Path:
    path = Path(as_path(str(uri)))
    if not path.is_absolute():
        raise BadConfig(f"On a local target, {what} must be an absolute path, and {uri!r} is not.")
    return path


class LocalBackend(Backend):
    name = "local"
    poll_seconds = 0.5
    log_seconds = 1

    def _jobs(self) -> Path:
        return _local_path("the workspace", self.target.workspace) / "jobs"

    def _folder(self, job: JobRef) -> JobFolder:
        if job.name in ("", ".", "..") or "/" in job.name:
            raise BadConfig(f"{job.name!r} is not a job's name. `trainjobs list {job.target}` shows them.")
        # The handle remembers the folder, so a job is still found after the workspace setting changes.
        return JobFolder(Path(job.extra.get("folder") or self._jobs() / job.name))

    def render(self, spec: JobSpec) -> Plan:
        if spec.manifest is not None:
            raise BadConfig("A local target cannot run a manifest. Give command= and code=, or use another target.")
        folder = self._jobs() / spec.name
        output_dir = str(_local_path("output_dir", spec.output_uri or str(folder / "output")))
        checkpoint_dir = str(_local_path("the checkpoint folder", spec.checkpoint_uri or str(folder / "checkpoints")))
        downloads = {name: uri for name, uri in spec.inputs.items() if is_remote(uri)}
        inputs: dict[str, str] = {}
        for name, uri in spec.inputs.items():
            if name in downloads:
                inputs[name] = str(folder / "inputs" / name / Path(uri).name)
            else:
                inputs[name] = str(_local_path(f"inputs[{name!r}]", uri))
        paths = {"output_dir": output_dir, "checkpoint_dir": checkpoint_dir}
        paths |= {f"inputs.{name}": path for name, path in inputs.items()}
        env = {"TRAINJOB_OUTPUT_DIR": output_dir, "TRAINJOB_CHECKPOINT_DIR": checkpoint_dir}
        processes = spec.replicas * spec.processes_per_replica
        if spec.cpus or processes > 1:
            # Left alone, each process starts a thread for every core, and they fight.
            threads = spec.cpus / spec.processes_per_replica if spec.cpus else (os.cpu_count() or 1) // processes
            env["OMP_NUM_THREADS"] = str(max(1, math.ceil(threads)))
        request = {
            "owner": dataclasses.asdict(spec.owner),
            "launch": build_bootstrap(spec, paths=paths).config,
            "replicas": spec.replica_names,
            "env": env | spec.env,
            "secret_env": spec.secret_env,
            "gpus": spec.gpus,
            "memory": spec.memory,
            "inputs": inputs,
            "downloads": downloads,
            "output_dir": output_dir,
            "checkpoint_dir": checkpoint_dir,
            "start_by": spec.start_by,
            "deadline": spec.deadline,
        }
        elsewhere = {"image": spec.image, "namespace": spec.namespace, "kind": spec.kind}
        notes = [f"{key}={value!r} has no effect on a local target." for key, value in elsewhere.items() if value]
        job = JobRef(self.target.name, spec.name, token=spec.name, extra={"folder": str(folder)})
        return Plan(spec, job, spec.patched(request, self.name), notes)

    async def submit(self, plan: Plan, payload: Payload) -> JobRef:
        conn_id = self.target.defaults.get("workspace_conn_id")
        await asyncio.to_thread(launch, self._folder(plan.job), plan.request, payload, conn_id)
        return dataclasses.replace(plan.job, extra={**plan.job.extra, "host": this_host()})

    def out_of_reach(self, job: JobRef) -> str | None:
        host = job.extra.get("host")
        if host in (None, this_host()) or self._folder(job).request.exists():
            return None
        return (
            f"The job runs on host {host}, and this is {this_host()}, which cannot see {self._folder(job).path}. "
            "A local target needs the workers and the triggerer on one host, or its workspace on a disk that they "
            "share. Otherwise set deferrable=False."
        )

    async def observe(self, jobs: Collection[JobRef]) -> dict[JobRef, JobStatus]:
        with _disk_errors():
            return await asyncio.to_thread(self._observe, jobs)

    def _observe(self, jobs: Collection[JobRef]) -> dict[JobRef, JobStatus]:
        statuses, errors = {}, []
        for job in jobs:
            try:
                statuses[job] = records.read_status(self._folder(job))
            except (OSError, BadConfig) as error:
                errors.append(error)
        if errors and not statuses:
            raise errors[0]
        return statuses

    async def logs(
        self, job: JobRef, replicas: Sequence[str], cursor: Mapping[str, Any], *, tail: int | None = None
    ) -> LogPage:
        with _disk_errors():
            return await asyncio.to_thread(_read_logs, self._folder(job), replicas, cursor, tail)

    async def cancel(self, job: JobRef, *, remove: bool = False) -> None:
        with _disk_errors():
            await asyncio.to_thread(_cancel, self._folder(job), remove)

    async def interrupt(self, job: JobRef) -> None:
        """Stop it as a shutdown would, so that its task starts it again from its checkpoint."""
        with _disk_errors():
            await asyncio.to_thread(_interrupt, self._folder(job))

    async def request_stacks(self, job: JobRef) -> None:
        with _disk_errors():
            await asyncio.to_thread(_request_stacks, self._folder(job))

    async def collect(self, job: JobRef) -> JobOutputs:
        with _disk_errors():
            if reason := self.out_of_reach(job):
                raise BadConfig(reason)
            return await asyncio.to_thread(records.collect, self._folder(job))

    async def list_all_jobs(self) -> list[OwnedJob | UnreadableJob]:
        with _disk_errors():
            return await asyncio.to_thread(self._list)

    def _list(self) -> list[OwnedJob | UnreadableJob]:
        found: list[OwnedJob | UnreadableJob] = []
        if not self._jobs().exists():
            return found
        for path in sorted(self._jobs().iterdir()):
            if path.name.startswith(".") or not path.is_dir():
                continue
            job, folder = JobRef(self.target.name, path.name, token=path.name), JobFolder(path)
            try:
                if request := records.read(records.JobFile, folder.request):
                    found.append(OwnedJob(job, request.owner, records.read_status(folder)))
            except Unreadable as error:
                found.append(UnreadableJob(job, error))
            except OSError as error:
                found.append(UnreadableJob(job, Unreadable(f"This local job cannot be read: {error}.")))
        return found

    def reaches(self, uri: str) -> bool:
        return not is_remote(uri) or "workspace_conn_id" in self.target.defaults

    def title(self, job: JobRef) -> str:
        return f"Local job {job.name}"

    async def check(self) -> list[CheckResult]:
        return await asyncio.to_thread(self._check)

    def _check(self) -> list[CheckResult]:
        workspace = self._jobs().parent
        nearest = next(path for path in [workspace, *workspace.parents] if path.exists())
        writable = nearest.is_dir() and os.access(nearest, os.W_OK)
        verdict = "can be written" if writable else "cannot be written. Fix its permissions, or set another workspace"
        finding = CheckResult("workspace", writable, f"{workspace} {verdict}.")
        if writable and disk.is_full(nearest):
            finding = CheckResult("workspace", False, disk.describe_full(workspace))
        return [finding, CheckResult("GPUs", True, f"{len(visible_devices())} visible.")]


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = "The workspace's disk is full" if disk.means_full(error) else "The workspace cannot be used"
        raise Unavailable(f"{problem}: {error}") from None


def _request_stacks(folder: JobFolder) -> None:
    requests = list(folder.path.glob(f"scratch-*/{REQUEST_FILE}"))
    if not requests:
        raise BadConfig("The job's program has not started yet, or an earlier release submitted it.")
    for path in requests:
        with contextlib.suppress(FileNotFoundError):  # that replica has just ended
            os.utime(path)


def _cancel(folder: JobFolder, remove: bool) -> None:
    if not folder.request.exists():
        return
    record = records.read(records.StatusRecord, folder.status)
    abandoned = record is not None and records.is_abandoned(folder, record)
    # Clearing up after a lost job must not make it look as if a person had stopped it.
    _ask_to_stop(folder, Cause.LOST if abandoned else Cause.CANCELLED)
    if record and abandoned and record.host == this_host():
        stop_all(lambda: records.strays(folder, record), 5)
    if remove and records.read_status(folder).has_stopped:
        shutil.rmtree(folder.path, ignore_errors=True)


def _interrupt(folder: JobFolder) -> None:
    record = records.read(records.StatusRecord, folder.status)
    if record and record.host == this_host() and (supervisor := record.supervisor.find()):
        with contextlib.suppress(psutil.NoSuchProcess):
            supervisor.terminate()


def _ask_to_stop(folder: JobFolder, cause: Cause) -> None:
    try:
        with contextlib.suppress(FileExistsError, FileNotFoundError), folder.cancel.open("x") as file:
            file.write(cause)
    except OSError as error:
        if not disk.means_full(error):
            raise
        if cause is Cause.LOST:
            folder.cancel.unlink(missing_ok=True)  # left empty, it would read as a person's wish
        elif not folder.cancel.exists():
            folder.supervisor_log.rename(folder.cancel)  # any file of that name will do, and this takes no space


def _read_logs(folder: JobFolder, replicas: Sequence[str], cursor: Mapping[str, Any], tail: int | None) -> LogPage:
    record = records.read(records.StatusRecord, folder.status)
    final = record is not None and record.state.is_over
    offsets, lines, more, skipped = dict(cursor), [], False, 0
    share = max(PAGE_BYTES // max(1, len(replicas)), PAGE_BYTES // 4)
    for replica in replicas:
        offset = offsets.get(replica, 0)
        try:
            with folder.log(replica).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                start = offset if tail is None else max(offset, size - share)
                file.seek(start)
                data = file.read(share)
        except FileNotFoundError:
            continue
        unread = start + len(data) < size
        texts, used = split_lines(data, final=final and not unread)
        if tail is not None:
            if start > offset and len(texts) > 1:  # after a jump, the first line is only the end of one
                texts = texts[1:]
            texts = texts[-tail:]
            skipped += max(0, start + used - offset - sum(len(text.encode()) + 1 for text in texts))
        lines += [LogLine(replica, text) for text in texts]
        offsets[replica] = start + used
        more |= unread
    return LogPage(lines, offsets, more, skipped)
