"""From an operator's arguments, in any everyday form, to checked values."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from airflow_trainjobs.core.code_request import CodeRequest, parse_code_request
from airflow_trainjobs.core.command import ARG_STYLES, build_command, check_inputs, read_command
from airflow_trainjobs.core.errors import BadConfig, suggest
from airflow_trainjobs.core.keep_files import parse_keep_files
from airflow_trainjobs.core.logs import LEAD, parse_selector
from airflow_trainjobs.core.metric_patterns import parse_metric_patterns
from airflow_trainjobs.core.registry import job_patch_keys
from airflow_trainjobs.core.requirements import parse_requirements
from airflow_trainjobs.core.search import Trial
from airflow_trainjobs.core.spec import DAY
from airflow_trainjobs.core.values import (
    MAX_PROCESSES,
    MAX_REPLICAS,
    check_shape,
    is_list,
    is_unset,
    parse_count,
    parse_flag,
    parse_mapping,
    parse_number,
    parse_seconds,
    parse_size,
    parse_text,
    read_structure,
)

FRAMEWORKS = ("pytorch", "tensorflow")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ENTRY = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


@dataclass(frozen=True)
class Policy:
    """How a task treats its jobs. Lengths of time are seconds."""

    logs: str | None = LEAD
    start_timeout: float | None = None
    stall_timeout: float | None = None
    execution_timeout: float | None = None
    finish_within: float | None = None
    max_restarts: int = 3
    max_memory: int | None = None
    resume: bool = True
    reuse: bool = False
    keep_for: float = DAY
    wait: bool = True
    idle_timeout: float | None = None
    max_cost: float | None = None
    tracking: str | None = None
    trial: Trial | None = None


@dataclass(frozen=True)
class Preset:
    """An operator that runs on one backend only."""

    name: str
    backend: str


@dataclass(frozen=True)
class Arguments:
    targets: list[str]
    policy: Policy
    job: dict[str, Any]  # `JobSpec` fields, before any target's defaults
    job_name: str | None = None
    output_dir: str | None = None
    preset: Preset | None = None
    code: CodeRequest = dataclasses.field(default_factory=CodeRequest)
    notes: list[str] = dataclasses.field(default_factory=list, compare=False)  # for the log
    args: Any = None  # as given, for the result
    doubtful: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # names that may be meant for others


def parse_targets(name: str, value: object) -> list[str]:
    value = read_structure(value)
    items = value if isinstance(value, list | tuple) else [value]
    targets = [text for text in map(parse_text, items) if text]
    if not targets or len(targets) != len(items) or len(set(targets)) != len(targets):
        raise BadConfig(f"{name}={value!r} is not valid. Give a connection id or 'local', or a list of different ones.")
    return targets


def _text(name: str, value: object) -> str | None:
    if not isinstance(value, str | os.PathLike | int):
        raise BadConfig(f"{name} must be text, not {type(value).__name__}.")
    return parse_text(value)


def _one_of(choices: tuple[str, ...], noun: str, name: str, value: object) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise BadConfig(f"{name}={value!r} is not a {noun} that we know. {suggest(word, choices)}")
    return word


def _named(pattern: re.Pattern[str], name: str, value: object) -> dict[str, Any]:
    entries = {str(key).strip(): item for key, item in parse_mapping(name, value).items()}
    for key in entries:
        if not pattern.fullmatch(key):
            raise BadConfig(f"{key!r} cannot be a name in {name}. Use letters, digits and underscores.")
    return entries


def _variables(name: str, value: object) -> dict[str, str]:
    entries = {key: str(item) for key, item in _named(_VARIABLE, name, value).items() if item is not None}
    if any("\0" in item for item in entries.values()):
        raise BadConfig(f"{name} holds a NUL character, which no program can be given. Remove it.")
    return entries


def _references(pattern: re.Pattern[str], name: str, value: object) -> dict[str, str]:
    entries = _named(pattern, name, value)
    for key, item in entries.items():
        if is_unset(item) or isinstance(item, Mapping) or is_list(item):
            fix = " Pass task.output['output_uri'] for another job's output." if name == "inputs" else ""
            raise BadConfig(f"{name}[{key!r}] must be text that is not empty, and is {item!r:.80}.{fix}")
    return {key: str(item).strip() for key, item in entries.items()}


def _patch(name: str, value: object) -> dict[str, Any]:
    known, patch = job_patch_keys(), {}
    for key, change in parse_mapping(name, value).items():
        if key not in known:
            raise BadConfig(f"{name} is keyed by a backend or a kind, and {key!r} is neither. {suggest(key, known)}")
        patch[key] = parse_mapping(f"{name}[{key!r}]", change)
    check_shape(name, patch)
    return patch


def _limit(name: str, value: object) -> float:
    if not (seconds := parse_seconds(name, value)):
        raise BadConfig(f"{name} is zero, which no job can meet. Give a longer time, or leave it out.")
    return seconds


def _cost(name: str, value: object) -> float:
    if not (cost := parse_number(name, value, maximum=1e12)):
        raise BadConfig(f"{name} is zero, which no job can meet. Give more, or leave it out.")
    return cost


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "target": parse_targets,
    "requirements": parse_requirements,
    "metrics": parse_metric_patterns,
    "keep_files": parse_keep_files,
    "env": _variables,
    "secret_env": partial(_references, _VARIABLE),
    "inputs": partial(_references, _ENTRY),
    "output_files": partial(_references, _ENTRY),
    "framework": partial(_one_of, FRAMEWORKS, "framework"),
    "arg_style": partial(_one_of, ARG_STYLES, "style"),
    "patch": _patch,
    "manifest": lambda _, value: value,
    "options": lambda _, value: value,
    "max_restarts": parse_count,
    "max_cost": _cost,
    "gpus": partial(parse_number, maximum=MAX_PROCESSES),
    "cpus": partial(parse_number, minimum=0.001, maximum=100_000),
    "replicas": partial(parse_count, minimum=1, maximum=MAX_REPLICAS),
    "nproc_per_node": partial(parse_count, minimum=1, maximum=MAX_PROCESSES),
    **dict.fromkeys(("keep_for", "stop_grace"), parse_seconds),
    **dict.fromkeys(("image", "namespace", "kind", "job_name", "output_dir", "tracking"), _text),
    **dict.fromkeys(("memory", "max_memory"), parse_size),
    **dict.fromkeys(("start_timeout", "stall_timeout", "idle_timeout", "execution_timeout", "finish_within"), _limit),
    **dict.fromkeys(("resume", "reuse", "wait", "autolog"), parse_flag),
}
_NEED_WATCHING = (
    *("stall_timeout", "execution_timeout", "finish_within", "max_restarts", "max_memory", "start_timeout"),
    *("idle_timeout", "max_cost"),
)
_REPLACED_BY_MANIFEST = (
    *("command", "args", "code", "requirements", "image", "env", "secret_env", "framework"),
    *("replicas", "nproc_per_node", "cpus", "memory", "max_memory", "gpus", "inputs", "keep_files"),
)
_MAY_BE_JSON = ("args", "env", "secret_env", "inputs", "output_files", "patch", "metrics", "command")
_MAY_LIST_TEXT = ("target", "code", "exclude", "requirements", "keep_files")


def _read_structures(raw: Mapping[str, Any]) -> dict[str, Any]:
    """With the dicts and lists that came as text, as one template gives them."""
    given = dict(raw)
    for name, value in raw.items():
        if isinstance(value, str) and name in (*_MAY_BE_JSON, *_MAY_LIST_TEXT):
            parsed = read_structure(value)
            # A pattern such as [12] is no list.
            if name in _MAY_BE_JSON or (is_list(parsed) and all(isinstance(item, str) for item in parsed)):
                given[name] = parsed
        check_shape(name, given[name])
    return given


def _parse_each(raw: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: parse(name, raw[name]) for name, parse in _PARSERS.items() if not is_unset(raw.get(name))}
    if "logs" in raw:
        values["logs"] = parse_selector(raw["logs"])
    if values.get("wait") is False:
        needy = [name for name in _NEED_WATCHING if name in values]
        if values.get("reuse"):
            needy.append("reuse")
        if len(values.get("target", [])) > 1:
            needy.append("a list of targets")
        if needy:
            raise BadConfig(
                f"wait=False leaves nobody to watch the job, and {needy[0]} needs that. Remove one of the two: "
                "None here undoes what default_args gave. A TrainJobSensor can take finish_within."
            )
    if values.get("gpus", 0) > 1 and not values["gpus"].is_integer():
        raise BadConfig(f"gpus={values['gpus']} is not valid. Give a whole number, or a fraction of one GPU.")
    if values.get("max_memory", float("inf")) < values.get("memory", 0):
        raise BadConfig("max_memory is below memory. Raise it, or leave it out.")
    if both := values.get("env", {}).keys() & values.get("secret_env", {}).keys():
        raise BadConfig(f"{min(both)} is in both env and secret_env. Keep one.")
    return values


def is_known(value: object) -> bool:
    """False for anything that only a run can fill in: a template, or another task's result."""
    if isinstance(value, str):
        return "{{" not in value and "{%" not in value
    if isinstance(value, Mapping):
        return all(map(is_known, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_known, value))
    return value is None or isinstance(value, int | float | timedelta | os.PathLike)


def _known_strings(value: object) -> list[str]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [text for item in items for text in _known_strings(item)]
    return [value] if isinstance(value, str) and is_known(value) else []


def check_early(raw: Mapping[str, Any]) -> None:
    """Refuse at parse time whatever is already known to be wrong."""
    for name, value in raw.items():
        check_shape(name, value)
    known = _read_structures({name: value for name, value in raw.items() if is_known(value)})
    values = _parse_each(known)
    parse_code_request(known)
    build_command(known.get("command"), known.get("args"), values.get("arg_style", "flags"))
    command = known.get("command", raw.get("command"))
    if isinstance(command, str) and "command" in known:
        command = build_command(command, None)  # without its comments
    inputs = known.get("inputs", raw.get("inputs")) or {}
    if isinstance(inputs, Mapping):
        check_inputs(_known_strings([command, raw.get("args")]), (str(name).strip() for name in inputs))


def parse_arguments(raw: Mapping[str, Any]) -> Arguments:
    """`raw` holds the arguments after templates are rendered; those not given are None."""
    raw = _read_structures(raw)
    values = _parse_each(raw)
    line = read_command(raw.get("command"), raw.get("args"), values.pop("arg_style", "flags"))
    values["command"] = line.words
    if both := line.variables.keys() & values.get("secret_env", {}).keys():
        raise BadConfig(f"{min(both)} is set both by the command and in secret_env. Keep one.")
    if line.variables:
        values["env"] = values.get("env", {}) | line.variables
    if "manifest" in values:
        if clash := [name for name in _REPLACED_BY_MANIFEST if not is_unset(raw.get(name)) and raw[name]]:
            raise BadConfig(f"manifest= describes the whole job, so {clash[0]}= cannot apply. Set it in the manifest.")
    elif not build_command(raw.get("command"), None) and not values.get("options"):
        raise BadConfig("There is nothing to run. Give command=, or a manifest.")
    check_inputs([*values["command"], *values.get("output_files", {}).values()], values.get("inputs", {}))
    if "max_memory" in values and "memory" not in values:
        raise BadConfig("max_memory needs memory=, the amount to start doubling from.")
    if values.get("nproc_per_node", 1) > 1 and values.get("framework") != "pytorch":
        raise BadConfig("nproc_per_node needs framework='pytorch'. For other programs, raise replicas=.")
    policy = Policy(**{item.name: values.pop(item.name) for item in dataclasses.fields(Policy) if item.name in values})
    targets = values.pop("target", None) or parse_targets("target", raw.get("target"))
    job_name, output_dir = values.pop("job_name", None), values.pop("output_dir", None)
    code = parse_code_request(raw)
    args = None if is_unset(raw.get("args")) else raw["args"]
    return Arguments(targets, policy, values, job_name, output_dir, code=code, notes=line.notes, args=args)
