"""Patterns in .gitignore's syntax, and the files that hold them. Paths are relative; a folder's ends with a slash."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from airflow_trainjobs.core.errors import BadConfig

T = TypeVar("T")
_END = "\0"  # in no file's name; after both a pattern and a path, it ties the one's end to the other's


class IgnoreRule:
    """One line. It judges a path itself and never the folders above it, which a walk has judged on its way down.

    pathspec alone judges both at once, and so cannot take `!data/small.csv` back out of `data/**`, as git does.
    """

    def __init__(self, line: str) -> None:
        """Raises `ValueError` for a line that is no pattern."""
        from pathspec import GitIgnoreSpec  # slow to import, and many a project has no patterns

        self.line = line
        self.leaves_out = not line.startswith("!")
        pattern = line.removeprefix("!")
        if not pattern.endswith("\\ "):
            pattern = pattern.rstrip(" ")
        self._only_folders = pattern.endswith("/")
        pattern = pattern.removesuffix("/")
        if not pattern.strip("/") or pattern.replace("\\\\", "").endswith("\\"):
            raise ValueError(f"{line!r} is not complete")
        pattern = f"/{pattern.removeprefix('/')}" if "/" in pattern else f"**/{pattern}"
        if pattern.endswith("/**"):
            pattern += "/*"
        self._spec = GitIgnoreSpec.from_lines([pattern + _END])

    def matches(self, path: str) -> bool:
        if self._only_folders and not path.endswith("/"):
            return False
        return self._spec.match_file(path.removesuffix("/") + _END)


def deciding_rule(rules: Sequence[IgnoreRule], path: str) -> IgnoreRule | None:
    return next((rule for rule in reversed(rules) if rule.matches(path)), None)


class IgnoreFiles(Generic[T]):
    """The files of the given names in `root` and below it. Each folder's are read once, and handed to `parse`."""

    def __init__(self, root: Path, names: Sequence[str], parse: Callable[[Iterable[str]], T]) -> None:
        self._in_folder = cache(lambda folder: parse(line for name in names for line in _lines(root / folder / name)))

    def above(self, path: str) -> Iterator[tuple[T, str]]:
        """For each folder that holds `path`, nearest first: its patterns, and the path from there."""
        starts = [0, *(index + 1 for index, character in enumerate(path[:-1]) if character == "/")]
        for start in reversed(starts):
            yield self._in_folder(path[:start]), path[start:]


def git_ignores(root: Path, folder: Path) -> Callable[[str], bool]:
    """Whether the .gitignore files from `root` down name a path in `folder`."""
    files = IgnoreFiles(root, [".gitignore"], _valid_rules)
    prefix = "".join(f"{part}/" for part in folder.relative_to(root).parts)

    def is_ignored(path: str) -> bool:
        for rules, rest in files.above(prefix + path):
            if rule := deciding_rule(rules, rest):
                return rule.leaves_out
        return False

    return is_ignored


def _valid_rules(lines: Iterable[str]) -> list[IgnoreRule]:
    rules = []
    for line in lines:
        if not line.startswith("#"):
            with contextlib.suppress(ValueError):  # git passes over such lines too
                rules.append(IgnoreRule(line))
    return rules


def _lines(file: Path) -> list[str]:
    if not file.is_file():
        return []
    try:
        data = file.read_bytes()
    except OSError as error:
        raise BadConfig(f"{file} cannot be read: {error.strerror}. Let Airflow's user read it.") from None
    return data.decode(json.detect_encoding(data), errors="replace").splitlines()
