"""Pods' logs from a cursor, across restarts, and for a while after a pod is gone.

The cursor has two parts. `at` gives a `Position` for each pod name. `runs` gives, for each pod's UID, how many of its
runs are read to their end.
"""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_trainjobs.backends.kubernetes.client import CHUNK_BYTES, ApiRefusal, KubernetesClient, resource_path
from airflow_trainjobs.backends.kubernetes.log_reading import STAMPED, START, LogReading
from airflow_trainjobs.backends.kubernetes.log_streams import JobStreams
from airflow_trainjobs.backends.kubernetes.records import PodRecord
from airflow_trainjobs.core.errors import TrainJobError, Unavailable
from airflow_trainjobs.core.logs import PAGE_BYTES, LogLine, LogPage

MAX_READS = 8
MAX_RESCUES = 16
_RESCUE_LINES = 200
_RESCUE_BYTES = 32 * 1024
_RESCUE_SECONDS = 120


@dataclass
class Sources:
    """Where a job's lines may be, besides the API."""

    rescued: Mapping[str, bytearray]  # by pod UID
    streams: JobStreams | None = None
    only_streams: bool = False  # a running pod's log is not asked for


class LogReader:
    def __init__(self, client: KubernetesClient) -> None:
        self._client = client
        self._reads, self._rescues = asyncio.Semaphore(MAX_READS), asyncio.Semaphore(MAX_RESCUES)

    def _open(self, namespace: str, pod: PodRecord, **params: str) -> Any:
        path = resource_path("v1", "pods", namespace, f"{pod.name}/log")
        return self._client.stream("GET", path, params={"container": pod.container, "timestamps": "true", **params})

    async def rescue(self, namespace: str, pod: PodRecord, into: bytearray) -> None:
        """Follow a pod that is on its way out to its last line."""
        with contextlib.suppress(Unavailable, TrainJobError, TimeoutError):
            async with (
                self._rescues,
                asyncio.timeout(_RESCUE_SECONDS),
                self._open(namespace, pod, follow="true", tailLines=str(_RESCUE_LINES)) as response,
            ):
                async for chunk in response.content.iter_chunked(CHUNK_BYTES):
                    into += chunk
                    if len(into) > _RESCUE_BYTES:
                        excess = len(into) - _RESCUE_BYTES
                        newline = into.find(b"\n", excess, -1)
                        del into[: excess if newline < 0 else newline + 1]
                    await asyncio.sleep(0)

    async def page(
        self,
        namespace: str,
        replicas: Mapping[str, Sequence[PodRecord]],
        wanted: Sequence[str],
        cursor: Mapping[str, Any],
        tail: int | None,
        sources: Sources,
    ) -> LogPage:
        pods = [pod for known in replicas.values() for pod in known]
        at, runs = dict(cursor.get("at", {})), dict(cursor.get("runs", {}))
        if len(at) + len(runs) > 2 * len(pods) + 20:  # a crash loop must not grow the cursor for ever
            at = {pod.name: at[pod.name] for pod in pods if pod.name in at}
            runs = {_key(pod): runs[_key(pod)] for pod in pods if _key(pod) in runs}
        room = max(PAGE_BYTES // max(len(wanted), 1), 4096)
        reads = [self._read(namespace, name, replicas.get(name, ()), at, runs, room, tail, sources) for name in wanted]
        # A task for a lone read would cost more than a read from a stream does.
        results = [await reads[0]] if len(reads) == 1 else await asyncio.gather(*reads, return_exceptions=True)
        pages = [result for result in results if isinstance(result, LogPage)]
        lines = [line for page in pages for line in page.lines]
        for result in results:
            # One dead node must not hide the other replicas' lines.
            if isinstance(result, BaseException) and not (lines and isinstance(result, Unavailable)):
                raise result
        for page in pages:
            at, runs = at | page.cursor["at"], runs | page.cursor["runs"]
        more = any(page.more for page in pages) or len(pages) < len(results)
        if more and sources.streams:
            sources.streams.doubt()
        return LogPage(lines, {"at": at, "runs": runs}, more, sum(page.skipped_bytes for page in pages))

    async def _read(
        self,
        namespace: str,
        replica: str,
        pods: Sequence[PodRecord],
        at: Mapping[str, Any],
        runs: Mapping[str, int],
        room: int,
        tail: int | None,
        sources: Sources,
    ) -> LogPage:
        """One replica's pods and their runs, in order. The page's cursor holds only this replica's part."""
        at = {pod.name: at[pod.name] for pod in pods if pod.name in at}
        runs = {_key(pod): runs.get(_key(pod), 0) for pod in pods if pod.started_at or pod.exit}
        lines: list[LogLine] = []
        skipped, streams = 0, sources.streams
        for pod in pods:
            if streams and tail is None and room > 0:
                held, position = streams.take(pod, tuple(at.get(pod.name, START)))
                if held:
                    lines += [LogLine(replica, text) for text in held]
                    at[pod.name], room = list(position), room - sum(map(len, held))
            while room > 0 and _key(pod) in runs and runs[_key(pod)] <= pod.restarts:
                stamp, count, checksum = at.get(pod.name, START)
                reading = LogReading(stamp, count, checksum, room)
                is_previous = runs[_key(pod)] < pod.restarts and not pod.is_gone
                is_running = not (is_previous or pod.exit or pod.is_gone)
                is_over = False
                if not (is_running and sources.only_streams):
                    rescued = sources.rescued.get(pod.uid)
                    try:
                        is_over = await self._read_run(namespace, pod, reading, is_previous, tail, rescued)
                    except Unavailable:
                        if not lines:
                            raise
                        return LogPage(lines, {"at": at, "runs": runs}, True, skipped)  # they may not come again
                lines += [LogLine(replica, text) for text in reading.lines]
                room, skipped = reading.room, skipped + reading.skipped_bytes
                if reading.stamp:
                    at[pod.name] = list(reading.position)
                if is_over:
                    runs[_key(pod)] = pod.restarts + (not is_previous)
                elif not (reading.lines and (is_previous or pod.exit)):
                    if streams and is_running:
                        streams.wanted.append((pod, reading.position))
                    break
        return LogPage(lines, {"at": at, "runs": runs}, room <= 0, skipped)

    async def _read_run(
        self,
        namespace: str,
        pod: PodRecord,
        reading: LogReading,
        is_previous: bool,
        tail: int | None,
        rescued: bytearray | None,
    ) -> bool:
        """Whether that run has no more lines to give."""
        params = {"previous": "true"} if is_previous else {}
        params |= {"sinceTime": reading.since()} if reading.stamp else {}
        params |= {"tailLines": str(tail)} if tail is not None else {}
        try:
            if not pod.is_gone:
                async with self._reads, self._open(namespace, pod, **params) as response:
                    with reading.of_a_tail(tail is not None):
                        await reading.consume(response.content.iter_chunked(CHUNK_BYTES))
                # A connection that the API server loses to the node ends like a whole log, so only a read
                # that brings nothing new proves the end.
                if reading.lines:
                    return False
                if is_previous or pod.exit:
                    reading.take(reading.unfinished)
                    return True
                if reading.reread_bytes > 16 * PAGE_BYTES:  # or an idle job's huge last line is fetched at every look
                    reading.leave_this_second()
                return False
        except ApiRefusal as refusal:
            if refusal.status not in (400, 404):
                raise
            if is_previous or not pod.exit:
                return is_previous  # when a running pod turns out to be gone, the watch is about to say how it ended
        _read_remains(pod, reading, tail, rescued)
        return True


def _read_remains(pod: PodRecord, reading: LogReading, tail: int | None, rescued: bytearray | None) -> None:
    """What was rescued of a deleted pod's log, or else the lines that Kubernetes kept of its crash."""
    if rescued and STAMPED.search(rescued):
        with reading.of_a_tail():
            for line in bytes(rescued).removesuffix(b"\n").split(b"\n")[-(tail or 0) :]:
                reading.take(line)
    elif pod.exit and pod.exit.code and pod.exit.message:
        lines = pod.exit.message.removesuffix("\n").split("\n")
        sums = [zlib.crc32(line.encode(errors="replace")) for line in lines]
        seen = len(sums) - sums[::-1].index(reading.checksum) if reading.checksum and reading.checksum in sums else 0
        reading.lines += lines[seen:][-(tail or 0) :]


def _key(pod: PodRecord) -> str:
    return pod.uid[:8]
