"""Pruning one target: list what is there, judge it, look at the evidence again, and only then remove."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from airflow_trainjobs import settings
from airflow_trainjobs.core.errors import BadConfig, TrainJobError, Unavailable
from airflow_trainjobs.core.uris import as_path, is_remote, is_s3
from airflow_trainjobs.engine.backend import OwnedJob
from airflow_trainjobs.engine.target import Target
from airflow_trainjobs.pruning.evidence import Airflow, Evidence
from airflow_trainjobs.pruning.notes import write_note
from airflow_trainjobs.pruning.places import Disk, Doubt, Place, open_place, open_workspace
from airflow_trainjobs.pruning.report import FAIL, LEAVE, REMOVE, Pruned
from airflow_trainjobs.pruning.rules import TOO_RECENT, keys_in
from airflow_trainjobs.targets import build_backend, find_target

_ARCHIVE = re.compile(r"[0-9a-f]{64}\.zip")
_WHY_REMOVED = {
    "code": "no task needs it",
    "reuse": "the output that it names is gone",
    "outputs": "it is neither served nor reusable",
    "checkpoints": "its job succeeded",
}


class Item(NamedTuple):
    kind: str
    place: Place
    path: str


def prune(target: str, older_than: float, airflow: Airflow, *, outputs: bool, dry_run: bool) -> list[Pruned]:
    found = find_target(target)
    try:
        return _Pruner(found, airflow, time.time() - older_than, outputs).run(dry_run)
    except (TrainJobError, Unavailable):
        raise
    except Exception as error:  # each store has errors of its own
        raise BadConfig(
            f"Nothing was pruned on {target!r}, as its workspace, the records or Airflow could not be read: {error}"
        ) from error


async def _list_jobs(target: Target) -> list[OwnedJob]:
    backend = build_backend(target)
    try:
        return await backend.list_jobs()
    finally:
        await backend.close()


@dataclass
class _Pruner:
    target: Target
    airflow: Airflow
    cutoff: float
    with_outputs: bool

    def run(self, dry_run: bool) -> list[Pruned]:
        self.records = open_place(settings.records_location())
        self.workspace: Place | None = None
        self.source = self.target.declaration.code_in_output
        self.output_names: set[str] = set()
        self.links: dict[str, str] = {}  # where an output's symbolic link leads -> that output
        rows = []
        try:
            self.workspace = open_workspace(self.target)
        except Doubt as doubt:
            rows.append(Pruned(LEAVE, "workspace", self.target.workspace or "", None, str(doubt)))
        self._gather_evidence()
        if self.workspace and not self._is_visible(self.workspace):
            why = "Airflow finds none of its jobs there, so it may be on the target's own disks. Mount it at this path"
            rows.append(Pruned(LEAVE, "workspace", self.workspace.uri, None, why))
            self.workspace = None

        judged = {item: self._judge(item) for item in self._items()}
        doomed = [item.path for item, row in judged.items() if row.action == REMOVE]
        if self.source:  # an output that is removed takes its copy of the code with it
            copies = {f"{path}/{self.source}" for path in doomed}
            judged = {item: row for item, row in judged.items() if item.path not in copies}
        if dry_run:
            return rows + list(judged.values())
        if doomed:
            self._gather_evidence()  # measuring takes long, and a task may have started since
        for note in self.evidence.learnt:
            with contextlib.suppress(Exception):  # it then stays in doubt
                write_note(self.records.uri, note)
        return rows + [self._judge(item, remove=True) if row.action == REMOVE else row for item, row in judged.items()]

    def _gather_evidence(self) -> None:
        jobs = asyncio.run(_list_jobs(self.target))
        self.evidence = Evidence(self.airflow, jobs, self.records, self.workspace, self.cutoff)

    def _is_visible(self, workspace: Place) -> bool:
        """A cluster's /data need not be our /data. It is proven ours once we find a job's folder there."""
        if not isinstance(workspace, Disk) or self.target.declaration.is_local:
            return True
        keys = [f"{folder}/{name}" for folder in ("outputs", "checkpoints") for name in workspace.names(folder)]
        return any(map(self.evidence.rules.users, keys))

    def _items(self) -> Iterator[Item]:
        """First what a task could take up at any moment, so that it goes while the evidence is fresh."""
        places = {place.uri: place for place in (self.records, self.workspace) if place}
        for place in places.values():
            yield from (Item("code", place, f"code/{name}") for name in place.names("code") if _ARCHIVE.fullmatch(name))
        if not (workspace := self.workspace):
            return
        self.output_names = set(workspace.names("outputs"))
        for path, record in self.evidence.reusable.items():
            if record is None or record.target == self.target.name:
                yield Item("reuse", self.records, path)
        gone = {record.job for path, record in self.evidence.reusable.items() if record and not self._is_good(path)}
        yield from (Item("reuse", self.records, path) for path, job in self.evidence.latest.items() if job in gone)
        if self.with_outputs:
            for name in self.output_names:
                with contextlib.suppress(OSError):  # its own row will say so
                    self._note_links(f"outputs/{name}")
            yield from (Item("outputs", workspace, f"outputs/{name}") for name in sorted(self.output_names))
        if self.source:
            for path in workspace.files("outputs"):
                if path.split("/", 2)[-1] == self.source:
                    yield Item("code", workspace, path)
        yield from (Item("checkpoints", workspace, f"checkpoints/{name}") for name in workspace.names("checkpoints"))

    def _judge(self, item: Item, *, remove: bool = False) -> Pruned:
        uri, size = f"{item.place.uri}/{item.path}", None
        try:
            if reason := self._why_needed(item):
                return Pruned(LEAVE, item.kind, uri, size, reason)
            files = item.place.files(item.path).values()
            size = sum(file.size for file in files)
            if any(file.changed_at > self.cutoff for file in files):
                return Pruned(LEAVE, item.kind, uri, size, TOO_RECENT)
            if remove:
                item.place.remove(item.path)
        except Doubt as doubt:
            return Pruned(LEAVE, item.kind, uri, size, f"in doubt: {doubt}")
        except Exception as error:  # each store has errors of its own
            is_refused = isinstance(error, PermissionError) and is_s3(uri)
            fix = ". Pruning needs s3:DeleteObject and s3:ListBucket there." if is_refused else ""
            return Pruned(FAIL, item.kind, uri, size, f"{type(error).__name__}: {error}{fix}")
        return Pruned(REMOVE, item.kind, uri, size, _WHY_REMOVED[item.kind])

    def _why_needed(self, item: Item) -> str | None:
        rules = self.evidence.rules
        if item.kind == "reuse":
            return self._why_record_is_needed(item.path)
        if item.kind == "code" and self.source and item.path.endswith(self.source):
            return self._why_source_is_needed(item.path.removesuffix(f"/{self.source}"))
        if item.kind == "code":
            # Airflows that share a workspace need not share their records, so there we cannot know of every task.
            is_ours_alone = item.place.uri == self.records.uri and self.evidence.knows_every_task
            return rules.code(item.path, all_users_known=is_ours_alone)
        if item.kind == "outputs":
            if reason := rules.outputs(item.path):
                return reason
            for note in rules.users(item.path):
                if not self.airflow.run_is_over(note.owner):
                    return f"later tasks of {note.owner.dag_id} in {note.owner.run_id} may yet read it"
        else:
            if reason := rules.checkpoints(item.path):
                return reason
            for note in rules.users(item.path):
                self._note_links(f"outputs/{note.name}")
                self._note_links_from_elsewhere(note.output_uri)
        return f"{self.links[item.path]} holds a link to it" if item.path in self.links else None

    def _why_record_is_needed(self, path: str) -> str | None:
        if path in self.evidence.latest:
            return None
        if self.evidence.reusable.get(path) is None:
            return "in doubt: it cannot be read"
        return "its job can be reused" if self._is_good(path) else None

    def _is_good(self, path: str) -> bool:
        """Unless the record's output is seen to be gone from this workspace."""
        record = self.evidence.reusable[path]
        assert record and self.workspace
        folder = f"{self.workspace.uri}/outputs/"
        uri = as_path(record.output_uri or "")
        if record.target != self.target.name or not record.files or not uri.startswith(folder):
            return True
        if isinstance(self.workspace, Disk) and "outputs" not in self.workspace.names(""):
            return True  # its disk may not be mounted
        name = uri.removeprefix(folder).partition("/")[0]
        # Asked again, since the job may have ended after the folder was listed.
        return name in self.output_names or bool(self.workspace.files(f"outputs/{name}"))

    def _why_source_is_needed(self, folder: str) -> str | None:
        for record in self.evidence.reusable.values():
            if record and self.source in record.files and folder in keys_in(record.output_uri):
                return "it is part of a reusable output"
        return self.evidence.rules.source(folder)

    def _note_links(self, output: str) -> None:
        """A job may link its best checkpoint, or an earlier output, into its output."""
        if not isinstance(self.workspace, Disk):
            return
        try:
            links = [file.link for file in self.workspace.files(output).values()]
        except Doubt:
            links = [str((self.workspace.root / output).resolve())]
        for link in links:
            self.links |= dict.fromkeys(keys_in(link) - {output}, output)

    def _note_links_from_elsewhere(self, uri: str | None) -> None:
        """`output_dir` may have put the output outside the workspace."""
        if uri and not is_remote(uri):
            for file in Disk(as_path(uri)).files("").values():
                self.links = dict.fromkeys(keys_in(file.link) - keys_in(uri), uri) | self.links
