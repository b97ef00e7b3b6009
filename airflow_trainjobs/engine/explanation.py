"""A failed job's message: the cause, the replica to blame, where it hung, and what its last lines show."""

from __future__ import annotations

import contextlib
import dataclasses
import time

from airflow_trainjobs.core import diagnosis, notices
from airflow_trainjobs.core.errors import Cause
from airflow_trainjobs.core.logs import readable
from airflow_trainjobs.core.messages import describe_failure
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.redaction import Masker
from airflow_trainjobs.core.status import Replica, State
from airflow_trainjobs.core.task_state import Failure, TaskState
from airflow_trainjobs.core.watch import Watch
from airflow_trainjobs.engine import inspection
from airflow_trainjobs.engine.backend import Backend
from airflow_trainjobs.engine.events import Events
from airflow_trainjobs.engine.log_pump import as_shown, keep_tail
from airflow_trainjobs.engine.outcomes import fold_final_job
from airflow_trainjobs.engine.task_context import TaskContext, without_fold_marks

_ENDED_BY_OTHERS = (Cause.PREEMPTED, Cause.LOST, Cause.CANCELLED, Cause.NO_CAPACITY, Cause.PRUNED)
_AFTER_AN_ERROR = (Cause.PROGRAM_ERROR, Cause.BAD_CONFIG, Cause.STALLED, Cause.IDLE)


async def explain(
    task: TaskContext, backend: Backend, watch: Watch, progress: Progress, masker: Masker, cause: Cause
) -> Failure:
    """Trouble in gathering the details must never hide the failure itself."""
    status, found = progress.status, None
    with contextlib.suppress(Exception):
        if status and status.replicas and progress.started_at and cause != Cause.PRUNED:
            found = await _diagnose_job(backend, watch, progress, masker, cause)
    with contextlib.suppress(Exception):
        if status and status.state == State.FAILED:
            fold_final_job(task, masker.text((await backend.collect(watch.job)).final_job))
    lines = [describe_failure(backend.title(watch.job), cause, progress, time.time())]
    if found:
        lines.append(f"  {found.describe()}")
    if cause in inspection.HANGS and (remark := notices.gpu_advice(progress) or notices.stuck(progress).strip()):
        lines.append(f"  {remark}")
    return Failure(cause, without_fold_marks(masker.json("\n".join(lines))), diagnosis=found.name if found else None)


async def with_remarks(
    failure: Failure, events: Events, state: TaskState, progress: Progress, masker: Masker
) -> Failure:
    if failure.cause in _ENDED_BY_OTHERS:
        return failure
    remarks = "".join(f"\n  {readable(line)}" for line in await events.remarks(state, progress))
    return dataclasses.replace(failure, message=failure.message + without_fold_marks(masker.json(remarks)))


def _blamed(progress: Progress) -> str:
    replicas = progress.status.replicas if progress.status else []
    return next((replica for replica in replicas if replica.state == State.FAILED), replicas[0]).name


async def _diagnose_job(
    backend: Backend, watch: Watch, progress: Progress, masker: Masker, cause: Cause
) -> diagnosis.Diagnosis | None:
    if cause in inspection.HANGS and not progress.stacks:
        await inspection.find_stacks(backend, watch.job, progress, masker, cause)
    # One that was caught as it crashed is not read again, since its pod may have gone.
    names = inspection.replica_names(progress)
    unread = [name for name in names if name not in progress.findings]
    printed = await inspection.read_tails(backend, watch.job, unread, inspection.has_output)
    inspection.note_samples(progress, printed)
    tails = {name: as_shown(lines, masker) for name, lines in printed.items()}
    findings = {name: diagnosis.examine(lines) for name, lines in tails.items()} | progress.findings
    if not progress.tails:
        keep_tail(progress, _blamed(progress), tails.get(_blamed(progress), []))
    if cause == Cause.PROGRAM_ERROR:
        _move_blame(progress, findings, tails)
    if cause in _AFTER_AN_ERROR:
        failed = [one.name for one in progress.status.replicas if one.state == State.FAILED] if progress.status else []
        for name in failed or names:
            if name in findings and findings[name].diagnosis:
                return findings[name].diagnosis
    return None if cause in _ENDED_BY_OTHERS else notices.nan_loss(progress)


def _move_blame(
    progress: Progress, findings: dict[str, diagnosis.ReplicaEvidence], tails: dict[str, list[str]]
) -> None:
    status, blamed = progress.status, _blamed(progress)
    first = diagnosis.first_to_fail(blamed, findings, progress.samples)
    if status is None or first not in findings or findings[first].lost_its_peer:
        return
    sample = progress.samples.get(first)
    code = int(sample.exit_code or 0) if sample and sample.failed_at else 0

    def judged(replica: Replica) -> Replica:
        if replica.name == first and first != blamed and replica.state != State.FAILED:
            reason = f"failed first, and exited with code {code}" if code else "failed first"
            return dataclasses.replace(replica, state=State.FAILED, exit_code=code or None, reason=reason)
        has_followed = replica.name == blamed or findings.get(replica.name, findings[first]).lost_its_peer
        if replica.name != first and replica.state == State.FAILED and has_followed:
            progress.tails.pop(replica.name, None)
            return dataclasses.replace(replica, state=State.MISSING, reason=f"ended after {first} had failed")
        return replica

    # The platform's own words are about the replica that it blamed.
    message = status.message if first == blamed else ""
    progress.status = dataclasses.replace(status, message=message, replicas=list(map(judged, status.replicas)))
    if first != blamed:
        progress.tails.pop(blamed, None)
        keep_tail(progress, first, tails.get(first) or progress.tails.get(first, []))
