"""One version of a model in a process of its own, so that its packages and its crashes are its own too.

This is the side that starts it. `worker_process.py` is what runs. A message between them is a JSON head and a body.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

_SIZES = struct.Struct("<QQ")
_LAST_LINES = 8
# What holds our top package. It goes last on the path, behind the model's packages.
_HOME = Path(__file__).parents[__name__.count(".")]
START = f"import sys; sys.path.append({str(_HOME)!a}); from {__package__}.worker_process import main; main()"


class WorkerError(Exception):
    """`is_refusal` if the model is well, and the fault is in the request or in its answer to it."""

    def __init__(self, message: str, *, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal


def send(stream: IO[bytes], head: dict[str, Any], body: bytes = b"") -> None:
    text = json.dumps(head).encode()
    stream.write(_SIZES.pack(len(text), len(body)) + text)
    stream.write(body)
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], bytes]:
    def read(size: int) -> bytes:
        data = stream.read(size)
        if len(data) < size:
            raise EOFError
        return data

    head_size, body_size = _SIZES.unpack(read(_SIZES.size))
    return json.loads(read(head_size)), read(body_size)


class Worker:
    """One thread at a time may `start` it or `infer`. Any may `stop` it."""

    def __init__(self, folder: Path, cache: Path, python: str = sys.executable) -> None:
        """`folder` is the version's. Installed packages are kept in `cache`."""
        self._folder, self._cache, self._python = folder, cache, python
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stopped = False
        self._changing = threading.Lock()

    def start(self) -> dict[str, Any]:
        """Returns the model's tensors, once it has loaded and answered its samples."""
        with self._changing:
            if self._is_stopped:
                raise WorkerError("It has been unloaded.")
            self._launch()
        try:
            return self._exchange(None)[0]["tensors"]
        except WorkerError as error:
            self._end()
            raise WorkerError(str(error)) from None

    def infer(self, reply: dict[str, Any], body: bytes, header_length: int) -> tuple[bytes, int]:
        """A reply's body and the length of its JSON, which starts as `reply`. A process that has died starts again."""
        if self._process is None or self._process.poll() is not None:
            self._end()
            self.start()
        head, answer = self._exchange({"reply": reply, "header_length": header_length}, body)
        return answer, head["header_length"]

    def stop(self) -> None:
        self._is_stopped = True
        self._end()

    def _launch(self) -> None:
        self._scratch = tempfile.mkdtemp(prefix="trainjobs-model-")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            config = {"folder": str(self._folder), "cache": str(self._cache), "socket": theirs.fileno()}
            self._process = process = subprocess.Popen(
                [self._python, "-u", "-c", START, json.dumps({**config, "parent": os.getpid()})],
                cwd=self._scratch,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            self._stream: Any = ours.makefile("rwb")
        self._lines: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
        self._relay = threading.Thread(target=_relay, args=(process.stdout, self._lines), daemon=True)
        self._relay.start()

    def _exchange(self, head: dict[str, Any] | None, body: bytes = b"") -> tuple[dict[str, Any], bytes]:
        process = self._process
        try:
            if head:
                send(self._stream, head, body)
            head, body = receive(self._stream)
        except (EOFError, OSError):
            raise WorkerError(self._cause_of_death(process)) from None
        if "error" in head:
            raise WorkerError(head["error"], is_refusal=True)
        return head, body

    def _cause_of_death(self, process: subprocess.Popen[bytes] | None) -> str:
        code = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = process.wait(5) if process else None
        self._end()
        self._relay.join(5)
        if code and code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        else:
            how = f"exited with {code}"
        lines = list(self._lines)
        return "\n    ".join([f"The model's process {how}." + (" Its last lines:" if lines else ""), *lines])

    def _end(self) -> None:
        with self._changing:
            process, self._process = self._process, None
            if process is None:
                return
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
            process.wait()
            shutil.rmtree(self._scratch, ignore_errors=True)


def _relay(output: IO[bytes], last_lines: collections.deque[str]) -> None:
    with output:
        for line in iter(lambda: output.readline(2**16), b""):
            text = line.decode(errors="replace").rstrip()
            last_lines.append(text[:500])
            with contextlib.suppress(OSError, ValueError):
                print(text, file=sys.stderr, flush=True)
