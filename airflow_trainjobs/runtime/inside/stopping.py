"""Hearing a stop on behalf of a library's training loop."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import trainjob
from .imports import harmless

STOPPED = 128 + signal.SIGTERM


def checkpoint_folder() -> Path | None:
    folder = os.environ.get("TRAINJOB_CHECKPOINT_DIR")
    return Path(folder).resolve() if folder else None


def is_in_checkpoint_folder(path: str | os.PathLike[str]) -> bool:
    resolved = Path(path).resolve()
    return checkpoint_folder() in (resolved, *resolved.parents)


def own_handler() -> Any:
    """The handler for SIGTERM that the program itself has set, if any."""
    handler: Any = signal.getsignal(signal.SIGTERM)
    if hasattr(handler, "trainjob_heard"):
        handler = handler.previous
    return handler if callable(handler) else None


@contextlib.contextmanager
def listening(library: str) -> Iterator[trainjob._StopAgreement]:
    """Keeps SIGTERM from ending the process for the length of one run. The ranks agree apart from `should_stop`."""
    _RUNS[library] = _RUNS.get(library, 0) + 1
    stop = trainjob._StopAgreement(f"{library}/{_RUNS[library]}")
    before = signal.getsignal(signal.SIGTERM)
    with harmless("listening for a stop"):
        trainjob._listen()
    try:
        yield stop
    finally:
        stop.close()
        is_asked_by_program = getattr(getattr(sys.modules.get("trainjob"), "_STOP", None), "_calls", 0)
        if not hasattr(before, "trainjob_heard") and not is_asked_by_program and not stop.is_told():
            trainjob._stop_listening()


_RUNS: dict[str, int] = {}
