"""All that may refer to a file: tasks, the target's jobs, reuse records and served models."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from airflow_trainjobs.core.errors import BadConfig, check_version
from airflow_trainjobs.core.reaping import StoredTasks
from airflow_trainjobs.core.spec import Owner
from airflow_trainjobs.core.status import State
from airflow_trainjobs.engine.backend import OwnedJob
from airflow_trainjobs.pruning import notes
from airflow_trainjobs.pruning.notes import JobNote
from airflow_trainjobs.pruning.places import AT_ONCE, Disk, Place, open_workspace
from airflow_trainjobs.pruning.rules import Rules
from airflow_trainjobs.runtime.serving import ledger
from airflow_trainjobs.targets import find_target

_UNREADABLE = (BadConfig, ValueError, LookupError, TypeError, AttributeError)


class Airflow(Protocol):
    def instance_id(self) -> str | None: ...

    def run_is_over(self, owner: Owner) -> bool: ...

    def promotions(self) -> dict[str, list[dict[str, Any]]]:
        """Each served model's asset, trainjobs://TARGET/SERVER/MODEL -> the extras of its recent events."""

    def database(self) -> StoredTasks | None:
        """None on a worker."""


class Reusable(NamedTuple):
    job: str
    target: str
    output_uri: str | None
    files: list[str]


class Evidence:
    """One look at all of it. `jobs` were listed first, so none of them is newer than what is known of its task."""

    def __init__(
        self, airflow: Airflow, jobs: list[OwnedJob], records: Place, workspace: Place | None, cutoff: float
    ) -> None:
        self._records = records
        self._instance = airflow.instance_id()
        self._notes: dict[str, JobNote] = {}
        self._unreadable: str | None = None
        self.learnt: list[JobNote] = []  # of successes that only the backend knows of, and soon forgets
        self.reusable: dict[str, Reusable | None] = {}  # by the record's path; None if it cannot be read
        self.latest: dict[str, str] = {}  # the path of each task's pointer to its last reusable job -> that job

        database = airflow.database()
        self.knows_every_task = database is not None
        self._read_notes()
        if database:
            self._read_database(database)
        self._read_jobs(jobs)
        live = [found.job.token or found.job.name for found in jobs if not found.status.has_stopped]
        self.rules = Rules(list(self._notes.values()), live, self._instance, cutoff)
        if self._unreadable:
            self.rules.code_doubt = self.rules.output_doubt = f"in doubt: {self._unreadable} cannot be read"
        if workspace:
            self._read_ledgers(workspace)
        self._read_promotions(airflow)
        self._read_reusable()
        if database and database.uses_reuse and isinstance(records, Disk) and not records.names("reuse"):
            self.rules.output_doubt = f"in doubt: tasks use reuse=True, and their records are not in {records.uri}"

    def _documents(self, folder: str) -> Iterator[tuple[str, bytes]]:
        paths = [path for path in self._records.files(folder) if path.endswith(".json")]
        with ThreadPoolExecutor(AT_ONCE) as pool:
            yield from zip(paths, pool.map(self._records.read, paths), strict=True)

    def _add(self, note: JobNote) -> None:
        known = self._notes.get(note.name, note)
        latest = max(note, known, key=lambda each: (each.succeeded, each.noted_at))
        # A task's stored state has its inputs encrypted.
        self._notes[note.name] = dataclasses.replace(latest, reads=known.reads or note.reads)

    def _read_notes(self) -> None:
        for path, data in self._documents(notes.FOLDER):
            try:
                self._add(JobNote.from_json(json.loads(data)))
            except _UNREADABLE:
                self._unreadable = f"{self._records.uri}/{path}"

    def _read_database(self, database: StoredTasks) -> None:
        for text, saved_at in database.states:
            try:
                # A custom state backend leaves only a reference here, which has no version.
                check_version("task state", (state := json.loads(text)).get("version"), 1)
                note = JobNote.from_state(state, saved_at)
            except _UNREADABLE:
                self._unreadable = "a task's state"
                continue
            if note is None:
                continue
            if note.owner.detached and note.name in database.succeeded:
                note = dataclasses.replace(note, succeeded=True)
            self._add(note)

    def _read_jobs(self, jobs: list[OwnedJob]) -> None:
        for job, owner, status in jobs:
            if status.state != State.SUCCEEDED or status.finished_at is None:
                continue
            note = self._notes.get(name := job.token or job.name)
            if note is None:
                # Its task has been cleared or deleted since.
                self._add(JobNote(name, owner, 0, f"checkpoints/{name}", succeeded=True, noted_at=status.finished_at))
            elif note.owner.detached and not note.succeeded:  # any other task has yet to collect its result
                self.learnt.append(dataclasses.replace(note, succeeded=True, noted_at=status.finished_at))
                self._add(self.learnt[-1])

    def _read_reusable(self) -> None:
        for path, data in self._documents("reuse"):
            try:
                check_version("reuse record", (record := json.loads(data))["version"], 1)
                if path.startswith("reuse/latest/"):
                    self.latest[path] = record["job"]
                    continue
                result = record["result"]
                found = Reusable(result["job"], result["target"], result["output_uri"], list(record["files"]))
                self.rules.keep([found.output_uri], f"it is reusable, through {self._records.uri}/{path}")
                self.reusable[path] = found
            except _UNREADABLE:
                self.reusable[path] = None
                self.rules.output_doubt = f"in doubt: {self._records.uri}/{path} cannot be read"

    def _read_ledgers(self, workspace: Place) -> None:
        """These tell what any Airflow serves from here."""
        for server in workspace.names("serving"):
            for name in workspace.names(f"serving/{server}/ledgers"):
                try:
                    self._read_ledger(workspace, server, name.removesuffix(".json"))
                except (ledger.RepositoryError, *_UNREADABLE):
                    self.rules.output_doubt = f"in doubt: the ledger {name} of server {server} cannot be read"

    def _read_promotions(self, airflow: Airflow) -> None:
        """On any target. Its ledger may be out of sight, and its events may have been purged."""
        for asset, events in airflow.promotions().items():
            target, server, model = map(unquote, asset.rstrip("/").split("/")[-3:])
            promoted = sorted((event for event in events if event.get("uri")), key=lambda e: e.get("promoted_at", 0))
            sources = list(dict.fromkeys(event["uri"] for event in reversed(promoted)))[:2]
            self._keep_served(sources, model)
            try:
                self._read_ledger(open_workspace(find_target(target)), server, model)
            except Exception:  # each store has errors of its own
                if not sources:
                    self.rules.output_doubt = f"in doubt: nothing says which output {asset} serves"

    def _read_ledger(self, workspace: Place, server: str, model: str) -> None:
        book = ledger.load(json.loads(workspace.read(f"serving/{server}/ledgers/{model}.json")))
        versions = [book[role] for role in ("pending", "current", "previous") if book[role]]
        self._keep_served([ledger.entry(book, version)["source"] for version in versions], model)

    def _keep_served(self, sources: list[str], model: str) -> None:
        followed = [os.path.realpath(source) for source in sources if source.startswith("/")]
        self.rules.keep(sources + followed, f"it is served as {model}")
