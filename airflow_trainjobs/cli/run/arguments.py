"""From options as people type them to the operator's arguments, and from its messages back to options."""

from __future__ import annotations

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from airflow_trainjobs.core.arguments import Arguments, parse_arguments
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.git_url import is_git_url
from airflow_trainjobs.core.uris import has_scheme
from airflow_trainjobs.engine.target import Target
from airflow_trainjobs.runtime.bootstrap.requirement_files import decode

FROM_SHELL = "$"  # starts the key of a secret that is one of this shell's variables
CLUSTER_TIMEOUT = "24h"  # a cluster's job outlives this machine, and then nothing else would stop it
_SAME_NAME = (
    *("exclude", "gitignore", "git_conn_id", "image", "framework", "replicas", "nproc_per_node", "cpus", "memory"),
    *("gpus", "namespace", "kind", "keep_files", "logs", "start_timeout", "stall_timeout", "stop_grace"),
    *("max_restarts", "max_memory", "keep_for", "idle_timeout", "max_cost"),
)
_OPTIONS = {
    **{name: f"--{name.replace('_', '-')}" for name in (*_SAME_NAME, "code", "requirements", "env", "secret_env")},
    **{"inputs": "--input", "metrics": "--metric", "output_dir": "--output-dir", "output_files": "--output-file"},
    **{"execution_timeout": "--timeout", "patch": "--patch", "command": "the command"},
}
_PHRASES = {
    "relative to the DAG file": "relative to the current folder",
    'command=["bash", "-c", "YOUR LINE"]': "-- bash -c 'YOUR LINE'",
}
_QUOTED = "    "  # starts each of the job's own lines in a failure's message
_ARGUMENT = re.compile(rf"""(?<![^\s(])({"|".join(_OPTIONS)})=(True\b|(?=[\s.,;:)]|$))?""")


def read_arguments(options: argparse.Namespace, target: Target, code: list[str]) -> Arguments:
    command = _command(options.command)
    raw = {name: getattr(options, name) for name in _SAME_NAME}
    raw |= {
        "target": target.name,
        "command": command,
        "code": code or None,
        "requirements": _requirements(options.requirements or [], code),
        "env": _variables(options.env),
        "secret_env": _secrets(options.secret_env),
        "inputs": {name: place(path) for name, path in _pairs("--input NAME=PATH", options.input).items()},
        "output_dir": options.output_dir and place(options.output_dir),
        "output_files": _pairs("--output-file NAME=FILE", options.output_file),
        "metrics": _pairs("--metric NAME=REGEX", options.metric),
        "autolog": not options.no_autolog,
        "patch": _patch(options.patch),
        "job_name": options.job_name or _job_name(command),
        "execution_timeout": options.timeout or (None if target.declaration.is_local else CLUSTER_TIMEOUT),
    }
    return parse_arguments({name: None if value == {} else value for name, value in raw.items()})


def place(text: str) -> str:
    """A URI as it is, and a path from the current folder. No shell expands the ~ in `--input data=~/data`."""
    text = text.strip()
    if not text or has_scheme(text):
        return text
    return os.path.normpath(Path.cwd() / os.path.expanduser(text))  # noqa: PTH111 (pathlib raises for an unknown user)


def in_our_terms(message: str) -> str:
    """The engine's advice names the operator's arguments, as in "Lower gpus="."""

    def option(match: re.Match[str]) -> str:
        has_value = match[2] is None
        return _OPTIONS[match[1]] + (" " if has_value else "")

    lines = []
    for line in message.split("\n"):
        if not line.startswith(_QUOTED):
            for theirs, ours in _PHRASES.items():
                line = line.replace(theirs, ours)
            line = _ARGUMENT.sub(option, re.sub(r"\bexecution_timeout\b(?!=)", "--timeout", line))
        lines.append(line)
    return "\n".join(lines)


def _command(words: list[str]) -> list[str] | str:
    words = words[1:] if words[0] == "--" else words
    is_quoted_line = len(words) == 1 and not _is_file(words[0])
    return words[0] if is_quoted_line else words


def _job_name(command: list[str] | str) -> str:
    words = command.split() if isinstance(command, str) else command
    scripts = [Path(word).stem for word in words if re.fullmatch(r"[\w./-]+\.(py|sh)", word)]
    return f"run-{scripts[0]}" if scripts else "run"


def _pairs(usage: str, items: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or []:
        name, equals, value = item.partition("=")
        if not (name.strip() and equals):
            raise BadConfig(f"{item!r} has no name. Write {usage}.")
        if name.strip() in pairs:
            raise BadConfig(f"{usage.split()[0]} gives {name.strip()!r} twice. Keep one.")
        pairs[name.strip()] = value
    return pairs


def _variables(items: list[str] | None) -> dict[str, str]:
    filled = [item if "=" in item else f"{item}={_from_shell('--env', item)}" for item in items or []]
    return _pairs("--env NAME=VALUE", filled)


def _secrets(items: list[str] | None) -> dict[str, str]:
    filled = []
    for item in items or []:
        if "=" not in item:
            _from_shell("--secret-env", item)
            item = f"{item}={FROM_SHELL}{item}"
        filled.append(item)
    return _pairs("--secret-env NAME=KEY", filled)


def _from_shell(option: str, name: str) -> str:
    if name not in os.environ:
        raise BadConfig(f"{option} {name} copies a variable of this shell, which has none of that name. Export it.")
    return os.environ[name]


def _patch(text: str | None) -> Any:
    try:
        return json.loads(text) if text else None
    except ValueError as error:
        example = '{"ray": {"metadata": {"team": "vision"}}}'
        raise BadConfig(f"--patch is not JSON: {error}. Write it like '{example}'.") from None


def _requirements(items: list[str], code: list[str]) -> list[str] | None:
    if code and is_git_url(code[0]):
        return items or None
    working_folder = Path(place(code[0])) if code else None
    return [_requirement(item, working_folder) for item in items] or None


def _requirement(item: str, working_folder: Path | None) -> str:
    """The operator looks for a file in the working folder, while a shell completes its name from the current one."""
    path = Path(place(item))
    if not _is_file(path):
        return item
    if working_folder and path.is_relative_to(working_folder):
        return str(path.relative_to(working_folder))
    if path.suffix != ".txt":
        return item
    if working_folder and _is_file(working_folder / item) and not item.startswith(("/", "..")):
        return item
    try:
        return decode(path.read_bytes())  # it is not shipped, so its text travels instead
    except OSError as error:
        raise BadConfig(f"--requirements {item} cannot be read: {error.strerror}. Check its permissions.") from None


def _is_file(path: Path | str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib raises for text that is too long to be a name)
