"""A repository on a disk, which a server reads as it is.

ROOT/models/<model>/<version>/    a version's folder arrives whole, by a rename
ROOT/models/<model>/config.pbtxt  names the versions to serve, so replacing it is what switches a server over
ROOT/ledgers/<model>.json         see ledger.py
ROOT/staging/                     copies on their way in
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import layout, ledger

_ABANDONED_SECONDS = 86400
# A polling Triton tries a broken version again and again. It may never poll again if the version's Python file goes
# meanwhile. So the configuration stops naming the version this long before its folder goes.
TRITON_LOAD_SECONDS = 10


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    # The system releases this lock when its holder dies, and NFS honours it.
    with (folder / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class DiskStorage:
    def __init__(self, root: Path, model_name: str, scratch: Path, *, is_polled: bool = False) -> None:
        self.root, self.model_name, self.scratch, self.is_polled = root, model_name, scratch, is_polled
        self.model = root / "models" / model_name
        self.ledger = root / "ledgers" / f"{model_name}.json"

    def read(self) -> dict[str, Any]:
        return ledger.load(json.loads(self.ledger.read_bytes()) if self.ledger.exists() else None)

    def ledgers(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        for path in sorted(self.root.parent.glob("*/ledgers/*.json")):
            if self.model_name in ("", path.stem):
                yield path.parents[1].name, path.stem, ledger.load(json.loads(path.read_bytes()))

    def locate(self, book: dict[str, Any], version: int | None) -> str:
        if version is not None:
            return str(self.model / str(version))
        (self.root / "empty").mkdir(parents=True, exist_ok=True)
        return str(self.root / "empty")

    @contextlib.contextmanager
    def open(self) -> Iterator[dict[str, Any]]:
        self.scratch.mkdir(parents=True, exist_ok=True)
        with locked(self.root):
            if self.model.exists() and not self.ledger.exists():
                fix = "Move it, or use another model_name."
                raise ledger.RepositoryError(f"{self.model} was not published by airflow-trainjobs. {fix}")
            book = self.read()
            # The ledger leads and the folders follow, so any request finishes what a crash cut short.
            serve(self.model, book, self.scratch, is_polled=self.is_polled)
            yield book

    def save(self, book: dict[str, Any], version: int | None, staged: Path) -> None:
        replace(self.ledger, ledger.dump(book), self.scratch)
        if version is not None:
            add_version(self.model, version, staged)
        serve(self.model, book, self.scratch, is_polled=self.is_polled)
        for leftover in self.scratch.parent.iterdir():
            with contextlib.suppress(OSError):
                if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(leftover)


def add_version(model: Path, version: int, staged: Path) -> None:
    if not model.exists():
        # A polling Triton must not meet a model without its configuration.
        layout.make_model(staged, staged.with_name("model"), version)
        model.parent.mkdir(exist_ok=True)
        staged.with_name("model").rename(model)
    elif not (model / str(version)).exists():
        staged.rename(model / str(version))


def _being_tried(model: Path, book: dict[str, Any]) -> int | None:
    """The version that Triton was last told to load, unless it is ONNX."""
    config = model / layout.CONFIG
    named = layout.served_versions(config.read_text("utf-8")) if config.exists() else []
    if named and (model / str(named[-1])).exists() and ledger.entry(book, named[-1]).get("format") != "onnx":
        return named[-1]
    return None


def serve(model: Path, book: dict[str, Any], scratch: Path, *, is_polled: bool = False) -> None:
    """Make the model's folder say what the ledger does. What has to go is moved into `scratch`."""
    lead, before = (book["pending"], book["current"]) if book["pending"] else (book["current"], book["previous"])
    tried = _being_tried(model, book) if is_polled else None
    given_up = None if tried in (lead, before) else tried
    if lead is None and given_up:
        replace(model / layout.CONFIG, layout.config_of_nothing(model, given_up).encode(), scratch)
    elif lead is not None and (model / str(lead)).exists():
        _configure(model, lead, before, scratch)
    if given_up:
        time.sleep(TRITON_LOAD_SECONDS)
    if lead is None and model.exists():
        model.rename(scratch / "withdrawn")
    for number, item in book["versions"].items():
        if not ledger.has_files(item) and (model / number).exists():
            (model / number).rename(scratch / number)


def _configure(model: Path, lead: int, before: int | None, scratch: Path) -> None:
    # The version before stays loaded for clients that name it. Triton gives the others the highest, and has one
    # configuration for both.
    versions = [lead]
    if before and before < lead and (model / str(before)).exists():
        is_alike = layout.own_config(model / str(before)) == layout.own_config(model / str(lead))
        versions = [before, lead] if is_alike else versions
    beside = model / str(lead) / layout.BESIDE
    for file in beside.rglob("*"):
        if file.is_file() and file != beside / layout.CONFIG:
            replace(model / file.relative_to(beside), file.read_bytes(), scratch)
    replace(model / layout.CONFIG, layout.config_text(model, versions).encode(), scratch)
    for file in model.glob(f"{layout.WARM_UP}/*"):
        if not (beside / file.relative_to(model)).exists():
            file.unlink()


def replace(path: Path, data: bytes, scratch: Path) -> None:
    if path.exists() and path.read_bytes() == data:
        return  # Triton reloads a model whose files were merely touched
    path.parent.mkdir(exist_ok=True)
    with (scratch / "file").open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    (scratch / "file").replace(path)
