"""Keeps a repository on a server's own disk in step with one in an object store. Run it with URI FOLDER [--once]."""

from __future__ import annotations

import atexit
import json
import logging
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from ..bootstrap.sync import fetch
from . import disk, ledger, store

POLL_SECONDS = 2
log = logging.getLogger(__name__)


class RepositoryMirror:
    def __init__(self, uri: str, folder: Path, *, is_polled: bool = False) -> None:
        self._uri, self._folder, self._is_polled = uri, folder, is_polled
        self._store, self._root = store.connect(uri)
        self._followed: dict[str, str] = {}  # the key of each model's ledger
        (folder / "models").mkdir(parents=True, exist_ok=True)

    def refresh(self) -> None:
        for name, key in store.latest_ledgers(self._store, self._root).items():
            if self._followed.get(name) == key:
                continue
            try:
                with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                    self._follow(name, ledger.load(json.loads(self._store.cat_file(key))), Path(scratch))
                self._followed[name] = key
            except (FileNotFoundError, ledger.RepositoryError) as error:  # one model must not hold up the others
                log.warning("Cannot copy the model %s: %r", name, error)

    def run(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            try:
                self.refresh()
            except Exception as error:  # each store has errors of its own, and what is loaded serves on
                log.warning("Cannot read the models in the object store: %r", error)

    def _follow(self, name: str, book: dict[str, Any], scratch: Path) -> None:
        local = disk.DiskStorage(self._folder, name, scratch)
        had, model = local.read(), local.model
        wanted = [book[role] for role in ("current", "previous", "pending")]
        wanted = [version for version in wanted if ledger.has_files(ledger.entry(book, version))]
        for version in wanted:
            folder = model / str(version)
            # A withdrawn version's number may have been given to other files.
            if folder.exists() and ledger.entry(had, version).get("digest") != ledger.entry(book, version)["digest"]:
                folder.rename(scratch / f"replaced-{version}")
            if not folder.exists():
                uri = f"{self._uri}/versions/{name}/{store.folder_name(book, version)}"
                disk.add_version(model, version, fetch(uri, scratch / f"download-{version}"))
        disk.replace(local.ledger, ledger.dump(book), scratch)
        disk.serve(model, book, scratch, is_polled=self._is_polled)
        for folder in model.glob("[0-9]*"):
            if folder.is_dir() and folder.name not in map(str, wanted):
                folder.rename(scratch / f"unwanted-{folder.name}")


def in_background(uri: str) -> Path:
    """The folder of models, once it holds those that are there now."""
    folder = Path(tempfile.mkdtemp(prefix="trainjobs-models-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    mirror = RepositoryMirror(uri, folder)
    mirror.refresh()
    threading.Thread(target=mirror.run, daemon=True).start()
    return folder / "models"


def main(uri: str, folder: str, *flags: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a container's first process gets no default handler
    mirror = RepositoryMirror(uri, Path(folder), is_polled=True)
    if "--once" in flags:
        mirror.refresh()
    else:
        mirror.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
