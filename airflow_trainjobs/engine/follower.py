"""Following one job until its task has something to do. The same code runs in a trigger and on a worker."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable

from airflow_trainjobs.core.conditions import Condition, next_alarm, time_is
from airflow_trainjobs.core.errors import Cause, TrainJobError, Unavailable
from airflow_trainjobs.core.messages import describe_change
from airflow_trainjobs.core.notices import new_warnings
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.redaction import Masker
from airflow_trainjobs.core.search import curve_to_judge
from airflow_trainjobs.core.status import JobStatus, State
from airflow_trainjobs.core.watch import Watch
from airflow_trainjobs.engine import inspection
from airflow_trainjobs.engine.backend import Backend
from airflow_trainjobs.engine.job_control import why_it_may_live
from airflow_trainjobs.engine.log_pump import LogPump
from airflow_trainjobs.engine.log_schedule import SILENCE_SECONDS, LogSchedule
from airflow_trainjobs.engine.wait import wait
from airflow_trainjobs.engine.watcher import Connect, Subscription, subscribe

SAVE_SECONDS = 2
SAVES_A_SECOND = 10  # for all of a target's jobs together, to spare Airflow's database
LOG_READ_SECONDS = 30
FINAL_READS = 3  # no later read will make up for a failed one
COMPLAIN_SECONDS = 15
HAND_BACK_SECONDS = 60  # how long a refusal may last before a worker is asked to look


def note_status(progress: Progress, status: JobStatus, title: str, log: Callable[[str], None]) -> None:
    for line in describe_change(title, progress.status, status):
        log(line)
    was_running = progress.status is not None and progress.status.state == State.RUNNING
    if status.state == State.RUNNING and not was_running:
        progress.output_at = time.time()  # time spent queued or suspended is no stall
    progress.started_at = progress.started_at or status.started_at
    if status.state == State.RUNNING and progress.started_at is None:
        progress.started_at = time.time()
    if status.state == State.RUNNING:
        progress.suspended_seconds += time.time() - progress.paused_at if progress.paused_at else 0
        progress.suspended_at = progress.interrupted_at = None
    elif status.is_suspended and progress.started_at:
        progress.suspended_at = progress.suspended_at or time.time()
    elif status.state == State.PENDING and was_running:
        progress.interrupted_at = time.time()
    progress.status = status


class JobFollower:
    """What the wait needs of a job. It keeps the progress that it is given up to date, and saves it."""

    _subscription: Subscription
    _schedule: LogSchedule

    def __init__(
        self,
        watch: Watch,
        progress: Progress,
        *,
        log: Callable[[str], None],
        masker: Masker,
        save: Callable[[Progress], Awaitable[None]] | None = None,
        why_prune: Callable[[list[list[float]]], Awaitable[str | None]] | None = None,
    ) -> None:
        """`why_prune` is given a trial's curve whenever that has grown."""
        self._why_prune = why_prune
        self._judged: list[list[float]] = []
        self._watch = watch
        self._progress = progress
        self._log = lambda line: log(masker.text(line))
        self._masker = masker
        self._save = save
        self._pump = LogPump(watch, progress, masker, log)
        self._complaints: dict[str, str] = {}
        self._saved = self._snapshot()
        self._saved_at = 0.0
        self._hand_back_at: float | None = None  # when a worker is to look, since we cannot tell where the job is

    async def run(self, connect: Connect) -> None:
        watch, now = self._watch, time.time()
        if watch.sleep_until is not None:
            until = min(watch.sleep_until, next_alarm(watch.conditions(self._progress, now), now))
            await (self._follow_stop(connect, until) if watch.follows_a_stop else asyncio.sleep(until - now))
            return
        if self._progress.status and self._progress.status.state.is_over:
            return  # an earlier wait saw the end, and the backend may have lost the evidence since
        async with subscribe(watch.job, connect, reads_logs=watch.reads_logs) as self._subscription:
            self._schedule = LogSchedule(watch, self._progress, self._subscription)
            await wait(self, self._subscription.changed)
            await self._catch_stacks()
            if watch.reads_logs:
                await self._save_changes()
            await self._stop_if_pruned()

    async def _judge(self) -> None:
        trial, progress = self._watch.trial, self._progress
        curve = curve_to_judge(progress, trial.metric) if trial and trial.prune else []
        is_done = progress.total and (progress.step or 0) >= progress.total
        if not (curve and self._why_prune) or is_done or progress.pruned or curve[-1:] == self._judged:
            return
        try:
            self._judged = curve[-1:]
            progress.pruned = await self._why_prune(curve)
            self._complain("comparison with other trials", None, "")
        except Exception as error:
            self._complain("comparison with other trials", error, "The trial cannot be judged, so it goes on")

    async def _stop_if_pruned(self) -> None:
        """A worker may be long in coming. The verdict is saved first, so our stop is not taken for a person's."""
        backend = self._subscription.watcher.backend
        if self._progress.pruned and backend and self._save and self._saved == self._snapshot():
            with contextlib.suppress(TrainJobError, Unavailable):  # the worker asks again
                await backend.cancel(self._watch.job)

    async def _catch_stacks(self) -> None:
        """The platform has the deadline too, and may delete the job's logs before a worker is free to look."""
        watch, progress, watcher = self._watch, self._progress, self._subscription.watcher
        is_late = watch.owns_job and watch.deadline and time.time() >= watch.deadline
        has_succeeded = progress.status and progress.status.state == State.SUCCEEDED
        if is_late and progress.started_at and watcher.backend and not has_succeeded:
            async with watcher.log_slots:
                await inspection.find_stacks(watcher.backend, watch.job, progress, self._masker, Cause.TIMEOUT)

    async def _follow_stop(self, connect: Connect, until: float) -> None:
        """Only the log is taken in. The status that explains the failure stands, whatever our stop makes of it."""
        async with subscribe(self._watch.job, connect, reads_logs=True) as subscription:
            await wait(_StoppingJob(self, subscription, until), subscription.changed)
        await self._save_changes()

    def conditions(self, now: float) -> list[Condition]:
        watcher = self._subscription.watcher
        has_fresh_status = self._subscription.status is not None and not self._hand_back_at
        is_refused = isinstance(watcher.error, TrainJobError) and now - watcher.failing_since > HAND_BACK_SECONDS
        # A stored status says nothing about a start or a stall since, so only the clock acts without a look.
        known = self._progress if has_fresh_status else Progress(self._progress.job)
        return [*self._watch.conditions(known, now), Condition(is_refused), time_is(self._hand_back_at, now)]

    async def refresh(self) -> float:
        watcher, status = self._subscription.watcher, self._subscription.status
        self._complain("status", watcher.error, "The job's status cannot be read, and the job is left alone")
        if watcher.backend and status and not self._hand_back_at:
            await self._take(status, watcher.backend)
        if self._hand_back_at:
            return math.inf
        now = time.time()
        times = [now + COMPLAIN_SECONDS if watcher.error else math.inf]
        if self._watch.reads_logs and status and self._progress.started_at:
            times.append(self._schedule.read_at)
        if self._snapshot() != self._saved:
            save_at = self._saved_at + max(SAVE_SECONDS, watcher.log_readers / SAVES_A_SECOND)
            # A stream's first lines are about to come, and the next save may be far off.
            save_at = max(save_at, self._schedule.streaming_since + SAVE_SECONDS)
            if now < save_at:
                times.append(save_at)
            elif not any(condition.is_met for condition in self.conditions(now)):
                await self._save_changes()
        return min(times)

    async def _take(self, status: JobStatus, backend: Backend) -> None:
        watch, progress, watcher = self._watch, self._progress, self._subscription.watcher
        if status.state == State.MISSING and (reason := await self._why_it_may_live(backend)):
            self._log(f"{reason} A worker will look instead, every {HAND_BACK_SECONDS} s.")
            now = time.time()
            self._hand_back_at = min(now + HAND_BACK_SECONDS, next_alarm(watch.conditions(progress, now), now))
            return
        changed = status != progress.status
        note_status(progress, status, backend.title(watch.job), self._log)
        crashed = changed and any(replica.state == State.FAILED for replica in status.replicas)
        is_running = bool(watch.reads_logs and progress.started_at and not status.state.is_over)
        is_due = is_running and self._schedule.is_due(backend, changed=changed)
        if is_due or crashed or status.state.is_over:
            await self.read_logs(backend, watcher.log_slots)
            if is_running:
                self._schedule.note_read(backend, has_failed="log" in self._complaints)
                for line in new_warnings(watch, progress, time.time()):
                    self._log(line)
                await self._judge()

    async def _why_it_may_live(self, backend: Backend) -> str | None:
        try:
            return await why_it_may_live(backend, self._watch.job)
        except (TrainJobError, Unavailable) as error:
            return f"The job is not found, and where its connection leads cannot be told: {error}"

    async def read_logs(self, backend: Backend, slots: asyncio.Semaphore) -> None:
        """A log that cannot be read never changes the job's result."""
        status = self._progress.status
        if status is None:
            return
        final = status.state.is_over
        reads = self._watch.reads_logs and (final or self._progress.started_at is not None)
        if reads or any(replica.state == State.FAILED for replica in status.replicas):
            await self._read(backend, slots, crashes=True, lines=reads, final=final)

    async def read_last_lines(self, backend: Backend, slots: asyncio.Semaphore, *, final: bool) -> None:
        """What a job prints between our stop and its end, as it saves."""
        if self._watch.reads_logs and self._progress.started_at:
            await self._read(backend, slots, crashes=False, lines=True, final=final)

    async def _read(
        self, backend: Backend, slots: asyncio.Semaphore, *, crashes: bool, lines: bool, final: bool
    ) -> None:
        attempts = FINAL_READS if final else 1
        for attempts_left in reversed(range(attempts)):
            try:
                async with slots, asyncio.timeout(LOG_READ_SECONDS):
                    if crashes:
                        await self._pump.catch_crashes(backend)
                    if lines:
                        await self._pump.read(backend, final=final)
            except Exception as error:
                self._complain("log", error, "The job's log cannot be read, so lines may be missing here")
                await asyncio.sleep(attempts_left)
            else:
                self._complain("log", None, "")
                return

    def _complain(self, subject: str, error: Exception | None, consequence: str) -> None:
        if error is None:
            if self._complaints.pop(subject, None):
                self._log(f"The job's {subject} can be read again.")
        elif self._complaints.get(subject) != (text := str(error) or type(error).__name__):
            self._complaints[subject] = text
            self._log(f"{consequence}: {text}")

    def _snapshot(self) -> tuple[object, ...]:
        progress = self._progress
        state = progress.status.state if progress.status else self._watch.known_state
        if not self._watch.reads_logs:
            return (state,)
        news = progress.output_at, max((sample.time for sample in progress.samples.values()), default=0)
        return state, progress.status, news, len(progress.tails), progress.pruned, progress.silence() // SILENCE_SECONDS

    async def _save_changes(self) -> None:
        if (snapshot := self._snapshot()) == self._saved or self._save is None:
            self._saved = snapshot
            return
        self._saved_at = time.time()
        try:
            await self._save(self._progress)
            self._saved = snapshot
        except Exception as error:
            self._complain("progress", error, "The job's progress cannot be saved, so lines may repeat after a restart")


class _StoppingJob:
    """What the wait needs of a job that was asked to stop."""

    def __init__(self, follower: JobFollower, subscription: Subscription, until: float) -> None:
        self._follower = follower
        self._subscription = subscription
        self._until = until
        self._has_stopped = False

    async def refresh(self) -> float:
        watcher, status = self._subscription.watcher, self._subscription.status
        if not (watcher.backend and status):
            return math.inf
        backend, self._has_stopped = watcher.backend, status.has_stopped
        await self._follower.read_last_lines(backend, watcher.log_slots, final=self._has_stopped)
        return max(time.time() + backend.log_seconds, watcher.book_log_read(backend))

    def conditions(self, now: float) -> list[Condition]:
        return [Condition(self._has_stopped), time_is(self._until, now)]
