"""Which code a task asks to ship."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.git_url import GitUrl, is_git_url, parse_git_url
from airflow_trainjobs.core.values import is_list, is_unset, parse_flag, parse_text

_RENDERED_LIST = re.compile(r"""\[\s*(\]|["'].*["'],?\s*\])""", re.DOTALL)


@dataclass(frozen=True)
class CodeRequest:
    sources: list[str | GitUrl] = field(default_factory=list)  # the working folder, then those to import
    exclude: list[str] = field(default_factory=list)
    gitignore: bool = False
    git_conn_id: str | None = None


def parse_code_request(raw: Mapping[str, Any]) -> CodeRequest:
    """At parse time, `raw` lacks the arguments that only a run can fill in."""
    return CodeRequest(
        _sources(raw.get("code")),
        _patterns(raw.get("exclude")),
        not is_unset(raw.get("gitignore")) and parse_flag("gitignore", raw["gitignore"]),
        parse_text(raw.get("git_conn_id")),
    )


def _sources(value: object) -> list[str | GitUrl]:
    sources: list[str | GitUrl] = []
    for item in _items(value):
        if is_unset(item) or isinstance(item, Mapping | set) or is_list(item) or "\0" in str(item):
            raise BadConfig("code must be a folder or a git URL, or a list of them with none left empty.")
        text = str(item).strip()
        sources.append(parse_git_url(text) if is_git_url(text) else text)
    return list(dict.fromkeys(sources))


def _patterns(value: object) -> list[str]:
    patterns = []
    for item in _items(value):
        if not isinstance(item, str | os.PathLike):
            raise BadConfig(f"exclude must be patterns such as ['data/', '*.ckpt'], not {type(item).__name__}.")
        lines = (line.strip() for line in str(item).lstrip("\ufeff").splitlines())
        # People write ./data for what git calls /data.
        patterns += [re.sub(r"^(!?)\./", r"\1/", line) for line in lines if line and not line.startswith("#")]
    return patterns


def _items(value: object) -> list[Any]:
    """One value, a list, or the text that a template makes of a list."""
    if is_unset(value):
        return []
    if isinstance(value, str) and _RENDERED_LIST.fullmatch(value.strip()):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.strip())
    return list(value) if is_list(value) else [value]
