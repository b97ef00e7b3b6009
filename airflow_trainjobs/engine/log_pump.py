"""Moves a job's lines into the task log, readable and at a bounded rate, and notes what it reports."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence

from airflow_trainjobs.core.diagnosis import examine
from airflow_trainjobs.core.logs import LogLine, readable, select
from airflow_trainjobs.core.metric_matcher import IN_A_TRIGGERER, MetricMatcher
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.redaction import Masker
from airflow_trainjobs.core.reports import Report
from airflow_trainjobs.core.spec import JobRef
from airflow_trainjobs.core.status import State
from airflow_trainjobs.core.usage import is_measurement
from airflow_trainjobs.core.values import MIB
from airflow_trainjobs.core.watch import Watch
from airflow_trainjobs.engine import inspection
from airflow_trainjobs.engine.backend import Backend

BURST_LINES = 5000
LINES_A_SECOND = 20
FULL_LOG_BYTES = 50 * MIB  # past this, one line a second
PAGES_A_READ = 16
LINES_AFTER_A_JUMP = 50
TAIL_LINES = 15
TAIL_CHARACTERS = 400
LAST_LINE_CHARACTERS = 200


async def last_lines(backend: Backend, job: JobRef, replica: str, masker: Masker, count: int) -> list[str]:
    return as_shown(await inspection.read_tail(backend, job, replica, inspection.has_output), masker)[-count:]


def keep_tail(progress: Progress, replica: str, lines: Sequence[str]) -> None:
    progress.tails[replica] = [text[:TAIL_CHARACTERS] for text in lines[-TAIL_LINES:]]


def as_shown(lines: Sequence[str], masker: Masker) -> list[str]:
    """The last of the program's own lines, as the task's log would have them."""
    shown = []
    for line in [line for line in lines if not is_measurement(line)][-inspection.LINES[0] :]:
        report = masker.report(line)
        shown.append(readable(masker.text(report.describe() if report else line)))
    return [text for text in shown if text]


class LogPump:
    def __init__(self, watch: Watch, progress: Progress, masker: Masker, log: Callable[[str], None]) -> None:
        self._watch = watch
        self._progress = progress
        self._masker = masker
        self._log = log
        self._allowance = float(BURST_LINES)
        self._refilled_at = time.monotonic()
        self._report_shown_at = 0.0
        self._skipped_lines = 0
        self._skipped_bytes = 0
        self._skips_told_at = 0.0
        self._just_skipped: deque[LogLine] = deque(maxlen=LINES_AFTER_A_JUMP)  # in case they are the job's last
        self._crashes_seen: set[tuple[str, str, int | None]] = set()
        self._matcher = MetricMatcher(watch.metrics, masker, log, IN_A_TRIGGERER) if watch.metrics else None

    async def read(self, backend: Backend, *, final: bool = False) -> None:
        """Catch up with the log. If it grows faster than we read, jump to its end."""
        watch, progress, replicas = self._watch, self._progress, inspection.replica_names(self._progress)
        shown = select(watch.logs, replicas)
        # Any replica can disprove a stall or idleness, and the lead's log holds the progress.
        wanted = replicas if watch.stall_timeout or watch.idle_timeout else list(dict.fromkeys(replicas[:1] + shown))
        if not wanted:
            return
        self._refill()
        for pages in range(1, PAGES_A_READ + 1):
            is_of_no_use = pages > 1 and self._allowance < 1 and not self._matcher
            jump = pages == PAGES_A_READ or is_of_no_use
            page = await backend.logs(watch.job, wanted, progress.cursor, tail=LINES_AFTER_A_JUMP if jump else None)
            if jump:
                progress.note_unsearched(watch.metrics)
                self._skipped_bytes += max(1, page.skipped_bytes)
                self._tell_skips(backend, force=False)
            await self._show(page.lines, shown, replicas[0])
            if page.skipped_bytes and not jump:  # the backend left something out, such as the end of a long line
                progress.note_unsearched(watch.metrics)
            progress.cursor = page.cursor
            if not all(is_measurement(line.text) for line in page.lines):
                progress.output_at = time.time()
            if jump or not page.more:
                break
        progress.read_at = time.time()
        progress.note_matched_step(progress.read_at)
        ending = list(self._just_skipped) if final else []
        self._skipped_lines = max(0, self._skipped_lines - len(ending))
        self._tell_skips(backend, force=final)
        for line in ending:
            self._show_line(*line)

    async def catch_crashes(self, backend: Backend) -> None:
        """A failed replica's last lines are fetched at once, since its pod may soon be gone."""
        status = self._progress.status
        failed = [replica for replica in status.replicas if replica.state == State.FAILED] if status else []
        for replica in failed[:3]:
            if (crash := (replica.name, replica.where, replica.exit_code)) in self._crashes_seen:
                continue
            printed = await inspection.read_tail(backend, self._watch.job, replica.name, inspection.has_output)
            self._crashes_seen.add(crash)
            inspection.note_samples(self._progress, {replica.name: printed})
            shown = as_shown(printed, self._masker)
            tail = shown[-4 * TAIL_LINES :]
            if tail:
                self._progress.findings[replica.name] = examine(shown)
                keep_tail(self._progress, replica.name, tail)
            selected = select(self._watch.logs, inspection.replica_names(self._progress))
            if self._watch.logs and replica.name not in selected:
                for text in tail:
                    self._log(f"[{replica.name}] {text}")

    def _refill(self) -> None:
        now = time.monotonic()
        rate, most = (LINES_A_SECOND, BURST_LINES) if self._progress.shown_bytes < FULL_LOG_BYTES else (1, 60)
        self._allowance = min(most, self._allowance + rate * (now - self._refilled_at))
        self._refilled_at = now
        if self._matcher:
            self._matcher.refill()

    async def _show(self, lines: Sequence[LogLine], shown: Sequence[str], lead: str) -> None:
        resume_at = time.monotonic() + 0.01
        for replica, text in lines:
            if is_measurement(text):
                self._progress.note_sample(replica, text)
                text = ""
            if self._matcher and replica == lead and text:
                found, unsearched = self._matcher.search(text)
                for values in found:
                    self._progress.note_matches(values)
                self._progress.note_unsearched(unsearched)
            if report := self._masker.report(text):
                if replica == lead:
                    self._progress.note(report, time.time())
                text = report.describe() if self._is_worth_showing(report) else ""
            if replica in shown and text:
                if self._allowance < 1:
                    self._skipped_lines += 1
                    self._just_skipped.append(LogLine(replica, text))
                else:
                    self._show_line(replica, text)
            if time.monotonic() > resume_at:
                await asyncio.sleep(0)
                resume_at = time.monotonic() + 0.01

    def _show_line(self, replica: str, text: str) -> None:
        if text := readable(self._masker.text(text)):
            self._allowance = max(0, self._allowance - 1)
            self._progress.shown_bytes += len(text)
            self._just_skipped.clear()
            self._log(f"[{replica}] {text}")
            self._progress.last_lines.append(f"[{replica}] {text[:LAST_LINE_CHARACTERS]}")
            del self._progress.last_lines[:-TAIL_LINES]

    def _is_worth_showing(self, report: Report) -> bool:
        """Steps that come many a second go to the curves alone."""
        at = report.time or time.time()
        if report.step is not None and report.step != report.total and 0 <= at - self._report_shown_at < 1:
            return False
        self._report_shown_at = at
        return True

    def _tell_skips(self, backend: Backend, *, force: bool) -> None:
        if not (self._skipped_lines or self._skipped_bytes) or not self._watch.logs:
            return
        if not force and time.monotonic() - self._skips_told_at < 30:
            return
        amounts = []
        if self._skipped_lines:
            amounts.append(f"{self._skipped_lines} lines")
        if self._skipped_bytes:
            amounts.append(f"{self._skipped_bytes / MIB:.1f} MiB or more")
        job = self._watch.job
        self._log(
            f"Skipped {' and '.join(amounts)} of the output of {backend.title(job)}, which came too fast for this log. "
            f"See it all with: trainjobs logs {job.target} {job.name}"
        )
        self._skipped_lines = self._skipped_bytes = 0
        self._skips_told_at = time.monotonic()
