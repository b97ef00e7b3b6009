"""Finding a finished job that did the very same work. Whenever in doubt, the answer is to run the job.

Under `[trainjobs] records`, `reuse/<spec key>/<inputs key>.json` holds each finished job. Every call here blocks.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow.sdk import ObjectStoragePath

from airflow_trainjobs.core.codec import VERSION, Stored
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.spec import JobSpec, Owner
from airflow_trainjobs.core.uris import is_remote
from airflow_trainjobs.engine.backend import Backend
from airflow_trainjobs.engine.events import Declined
from airflow_trainjobs.tracking.masking import mask_program
from airflow_trainjobs.tracking.record import describe_arguments, identity_fields
from airflow_trainjobs.tracking.records_folder import Record, read_record, write_record
from airflow_trainjobs.tracking.storage import Listing, Uninspectable, list_fingerprints

NAMED_DIFFERENCES = 8
_FIELD_NAMES = {"code_digest": "code", "output_uri": "output_dir"}
_CODE = "code:"  # no input's name can start so


class Miss(Declined):
    """The message says why the job cannot be reused, or remembered."""


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class CacheKey:
    """What a job would do, as digests, so that no value of the user's is in it."""

    fields: dict[str, str]  # of the spec and the target
    contents: dict[str, str]  # of each input, and of code that the job fetches itself
    arguments: dict[str, str]  # finer than `fields`, and only for telling what differs

    def differences(self, other: CacheKey) -> list[str]:
        def changed(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
            return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]

        names = changed(self.arguments, other.arguments)
        explained = {name.partition(".")[0] for name in names} | ({"command"} if names else set())
        names += [name for name in changed(self.fields, other.fields) if name not in explained]
        sources = [source for source in map(_title, changed(self.contents, other.contents)) if source not in names]
        return names + [f"the contents of {source}" for source in sources]


@dataclass(frozen=True)
class CachedResult(Stored):
    title = "reuse record"

    work: CacheKey
    owner: dict[str, Any]
    result: dict[str, Any]
    files: Listing
    progress: dict[str, Any]
    link: str | None
    version: int = VERSION


@dataclass(frozen=True)
class Latest(Stored):
    """The job that a task finished last, in any run."""

    title = "reuse record"

    job: str
    work: CacheKey
    version: int = VERSION


def _fields(backend: Backend, draft: JobSpec) -> dict[str, str]:
    fields = {_FIELD_NAMES.get(name, name): value for name, value in identity_fields(draft).items()}
    fields["target"] = [backend.name, backend.target.name, backend.target.connection.host]
    defaults = backend.target.defaults  # a new price or tracker is no new work
    fields["the target's defaults"] = {
        name: value for name, value in defaults.items() if name not in ("price", "tracking")
    }
    return {name: _digest(value) for name, value in fields.items()}


def _title(key: str) -> str:
    return key.removeprefix(_CODE) if key.startswith(_CODE) else f"inputs.{key}"


def _contents(backend: Backend, spec: JobSpec) -> dict[str, str]:
    contents = {}
    fetched = {_CODE + name: uri for name, uri in backend.fetched_code(spec).items()}
    for name, uri in {**spec.inputs, **fetched}.items():
        try:
            listing = list_fingerprints(backend, uri, spec.output_uri)
        except Uninspectable as error:
            raise Miss(f"{_title(name)} {error}") from None
        if not listing and is_remote(uri):
            raise Miss(f"Airflow finds nothing at {_title(name)}, which is {uri}")
        contents[name] = _digest(listing)
    return contents


def describe_work(backend: Backend, draft: JobSpec) -> CacheKey:
    values = describe_arguments(draft)
    # A secret that ends in = reads as a name.
    names = [name for name in describe_arguments(mask_program(draft)) if name in values]
    arguments = {name: _digest(values[name])[:8] for name in names[:200]}
    return CacheKey(_fields(backend, draft), _contents(backend, draft), arguments)


def _outputs(backend: Backend, result: Mapping[str, Any]) -> Listing:
    try:
        return list_fingerprints(backend, uri, uri) if (uri := result["output_uri"]) else {}
    except Uninspectable as error:
        raise Miss(f"the output of job {result['job']} {error}") from None


class ResultCache:
    """The finished jobs, shared by every DAG."""

    def __init__(self, records: str) -> None:
        self._records = records

    @functools.cached_property
    def _root(self) -> ObjectStoragePath:
        """Made on first use, in a thread: on an event loop, Airflow would open S3 without the connection."""
        return ObjectStoragePath(self._records) / "reuse"

    def knows(self, backend: Backend, draft: JobSpec) -> bool:
        """Whether a job with this spec has finished, on whatever inputs. It inspects none of them."""
        return (self._root / _digest(_fields(backend, draft))).exists()

    def find(self, backend: Backend, work: CacheKey) -> CachedResult | None:
        """Raises `Miss` for a match that is no longer good."""
        if (finished := self._read(CachedResult, self._place(work))) is None:
            return None
        present = _outputs(backend, finished.result)
        for name, fingerprint in finished.files.items():
            if present.get(name) != fingerprint:
                fate = "has changed" if name in present else "is gone"
                raise Miss(f"job {finished.result['job']} did the same work, but its output file {name!r} {fate}")
        return finished

    def latest(self, owner: Owner) -> tuple[str, CacheKey] | None:
        latest = self._read(Latest, self._latest_place(owner))
        return (latest.job, latest.work) if latest else None

    def add(
        self,
        backend: Backend,
        work: CacheKey,
        spec: JobSpec,
        result: dict[str, Any],
        progress: dict[str, Any],
        link: str | None,
    ) -> None:
        if _contents(backend, spec) != work.contents:
            raise Miss("its inputs changed while it ran")
        owner = {name: getattr(spec.owner, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        kept = {**result, "arguments": {}}  # a task that reuses it has its own
        finished = CachedResult(work, owner, kept, _outputs(backend, result), progress, link)
        write_record(self._place(work), finished)
        write_record(self._latest_place(spec.owner), Latest(result["job"], work))

    def discard(self, work: CacheKey) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._place(work).unlink()

    def _place(self, work: CacheKey) -> ObjectStoragePath:
        return self._root / _digest(work.fields) / f"{_digest(work.contents)}.json"

    def _latest_place(self, owner: Owner) -> ObjectStoragePath:
        return self._root / "latest" / f"{_digest([owner.dag_id, owner.task_id])}.json"

    @staticmethod
    def _read(kind: type[Record], path: ObjectStoragePath) -> Record | None:
        try:
            return read_record(path, kind)
        except (ValueError, BadConfig) as error:
            raise Miss(f"{path} cannot be read: {str(error).rstrip('.')}") from None


def explain(work: CacheKey, earlier: tuple[str, CacheKey] | None) -> str:
    """Why no finished job matches."""
    if earlier is None or not (names := work.differences(earlier[1])):
        return "no job like this one has been remembered as finished"
    more = f" and {len(names) - NAMED_DIFFERENCES} more" if len(names) > NAMED_DIFFERENCES else ""
    return f"it differs from job {earlier[0]} in {', '.join(names[:NAMED_DIFFERENCES])}{more}"
