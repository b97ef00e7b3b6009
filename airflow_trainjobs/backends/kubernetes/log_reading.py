"""Finding our place again in a pod's log, of which the API gives only whole seconds."""

from __future__ import annotations

import asyncio
import contextlib
import re
import zlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from airflow_trainjobs.core.logs import LINE_BYTES, PAGE_BYTES

# The latest timestamp so far, how many lines there were from the first that bore it, and the last line's checksum.
Position = tuple[str, int, int]
START: Position = ("", 0, 0)
STAMPED = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:]{8})(?:\.(\d+))?(Z|[+-]\d\d:\d\d) ")
_LONGEST_LINE = PAGE_BYTES
_ALL = 10**9


@dataclass
class LogReading:
    """One pass over a log, which starts at or before our place in it."""

    stamp: str = ""
    count: int = 0
    checksum: int = 0
    room: int = PAGE_BYTES
    lines: list[str] = field(default_factory=list)
    unfinished: bytes = b""
    reread_bytes: int = 0
    skipped_bytes: int = 0
    _is_overlong: bool = False
    _is_counting: bool = False
    _to_pass: int | None = None
    _landmark: tuple[str, int] | None = None

    def __post_init__(self) -> None:
        self._to_pass = self.count if self.stamp else None

    @contextlib.contextmanager
    def of_a_tail(self, is_tail: bool = True) -> Iterator[None]:
        """A tail may begin amid lines that share a timestamp, so they cannot be counted. Our last line is sought."""
        if is_tail and self.stamp and self.count < _ALL:
            self._to_pass, self._landmark = 0, (self.stamp, self.checksum)
        yield
        if is_tail and self.lines and self.room > 0:
            self.count = _ALL

    @property
    def position(self) -> Position:
        return self.stamp, self.count, self.checksum

    async def consume(self, chunks: AsyncIterator[bytes]) -> None:
        async for chunk in chunks:
            await asyncio.sleep(0)
            if not self.feed(chunk):
                return

    def feed(self, chunk: bytes) -> bool:
        """Whether there was room for all of its lines."""
        if self._is_overlong:
            dropped, newline, chunk = chunk.partition(b"\n")
            self.reread_bytes += len(dropped)
            self.skipped_bytes += len(dropped) if self.lines else 0
            self._is_overlong = not newline
        *whole, self.unfinished = (self.unfinished + chunk).split(b"\n")
        if len(self.unfinished) > _LONGEST_LINE:
            whole, self.unfinished, self._is_overlong = [*whole, self.unfinished], b"", True
        for line in whole:
            if self.room <= 0:
                self.unfinished = b""
                return False
            self.take(line)
        return True

    def take(self, line: bytes) -> None:
        if not (match := STAMPED.match(line)):
            return  # the kubelet's own remark, such as that the container is gone
        stamp = (b"%b.%b%b" % (match[1], (match[2] or b"").ljust(9, b"0"), match[3])).decode()
        if self._is_known(stamp):
            self.reread_bytes += len(line)
            return
        text = line[match.end() :]
        self.stamp, self.count = (stamp, 1) if stamp > self.stamp else (self.stamp, self.count + 1)
        self.checksum = zlib.crc32(text)
        self.room -= len(line)
        pieces = [text]
        if len(text) > 2 * LINE_BYTES:
            pieces = [text[at : at + LINE_BYTES] for at in range(0, len(text), LINE_BYTES)]
        self.lines += [piece.decode(errors="replace") for piece in pieces]
        if self._landmark == (self.stamp, self.checksum):
            self.lines.clear()

    def _is_known(self, stamp: str) -> bool:
        """stdout and stderr are stamped apart, so from our timestamp on, lines count even if theirs is earlier."""
        if self._to_pass is None:
            return False
        self._is_counting = self._is_counting or stamp == self.stamp
        if stamp > self.stamp or (self._is_counting and not self._to_pass):
            self._to_pass = None
            return False
        self._to_pass -= self._is_counting
        return True

    def since(self) -> str:
        """The API takes whole seconds."""
        return re.sub(r"\.\d+", "", self.stamp)

    def leave_this_second(self) -> None:
        later = datetime.fromisoformat(self.since()) + timedelta(seconds=1)
        self.stamp, self.count = f"{later:%Y-%m-%dT%H:%M:%S}.000000000{self.since()[19:]}", 0
