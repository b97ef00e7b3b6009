"""A worker's look at a job, and the result of one that has succeeded. Operators and sensors share these."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.redaction import Masker
from airflow_trainjobs.core.reports import clean_metrics, clean_result, clean_value
from airflow_trainjobs.core.result import job_result
from airflow_trainjobs.core.spec import JobRef
from airflow_trainjobs.core.watch import Watch
from airflow_trainjobs.engine import inspection
from airflow_trainjobs.engine.backend import Backend
from airflow_trainjobs.engine.final_metrics import FinalMetrics
from airflow_trainjobs.engine.follower import JobFollower, note_status
from airflow_trainjobs.engine.job_control import get_status
from airflow_trainjobs.engine.task_context import TaskContext


async def refresh(task: TaskContext, backend: Backend, watch: Watch, progress: Progress, masker: Masker) -> None:
    """Bring `progress` up to date. An end that was already seen stands, since its evidence may be gone by now."""
    if progress.status and progress.status.state.is_over:
        return
    status = await get_status(backend, watch.job)
    note_status(progress, status, backend.title(watch.job), lambda line: task.log(masker.text(line)))
    if status.state.is_over or watch.broken_limit(progress, time.time()):
        await JobFollower(watch, progress, log=task.log, masker=masker).read_logs(backend, asyncio.Semaphore())


async def collect(
    task: TaskContext,
    backend: Backend,
    job: JobRef,
    output_uri: str | None,
    progress: Progress,
    masker: Masker,
    patterns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    found = await backend.collect(job)
    fold_final_job(task, masker.text(found.final_job))
    outputs, metrics = clean_result(found.outputs, found.metrics, masker.result_text, masker.name)
    if patterns:
        matched = await FinalMetrics(backend, job, patterns, progress, masker, task.log).finalize()
        metrics |= clean_metrics(matched, masker.name)
    await inspection.complete_usage(backend, job, progress)
    details = clean_value(found.details)  # names and addresses, which masking would break
    return job_result(job, found.output_uri or output_uri, progress, outputs, metrics, details)


def fold_final_job(task: TaskContext, text: str) -> None:
    if text:
        task.fold("The job as it ended", [text])
