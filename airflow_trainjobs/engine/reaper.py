"""Catches what the kill callbacks miss: stops jobs that no task wants, and removes finished ones that are old."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_trainjobs.core.errors import TrainJobError, Unavailable
from airflow_trainjobs.core.notes import StopNote
from airflow_trainjobs.core.reaping import Action, ReapDecision, Tasks, judge
from airflow_trainjobs.core.status import JobStatus
from airflow_trainjobs.engine.backend import Backend, OwnedJob, UnreadableJob, readable_jobs
from airflow_trainjobs.engine.job_control import stop
from airflow_trainjobs.engine.watcher import Connect

STOP_SECONDS = 60
RECHECK_SECONDS = 2
AT_ONCE = 8


@dataclass(frozen=True)
class Reaped:
    target: str
    job: str  # empty where the whole target failed
    action: str
    reason: str
    ok: bool = True


async def reap(targets: Sequence[str], tasks: Tasks, connect: Connect, *, dry_run: bool) -> list[Reaped]:
    """One target's trouble is reported, and does not keep the others from being reaped."""
    instance, rows = tasks.instance_id(), []
    for target in targets:
        try:
            backend = await connect(target)
            try:
                rows += await _reap_target(backend, tasks, instance, dry_run)
            finally:
                await backend.close()
        except (TrainJobError, Unavailable) as error:
            rows.append(Reaped(target, "", Action.LEAVE, str(error), ok=False))
    return rows


async def _reap_target(backend: Backend, tasks: Tasks, instance: str | None, dry_run: bool) -> list[Reaped]:
    def verdict(found: OwnedJob) -> ReapDecision:
        try:
            return judge(found.job.name, found.owner, found.status, tasks, instance, time.time())
        except Exception as error:
            return ReapDecision(Action.LEAVE, f"in doubt: Airflow could not be asked about its task ({error})")

    # Jobs are listed before tasks are read, so a job can never be newer than what we know of its task.
    listing = await backend.list_all_jobs()
    judged = [(found, verdict(found)) for found in readable_jobs(listing)]
    if not dry_run and any(first.action == Action.STOP for _, first in judged):
        # A task also has no state for a moment when the scheduler takes it back from a dead executor.
        await asyncio.sleep(RECHECK_SECONDS)
        judged = [(found, verdict(found) if first.action == Action.STOP else first) for found, first in judged]
    slots = asyncio.Semaphore(AT_ONCE)

    async def act(found: OwnedJob, action: Action, reason: str) -> Reaped:
        problem, ending = "", None
        try:
            async with slots:
                if action == Action.REMOVE and not dry_run:
                    await backend.cancel(found.job, remove=True)
                    ending = found.status
                elif action == Action.STOP and not dry_run:
                    ending = await stop(backend, found.job, STOP_SECONDS)
                    problem = "" if ending else "; it was asked to stop, and still lives"
        except (TrainJobError, Unavailable) as error:
            problem = f"; that failed: {error}"
        if ending:
            _note_stop(tasks, found, ending)
        return Reaped(found.job.target, found.job.name, action, reason + problem, ok=not problem)

    rows = await asyncio.gather(*(act(found, *decided) for found, decided in judged))
    return rows + [_report(found) for found in listing if isinstance(found, UnreadableJob)]


def _note_stop(tasks: Tasks, found: OwnedJob, ending: JobStatus) -> None:
    name, owner = found.job.name, found.owner
    with contextlib.suppress(Exception):  # its task may be gone
        if tasks.current_job(owner) == name and not tasks.has_seen_end(owner, name):
            tasks.note_stop(owner, StopNote.of(name, ending, time.time()))


def _report(found: UnreadableJob) -> Reaped:
    """A newer release reaps its own jobs. Nobody will reap a damaged one, so that needs a person."""
    job, error = found
    advice = "" if error.is_newer else " If nobody needs the job, delete it by hand."
    return Reaped(job.target, job.name, Action.LEAVE, f"{error}{advice}", ok=error.is_newer)
