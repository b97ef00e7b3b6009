"""`TrainJobHook`: the jobs on one target, from Python."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook

from airflow_trainjobs.core.errors import BadConfig, TrainJobError, Unavailable
from airflow_trainjobs.core.logs import LEAD, LogLine, parse_selector, readable, select
from airflow_trainjobs.core.names import slug
from airflow_trainjobs.core.spec import JobRef, Owner
from airflow_trainjobs.core.status import JobStatus, State
from airflow_trainjobs.core.usage import is_measurement

if TYPE_CHECKING:
    from airflow_trainjobs.engine.backend import Backend, CheckResult

CANCEL_SECONDS = 120


class TrainJobHook(BaseHook):
    """The jobs on one target, alike on every backend. `namespace` and `kind` help to find a job on Kubernetes.

    :param target: A connection id, or "local".
    """

    def __init__(self, target: str = "local") -> None:
        super().__init__()
        self.target = target

    def check(self) -> list[CheckResult]:
        """Try the target's credentials, permissions and workspace. Each result has `subject`, `ok` and `message`."""
        from airflow_trainjobs.engine.backend import CheckResult
        from airflow_trainjobs.engine.billing import read_prices

        try:
            with self._open() as (runner, backend):
                results = runner.run(backend.check())
                try:
                    read_prices(backend)
                except BadConfig as error:
                    results.append(CheckResult("price", False, str(error)))
                if backend.target.warning:
                    results.append(CheckResult("extra", not backend.target.refuses_jobs, backend.target.warning))
                return results
        except (TrainJobError, Unavailable) as error:
            return [CheckResult("connection", False, str(error))]

    def list_jobs(self) -> list[dict[str, Any]]:
        """The jobs that any Airflow submitted here, oldest first.

        One whose labels cannot be read has the state `unreadable`, a `problem`, and None for the rest.
        """
        from airflow_trainjobs.engine.backend import UnreadableJob, readable_jobs

        with self._open() as (runner, backend):
            found = runner.run(backend.list_all_jobs())
        listed = sorted(readable_jobs(found), key=lambda item: item.status.started_at or float("inf"))
        rows = [_summary(job, status) | dataclasses.asdict(owner) for job, owner, status in listed]
        no_owner = dict.fromkeys(field.name for field in dataclasses.fields(Owner))
        for item in found:
            if isinstance(item, UnreadableJob):
                problem = {"state": "unreadable", "problem": str(item.error)}
                rows.append(_summary(item.job, JobStatus(State.PENDING)) | no_owner | problem)
        return rows

    def describe(
        self,
        job: str,
        *,
        namespace: str | None = None,
        kind: str | None = None,
        save: str | os.PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """The job's status, replicas and events. `save` is a folder for one YAML file for each role."""
        ref = JobRef(self.target, job, namespace, kind)
        with self._open() as (runner, backend):
            status = runner.run(_find(backend, ref))
            described = _summary(ref, status) | {
                "title": backend.title(ref),
                "message": status.message,
                "replicas": [dataclasses.asdict(replica) for replica in status.replicas],
                "events": status.events,
                "link": backend.link(ref),
            }
            if save is not None:
                described["saved"] = _save_roles(runner.run(backend.role_specs(ref)), Path(save), backend.name)
        return described

    def logs(
        self,
        job: str,
        logs: str = LEAD,
        *,
        follow: bool = False,
        namespace: str | None = None,
        kind: str | None = None,
    ) -> Iterator[LogLine]:
        """The chosen replicas' lines, each with `replica` and `text`. `follow` goes on until the job ends."""
        from airflow_trainjobs.engine.job_control import get_status

        ref, selector = JobRef(self.target, job, namespace, kind), parse_selector(logs)
        cursor: dict[str, Any] = {}
        with self._open() as (runner, backend):
            status = runner.run(_find(backend, ref))
            while True:
                names = [replica.name for replica in status.replicas]
                chosen, last = select(selector, names), status.state.is_over or not follow
                if selector and names and last and not chosen:
                    raise BadConfig(f"{logs!r} selects none of this job's replicas: {', '.join(names)}.")
                more = bool(chosen)
                while more:
                    try:
                        page = runner.run(backend.logs(ref, chosen, cursor))
                    except Unavailable:
                        if last:
                            raise
                        break  # the next round goes on from the same cursor
                    cursor, more = page.cursor, page.more
                    for replica, text in page.lines:
                        if not is_measurement(text):
                            yield LogLine(replica, readable(text, limit=None))
                if last:
                    return
                time.sleep(backend.log_seconds)
                with contextlib.suppress(Unavailable):
                    status = runner.run(get_status(backend, ref))

    def stacks(self, job: str, *, namespace: str | None = None, kind: str | None = None) -> dict[str, Any]:
        """Where each Python process of a running job is. The job goes on.

        It gives the lines of a `summary` and of the `stacks`, the `time` of the oldest, and any `problem` in asking.
        """
        from airflow_trainjobs.core import stacks
        from airflow_trainjobs.engine.inspection import ask_for_stacks

        ref = JobRef(self.target, job, namespace, kind)
        with self._open() as (runner, backend):
            status = runner.run(_find(backend, ref))
            if status.state != State.RUNNING:
                raise BadConfig(
                    f"{backend.title(ref)} is not running, so it has no stacks. Its state is {status.state}."
                )
            dumps, problem = runner.run(ask_for_stacks(backend, ref, status))
        return {
            "summary": stacks.summarize(dumps),
            "stacks": stacks.describe_fully(dumps),
            "time": min((dump.time for dump in dumps.values()), default=None),
            "problem": problem or None,
        }

    def cancel(self, job: str, *, namespace: str | None = None, kind: str | None = None) -> None:
        """Stop the job, and return once it has stopped. A task that waits on it fails as `cancelled`."""
        from airflow_trainjobs.engine.job_control import stop

        ref = JobRef(self.target, job, namespace, kind)
        with self._open() as (runner, backend):
            runner.run(_find(backend, ref))
            if not runner.run(stop(backend, ref, CANCEL_SECONDS)):
                raise Unavailable(
                    f"{backend.title(ref)} was asked to stop, and still lives: {backend.inspect_hint(ref)}"
                )

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[asyncio.Runner, Backend]]:
        from airflow_trainjobs.targets import load_backend

        with asyncio.Runner() as runner:
            backend = runner.run(load_backend(self.target))
            try:
                yield runner, backend
            finally:
                runner.run(backend.close())


async def _find(backend: Backend, job: JobRef) -> JobStatus:
    from airflow_trainjobs.engine.job_control import get_status

    status = await get_status(backend, job)
    if status.state == State.MISSING:
        raise BadConfig(f"Target {job.target!r} has no job {job.name!r}. `trainjobs list {job.target}` shows its jobs.")
    return status


def _summary(job: JobRef, status: JobStatus) -> dict[str, Any]:
    return {
        "job": job.name,
        "target": job.target,
        "state": str(status.state),
        "cause": status.cause and str(status.cause),
        "started_at": status.started_at,
        "finished_at": status.finished_at,
    }


def _save_roles(specs: dict[str, Any], folder: Path, backend: str) -> list[str]:
    import yaml

    if not specs:
        raise BadConfig(f"This {backend} job has no separate spec for each role, so there is nothing to save.")
    files = {folder / f"{slug(role, 63)}.yaml": spec for role, spec in specs.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, spec in files.items():
            path.write_text(yaml.safe_dump(spec, sort_keys=False, allow_unicode=True), encoding="utf-8")
    except OSError as error:
        raise BadConfig(f"The specs cannot be saved in {folder}: {error.strerror}. Choose another folder.") from None
    return [str(path) for path in files]
