"""Finding which of many jobs have printed lately, with a few FilterLogEvents calls. Their lines are read elsewhere.

Every training job of an account shares one log group, and a search cannot leave a stream out. It takes one prefix, or
100 streams by name. So jobs are searched by the prefixes that miss the floods seen so far, or by name if cheaper.
"""

from __future__ import annotations

import bisect
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_trainjobs.backends.sagemaker.aws import Aws, by_aws_clock
from airflow_trainjobs.backends.sagemaker.log_stream import GROUP, LogEvent

LATE_SECONDS = 30  # an event is found by when it was printed, and can arrive later than that
LONGEST_LOOK_BACK_SECONDS = 120
STREAMS_A_SEARCH = 100  # AWS's limit
EVENTS_A_SEARCH = 2000
BYTES_A_SEARCH = 512 * 1024
PAGES_A_SEARCH = 4
FLOOD_SHARE = 1 / 200  # of a search that overflowed
FLOOD_SECONDS = 60  # after which a flood is searched again, to see whether it is over
WITHOUT_SAMPLES = '-"replica_usage"'  # every job prints those, and they would crowd out the jobs that have news


class Query(NamedTuple):
    jobs: list[str]
    scope: dict[str, Any]


@dataclass
class Found:
    searched_until: float  # by `time.monotonic`
    newest: dict[str, tuple[int, int]] = field(default_factory=dict)  # stream -> its last time, and events of that time
    counts: Counter[str] = field(default_factory=Counter)  # job -> events


class LogSearch:
    def __init__(self, aws: Aws) -> None:
        self._aws = aws
        self.floods: dict[str, float] = {}  # any job in the account -> until when it is left out
        self._by_name_until = 0.0
        self._aws_clock = time.time() - time.monotonic()

    def plan(self, jobs: Mapping[str, list[str] | None]) -> list[Query]:
        """`jobs` has each job's streams, or None while some are yet to be seen. Floods are left out."""
        now = time.monotonic()
        self.floods = {job: until for job, until in self.floods.items() if until > now}
        calm = {job: streams for job, streams in jobs.items() if job not in self.floods}
        by_prefix = _by_prefix(calm, self.floods)
        if len(by_prefix) == 1 and now >= self._by_name_until:
            return by_prefix
        named = {job: streams for job, streams in calm.items() if streams and len(streams) <= STREAMS_A_SEARCH}
        by_name = _by_prefix(calm.keys() - named.keys(), self.floods) + _by_name(named)
        return by_name if len(by_name) < len(by_prefix) or now < self._by_name_until else by_prefix

    async def search(self, query: Query, since: float) -> Found:
        """`since` is when these jobs were last searched, by `time.monotonic`."""
        began = time.monotonic()
        start = max(since - LATE_SECONDS, began - LONGEST_LOOK_BACK_SECONDS) + self._aws_clock
        request = {"logGroupName": GROUP, "startTime": int(start * 1000), "limit": EVENTS_A_SEARCH, **query.scope}
        request["filterPattern"] = WITHOUT_SAMPLES
        events: list[LogEvent] = []
        sizes: Counter[str] = Counter()
        for _ in range(PAGES_A_SEARCH):
            reply = await self._aws.find("logs", "FilterLogEvents", **request)
            if reply is None:
                return _found(events, began)
            self._aws_clock = by_aws_clock(reply, time.monotonic()) - time.monotonic()
            events += reply["events"]
            if not reply.get("nextToken"):
                return _found(events, began)
            for event in reply["events"]:
                sizes[_job_of(event)] += len(event["message"])
            if len(events) >= EVENTS_A_SEARCH or sizes.total() >= BYTES_A_SEARCH:
                break
            request["nextToken"] = reply["nextToken"]
        return self._cut_short(events, sizes, since)

    def _cut_short(self, events: list[LogEvent], sizes: Counter[str], since: float) -> Found:
        found, now = _found(events, since), time.monotonic()
        floods = [
            job
            for job, count in found.counts.items()
            if count >= FLOOD_SHARE * EVENTS_A_SEARCH or sizes[job] >= FLOOD_SHARE * BYTES_A_SEARCH
        ]
        self.floods.update(dict.fromkeys(floods, now + FLOOD_SECONDS))
        if not floods:  # many jobs print a little each, or AWS gives empty pages as it scans a large group
            self._by_name_until = now + FLOOD_SECONDS
            reached = events[-1]["timestamp"] / 1000 - self._aws_clock if events else -math.inf
            found.searched_until = max(since, min(now, reached + LATE_SECONDS))
        return found


def _job_of(event: LogEvent) -> str:
    return event["logStreamName"].partition("/")[0]


def _found(events: Iterable[LogEvent], searched_until: float) -> Found:
    found = Found(searched_until)
    for event in events:  # oldest first
        stream, at = event["logStreamName"], event["timestamp"]
        last, count = found.newest.get(stream, (at, 0))
        found.newest[stream] = (at, count + 1 if at == last else 1)
        found.counts[_job_of(event)] += 1
    return found


def _by_prefix(jobs: Iterable[str], floods: Collection[str]) -> list[Query]:
    """The fewest prefixes that cover these jobs and no flood."""
    avoided = sorted(f"{flood}/" for flood in floods)
    groups = defaultdict(list)
    for job in jobs:
        path = f"{job}/"
        index = bisect.bisect(avoided, path)
        neighbours = avoided[max(0, index - 1) : index + 1]
        length = max((len(_shared_start(path, other)) + 1 for other in neighbours), default=0)
        groups[path[:length]].append(job)
    queries = []
    for members in groups.values():
        paths = [f"{job}/" for job in members]
        prefix = _shared_start(min(paths), max(paths))
        queries.append(Query(members, {"logStreamNamePrefix": prefix} if prefix else {}))
    return queries


def _shared_start(one: str, other: str) -> str:
    for index, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return one[:index]
    return min(one, other)


def _by_name(jobs: Mapping[str, list[str]]) -> list[Query]:
    queries: list[Query] = []
    for job, streams in jobs.items():
        if not queries or len(queries[-1].scope["logStreamNames"]) + len(streams) > STREAMS_A_SEARCH:
            queries.append(Query([], {"logStreamNames": []}))
        queries[-1].jobs.append(job)
        queries[-1].scope["logStreamNames"] += [f"{job}/{stream}" for stream in streams]
    return queries
