"""Which of a project's files ship, and what its author should hear about that."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from airflow_trainjobs.core.code_request import CodeRequest
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.engine import code
from airflow_trainjobs.engine.ignore import IgnoreRule, deciding_rule, git_ignores

NAMED_FILES = 5


def name_a_few(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMED_FILES} more" if len(names) > NAMED_FILES else ""
    return ", ".join(names[:NAMED_FILES]) + more


def with_folders(name: str) -> Iterator[str]:
    """`a/`, `a/b/` and then `a/b/c.py` itself."""
    yield from (name[: index + 1] for index, character in enumerate(name[:-1]) if character == "/")
    yield name


class Selection:
    """Chooses from each of a project's folders in turn."""

    def __init__(self, request: CodeRequest, command: Sequence[str]) -> None:
        self._honours_gitignore = request.gitignore
        self._command = " ".join(command)
        self._rules = [_rule(pattern) for pattern in request.exclude]
        self._matched: set[IgnoreRule] = set()
        self._environments: list[str] = []

    def files_in(self, folder: Path, root: Path, leave_out: Callable[[str], bool] | None = None) -> dict[str, Path]:
        """`root` is where the .gitignore files start. `exclude` outranks them, so that a ! in it brings a file back."""
        is_ignored = git_ignores(root, folder)

        def stays_behind(path: str) -> bool:
            self._matched.update(rule for rule in self._rules if rule.matches(path))
            if leave_out and leave_out(path):
                return True
            if rule := deciding_rule(self._rules, path):
                return rule.leaves_out
            if self._honours_gitignore and is_ignored(path):
                return True
            if path.endswith("/") and self._is_unused_environment(folder, path):
                self._environments.append(path)
                return True
            return False

        return code.find_files(folder, stays_behind)

    def excludes(self, path: str) -> bool:
        """Whether `exclude` names the path, or a folder above it."""
        rules = (deciding_rule(self._rules, part) for part in with_folders(path))
        return any(rule and rule.leaves_out for rule in rules)

    def brings_back(self, path: str) -> bool:
        """Whether a ! in `exclude` asks for the path."""
        rule = deciding_rule(self._rules, path)
        return rule is not None and not rule.leaves_out

    def warnings(self) -> Iterator[str]:
        if self._environments:
            yield (
                f"Virtual environments are not shipped, so the job lacks {name_a_few(sorted(self._environments))}. "
                "Give its packages as requirements=."
            )
        # No error, since a pattern such as .env rightly matches on one machine and not on the next.
        for rule in self._rules:
            if rule not in self._matched:
                yield (
                    f"The pattern {rule.line!r} in exclude= matches nothing. Correct it or remove it. Patterns are "
                    "written as in a .gitignore at the top of the code folder, such as ['data/', '*.pt']."
                )

    def _is_unused_environment(self, folder: Path, path: str) -> bool:
        if not ((folder / path / "pyvenv.cfg").is_file() or (folder / path / "conda-meta").is_dir()):
            return False
        return not re.search(rf"(?<![\w/.-])(\./)?{re.escape(path)}", self._command)  # as in `venv/bin/python train.py`


def _rule(pattern: str) -> IgnoreRule:
    try:
        return IgnoreRule(pattern)
    except ValueError:
        raise BadConfig(
            f"exclude holds {pattern!r}, which is no pattern. Write it as in a .gitignore, such as 'data/' or '*.pt'."
        ) from None
