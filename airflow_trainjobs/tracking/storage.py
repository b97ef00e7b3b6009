"""What a job's inputs and outputs hold, as far as Airflow itself can see them."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import os
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

from airflow_trainjobs.core.spec import JobSpec
from airflow_trainjobs.core.uris import as_path, is_remote
from airflow_trainjobs.engine.backend import Backend

INSPECTION_SECONDS = 30
HASHED_BYTES = 2**30  # a larger folder is known by its files' sizes and times, since reading it would hold a worker
_FINGERPRINT_KEYS = ("ETag", "etag", "md5Hash", "crc32c", "generation", "LastModified", "last_modified", "mtime")

Listing = dict[str, str]  # each file's relative path -> a fingerprint that changes with its contents


class Uninspectable(Exception):
    """The message reads on from the thing's name."""


def list_fingerprints(backend: Backend, uri: str, output_uri: str | None) -> Listing:
    """`output_uri` is where the same job writes."""
    if is_remote(uri):
        return _list_objects(backend, uri)
    path = _path(uri)
    if not backend.target.declaration.is_local and uri != output_uri:
        # A cluster's /data need not be our /data. Its workspace is proven ours once we find the job's output there.
        workspace = _path(backend.target.workspace or "")
        if not (workspace.is_absolute() and all(_path(at or "").is_relative_to(workspace) for at in (uri, output_uri))):
            raise Uninspectable(f"is {uri} on the target's own disks, which Airflow cannot inspect")
    try:
        return _list_disk(path)
    except OSError as error:
        raise Uninspectable(f"cannot be inspected from Airflow: {error.strerror}: {error.filename}") from None


async def digest_inputs(backend: Backend, spec: JobSpec) -> dict[str, str]:
    """A digest of each input's contents, for those that can be seen from here within `INSPECTION_SECONDS`."""
    digests: dict[str, str] = {}

    def inspect() -> None:
        for name, uri in spec.inputs.items():
            with contextlib.suppress(Uninspectable):
                listing = list_fingerprints(backend, uri, spec.output_uri)
                digests[name] = hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()[:32]

    if spec.inputs:
        # A daemon, so that a listing of millions of files can be left behind.
        thread = threading.Thread(target=inspect, daemon=True)
        thread.start()
        await asyncio.to_thread(thread.join, INSPECTION_SECONDS)
    return dict(digests)


def _path(uri: str) -> Path:
    return Path(os.path.normpath(as_path(uri)))


def _walk(path: Path, above: frozenset[tuple[int, int]]) -> Iterator[tuple[Path, os.stat_result]]:
    found = path.stat()  # links are followed, as the job follows them
    if stat.S_ISREG(found.st_mode):
        yield path, found
    elif not stat.S_ISDIR(found.st_mode):
        raise Uninspectable(f"holds {path}, which is neither a file nor a folder")
    elif (identity := (found.st_dev, found.st_ino)) not in above:
        for child in path.iterdir():
            yield from _walk(child, above | {identity})


def _list_disk(root: Path) -> Listing:
    files = dict(_walk(root, frozenset()))
    is_small = sum(found.st_size for found in files.values()) <= HASHED_BYTES

    def fingerprint(path: Path, found: os.stat_result) -> str:
        if not is_small:
            # Copying tools can keep the modification time, and never the change time.
            return f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}"
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return {str(path.relative_to(root)): fingerprint(path, found) for path, found in files.items()}


def _list_objects(backend: Backend, uri: str) -> Listing:
    from airflow.sdk import ObjectStoragePath

    conn_id = backend.target.storage_conn_id
    if not conn_id:
        raise Uninspectable(f"is {uri}, and Airflow cannot inspect that until the target has a workspace_conn_id")
    try:
        path = ObjectStoragePath(uri.replace("s3a://", "s3://", 1), conn_id=conn_id)
        path.fs.invalidate_cache()
        root = path.path.rstrip("/")
        found = path.fs.find(root, detail=True)
    except Exception as error:  # each store has errors of its own
        raise Uninspectable(f"cannot be inspected from Airflow: {type(error).__name__}: {error}") from None
    listing = {}
    for name, details in found.items():
        fingerprint = next((details[key] for key in _FINGERPRINT_KEYS if details.get(key)), None)
        if fingerprint is None:
            raise Uninspectable(f"is {uri}, whose store does not say when a file has changed")
        listing[name.removeprefix(root).lstrip("/")] = f"{details.get('size')}:{fingerprint}"
    return listing
