"""Carries out requests on a server's models: `carry_out` on any `Storage`, and `handle` on a disk or an object store.

Run it with ROOT REQUEST_JSON [MODEL]. A request has `model_name` and an `action`:

    publish, roll_back, finalize   as `ledger.py` has them
    locate                         replies with the `version` asked for, or else the current one, and its `uri`. With
                                   `optional`, a model that has none gives None, and an empty folder.
    list                           replies with `models`: those of that name on every server, or with no name, all

`is_polled` says that a Triton polls the repository. The reply's outcome can also be "refused", with a `message`.
"""

from __future__ import annotations

import contextlib
import json
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from . import ledger, staging
from .disk import DiskStorage
from .store import LedgerConflict, ObjectStorage


class Storage(Protocol):
    """Where one model's ledger and versions are kept."""

    def read(self) -> dict[str, Any]:
        """The ledger, only to look at."""

    def open(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        """The ledger. If another request changes it meanwhile, `save` must not succeed."""

    def save(self, book: dict[str, Any], version: int | None, staged: Path) -> None:
        """Keep the ledger, and with a `version`, the staged files too, unless that version has them."""

    def locate(self, book: dict[str, Any], version: int | None) -> str:
        """A folder from which jobs can read that version's files. With none, an empty one."""

    def ledgers(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """On every server, this model's, or with no model, each one's: server, model and ledger."""


def carry_out(storage: Storage, request: dict[str, Any], source: Path | None, staged: Path) -> dict[str, Any]:
    """`source` is the model to publish, and `staged` is where it is copied for the storage to take."""
    try:
        if request["action"] == "list":
            return _list(storage, with_history=bool(request["model_name"]))
        if request["action"] == "locate":
            return _locate(storage, request)
        # Copying can take minutes, so it is done before the ledger is opened.
        facts = staging.stage(source, staged, request) if source else {}
        while True:
            with contextlib.suppress(LedgerConflict):
                return _change(storage, {**request, **facts}, staged)
    except ledger.RepositoryError as error:
        return {"outcome": "refused", "message": str(error)}


def handle(root: Path | str, request: dict[str, Any], source: Path | None = None) -> dict[str, Any]:
    storage: Storage
    if "://" in str(root):
        scratch = Path(tempfile.mkdtemp(prefix="trainjobs-model-"))
        storage = ObjectStorage(str(root), request["model_name"])
    else:
        scratch = Path(root, "staging", uuid.uuid4().hex)
        storage = DiskStorage(Path(root), request["model_name"], scratch, is_polled=bool(request.get("is_polled")))
    try:
        return carry_out(storage, request, source, scratch / "version")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _change(storage: Storage, request: dict[str, Any], staged: Path) -> dict[str, Any]:
    is_publishing = request["action"] == "publish"
    with storage.open() as book:
        if is_publishing:
            reply = ledger.publish(book, request, request["digest"], time.time())
        elif request["action"] == "roll_back":
            reply = ledger.roll_back(book, request, time.time())
        else:
            reply = ledger.finalize(book, request)
        if reply["outcome"] not in ("skipped", "busy"):
            storage.save(book, reply["version"] if is_publishing else None, staged)
        return reply


def _locate(storage: Storage, request: dict[str, Any]) -> dict[str, Any]:
    book, name = storage.read(), request["model_name"]
    version = request.get("version") or book["current"]
    if book["current"] is None and request.get("optional"):
        version = None
    elif version is None:
        raise ledger.RepositoryError(
            f"No version of {name} has served there yet. Check the names, or add ?optional=true for an empty folder."
        )
    else:
        ledger.stored_version(book, version, name)
    return {"outcome": "found", "version": version, "uri": storage.locate(book, version)}


def _list(storage: Storage, *, with_history: bool) -> dict[str, Any]:
    """Without what only the ledger needs, since the reply may have to travel as a job's result."""
    shown = ("state", "rolled_back", "removed", "metrics", "data_time", "published_at", "format", "source", "origin")
    models = []
    for server_name, model_name, book in storage.ledgers():
        versions = {
            number: {key: item[key] for key in shown if key in item}
            for number, item in book["versions"].items()
            if with_history or number == str(book["current"])
        }
        names = {"server_name": server_name, "model_name": model_name}
        models.append({**names, "current": book["current"], "pending": book["pending"], "versions": versions})
    return {"outcome": "listed", "models": models}


if __name__ == "__main__":
    answer = handle(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]) if sys.argv[3:] else None)
    print(json.dumps({"trainjob": 1, "outputs": {"reply": answer}}))
