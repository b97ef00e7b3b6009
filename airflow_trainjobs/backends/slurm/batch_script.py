"""A team's own batch script, given as `manifest`."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Collection
from typing import Any

from airflow_trainjobs.api import BadConfig

SHORT_OPTIONS = {
    **{"p": "partition", "A": "account", "q": "qos", "o": "output", "e": "error", "t": "time", "a": "array"},
    **{"N": "nodes", "n": "ntasks", "J": "job-name", "M": "clusters", "W": "wait", "C": "constraint"},
}
NOT_ONE_JOB = {
    "array": "Map the task with .expand() instead, so that each job is followed and restarted by itself.",
    "hetjob": "Ask for one kind of node.",
    "clusters": "Give each cluster a connection of its own.",
    "wait": "The task does the waiting.",
}


def read_script(manifest: Any) -> str:
    """As sbatch takes it, however it was saved or indented."""
    text = manifest.lstrip("\ufeff").replace("\r\n", "\n") if isinstance(manifest, str) else ""
    lines = text.lstrip().split("\n", 1)
    if not lines[0].startswith("#!") or len(lines) < 2:
        raise BadConfig(
            "On Slurm, manifest is a batch script: its text, starting with #!/bin/bash or the like, or the name of a "
            "file that ends in .sh, .sbatch, .slurm or .batch."
        )
    return f"{lines[0].rstrip()}\n{textwrap.dedent(lines[1]).rstrip()}\n"


def directives(script: str) -> list[str]:
    """The #SBATCH lines that count, which are those before the first command."""
    found = []
    for line in script.split("\n"):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if line.startswith("#SBATCH"):
            found.append(line)
    return found


def options_in(script: str) -> dict[str, str]:
    """By their long names. An option that takes no value has an empty one."""
    options, name = {}, None
    for line in directives(script):
        try:
            words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
        except ValueError as error:
            raise BadConfig(f"The script's line {line!r} cannot be read: {error}. Correct it.") from None
        for word in words:
            if word.startswith("--") or word == "hetjob":
                name, _, value = word.removeprefix("--").partition("=")
                name = in_full(name)
                options[name] = value
            elif word.startswith("-"):
                name = SHORT_OPTIONS.get(word[1:2], word)
                options[name] = word[2:]
            elif name and not options[name]:
                options[name] = word
    for name in options:
        if refused := option_among(name, NOT_ONE_JOB):
            raise BadConfig(f"The script's #SBATCH lines cannot use {refused}. {NOT_ONE_JOB[refused]}")
    return options


def in_full(name: str) -> str:
    """For the options whose values matter to us."""
    return option_among(name, ("partition", "account", "qos", "output", "error", "signal")) or name


def option_among(name: str, options: Collection[str]) -> str | None:
    """The one that sbatch would take `name` for, since it accepts the start of a long option."""
    if name in options:
        return name
    return next((option for option in options if name and option.startswith(name)), None)
