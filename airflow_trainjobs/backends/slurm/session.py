"""One connection to a login node, and one agent there, for everything in this process that uses that login."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import errno
import functools
import itertools
import json
import time
from pathlib import Path
from typing import Any

from airflow_trainjobs.api import BadConfig, Unavailable
from airflow_trainjobs.backends.slurm.login import Login, Pipes
from airflow_trainjobs.backends.slurm.remote.agent import MARK

HELLO_SECONDS = 60
REPLY_SECONDS = 300
REFUSAL_SECONDS = 30  # sites ban an address that keeps offering a refused key
OLDEST_PYTHON = [3, 8]
# It speaks first, since a profile may read or print anything. One line, for a login shell such as tcsh.
_LOADER = f"import json,sys;print();print({MARK!r}+json.dumps(sys.version_info[:2]),flush=True);"
_LOADER += "exec(json.loads(sys.stdin.readline()))"
_START = """
import sys, types
sys.modules["remote"] = types.ModuleType("remote")
for name, source in {sources!r}:
    module = sys.modules["remote." + name] = types.ModuleType("remote." + name)
    module.__package__ = "remote"
    exec(compile(source, name + ".py", "exec"), vars(module))
    setattr(sys.modules["remote"], name, module)
module.main()
"""
_FOLDER_TROUBLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST)
_sessions: dict[tuple[asyncio.AbstractEventLoop, str], Session] = {}
_refusals: dict[str, tuple[str, float]] = {}  # by login: why, and until when. They outlast a session.


@functools.cache
def remote_source(name: str) -> str:
    return (Path(__file__).with_name("remote") / f"{name}.py").read_text(encoding="utf-8")


class Session:
    def __init__(self, login: Login) -> None:
        self._login = login
        self._users = 0
        self._pipes: Pipes | None = None
        self._reader: asyncio.Task[None] | None = None
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count(1)
        self._connecting = asyncio.Lock()

    @classmethod
    def join(cls, login: Login) -> Session:
        key = asyncio.get_running_loop(), login.identity
        session = _sessions[key] = _sessions.get(key) or cls(login)
        session._users += 1
        return session

    async def leave(self) -> None:
        self._users -= 1
        if not self._users:
            del _sessions[asyncio.get_running_loop(), self._login.identity]
            await self._disconnect()

    async def call(self, request: str, /, **arguments: Any) -> Any:
        """Every request is safe to repeat, so one that meets a dead connection gets a second try."""
        try:
            return await self._call(request, arguments)
        except ConnectionError:
            try:
                return await self._call(request, arguments)
            except ConnectionError as error:
                raise Unavailable(f"The connection to {self._login.address} was dropped. {error}".strip()) from None

    async def _call(self, request: str, arguments: dict[str, Any]) -> Any:
        pipes, number = await self._connect(), next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            pipes.stdin.write(json.dumps({"id": number, "name": request, "arguments": arguments}).encode() + b"\n")
            async with asyncio.timeout(REPLY_SECONDS):
                reply = await answer
        except TimeoutError:
            await self._disconnect()
            raise Unavailable(f"{self._login.address} gave no answer in {REPLY_SECONDS} s.") from None
        finally:
            del self._waiting[number]
        if "error" in reply:
            raise self._as_error(**reply["error"])
        return reply["result"]

    def _as_error(self, text: str, errno: int | None = None, path: str | None = None) -> Exception:
        where = self._login.address
        if errno in _FOLDER_TROUBLE and path and "/" not in path:
            fix = "Put Slurm's commands on that user's PATH, or set the target's ssh_conn_id to reach a login node."
            return BadConfig(f"{path} cannot be run on {where}: {text}. {fix}")
        if errno in _FOLDER_TROUBLE:
            return BadConfig(f"{path} cannot be used on {where}: {text}. Check the target's workspace, and its access.")
        return Unavailable(f"{where}: {text}")

    async def _connect(self) -> Pipes:
        async with self._connecting:
            if self._pipes:
                return self._pipes
            refusal, until = _refusals.get(self._login.identity, ("", 0.0))
            if time.time() < until:
                raise BadConfig(refusal)
            try:
                self._pipes = await self._start_agent()
            except BadConfig as error:
                _refusals[self._login.identity] = str(error), time.time() + REFUSAL_SECONDS
                raise
            # An empty context, or its logs would go to whichever trigger happened to start it.
            self._reader = asyncio.create_task(self._read_replies(self._pipes), context=contextvars.Context())
            return self._pipes

    async def _start_agent(self) -> Pipes:
        pipes, where = await self._login.start(_LOADER), self._login.address
        fix = "Set the target's default `python` to the path of Python 3.8 or later."
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                version, printed = await _read_hello(pipes.stdout)
            if version is None and ("not found" in printed or "No such file" in printed):
                raise BadConfig(f"Python cannot be run on {where}: {printed} {fix}")
            if version is None:
                raise ConnectionError(f"Its last words: {printed}" if printed else "")
            if version < OLDEST_PYTHON:
                raise BadConfig(f"{where} has Python {version[0]}.{version[1]}. {fix}")
            sources = [(name, remote_source(name)) for name in ("controller", "folder", "agent")]
            pipes.stdin.write(json.dumps(_START.format(sources=sources)).encode() + b"\n")
        except BaseException as error:
            pipes.close()
            if isinstance(error, TimeoutError):
                raise Unavailable(f"The login shell on {where} did not start Python in {HELLO_SECONDS} s.") from None
            raise
        return pipes

    async def _read_replies(self, pipes: Pipes) -> None:
        try:
            pieces: list[bytes] = []
            while data := await _read_some(pipes.stdout):
                *ends, rest = data.split(b"\n")
                for end in ends:
                    self._deliver(b"".join([*pieces, end]))
                    pieces = []
                pieces.append(rest)
        finally:
            self._pipes = None
            pipes.close()
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_exception(ConnectionError())

    def _deliver(self, line: bytes) -> None:
        if line.startswith(MARK.encode()):
            reply = json.loads(line[len(MARK) :])
            answer = self._waiting.get(reply["id"])
            if answer and not answer.done():
                answer.set_result(reply)

    async def _disconnect(self) -> None:
        if self._reader and self._pipes:
            self._pipes.close()
            _, late = await asyncio.wait([self._reader], timeout=2)
            for reader in late:
                reader.cancel()


async def _read_some(stream: Any) -> bytes:
    """Empty once the other end has gone, in whichever way."""
    with contextlib.suppress(Exception):
        return await stream.read(2**20)
    return b""


async def _read_hello(stream: Any) -> tuple[list[int] | None, str]:
    """Python's version, or else the last line that was printed."""
    printed = b""
    while data := await _read_some(stream):
        printed = (printed + data)[-4000:]
        hello, has_end, _ = printed.partition(MARK.encode())[2].partition(b"\n")
        if has_end:
            return json.loads(hello), ""
    return None, printed.decode(errors="replace").strip().rpartition("\n")[2]
