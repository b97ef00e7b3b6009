"""The last values of `metrics`, settled on a worker once a job has succeeded.

A follower matches the lines that it reads. It may have jumped over some, or run out of time, and those are read here.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from airflow_trainjobs.core.logs import LogPage
from airflow_trainjobs.core.metric_matcher import ON_A_WORKER, MetricMatcher
from airflow_trainjobs.core.progress import PROGRESS_NAMES, Progress, Values
from airflow_trainjobs.core.redaction import Masker
from airflow_trainjobs.core.spec import JobRef
from airflow_trainjobs.core.usage import is_measurement
from airflow_trainjobs.core.values import format_seconds
from airflow_trainjobs.engine.backend import Backend

READ_SECONDS = 10 * 60
PAGE_SECONDS = 30
PAGE_ATTEMPTS = 3
LAST_LINES = 2000
MAX_SLOW_LINES = 20  # for one pattern, which is then given up


class _NotRead(Exception):
    """The message says why the log could not be read to its end."""


class FinalMetrics:
    def __init__(
        self,
        backend: Backend,
        job: JobRef,
        patterns: Mapping[str, str],
        progress: Progress,
        masker: Masker,
        log: Callable[[str], None],
    ) -> None:
        self._backend = backend
        self._job = job
        self._patterns = patterns
        self._progress = progress
        self._log = lambda line: log(masker.text(line))
        self._matcher = MetricMatcher(patterns, masker, self._log, ON_A_WORKER)
        self._slow_lines: Counter[str] = Counter()
        self._cut_off: set[str] = set()  # the names with no match since the backend last left something out
        self._give_up_at = time.monotonic() + READ_SECONDS

    async def finalize(self) -> Values:
        """A value that may not be the last is None, never an earlier one. Nothing here fails the job."""
        progress, unknown = self._progress, {}
        try:
            await self._catch_up()
        except _NotRead as error:
            ended_at = (progress.status and progress.status.finished_at) or math.inf
            was_read_to_its_end = (progress.read_at or 0) >= ended_at
            unknown = dict.fromkeys(progress.unsure if was_read_to_its_end else self._patterns, str(error))
        unknown |= dict.fromkeys(self._cut_off, "the target left a part of the log out, as it does of a very long line")
        for name, count in self._slow_lines.items():
            advice = "Simplify it: leave out a leading .* and any repeat inside a repeat"
            if count >= MAX_SLOW_LINES:
                unknown[name] = f"its pattern is too slow on this log. {advice}"
            else:
                self._log(f"metrics[{name!r}] took too long on {count} line(s), which count as no match. {advice}.")
        progress.unsure, progress.unsure_from = [], {}
        progress.note_matched_step(progress.read_at or time.time())
        for name in self._patterns:
            if name in unknown and name not in PROGRESS_NAMES:
                self._log(f"metrics[{name!r}] is None, since its last value is not known: {unknown[name]}.")
                progress.note_matches({name: None})
            elif name not in unknown and name not in progress.matched:
                self._tell_of_no_match(name)
        return {name: value for name, value in progress.matched.items() if name not in PROGRESS_NAMES}

    async def _catch_up(self) -> None:
        progress = self._progress
        if not progress.unsure:
            await self._read(progress.cursor)  # a follower's last read may have failed, or come before the last lines
        else:
            await self._read({}, tail=LAST_LINES)  # most often enough, and a flood is long
            if progress.unsure and not await self._read(progress.unsure_from):
                raise _NotRead("lines were skipped, and the log that held them is gone")

    async def _read(self, cursor: Mapping[str, Any], tail: int | None = None) -> bool:
        """To the log's end. Returns whether there were any lines."""
        progress, has_lines, more = self._progress, False, True
        step, self._cut_off = None, set()
        last: dict[str, tuple[float | None, float | None]] = {}  # name -> step, value
        self._slow_lines = Counter({name: count for name, count in self._slow_lines.items() if count >= MAX_SLOW_LINES})
        while more:
            self._check_time()
            page = await self._page(cursor, tail)
            for line in page.lines:
                has_lines = True
                for values in self._search(line.text):
                    step = values.get("step", step)
                    last |= {name: (step, value) for name, value in values.items()}
                    self._cut_off -= values.keys()
            if page.skipped_bytes and (tail is None or page.more):  # more than the jump that we asked for
                self._cut_off = set(self._patterns)
            cursor, more, tail = page.cursor, page.more, None
        for name, (step, value) in last.items():
            is_news = name not in progress.matched or progress.matched[name] != value
            if is_news and name not in self._cut_off:
                progress.note_matches({name: value}, step)
        progress.unsure = [name for name in progress.unsure if name not in last or name in self._cut_off]
        return has_lines

    def _search(self, line: str) -> list[Values]:
        self._check_time()
        if is_measurement(line):
            return []
        found, unsearched = self._matcher.search(line)
        for name in unsearched:
            self._slow_lines[name] += 1
            if self._slow_lines[name] >= MAX_SLOW_LINES:
                self._matcher.set_aside(name)
        return found

    def _check_time(self) -> None:
        if time.monotonic() > self._give_up_at:
            raise _NotRead(f"the log is too long to read in {format_seconds(READ_SECONDS)}. Have the job print less")

    async def _page(self, cursor: Mapping[str, Any], tail: int | None) -> LogPage:
        status = self._progress.status
        if status is None or not status.replicas:
            raise _NotRead("the job has no replica left whose log could be read")
        problem = ""
        for attempt in range(PAGE_ATTEMPTS):
            await asyncio.sleep(attempt)
            try:
                async with asyncio.timeout(PAGE_SECONDS):
                    return await self._backend.logs(self._job, [status.replicas[0].name], cursor, tail=tail)
            except Exception as error:
                problem = str(error) or type(error).__name__
        raise _NotRead(f"the job's log cannot be read ({problem})")

    def _tell_of_no_match(self, name: str) -> None:
        effect = "it gave no progress" if name in PROGRESS_NAMES else "it gave the result no value"
        self._log(
            f"metrics[{name!r}] matched no number in the lead replica's log, so {effect}. The job's work is kept. "
            f"Its pattern is {self._patterns[name]} and must match within one line of: "
            f"trainjobs logs {self._job.target} {self._job.name}"
        )
