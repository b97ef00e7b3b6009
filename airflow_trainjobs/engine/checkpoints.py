"""Which earlier checkpoints a new job resumes from, and which targets can."""

from __future__ import annotations

import contextlib

from airflow_trainjobs.core import decisions
from airflow_trainjobs.core.errors import TrainJobError, Unavailable
from airflow_trainjobs.core.spec import JobSpec
from airflow_trainjobs.core.status import State
from airflow_trainjobs.core.task_state import TaskState
from airflow_trainjobs.core.uris import has_scheme
from airflow_trainjobs.engine.task_context import TaskContext

Drafts = list[tuple[str, JobSpec]]


async def carry_over(task: TaskContext, earlier: TaskState, state: TaskState, *, is_retry: bool) -> None:
    """For a retry or a clear: give the new `state` any checkpoint folder that still applies, and what goes with it."""
    checkpoint = await _unfinished_checkpoint(task, earlier)
    if checkpoint is None:
        return
    if earlier.fingerprint != state.fingerprint and not is_retry:
        task.log("Earlier checkpoints are not used, since the arguments or inputs have changed.")
        return
    since_start = decisions.changed(earlier.inputs, state.inputs)
    # A job that writes a cache beside its data must still get on through its retries.
    changed = decisions.changed(earlier.inputs_at_end, state.inputs) if is_retry else since_start
    if changed:
        task.log(f"The checkpoints in {checkpoint} are not used, since the contents of inputs[{changed[0]!r}] changed.")
        return
    if not (able := await reaching(task, state.drafts, checkpoint, earlier.job.target)):
        task.log(f"Earlier checkpoints are not used, since no target reaches {checkpoint}.")
        return
    task.log(f"Resuming from any checkpoints in {checkpoint}. Set resume=False to start over.")
    state.checkpoint_uri, state.drafts = checkpoint, able
    state.is_mixed = earlier.is_mixed or bool(since_start) or not decisions.is_same_work(earlier, able)
    state.curves, state.earlier_seconds = earlier.curves, earlier.seconds_so_far()


async def _unfinished_checkpoint(task: TaskContext, earlier: TaskState) -> str | None:
    if earlier.result is not None:
        return None
    if earlier.failure:
        return earlier.checkpoint_uri
    # The task was cleared while it waited, so only the backend knows how far the job got.
    status = None
    with contextlib.suppress(TrainJobError, Unavailable):
        status = (await (await task.backend(earlier.job.target)).observe([earlier.job])).get(earlier.job)
    if status and status.state == State.SUCCEEDED:
        return None
    if status and status.state == State.MISSING and earlier.submitted and earlier.spec.owner.detached:
        return None  # nobody saw its end, and it most likely succeeded before it was removed
    may_have_run = earlier.submitted if status is None or status.state == State.MISSING else status.started_at
    return earlier.spec.checkpoint_uri if may_have_run else earlier.checkpoint_uri


async def reaching(task: TaskContext, drafts: Drafts, checkpoint: str, writer: str) -> Drafts:
    """The target that wrote it, and those that share its place. A path means nothing on another target's disks."""
    able = []
    for target, draft in drafts:
        same_place = checkpoint.rpartition("/")[0] == draft.checkpoint_uri
        in_object_stores = has_scheme(checkpoint) and has_scheme(draft.checkpoint_uri)
        if target == writer or same_place or (in_object_stores and (await task.backend(target)).reaches(checkpoint)):
            able.append((target, draft))
    return able
