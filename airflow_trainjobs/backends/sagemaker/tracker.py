"""Following any number of training jobs with about one request for each poll.

One ListTrainingJobs call returns every job that changed since the last poll. A job is described only when it ended
badly, or when so few are followed that the detail is cheap.
"""

from __future__ import annotations

import asyncio
import heapq
import logging
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from airflow_trainjobs.backends.sagemaker.aws import Aws, AwsRefusal, by_aws_clock
from airflow_trainjobs.backends.sagemaker.status import OVER, has_succeeded, replica_names
from airflow_trainjobs.core.errors import Unavailable
from airflow_trainjobs.core.status import JobStatus

log = logging.getLogger(__name__)

PAGE = 100
FEW = 2  # up to this many jobs, describing each costs no more than listing
DETAILED = 50  # up to this many jobs, a change is followed by a description, which has SageMaker's messages
DESCRIBES_PER_POLL = 10
RECHECK_SECONDS = 300  # every job is looked up afresh this often, in case a list lagged or a job was deleted
OVERLAP_SECONDS = 60  # how far back a poll for changes reaches, for as long as that fits in half a page
SHORTEST_GAP_SECONDS = 2  # between two polls for changes, however often jobs arrive

_KEPT = ("TrainingJobStatus", "SecondaryStatus", "CreationTime", "LastModifiedTime", "TrainingEndTime")
_KEPT_DETAIL = ("SecondaryStatusTransitions", "FailureReason", "StoppingCondition")


@dataclass
class TrackedJob:
    job: dict[str, Any]  # the fields that a status is made from; empty if SageMaker has no such job
    as_of: float  # by AWS's clock, when this was last known to be current
    described: bool = False
    replicas: list[str] = field(default_factory=list)
    checked: float = field(default_factory=time.monotonic)
    is_due: bool = False  # to be looked up afresh
    status: JobStatus | None = None  # what was made from `job`, until that changes

    @property
    def is_live(self) -> bool:
        return bool(self.job) and self.job["TrainingJobStatus"] not in OVER

    @property
    def lacks_reason(self) -> bool:
        return bool(self.job) and not (self.is_live or self.described or has_succeeded(self.job))


class SageMakerTracker:
    def __init__(self, aws: Aws) -> None:
        self._aws = aws
        self.records: dict[str, TrackedJob] = {}
        # Other jobs seen in recent lists. When many tasks arrive in waves, the later ones are already here.
        self._bystanders: dict[str, TrackedJob] = {}
        self._latest_changes: dict[str, float] = {}
        self._listed = -float("inf")
        self._rechecked = time.monotonic()
        self._may_list = True
        self._polling = asyncio.Lock()

    def forget(self, name: str) -> None:
        self.records.pop(name, None)
        self._bystanders.pop(name, None)
        if not self.records:
            self._bystanders.clear()

    async def get_status(self, names: Collection[str]) -> dict[str, TrackedJob]:
        """The current record of each job that has an answer."""
        async with self._polling:
            now = time.monotonic()
            self._bystanders = {
                name: record for name, record in self._bystanders.items() if now - record.checked < OVERLAP_SECONDS
            }
            wanted = set(names)
            for name in wanted & self._bystanders.keys():
                self.records.setdefault(name, self._bystanders.pop(name))
            if now - self._rechecked > RECHECK_SECONDS:
                self._rechecked = now  # for all together, so that they share the pages
                self._may_list = True  # the refusal may have passed, as when a key was being rotated
                for record in self.records.values():
                    record.is_due = record.is_live
            unsure = {name for name in wanted if name not in self.records or self.records[name].is_due}
            live = {name for name, record in self.records.items() if record.is_live} - unsure
            if len(live) <= FEW or not await self._list_changes(live):
                unsure |= live & wanted
            if len(unsure) > FEW:
                unsure -= await self._search(unsure)
            known = {name: self.records[name] for name in wanted - unsure if name in self.records}
            unsure |= {name for name, record in known.items() if record.lacks_reason}
            brief = [name for name, record in known.items() if not (record.described or name in unsure)]
            queue = sorted(unsure, key=self._place_in_queue) + (brief if len(self.records) <= DETAILED else [])
            unsure -= await self._describe_some(queue[:DESCRIBES_PER_POLL], must_answer=unsure == wanted)
            return {name: self.records[name] for name in wanted - unsure if name in self.records}

    async def describe(self, name: str, *, follow: bool = False) -> dict[str, Any] | None:
        """The whole description, which also brings a followed job's record up to date."""
        asked = time.monotonic()
        reply = await self._aws.find("sagemaker", "DescribeTrainingJob", TrainingJobName=name)
        if follow or name in self.records:
            self.records[name] = _described(reply, asked) if reply else TrackedJob({}, 0, is_due=True)
        return reply

    def _place_in_queue(self, name: str) -> tuple[bool, float]:
        record = self.records.get(name)
        return (not record.lacks_reason, record.checked) if record else (True, -float("inf"))

    async def _describe_some(self, names: list[str], *, must_answer: bool) -> set[str]:
        done: set[str] = set()
        refusal = None
        for name in names:
            try:
                await self.describe(name, follow=True)
            except Unavailable:
                if must_answer and not done:
                    raise
                break
            except AwsRefusal as error:  # a policy may deny us one job alone
                refusal = error
            else:
                done.add(name)
        if refusal and not done and (must_answer or not self._may_list):
            raise refusal
        return done

    async def _list_changes(self, live: set[str]) -> bool:
        """Bring the live jobs up to date. False if that would take more requests than describing them."""
        if time.monotonic() - self._listed < SHORTEST_GAP_SECONDS:
            return True
        records = [self.records[name] for name in live]
        as_of = min(record.as_of for record in records)
        crowded = min(self._latest_changes.values()) if len(self._latest_changes) >= PAGE // 2 else 0
        since = min(as_of - 1, max(as_of - OVERLAP_SECONDS, crowded))
        oldest = min(record.job["CreationTime"].timestamp() for record in records)
        # The bound on creation keeps AWS from paging through history, should it filter after cutting each page.
        bounds = {"LastModifiedTimeAfter": _time(since), "CreationTimeAfter": _time(oldest - 1)}
        began, pages = 0.0, 0
        async for page, read_at in self._pages(bounds):
            began, pages = began or read_at, pages + 1
            if not page.get("NextToken"):
                self._listed = time.monotonic()
                for name in live & self.records.keys():
                    self.records[name].as_of = began
                return True
            if pages >= len(live):
                break
        return False

    async def _search(self, names: set[str]) -> set[str]:
        """Page from the newest job back, for as long as that promises to be cheaper than describing the rest."""
        left, fruitless = set(names), 0
        async for page, _ in self._pages({}, verifying=names):
            found = left & {summary["TrainingJobName"] for summary in page["TrainingJobSummaries"]}
            left -= found
            fruitless += not found
            if len(left) <= FEW or fruitless > len(left) // 10:
                break
        return names - left

    async def _pages(
        self, filters: dict[str, Any], verifying: Collection[str] = ()
    ) -> AsyncIterator[tuple[dict[str, Any], float]]:
        request = {"MaxResults": PAGE, "SortBy": "CreationTime", "SortOrder": "Descending", **filters}
        while self._may_list:
            asked = time.monotonic()
            try:
                page = await self._aws.call("sagemaker", "ListTrainingJobs", **request)
            except AwsRefusal as refusal:
                log.warning("Describing each job instead, which is slower. %s", refusal)
                self._may_list = False
                return
            as_of = by_aws_clock(page, asked)
            self._absorb(page, as_of, verifying)
            yield page, as_of
            if not page.get("NextToken"):
                return
            request["NextToken"] = page["NextToken"]

    def _absorb(self, page: dict[str, Any], as_of: float, verifying: Collection[str]) -> None:
        for summary in page["TrainingJobSummaries"]:
            name = summary["TrainingJobName"]
            job = {"LastModifiedTime": summary["CreationTime"]} | {key: summary[key] for key in _KEPT if key in summary}
            self._latest_changes[name] = job["LastModifiedTime"].timestamp()
            record = self.records.get(name)
            if record is None or not record.job:
                (self.records if name in verifying else self._bystanders)[name] = TrackedJob(job, as_of)
                continue
            if _is_news(job, record):
                record.job, record.described, record.status = record.job | job, False, None
            if name in verifying:
                record.as_of, record.checked, record.is_due = as_of, time.monotonic(), False
        self._latest_changes = dict(heapq.nlargest(PAGE // 2, self._latest_changes.items(), key=lambda item: item[1]))


def _is_news(summary: dict[str, Any], record: TrackedJob) -> bool:
    """A list can lag behind a description, and must not turn a job's state back."""
    if not record.is_live:
        return False
    known = record.job.get("LastModifiedTime", record.job["CreationTime"])
    differs = any(summary.get(key) != record.job.get(key) for key in ("TrainingJobStatus", "SecondaryStatus"))
    changed = summary["LastModifiedTime"]
    return summary["TrainingJobStatus"] in OVER or changed > known or (changed == known and differs)


def _described(reply: dict[str, Any], asked: float) -> TrackedJob:
    job = {key: reply[key] for key in _KEPT + _KEPT_DETAIL if key in reply}
    return TrackedJob(job, by_aws_clock(reply, asked), described=True, replicas=replica_names(reply))


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
