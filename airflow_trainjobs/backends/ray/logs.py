"""Reading on from a cursor, where Ray serves only a log's last so many lines."""

from __future__ import annotations

import asyncio
import hashlib
import re
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing
from typing import Any

from airflow_trainjobs.backends.ray.client import RayClient, RayError
from airflow_trainjobs.core.logs import LINE_BYTES, PAGE_BYTES, LogLine, LogPage

_NUMBERED = re.compile(rb"\[([a-z]+:\d+) (\d{1,15})\] ")
_GONE = re.compile(r"not found|not alive|\bdead\b|does not exist|doesn't exist", re.IGNORECASE)
_LEAST_LINES = 16
_ANCHOR_LINES = 8
_WINDOW_BYTES = 4 * 2**20


class LogFile:
    def __init__(self, client: RayClient, name: str, node: str, *, is_numbered: bool) -> None:
        self._client = client
        self.is_numbered = is_numbered
        # By node and file, since asking by submission id makes the head load every job it has.
        # Without `format`, Ray 2.44 and earlier put a "1" before each chunk.
        self._query = {"node_id": node, "filename": f"job-driver-{name}.log", "format": "text"}

    async def last(self, count: int, longest: int = 3 * LINE_BYTES) -> AsyncGenerator[list[bytes]]:
        """The last lines, or all for -1, in batches. Only the very last may lack its newline. Long ones are cut."""
        rest = b""
        try:
            async with self._client.open("GET", "/api/v0/logs/file", params={**self._query, "lines": count}) as reply:
                async for chunk in reply.content.iter_chunked(LINE_BYTES):
                    *lines, rest = (rest + chunk).split(b"\n")
                    rest = rest[:longest]
                    yield [line[:longest] + b"\n" for line in lines]
                    await asyncio.sleep(0)  # a fast server never makes the read wait
        except RayError as error:
            if error.status != 500 or not _GONE.search(error.text):
                raise
        if rest:
            yield [rest]


async def read_numbered(
    file: LogFile, replicas: Collection[str], cursor: Mapping[str, Any], tail: int | None
) -> LogPage:
    """The log of a job with our driver. `cursor` has the last number read, and a guess at how many lines follow it."""
    if tail is not None:
        return await _numbered_tail(file, replicas, cursor, tail)
    done, count = cursor.get("number", 0), cursor.get("ahead", -1)
    tries = 0
    while not isinstance(page := await _numbered_page(file, replicas, done, count), LogPage):
        # The log grows meanwhile, so reach further each time, until reading from the top is no worse.
        tries += 1
        margin = (_LEAST_LINES + page // 32) * 4**tries
        count = count + page + margin if margin < done and tries < 5 else -1
    return page


async def _numbered_page(file: LogFile, replicas: Collection[str], done: int, count: int) -> LogPage | int:
    """A page; or, where `count` lines do not reach back to the cursor, how many more would."""
    lines: list[LogLine] = []
    number, read, size, gap = done, 0, 0, None
    async with aclosing(file.last(count)) as batches:
        async for batch in batches:
            for line in batch:
                read += 1
                if not (match := _NUMBERED.match(line)) or not line.endswith(b"\n"):
                    continue
                gap = int(match[2]) - done - 1 if gap is None else gap
                if gap > 0 and count != -1:
                    return gap
                if int(match[2]) <= number:
                    continue
                number, size = int(match[2]), size + len(line)
                if (replica := match[1].decode()) in replicas:
                    lines.append(LogLine(replica, line[match.end() : -1].decode("utf-8", "replace")))
                if size >= PAGE_BYTES:
                    return LogPage(lines, {"number": number, "ahead": max(0, count - read) + _LEAST_LINES}, more=True)
    if gap is None and 0 < count <= read:
        return count
    return LogPage(lines, {"number": number, "ahead": _LEAST_LINES + min(2 * (number - done), 200)})


async def _numbered_tail(file: LogFile, replicas: Collection[str], cursor: Mapping[str, Any], tail: int) -> LogPage:
    done, count = cursor.get("number", 0), tail + _LEAST_LINES
    while True:
        window, whole = await _window(file, count)
        matched = [(_NUMBERED.match(line), line) for line in window if line.endswith(b"\n")]
        found = [(match, line) for match, line in matched if match]
        wanted = [(match, line) for match, line in found if int(match[2]) > done and match[1].decode() in replicas]
        # A quiet replica's last lines can lie far back among the others'.
        is_last = whole or len(window) < count or count > 10_000
        reaches_cursor = bool(found) and int(found[0][0][2]) <= done
        if len(wanted) >= tail or is_last or reaches_cursor:
            break
        count *= 8
    kept = wanted[-tail:] if tail else []
    lines = [LogLine(match[1].decode(), line[match.end() : -1].decode("utf-8", "replace")) for match, line in kept]
    number = max(done, int(found[-1][0][2])) if found else done
    return LogPage(lines, {"number": number, "ahead": _LEAST_LINES})


async def _window(file: LogFile, count: int) -> tuple[list[bytes], bool]:
    """The last lines, as far as they fit in memory, and whether they are the whole log."""
    window: list[bytes] = []
    read = size = 0
    async for batch in file.last(count):
        window += batch
        read, size = read + len(batch), size + sum(map(len, batch))
        while size > _WINDOW_BYTES:
            cut = len(window) // 8 + 1
            size -= sum(map(len, window[:cut]))
            del window[:cut]
    return window, len(window) == read < count


async def read_plain(file: LogFile, replica: str, cursor: Mapping[str, Any], tail: int | None, final: bool) -> LogPage:
    """Anyone else's log. `cursor` has a hash of the last lines read and, unless some were skipped, how many."""
    count = tail + _ANCHOR_LINES + 1 if tail is not None else cursor.get("ahead", 256)
    while True:
        window, whole = await _window(file, count)
        is_last = whole or len(window) < count or count > 50_000
        if window and not window[-1].endswith(b"\n"):
            window[-1:] = [window[-1] + b"\n"] if final else []
        if whole and (done := cursor.get("lines", None if cursor else 0)) is not None:
            starts = [min(done, len(window))]
        else:
            starts = await asyncio.to_thread(_find, window, cursor.get("anchor"))
        # Lines that repeat can match in several places, and then only the count from the top tells which.
        if len(starts) == 1 or is_last or tail is not None:
            break
        count *= 8
    if not window:
        return LogPage(cursor=dict(cursor))
    resumed = starts[-1] if starts else 0
    start = end = resumed if tail is None else max(resumed, len(window) - tail)
    size = 0
    while end < len(window) and size < PAGE_BYTES:
        size, end = size + len(window[end]), end + 1
    known = end if whole else None
    if not whole and len(starts) == 1 and "lines" in cursor:
        known = cursor["lines"] + end - resumed
    lines = [LogLine(replica, line[:-1].decode("utf-8", "replace")) for line in window[start:end]]
    skipped_bytes = sum(map(len, window[resumed:start]))
    if not starts and tail is None:
        skipped_bytes = 1  # at least: Ray does not say how much lies before the window
        lines.insert(0, LogLine(replica, "trainjobs: earlier lines were skipped. The Ray dashboard has them."))
    after = {"anchor": _hash(window, end), "ahead": len(window) - end + 64, "lines": known}
    return LogPage(
        lines,
        {key: value for key, value in after.items() if value is not None},
        more=end < len(window),
        skipped_bytes=skipped_bytes,
    )


def _hash(window: list[bytes], end: int) -> str:
    return hashlib.blake2b(b"".join(window[max(0, end - _ANCHOR_LINES) : end]), digest_size=12).hexdigest()


def _find(window: list[bytes], anchor: str | None) -> list[int]:
    return [end for end in range(_ANCHOR_LINES, len(window) + 1) if _hash(window, end) == anchor] if anchor else []
