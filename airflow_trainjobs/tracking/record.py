"""An experiment: what one task instance ran and what came of it, small enough to list by the thousand."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import yaml

from airflow_trainjobs.core.codec import VERSION, Stored
from airflow_trainjobs.core.money import Bill, Tariff
from airflow_trainjobs.core.progress import Number
from airflow_trainjobs.core.spec import JobSpec
from airflow_trainjobs.core.usage import Usage
from airflow_trainjobs.core.values import format_size

MAX_ARGUMENTS = 100
MAX_TEXT = 200
MAX_JOBS = 30
NO_JOB = ""  # the job of a try that failed before it named one
# Among a record's arguments, since the first release refuses a record with a field that it does not know.
COMMIT = "code.git_commit"
_OPTION = re.compile(r"--?([A-Za-z_][\w.-]*)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_+~][\w.+/@-]*)=(.*)", re.DOTALL)
_BOOKKEEPING = (
    *("name", "owner", "code_size", "checkpoint_uri", "submitted_at", "start_by", "deadline"),
    *("stop_grace", "commit", "stall_timeout", "idle_timeout"),
)


@dataclass
class JobEntry:
    """One job in a task's history."""

    job: str
    target: str
    first_try: int = 0
    last_try: int = 0
    submitted_at: float | None = None
    started_at: float | None = None
    finished_at: float | None = None
    outcome: str | None = None  # "succeeded", "reused", "stopped" or a cause, once a worker has seen it end
    diagnosis: str | None = None
    tariff: Tariff | None = None
    spent: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class Experiment(Stored):
    title = "experiment record"
    added_fields = (
        *("rate", "bills", "cleared", "saved", "reused_usage", "diagnosis"),
        *("jobs", "due_at", "is_detached", "is_open"),
    )

    max_tries: int  # the task's, which only a clear changes
    job: str
    target: str
    arguments: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, Number | None] = field(default_factory=dict)
    gpus: float | None = None  # held by the current job; None where the backend cannot tell
    spent: dict[str, list[Any]] = field(default_factory=dict)  # each ended job since the last clear -> [seconds, GPUs]
    cause: str | None = None
    output_uri: str | None = None
    link: str | None = None
    reused_from: dict[str, Any] | None = None  # dag_id, run_id, task_id and map_index of the task that ran the job
    rate: float | None = None  # what the current job costs an hour
    bills: dict[str, Bill] = field(default_factory=dict)  # as `spent`, for the jobs that ran
    cleared: dict[str, list[float]] = field(default_factory=dict)  # what was spent before the last clear, by outcome
    saved: list[float | None] = field(default_factory=list)  # the cost and the GPU-hours of the job that it reused
    reused_usage: Usage | None = None
    diagnosis: str | None = None
    jobs: list[JobEntry] = field(default_factory=list)  # the last ones, through retries and clears, the newest last
    due_at: float | None = None  # its SLA
    is_detached: bool = False
    is_open: bool = False  # the job is not in `spent`. It is stored so that a query can find such records.
    version: int = VERSION

    @classmethod
    def from_text(cls, text: str) -> Experiment | None:
        """None for the reference that a custom state backend leaves in the database."""
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(text, type=cls)  # several times as quick, which counts in a long list
        stored = json.loads(text)
        return cls.from_json(stored) if isinstance(stored, dict) and "version" in stored else None

    @property
    def try_number(self) -> int:
        """The last to write it. 0 in an earlier release's record."""
        return self.jobs[-1].last_try if self.jobs else 0

    def history(self) -> list[JobEntry]:
        """An earlier release kept only the latest job."""
        outcome = "reused" if self.reused_from else self.cause or "succeeded"
        return self.jobs or [JobEntry(self.job, self.target, outcome=outcome if self.job in self.spent else None)]

    def to_json(self) -> dict[str, Any]:
        first = {"is_open": True} if self.is_open else {}  # where a query looks for it
        return first | super().to_json() | ({"rate": 0} if self.rate == 0 else {})  # free is not the same as unpriced


def identity_fields(spec: JobSpec) -> dict[str, Any]:
    """A spec without its names and times. Fields left unset are left out, so that a new field changes no old job."""
    fields = {name: value for name, value in dataclasses.asdict(spec).items() if name not in _BOOKKEEPING and value}
    if not fields.pop("autolog", False):  # the one field that is true when left unset
        fields["autolog"] = False
    if spec.manifest is not None:
        fields["manifest"] = _nameless(fields.get("manifest"))
    return fields


def parse_manifest(manifest: Any) -> Any:
    """Text that is not YAML stays as it is. So does a script, whose comments may matter."""
    if isinstance(manifest, str) and re.match(r"\s*#! ?/", manifest):
        return manifest
    with contextlib.suppress(yaml.YAMLError, RecursionError):
        return list(filter(None, yaml.safe_load_all(manifest))) if isinstance(manifest, str) else manifest
    return manifest


def _nameless(manifest: Any) -> Any:
    manifest = parse_manifest(manifest)
    manifest = manifest[0] if isinstance(manifest, list) and len(manifest) == 1 else manifest
    if not isinstance(manifest, dict):
        return manifest  # several documents refer to each other by name
    plain = {key: value for key, value in manifest.items() if key != "TrainingJobName"}
    if isinstance(metadata := plain.get("metadata"), dict):
        plain["metadata"] = {key: value for key, value in metadata.items() if key not in ("name", "generateName")}
    return plain


def describe_arguments(spec: JobSpec) -> dict[str, str]:
    """Everything that sets a job apart, by name: first the program's own options, and last its inputs."""
    fields = identity_fields(spec)
    for name in ("command", "output_uri", "output_files", "secret_env", "code_digest", "inputs"):
        fields.pop(name, None)
    fields["memory"] = spec.memory and format_size(spec.memory)
    fields["code"] = spec.code_digest and spec.code_digest[:8]
    found = parse_options(spec.command)
    for name, value in _leaves("", {**fields, "inputs": spec.inputs}):
        found[f"job.{name}" if name in found else name] = value
    return found


def shorten(arguments: Mapping[str, str]) -> dict[str, str]:
    """Long text keeps both ends, since paths and names tend to differ at the last."""

    def clip(text: str) -> str:
        return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT // 2]}…{text[1 - MAX_TEXT // 2 :]}"

    return {clip(name): clip(value) for name, value in list(arguments.items())[:MAX_ARGUMENTS]}


def parse_options(words: Sequence[str]) -> dict[str, str]:
    """A command line's values by name, as far as they can be told without knowing the program."""
    if list(words[1:2]) == ["-c"] and words[0].endswith("sh") and len(words) > 2:
        with contextlib.suppress(ValueError):
            words = [*shlex.split(words[2].removesuffix(' "$@"')), *words[4:]]
    named: dict[str, list[str]] = {}
    program: list[str] = []
    taker = program
    for word in words:
        if option := _OPTION.fullmatch(word):
            taker = named.setdefault(option[1], [])
            if option[2] is not None:
                taker.append(option[2])
                taker = program
        elif (taker or taker is program) and (assignment := _ASSIGNMENT.fullmatch(word)):
            named.setdefault(assignment[1], []).append(assignment[2])
        elif taker is program and (call := _function_call(word)):
            named |= {name: [value] for name, value in _leaves("", call)}
        else:
            taker.append(word)
    found = {name: " ".join(values) if values else "true" for name, values in named.items()}
    if program:
        key = "job.command" if "command" in found else "command"
        found[key] = " ".join(program)
    return found


def _function_call(word: str) -> dict[str, Any] | None:
    """The arguments of a decorated function, which travel as JSON in one word."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        positional, named = json.loads(word)
        if isinstance(positional, list) and isinstance(named, dict):
            return {**{f"arg{index}": value for index, value in enumerate(positional)}, **named}
    return None


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        # Kubernetes lists variables and containers as items that have a name.
        names = [item.get("name", index) if isinstance(item, Mapping) else index for index, item in enumerate(value)]
        value = {
            str(key): {part: leaf for part, leaf in item.items() if part != "name"} if isinstance(item, dict) else item
            for key, item in zip(names, value, strict=True)
        }
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}" if name else str(key), item)
    elif isinstance(value, list):
        yield name, " ".join(map(str, value))
    elif value is not None:
        yield name, f"{value:.15g}" if isinstance(value, float) else str(value)
