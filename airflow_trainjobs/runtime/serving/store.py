"""A repository in an object store, through fsspec. Servers read it through `mirror.py`.

ROOT/history/<model>/<number>.json              the ledger after each change. Only one writer can create a number.
ROOT/versions/<model>/<version>-<digest>/       a version's files, all there before a ledger names them
"""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..bootstrap.sync import EMPTY_MARK, open_store
from . import ledger

_KEPT_LEDGERS = 20
_FIRST_EXCLUSIVE_FSSPEC = (2024, 12)


class LedgerConflict(Exception):
    """Another request changed the ledger since this one read it."""


def folder_name(book: dict[str, Any], version: int) -> str:
    """With the digest in it, two tasks that race for one number cannot overwrite each other's files."""
    return f"{version}-{ledger.entry(book, version)['digest'][:12]}"


def latest_ledgers(store: Any, root: str) -> dict[str, str]:
    """Each model's name -> the key of its ledger."""
    keys = sorted(key for key in store.find(f"{root}/history") if re.search(r"/\d+\.json$", key))
    return {key.split("/")[-2]: key for key in keys}


def connect(uri: str) -> tuple[Any, str]:
    try:
        import fsspec

        if tuple(map(int, fsspec.__version__.split(".")[:2])) < _FIRST_EXCLUSIVE_FSSPEC:
            raise ImportError(f"fsspec {fsspec.__version__} cannot keep two publishers apart")
        return open_store(uri)
    except ImportError as error:
        raise ledger.RepositoryError(
            f"Serving from an object store needs fsspec 2024.12 or later, with s3fs, gcsfs or adlfs ({error}). "
            "Install them in the target's image, or on its nodes."
        ) from None


class ObjectStorage:
    def __init__(self, root_uri: str, model_name: str) -> None:
        self._uri, self._model_name = root_uri, model_name
        self._keys: list[str] = []
        self._stored = ledger.load(None)

    def read(self) -> dict[str, Any]:
        self._store, self._root = connect(self._uri)
        self._history = f"{self._root}/history/{self._model_name}"
        self._keys = sorted(key for key in self._store.find(self._history) if key.startswith(f"{self._history}/"))
        self._stored = ledger.load(json.loads(self._store.cat_file(self._keys[-1])) if self._keys else None)
        return copy.deepcopy(self._stored)

    def open(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return contextlib.nullcontext(self.read())

    def save(self, book: dict[str, Any], version: int | None, staged: Path) -> None:
        versions = f"{self._root}/versions/{self._model_name}"
        if book != self._stored:
            if version is not None and not ledger.has_files(ledger.entry(self._stored, version)):
                for file in filter(Path.is_file, staged.rglob("*")):
                    self._store.put_file(
                        str(file), f"{versions}/{folder_name(book, version)}/{file.relative_to(staged)}"
                    )
            number = int(Path(self._keys[-1]).stem) + 1 if self._keys else 1
            try:
                self._store.pipe_file(f"{self._history}/{number:012}.json", ledger.dump(book), mode="create")
            except FileExistsError:
                raise LedgerConflict from None
        gone = [int(number) for number, item in book["versions"].items() if not ledger.has_files(item)]
        folders = tuple(f"{versions}/{folder_name(book, number)}/" for number in gone)
        unwanted = [key for key in self._store.find(versions) if key.startswith(folders)] if folders else []
        with contextlib.suppress(OSError):  # the role may lack the right, and nothing depends on it
            for key in [*self._keys[:-_KEPT_LEDGERS], *unwanted]:
                self._store.rm_file(key)

    def locate(self, book: dict[str, Any], version: int | None) -> str:
        if version is not None:
            return f"{self._uri}/versions/{self._model_name}/{folder_name(book, version)}"
        if not self._store.exists(f"{self._root}/empty/{EMPTY_MARK}"):
            self._store.pipe_file(f"{self._root}/empty/{EMPTY_MARK}", b"")
        return f"{self._uri}/empty"

    def ledgers(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        store, servers = connect(self._uri.rpartition("/")[0])
        if not store.exists(servers):
            return
        for root in sorted(store.ls(servers, detail=False)):
            for model_name, key in latest_ledgers(store, root.rstrip("/")).items():
                if self._model_name in ("", model_name):
                    yield Path(root).name, model_name, ledger.load(json.loads(store.cat_file(key)))
