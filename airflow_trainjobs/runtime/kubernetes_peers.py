"""Keeps a Kubeflow job's lead alive until its workers have ended, since the operator ends the job with the lead.

Each worker holds a connection to the lead, and writes to it once it has succeeded.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from .bootstrap.console import log
from .bootstrap.launch import STOPPED

WORKERS = "TRAINJOB_AWAITED_WORKERS"  # on the lead: how many
LEAD = "TRAINJOB_AWAITING_LEAD"  # on a worker: the lead's host
PORT = 29471
PATIENCE_SECONDS = 600  # for workers that the lead has no word of. The task then judges them by their pods.
_DONE = b"trainjob done"


def meet() -> Callable[[], None]:
    """Call it before the program starts, and call what it returns once the program has succeeded."""
    count, host = os.environ.pop(WORKERS, None), os.environ.pop(LEAD, None)
    try:
        if count:
            return _Lead(int(count)).wait
    except OSError as error:
        log(f"this replica will not wait for the workers, as port {PORT} is not free: {error}")
    return _Worker(host).report if host else lambda: None


class _Lead:
    def __init__(self, count: int) -> None:
        self._count = count
        self._open: set[socket.socket] = set()
        self._done: set[socket.socket] = set()
        is_dual = socket.has_dualstack_ipv6() and ":" in _own_address()
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        self._server = socket.create_server(("", PORT), family=family, dualstack_ipv6=is_dual)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = self._server.accept()[0]
                self._open.add(connection)
                threading.Thread(target=self._hold, args=(connection,), daemon=True).start()

    def _hold(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as stream:
            # It may be idle for days, and a firewall forgets such a connection.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
            if stream.read(len(_DONE) + 1) == _DONE:  # which returns when the worker's process has ended
                self._done.add(connection)
        self._open.discard(connection)

    def wait(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))
        began = heard_at = time.monotonic()
        has_logged = False
        while len(self._done) < self._count:
            now, left = time.monotonic(), self._count - len(self._done)
            if self._open:
                heard_at = now
            elif now - heard_at > PATIENCE_SECONDS:
                log(f"no word came from {left} of the workers on port {PORT}, so this replica ends without them")
                return
            if not has_logged and now - began > 5:
                log(f"the program has ended here, and the job waits for {left} of its workers")
                has_logged = True
            time.sleep(0.1)


def _own_address() -> str:
    with contextlib.suppress(OSError):
        return " ".join(str(found[4][0]) for found in socket.getaddrinfo(socket.gethostname(), None))
    return ""


class _Worker:
    def __init__(self, host: str) -> None:
        self._connected = threading.Event()
        threading.Thread(target=self._connect, args=(host,), daemon=True).start()

    def _connect(self, host: str) -> None:
        while not self._connected.is_set():
            try:
                self._connection = socket.create_connection((host, PORT), timeout=10)
                self._connected.set()
            except OSError:
                time.sleep(1)

    def report(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))
        if self._connected.wait(30):
            with contextlib.suppress(OSError):
                self._connection.sendall(_DONE)
                self._connection.detach()  # so that only the end of this process closes it
