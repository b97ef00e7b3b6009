"""Which storage each job uses, and whether it succeeded.

A task's state says that only of its last job, only while its run exists, and never to another task. So workers also
leave a note of each job under `[trainjobs] records`, as `notes/<name>.json`.
"""

from __future__ import annotations

import functools
import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_trainjobs import settings
from airflow_trainjobs.compat.off_loop import off_loop
from airflow_trainjobs.core.codec import VERSION, Stored
from airflow_trainjobs.core.spec import Owner
from airflow_trainjobs.pruning.places import open_place

FOLDER = "notes"
_JOB_FOLDER = re.compile(r"(?<=/)(?=((?:outputs|checkpoints)/[^/?]+))")


@dataclass(frozen=True)
class JobNote(Stored):
    title = "note of a job"

    name: str
    owner: Owner
    submitted_at: float = 0
    checkpoint_uri: str | None = None
    output_uri: str | None = None  # another job's, if the task reused that
    code_digest: str | None = None
    succeeded: bool = False
    noted_at: float = field(default=0, compare=False)
    reads: tuple[str, ...] = ()  # the folders of other jobs that are among its inputs, such as `outputs/<job>`
    version: int = VERSION

    @classmethod
    def from_state(cls, state: Mapping[str, Any], noted_at: float) -> JobNote | None:
        """None for a sensor's state, which is stored under the same key."""
        if "spec" not in state:
            return None
        note = {**state["spec"], "version": state["version"], "noted_at": noted_at}
        note["reads"] = [folder for uri in note.get("inputs", {}).values() for folder in _JOB_FOLDER.findall(uri)]
        if result := state["result"]:
            note["succeeded"] = True
            if not state["submitted"]:
                note |= {"output_uri": result["output_uri"], "checkpoint_uri": None, "code_digest": None}
        return cls.from_json(note)


def leave_note(state: Mapping[str, Any], log: Callable[[str], None]) -> None:
    """Called with a task's state as it is saved. It never fails the task."""
    try:
        if note := JobNote.from_state(state, time.time()):
            off_loop(write_note, settings.records_location(), note)
    except Exception as error:
        log(f"The janitor may never prune this job's files, as no note could be left in [trainjobs] records: {error}")


@functools.lru_cache(maxsize=1)  # the state is saved at every step, and few steps change the note
def write_note(records: str, note: JobNote) -> None:
    open_place(records).write(f"{FOLDER}/{note.name}.json", json.dumps(note.to_json()).encode())
