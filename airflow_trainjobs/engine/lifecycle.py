"""One task's jobs, from the first request to a result or a failure. It runs on a worker, between waits.

Every step is saved before it is taken and can be repeated, so a worker may die at any line. Once a job may exist,
following it needs only the stored state, and no refusal or outage is final.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from airflow_trainjobs.core import decisions
from airflow_trainjobs.core.advice import CLEAR_THE_TASK
from airflow_trainjobs.core.arguments import Arguments, Policy
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.redaction import Masker
from airflow_trainjobs.core.result import job_result, with_request
from airflow_trainjobs.core.spec import JobRef
from airflow_trainjobs.core.status import JobStatus, State
from airflow_trainjobs.core.task_state import Failure, TaskState
from airflow_trainjobs.core.values import format_seconds
from airflow_trainjobs.core.watch import STOPPING, Watch
from airflow_trainjobs.engine import billing, outcomes, submission
from airflow_trainjobs.engine.backend import Backend
from airflow_trainjobs.engine.events import Events, Listener
from airflow_trainjobs.engine.explanation import explain, with_remarks
from airflow_trainjobs.engine.follower import JobFollower
from airflow_trainjobs.engine.job_control import follow_move, get_status, stop
from airflow_trainjobs.engine.job_request import CodeSource, JobRequest, fresh_state, read_request
from airflow_trainjobs.engine.job_watch import masker_for, metric_patterns, watch_for
from airflow_trainjobs.engine.log_copy import write_log_copy
from airflow_trainjobs.engine.patience import WAY_OUT, check_patience
from airflow_trainjobs.engine.recovery import recover
from airflow_trainjobs.engine.task_context import TaskContext

STOP_SECONDS = 20  # on the worker; after that we wait without holding it
READ_SECONDS = 3  # meanwhile, before and after each read of its log
PAUSE_SECONDS = 10
SAVING_PAUSE_SECONDS = 60  # cut short when the job has stopped
REFUSED_PAUSE_SECONDS = 60
# With these, the job may still run.
_OUR_OWN_VERDICTS = (Cause.TIMEOUT, Cause.STALLED, Cause.IDLE, Cause.OVER_BUDGET, Cause.NO_CAPACITY, Cause.PRUNED)

Outcome = Watch | dict[str, Any]  # wait for this, or return that


class _Pause(Exception):
    """Nothing can be done until later."""

    def __init__(self, until: float, *, is_stopping: bool = False) -> None:
        self.until = until
        self.is_stopping = is_stopping


class Lifecycle:
    state: TaskState

    def __init__(
        self,
        task: TaskContext,
        read_arguments: Callable[[], Arguments],
        code: CodeSource,
        progress: Progress,
        listeners: Sequence[Listener] = (),
        how_to_rerun: str = CLEAR_THE_TASK,
    ) -> None:
        """`read_arguments` may raise, which matters only when a new job is needed."""
        self._task = task
        self._events = Events(task, listeners)
        self._read_arguments = read_arguments
        self._code = code
        self._how_to_rerun = how_to_rerun
        self.progress = progress

    async def begin(self) -> Outcome:
        """The start of a try."""
        stored = self._task.load_state()
        earlier = TaskState.from_json(stored) if stored else None
        is_retry = earlier is not None and self._task.attempt.is_retry_of(earlier.attempt)
        if earlier and is_retry and not earlier.reported:
            self.state = dataclasses.replace(earlier, attempt=self._task.attempt, stuck_since=None)
            if not earlier.cleared and (earlier.submitted or earlier.result is None):  # or else it reused a job
                await self._reattach(f"Reattaching to job {earlier.job.name}, from an earlier try.")
            self._save()
        elif earlier and earlier.may_hold_uncollected_work():
            self.state = dataclasses.replace(earlier, attempt=self._task.attempt, stuck_since=None, cleared=True)
            self._save()
        else:
            request = await read_request(self._task, self._read_arguments, self._code, earlier)
            await self._start_afresh(request, earlier, is_retry=is_retry)
        return await self._advance()

    async def resume(self) -> Outcome:
        """After a wait."""
        if not (stored := self._task.load_state()):
            raise BadConfig("This task's stored state was deleted while it waited. Clear the task to start again.")
        self.state = TaskState.from_json(stored)
        if self.progress.transcript:
            await write_log_copy(self._task, self._watch(), self.progress, masker_for(self._task, self.state))
        return await self._advance()

    def delivered(self) -> None:
        """The result has reached Airflow, so from now on a clear asks for a new job."""
        if self.state.undelivered:
            self.state.undelivered = False
            self._save()

    @functools.cached_property
    def _policy(self) -> Policy:
        """As deployed now. A template, Variable or file that has since gone must not cost a job that exists."""
        with contextlib.suppress(Exception):
            return self._read_arguments().policy
        owner = self.state.spec.owner
        return self.state.policy or Policy(wait=not owner.detached, keep_for=owner.keep_for)

    async def _start_afresh(self, request: JobRequest, earlier: TaskState | None, *, is_retry: bool) -> None:
        self.state = await fresh_state(self._task, self._events, request, self._code, earlier, is_retry=is_retry)
        self._policy = request.arguments.policy
        if earlier and self.state.to_stop:
            self.state.earlier_stop_grace = max(earlier.spec.stop_grace or 0, earlier.earlier_stop_grace)
        self._save()
        self.progress = Progress(self.state.job.name, curves=copy.deepcopy(self.state.curves))
        if self.state.result is None:
            await self._task.announce_with_link(self.state.job)

    async def _reattach(self, line: str) -> None:
        self._task.log(line)
        self.progress = Progress(self.state.job.name, curves=copy.deepcopy(self.state.curves))
        await self._task.announce_with_link(self.state.job)

    async def _advance(self) -> Outcome:
        try:
            outcome = await self._take_steps()
        except TrainJobError:
            if self.state.reported or not (self.state.submitted or self.state.requested):  # or else its job may live
                await self._events.tell_end(self.state, self.progress)
            raise
        if not isinstance(outcome, Watch):
            await self._events.tell_end(self.state, self.progress)
        return outcome

    async def _take_steps(self) -> Outcome:
        while True:
            try:
                if (outcome := await self._step()) is not None:
                    return outcome
            except Unavailable as error:
                self._task.log(f"Target {self.state.job.target!r} gave no answer, so we will ask again: {error}")
                self._check_patience(f"Target {self.state.job.target!r} has not answered: {error}")
                return self._pause(time.time() + PAUSE_SECONDS)
            except BadConfig as error:
                state = self.state
                if not (state.submitted or state.requested or state.to_stop or state.cleared):
                    raise
                # Expired credentials or a deleted connection say nothing about a job that may exist.
                name = (state.to_stop or [state.job])[0].name
                problem = f"{error}\n  {WAY_OUT}"
                self._task.log(
                    f"Job {name} cannot be looked at, so it is left alone until this is corrected: {problem}"
                )
                self._check_patience(str(error))
                is_first_refusal = state.stuck_since is not None and time.time() - state.stuck_since < PAUSE_SECONDS
                return self._pause(time.time() + (PAUSE_SECONDS if is_first_refusal else REFUSED_PAUSE_SECONDS))
            except _Pause as pause:
                watch = self._pause(pause.until)
                return dataclasses.replace(watch, known_state=STOPPING) if pause.is_stopping else watch
            finally:
                await self._events.tell(self.state, self.progress)

    async def _step(self) -> Outcome | None:
        if self.state.cleared:
            await self._collect_or_replace()
        state = self.state
        self.progress = self.progress.following(state.job.name)
        while state.to_stop:
            await self._stop_next()
        if state.result is not None:
            return state.result
        if state.failure:
            restarts, failure = state.restarts, state.failure
            await recover(
                self._task,
                state,
                state.failure,
                self.progress,
                self._policy,
                save=self._save,
                how_to_rerun=self._how_to_rerun,
            )
            if state.restarts > restarts:
                await self._events.tell_restart(state, failure.cause)
            return None
        backend = await self._task.backend(state.job.target)
        billing.note_tariff(backend, state)
        if not state.submitted:
            await self._submit(backend)
            return None
        if not self._policy.wait:
            details = {"handle": state.job.to_json()}
            if state.spec.metrics:  # for the sensor that will follow the job
                details["metric_patterns"] = metric_patterns(state)
            return with_request(job_result(state.job, state.spec.output_uri, self.progress, {}, {}, details), state)

        watch, masker = self._watch(), masker_for(self._task, self.state)
        await outcomes.refresh(self._task, backend, watch, self.progress, masker)
        self._send_due_sla_call()
        is_missing = self.progress.status is not None and self.progress.status.state == State.MISSING
        if (self.progress.started_at or is_missing) and self._policy.resume:  # a missing job may have run unseen
            state.checkpoint_uri = state.spec.checkpoint_uri
        if cause := decisions.cause_of_end(watch, self.progress, time.time()):
            failure = await explain(self._task, backend, watch, self.progress, masker, cause)
            await self._fail(await with_remarks(failure, self._events, state, self.progress, masker))
            return None
        if self.progress.status and self.progress.status.state == State.SUCCEEDED:
            await self._collect(backend, masker)
            return state.result
        return self._watch()

    async def _collect_or_replace(self) -> None:
        """A clear that changes nothing collects a job that succeeded and was never collected."""
        state = self.state
        has_succeeded = state.result is not None
        if not has_succeeded:
            backend = await self._task.backend(state.job.target)
            has_succeeded = (await get_status(backend, state.job)).state == State.SUCCEEDED
        request = await read_request(self._task, self._read_arguments, self._code, state)
        if has_succeeded and request.repeats(state):
            state.cleared = False
            self._accept_success()
            await self._reattach(
                f"Job {state.job.name} succeeded and was never collected, and nothing has changed since, so its "
                "result is taken. Clear the task once more to run it again."
            )
            if unseen := sorted(state.spec.inputs.keys() - state.inputs.keys()):
                self._task.log(f"Airflow cannot see whether the contents of inputs[{unseen[0]!r}] have changed.")
        else:
            await self._start_afresh(request, state, is_retry=False)

    def _accept_success(self) -> None:
        state = self.state
        state.submitted, state.failure, state.stuck_since = True, None, None
        state.to_stop = [job for job in state.to_stop if job != state.job]
        self._save()

    async def _collect(self, backend: Backend, masker: Masker) -> None:
        state, progress = self.state, self.progress
        try:
            result = await outcomes.collect(
                self._task, backend, state.job, state.spec.output_uri, progress, masker, metric_patterns(state)
            )
        except TrainJobError as error:
            if error.cause == Cause.BAD_CONFIG:
                raise BadConfig(str(error)) from None
            # Or else every retry would reattach, and find the results missing again.
            await self._fail(Failure(error.cause, masker.text(f"{backend.title(state.job)}: {error}")))
            return
        if result["duration_seconds"] is not None:
            result["duration_seconds"] = round(result["duration_seconds"] + state.earlier_seconds, 3)
        await billing.finalize(self._task, backend, state, progress, result)
        state.result, state.undelivered, state.curves = with_request(result, state), True, {}
        self._save()
        if progress.status and progress.status.has_live_resources:  # a sidecar or parameter server, say
            with contextlib.suppress(Unavailable, TrainJobError):
                await backend.cancel(state.job)
        await self._events.tell_stopped(state, progress)

    async def _submit(self, backend: Backend) -> None:
        state = self.state
        if time.time() < state.not_before and not submission.passed_limit(state, time.time()):
            raise _Pause(state.not_before)
        failure = billing.refusal(state, self._policy)
        if failure is None:
            variables = await self._events.job_variables(state, self.progress)
            failure = await submission.submit(self._task, backend, state, self._code, self._save, variables)
        if failure:
            await self._fail(failure)
        else:
            state.stuck_since = None
            self._save()

    async def _fail(self, failure: Failure) -> None:
        state, progress = self.state, self.progress
        ended_at = (progress.status and progress.status.finished_at) or time.time()
        seconds = round(max(0, ended_at - (progress.started_at or ended_at)), 3)
        state.failure = dataclasses.replace(failure, message=failure.message.strip(), seconds=seconds)
        state.stuck_since, state.curves = None, copy.deepcopy(progress.curves)
        if state.submitted or failure.cause != Cause.BAD_CONFIG:
            state.to_stop.append(state.job)
        billing.open_bill(state, progress, failure.cause)
        self._save()
        if state.job not in state.to_stop:
            await self._events.tell_stopped(state, progress)

    async def _stop_next(self) -> None:
        state, job = self.state, self.state.to_stop[0]
        try:
            backend = await self._task.backend(job.target)
            if moved := await follow_move(backend, job):
                job = state.to_stop[0] = moved
                self._save()
            is_followed = job == state.job and bool(self.progress.started_at) and self._watch().reads_logs
            ending = await (self._stop_and_read(backend, job) if is_followed else stop(backend, job, STOP_SECONDS))
        except BadConfig as error:
            raise BadConfig(f"{error} No other job starts until this one is seen to have stopped.") from None
        if not ending:
            grace = state.stop_grace()
            saving = f" It has a stop_grace of {format_seconds(grace)} to save." if grace else ""
            self._task.log(f"{backend.title(job)} was asked to stop and still lives, so we will ask again.{saving}")
            self._check_patience(f"{backend.title(job)} still lives: {backend.inspect_hint(job)}")
            pause = SAVING_PAUSE_SECONDS if is_followed and grace else PAUSE_SECONDS
            raise _Pause(time.time() + pause, is_stopping=is_followed)
        is_verdict_open = state.failure and (state.failure.cause in _OUR_OWN_VERDICTS or not state.submitted)
        if job == state.job and ending.state == State.SUCCEEDED and is_verdict_open:
            self._task.log(f"{backend.title(job)} succeeded before it could be stopped, so its result is taken.")
            self._accept_success()
            return
        is_own = job == state.job and state.failure is not None
        if is_own:
            await billing.close_bill(backend, state, ending)
        state.to_stop, state.stuck_since = state.to_stop[1:], None
        self._save()
        if is_own:
            await self._events.tell_stopped(state, self.progress)
        elif job != state.job:
            self._task.log(f"{backend.title(job)}, from an earlier try, has stopped.")
            await self._events.tell_replaced(job, ending)

    async def _stop_and_read(self, backend: Backend, job: JobRef) -> JobStatus | None:
        """A job that saves goes on printing, and the job that resumes it starts from its very last step."""
        follower = JobFollower(
            self._watch(), self.progress, log=self._task.log, masker=masker_for(self._task, self.state)
        )
        give_up_at = time.time() + STOP_SECONDS
        while True:
            ending = await stop(backend, job, READ_SECONDS)
            await follower.read_last_lines(backend, asyncio.Semaphore(), final=ending is not None)
            self.state.curves = copy.deepcopy(self.progress.curves)
            if ending or time.time() >= give_up_at:
                return ending
            await asyncio.sleep(READ_SECONDS)

    def _check_patience(self, problem: str) -> None:
        check_patience(self.state, self.progress.status, problem, self._save)

    def _watch(self) -> Watch:
        return watch_for(self.state, self.progress, self._policy)

    def _pause(self, until: float) -> Watch:
        if self.state.cleared:  # its limits and its SLA were the earlier try's
            return Watch(self.state.job, self.state.spec.owner, owns_job=True, sleep_until=until)
        self._send_due_sla_call()
        return dataclasses.replace(self._watch(), sleep_until=until)

    def _send_due_sla_call(self) -> None:
        if (sla := self._task.send_due_sla_call(self.state.sla, self.progress, time.time())) != self.state.sla:
            self.state.sla = sla
            self._save()

    def _save(self) -> None:
        self._task.save_state(self.state.to_json())
