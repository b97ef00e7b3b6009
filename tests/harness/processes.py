"""Starting, awaiting and ending the processes that a test owns."""

import contextlib
import itertools
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil

PATIENCE = int(os.environ.get("TEST_PATIENCE", 480))  # seconds; lower it to debug a test that hangs


def _ports_of_this_lane():
    """Below the range that outgoing connections take theirs from, since a lab may bind its port minutes later."""
    first = 21000 + 3500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 3)
    return itertools.cycle(random.SystemRandom().sample(range(first, first + 3500), 3500))


_ports = _ports_of_this_lane()


def free_port() -> int:
    for port in itertools.islice(_ports, 3500):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("No port is free.")


def wait_until(check, what, timeout=PATIENCE, pause=None):
    """The first true value that `check` returns. `what` is text, or a function giving it, for the failure."""
    began = time.monotonic()
    while not (value := check()):
        waited = time.monotonic() - began
        if waited > timeout:
            raise AssertionError(f"Waited {timeout} s in vain for {what() if callable(what) else what}")
        time.sleep(pause or (0.25 if waited < 5 else 0.6))  # many tests wait at once, and asking is not free
    return value


class Service:
    """A process in a session of its own, with its output in a file."""

    def __init__(self, command, log: Path, **options):
        self.log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
            )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def tail(self) -> str:
        return self.log.read_text(errors="replace")[-4000:]

    def wait_until(self, check, what):
        def check_while_alive():
            assert self.alive, f"{self.process.args} ended:\n{self.tail()}"
            return check()

        return wait_until(check_while_alive, lambda: f"{what}:\n{self.tail()}")

    def freeze(self):
        _signal_all(self._tree(), signal.SIGSTOP)

    def thaw(self):
        _signal_all(self._tree(), signal.SIGCONT)

    def stop(self, how=signal.SIGTERM, grace=30):
        """Signal the main process as a supervisor would, or all of them for SIGKILL. Nothing is left either way."""
        tree = self._tree()
        if how != signal.SIGKILL:
            self.thaw()
            self.process.send_signal(how)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(grace)
        _signal_all(tree, signal.SIGKILL)
        self.process.wait()

    def _tree(self) -> list[psutil.Process]:
        if not self.alive:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]


def _signal_all(processes, how):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(how)
