"""Running pods' logs, followed ahead of the reader, so that a quiet job costs no request and a line shows at once.

A stream is only a buffer in front of the cursor. Its lines are used if it began exactly where the reader stands, and
whenever anything is in doubt the log is asked for in the ordinary way. So losing a stream loses no line.
"""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urlencode

from airflow_trainjobs.backends.kubernetes.client import KubernetesClient, resource_path
from airflow_trainjobs.backends.kubernetes.http2 import STREAMS_A_SOCKET, Connection, NoHttp2
from airflow_trainjobs.backends.kubernetes.log_reading import LogReading, Position
from airflow_trainjobs.backends.kubernetes.records import PodRecord
from airflow_trainjobs.core.spec import JobRef

MAX_STREAMS = 2000
BUFFER_BYTES = 64 * 1024  # a log that outruns this goes back to taking turns, which bound a flood
TICK_SECONDS = 0.25  # jobs that are woken together share the event loop's wake-ups
OPENED_A_TICK = 50
RETRY_SECONDS = 30  # after a stream that overflowed, or ended this soon
REVIEW_SECONDS = 20
# A stream can fall silent without ending, as old kubelets' do when the log is rotated. So silence is checked.
SILENT_SECONDS = 600
BUSY_LINES, BUSY_SILENT_SECONDS = 100, 30
_NO_HTTP2_SECONDS = 600


class _Stream:
    """One run of one pod, from `start` on."""

    def __init__(self, job: JobStreams, pod: PodRecord, start: Position) -> None:
        self.job, self.pod, self.start = job, pod, start
        self.reading = LogReading(*start, room=BUFFER_BYTES)
        self.is_over = False
        self._began_at = self._heard_at = time.monotonic()
        self._unchecked_lines = 0
        self._request: tuple[Connection, int] | None = None

    def path(self) -> str:
        query = {"container": self.pod.container, "timestamps": "true", "follow": "true"}
        query |= {"sinceTime": self.reading.since()} if self.reading.stamp else {}
        return f"{resource_path('v1', 'pods', self.job.namespace, self.pod.name)}/log?{urlencode(query)}"

    def note_request(self, connection: Connection, number: int) -> None:
        self._request = connection, number

    def receive(self, data: bytes) -> None:
        reading = self.reading
        reading.feed(data)
        if reading.room <= 0 or len(reading.unfinished) > BUFFER_BYTES:
            self._began_at = time.monotonic()
            self.end()
        elif reading.lines:
            self.job.announce()

    def end(self) -> None:
        if time.monotonic() - self._began_at < RETRY_SECONDS:
            self.job.retry_at = time.monotonic() + RETRY_SECONDS
        self.close()
        self.job.doubt()

    def close(self) -> None:
        self.is_over, self.reading.unfinished = True, b""
        if self._request:
            self._request[0].cancel(self._request[1])
            self._request = None

    def drain(self) -> list[str]:
        lines, self.reading.lines, self.reading.room = self.reading.lines, [], BUFFER_BYTES
        self.start = self.reading.position
        if lines:
            self._heard_at, self._unchecked_lines = time.monotonic(), self._unchecked_lines + len(lines)
        return lines

    def review(self, now: float) -> None:
        if now - self._heard_at > (BUSY_SILENT_SECONDS if self._unchecked_lines >= BUSY_LINES else SILENT_SECONDS):
            self._heard_at, self._unchecked_lines = now, 0
            self.job.doubt()


@dataclass(eq=False, slots=True)
class JobStreams:
    namespace: str
    on_news: Callable[[JobStreams], None]
    streams: dict[str, _Stream] = field(default_factory=dict)  # by pod UID
    wanted: list[tuple[PodRecord, Position]] = field(default_factory=list)  # where the last read left each running pod
    wake: Callable[[], None] | None = None
    is_unread: bool = True
    is_promised: bool = False  # that the next read makes no request
    is_doubted: bool = False  # so the next read must make one
    retry_at: float = 0

    def begin_read(self) -> bool:
        """Whether the streams alone are to serve it."""
        is_promised, self.is_promised, self.is_unread, self.wanted = self.is_promised, False, False, []
        self.is_doubted = self.is_doubted and is_promised
        return is_promised

    def take(self, pod: PodRecord, position: Position) -> tuple[list[str], Position]:
        """The lines at hand after `position`, and the position after them."""
        stream = self.streams.get(pod.uid)
        if stream is None or stream.start != position:
            return [], position
        return stream.drain(), stream.start

    def has_lines(self) -> bool:
        return any(stream.reading.lines for stream in self.streams.values())

    def announce(self) -> None:
        if self.wake:
            self.on_news(self)

    def doubt(self) -> None:
        self.is_doubted = True
        self.announce()


class LogStreams:
    def __init__(self, client: KubernetesClient) -> None:
        self._client = client
        self._jobs: dict[JobRef, JobStreams] = {}
        self._count = 0
        self._connections: list[Connection] = []
        self._to_open: deque[_Stream] = deque()
        self._to_wake: set[JobStreams] = set()
        self._retry_at = 0.0
        self._opener: asyncio.Task[None] | None = None
        self._timers: dict[Callable[[], None], asyncio.TimerHandle] = {}

    def of(self, job: JobRef) -> JobStreams | None:
        return self._jobs.get(job)

    def promise(self, job: JobRef) -> bool:
        """Whether the job's next read will make no request. The very first only says where to start."""
        if (live := self._jobs.get(job)) is None:
            return False
        live.is_promised = self._can_open(1) if live.is_unread else live.has_lines() and not live.is_doubted
        return live.is_promised

    def follow(self, job: JobRef, namespace: str, wake: Callable[[], None]) -> bool:
        """Goes on from the job's last read, for all of its pods or for none."""
        if (live := self._jobs.get(job)) is None:
            live = self._jobs[job] = JobStreams(namespace, self._wake_soon)
        live.is_promised, live.wake = False, None
        # What a doubted stream holds may be all that is left of its pod, so it is kept for the next read.
        if not (live.streams and live.is_doubted) and not self._match_streams(live):
            return False
        live.wake = wake
        if live.is_doubted or live.has_lines():
            live.announce()
        return True

    def _match_streams(self, live: JobStreams) -> bool:
        kept, missing = set(), []
        for pod, position in live.wanted:
            stream = live.streams.get(pod.uid)
            if stream and not stream.is_over and (stream.pod.restarts, stream.start) == (pod.restarts, position):
                kept.add(pod.uid)
            else:
                missing.append((pod, position))
        self._drop(live, live.streams.keys() - kept)
        if missing and (time.monotonic() < live.retry_at or not self._can_open(len(missing))):
            self._drop(live, kept)
            return False
        for pod, position in missing:
            live.streams[pod.uid] = _Stream(live, pod, position)
            self._to_open.append(live.streams[pod.uid])
            self._count += 1
        if missing and (self._opener is None or self._opener.done()):
            self._opener = asyncio.create_task(self._open(), name="trainjobs logs", context=contextvars.Context())
        return bool(live.streams)

    def _can_open(self, count: int) -> bool:
        return self._client.may_use_http2 and self._count + count <= MAX_STREAMS and time.monotonic() >= self._retry_at

    def _drop(self, live: JobStreams, uids: set[str]) -> None:
        for uid in uids:
            live.streams.pop(uid).close()
            self._count -= 1

    def note_pod(self, job: JobRef, pod: PodRecord) -> None:
        """A pod that has started, ended or started again has lines that no stream brings."""
        if live := self._jobs.get(job):
            stream = live.streams.get(pod.uid)
            if stream is None or pod.exit or pod.restarts != stream.pod.restarts:
                if stream:
                    stream.close()  # one that is yet to be opened would get the next run's lines
                live.doubt()

    def forget(self, job: JobRef) -> None:
        if live := self._jobs.pop(job, None):
            live.wake = None
            self._drop(live, set(live.streams))

    async def _open(self) -> None:
        try:
            while self._to_open:
                await self._open_some()
                await asyncio.sleep(TICK_SECONDS)
        except Exception as error:  # the ordinary reads that take over will say what is wrong
            self._retry_at = time.monotonic() + (_NO_HTTP2_SECONDS if isinstance(error, NoHttp2) else RETRY_SECONDS)
            while self._to_open:
                self._to_open.popleft().end()

    async def _open_some(self) -> None:
        credentials = await self._client.credentials()
        self._connections = [one for one in self._connections if not one.is_closed]
        connection = next((one for one in self._connections if one.has_room and one.host == credentials.host), None)
        if connection is None:
            # Past the cap only if the server allows few streams on each.
            if credentials.http2 is None or len(self._connections) * STREAMS_A_SOCKET >= MAX_STREAMS:
                raise NoHttp2
            self._connections.append(connection := await Connection.open(credentials, credentials.http2))
            self._later(REVIEW_SECONDS, self._review)
        for _ in range(OPENED_A_TICK):
            if not (self._to_open and connection.has_room):
                break
            if not (stream := self._to_open[0]).is_over:
                stream.note_request(connection, connection.get(credentials, stream.path(), stream))
            self._to_open.popleft()
        connection.flush()

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        def act() -> None:
            del self._timers[action]
            action()

        if action not in self._timers:
            self._timers[action] = asyncio.get_running_loop().call_later(seconds, act, context=contextvars.Context())

    def _wake_soon(self, live: JobStreams) -> None:
        self._to_wake.add(live)
        self._later(TICK_SECONDS, self._wake)

    def _wake(self) -> None:
        for _ in range(min(len(self._to_wake), OPENED_A_TICK)):
            live = self._to_wake.pop()
            wake, live.wake = live.wake, None
            if wake:
                wake()
        if self._to_wake:
            self._later(0, self._wake)  # after the loop has had a turn

    def _review(self) -> None:
        now = time.monotonic()
        for connection in self._connections:
            connection.keep_alive()
        for live in self._jobs.values():
            for stream in live.streams.values():
                stream.review(now)
        if not all(connection.is_closed for connection in self._connections):
            self._later(REVIEW_SECONDS, self._review)

    async def close(self) -> None:
        if self._opener:
            self._opener.cancel()
            await asyncio.wait([self._opener])
        for connection in self._connections:
            connection.receivers.clear()
            connection.close()
        while self._timers:
            self._timers.popitem()[1].cancel()
