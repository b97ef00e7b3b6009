"""Keeps a worker for each version that a model repository says to serve."""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
import logging
import threading
import time
from pathlib import Path
from typing import Any

from . import layout
from .worker import Worker, WorkerError

POLL_SECONDS = 0.2
RETRY_SECONDS = 60  # a version that is still wanted may have failed only because its index was down
FIRST_LOAD_SECONDS = 120
DRAIN_SECONDS = 60
log = logging.getLogger(__name__)


class Version:
    """It loads in the background. It has a thread of its own, so a slow model holds up no other."""

    def __init__(self, folder: Path, cache: Path) -> None:
        self.folder, self.number, self.stamp = folder, int(folder.name), _stamp(folder)
        self.card = json.dumps(layout.read_card(folder)) if (folder / layout.CARD).exists() else None
        self.tensors: Any = None  # once it is ready
        self.error = ""
        self.worker = Worker(folder, cache)
        self.thread = concurrent.futures.ThreadPoolExecutor(1)
        self._retry_at = 0.0

    def load_if_due(self) -> None:
        if not self.tensors and time.monotonic() >= self._retry_at:
            self._retry_at = float("inf")
            self.thread.submit(self._load)

    def _load(self) -> None:
        try:
            self.tensors, self.error = self.worker.start(), ""
            log.info("Loaded %s", self.folder)
        except (WorkerError, OSError) as error:
            self.error, self._retry_at = str(error), time.monotonic() + RETRY_SECONDS
            log.error("Cannot load %s: %s", self.folder, error)

    def unload(self) -> None:
        """Blocks until the requests that it has taken are answered."""
        if self.tensors:
            time.sleep(1)  # for one that has chosen this version, and has yet to join its queue
            concurrent.futures.wait([self.thread.submit(int)], DRAIN_SECONDS)
        self.worker.stop()


class Models:
    """Readers take no lock: each change swaps in a whole new table, and a request keeps the version that it took."""

    def __init__(self, repository: Path) -> None:
        self.repository = repository
        self.table: dict[str, dict[int, Version]] = {}

    def follow(self) -> None:
        """Load what is there now, and then changes as they come."""
        self.refresh()
        threading.Thread(target=self._poll, daemon=True).start()
        give_up_at = time.monotonic() + FIRST_LOAD_SECONDS
        while not all(map(self._is_done_loading, self.table)) and time.monotonic() < give_up_at:
            time.sleep(0.02)

    def ready(self, name: str) -> dict[int, Version]:
        return {number: version for number, version in self.table.get(name, {}).items() if version.tensors}

    def refresh(self) -> None:
        table = {}
        for config in self.repository.glob(f"*/{layout.CONFIG}"):
            name = config.parent.name
            known = self.table.get(name, {})
            try:
                numbers = layout.served_versions(config.read_text("utf-8"))
                wanted = {number: self._version(config.parent / str(number), known.get(number)) for number in numbers}
            except (OSError, ValueError):
                wanted = known  # it changed while we read
            for version in wanted.values():
                version.load_if_due()
            # What served before carries on until the version that replaces it has loaded.
            has_loaded = wanted and wanted[max(wanted)].tensors
            table[name] = wanted if has_loaded else {**self.ready(name), **wanted}
        before, self.table = self.table, table
        for name, versions in before.items():
            for number, version in versions.items():
                if table.get(name, {}).get(number) is not version:
                    threading.Thread(target=version.unload, daemon=True).start()

    def _version(self, folder: Path, known: Version | None) -> Version:
        if known and known.stamp == _stamp(folder):
            return known
        return Version(folder, self.repository.with_name("packages"))

    def _is_done_loading(self, name: str) -> bool:
        """A version that has yet to serve may take minutes to install, and must not keep the others offline."""
        pending = None
        with contextlib.suppress(OSError, ValueError):
            pending = json.loads((self.repository.with_name("ledgers") / f"{name}.json").read_bytes()).get("pending")
        return all(one.tensors or one.error or one.number == pending for one in self.table.get(name, {}).values())

    def _poll(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            try:
                self.refresh()
            except OSError as error:
                log.warning("Cannot read %s: %s", self.repository, error)


def _stamp(folder: Path) -> tuple[int, int]:
    """Tells a folder from a later one of the same number. A model's own code may write in its folder."""
    status = (folder / layout.BESIDE / layout.CONFIG).stat()
    return status.st_ino, status.st_mtime_ns
