"""Log lines: which replicas' to show, and how raw bytes become readable text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_trainjobs.core.errors import BadConfig

PAGE_BYTES = 256 * 1024  # about the most that one call to a backend returns
LINE_BYTES = 64 * 1024  # a longer line comes in pieces
SHOWN_CHARACTERS = 2000
LEAD = "lead"

_SELECTOR = re.compile(r"all|lead|[a-z][a-z0-9_-]*:(all|\d+)")
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[@-Z\\-_])")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class LogLine(NamedTuple):
    replica: str
    text: str  # as printed, without the newline


@dataclass(frozen=True)
class LogPage:
    lines: list[LogLine] = field(default_factory=list)
    cursor: dict[str, Any] = field(default_factory=dict)  # small JSON; it is stored, and used by other processes
    more: bool = False  # another call would return more at once
    skipped_bytes: int = 0  # what `tail` jumped over, if known


def parse_selector(value: object) -> str | None:
    word = "none" if value is None else re.sub(r"\s", "", str(value)).lower()
    if word == "none":
        return None
    if not word:  # a template that rendered as nothing
        return LEAD
    if not _SELECTOR.fullmatch(word):
        raise BadConfig(f"logs={value!r} is not a selector. Give 'all', 'worker:all', 'worker:0' or the like, or None.")
    return word


def select(selector: str | None, replicas: Sequence[str]) -> list[str]:
    """The chosen ones among `replicas`, whose first is the lead."""
    if selector is None:
        return []
    if selector == "all":
        return list(replicas)
    if selector == LEAD:
        return list(replicas[:1])
    role, index = selector.split(":")
    chosen = [name for name in replicas if name == selector or (index == "all" and name.startswith(f"{role}:"))]
    # Frameworks disagree on what the lead is called.
    return chosen or (list(replicas[:1]) if role in ("master", "chief") and index in ("all", "0") else [])


def split_lines(data: bytes, *, final: bool) -> tuple[list[str], int]:
    """The whole lines in `data`, and how many bytes they take. `final` says that no more will follow."""
    end = data.rfind(b"\n") + 1
    if final or len(data) - end >= LINE_BYTES:
        end = len(data)
    lines = data[:end].decode("utf-8", "replace").split("\n")
    return lines[:-1] if not lines[-1] else lines, end


def readable(text: str, limit: int | None = SHOWN_CHARACTERS) -> str:
    """What a terminal would be left showing: a progress bar's last frame, with no control codes, cut to length."""
    frames = [frame for frame in _ESCAPES.sub("", text).split("\r") if frame.strip()]
    shown = _CONTROLS.sub("", frames[-1]).rstrip() if frames else ""
    if limit and len(shown) > limit:
        return f"{shown[:limit]} [{len(shown) - limit} more characters]"
    return shown
