"""Checking a job's requirements against its code, before it is submitted."""

from __future__ import annotations

import posixpath
import re
import shlex

from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.redaction import without_credentials
from airflow_trainjobs.core.requirements import check_line
from airflow_trainjobs.engine.code_files import CodeFiles
from airflow_trainjobs.runtime.bootstrap.requirement_files import (
    INCLUDES,
    LOCKED,
    decode,
    is_url,
    location,
    logical_lines,
    parse_option,
)

_PROJECT_FILE = re.compile(r"((?:.*/)?(?:pyproject\.toml|uv\.lock))(?:\[([\w\s,.-]*)\])?")
# A long name with no password is most often a token.
_SECRET_IN_URL = re.compile(r"://([^/\s:@]*:[^/\s]+|[^/\s:@]{20,})@")
_OTHER_TOOLS = re.compile(r"(.*/)?(poetry\.lock|pdm\.lock|Pipfile(\.lock)?|setup\.(py|cfg)|(environment|conda)\.ya?ml)")


def resolve_requirements(lines: list[str], archive: bytes | None) -> list[str]:
    """What the spec holds, and so what the bootstrap installs: lines for pip, whose paths start at the code's root.

    A requirements file stays in the code, so that neither its length nor an index's password gets into the spec.
    """
    if not lines:
        return lines
    files = CodeFiles(archive)
    resolved = []
    for line in lines:
        project = None if line.startswith("-") else _PROJECT_FILE.fullmatch(line)
        if project:
            extras = re.findall(r"[\w.-]+", project[2] or "")
            resolved += _project_lines(files, posixpath.normpath(project[1]), extras, is_alone=len(lines) == 1)
        elif _OTHER_TOOLS.fullmatch(line):
            raise BadConfig(
                f"requirements cannot read {line}. Name a requirements file, pyproject.toml or uv.lock, "
                "or give '.' to have pip install the project itself."
            )
        elif _names_a_file(line, files):
            if not is_url(line):
                files.read(line)
            resolved.append(f"-r {shlex.quote(line)}")
        else:
            resolved.append(line)
    # With nothing to install, the job neither waits for pip nor needs it.
    return resolved if _check_files(resolved, files, ()) else []


def _project_lines(files: CodeFiles, path: str, extras: list[str], *, is_alone: bool) -> list[str]:
    # Here, since `packaging` is slow to import, and `trainjobs run` would wait for it before every job.
    from airflow_trainjobs.engine.pyproject import pyproject_lines
    from airflow_trainjobs.engine.uv_lock import lock_lines

    is_lock = path.endswith("uv.lock")
    lines = (lock_lines if is_lock else pyproject_lines)(files, path, extras)
    for line in lines:
        if (secret := _SECRET_IN_URL.search(line)) and "${" not in secret[0]:
            raise BadConfig(
                f"{path} has a password or a token in {without_credentials(line)!r}, which would be stored with the "
                "job. Write ${INDEX_TOKEN} in its place, and give that variable in secret_env=."
            )
    # With other lines, pip must still find what those depend on.
    return [*lines, f"{LOCKED} {shlex.quote(path)}"] if lines and is_lock and is_alone else lines


def _names_a_file(line: str, files: CodeFiles) -> bool:
    if line.startswith("-"):
        return False
    if line.endswith((".in", ".lock", ".pip")):  # which a package's name may end in too
        return posixpath.normpath(line) in files.names or "requirements" in line
    return line.endswith(".txt")


def _check_files(lines: list[str], files: CodeFiles, above: tuple[str, ...]) -> bool:
    """Whether the lines, with the files that they include, ask for anything.

    `above` are the files that led to these lines. As in pip, only an included file is relative to the last of them.
    """
    asks = False
    where = above[-1] if above else "requirements"
    for line in lines:
        if above:
            check_line(where, line)
        option, value = parse_option(line)
        if option in INCLUDES and _is_in_code(value):
            path = posixpath.normpath(posixpath.join(posixpath.dirname(where), value))
            if path in above:
                raise BadConfig(f"{where} includes {path}, which leads back to it. Remove one of those lines.")
            is_filled = _check_files(logical_lines(decode(files.read(path, where))), files, (*above, path))
            asks |= is_filled and option == "--requirement"
            continue
        asks |= option in ("", "--editable", "--requirement")
        if not files.names or ";" in line:
            continue
        source = location(line)
        if _is_in_code(source) and not files.has(source):
            raise BadConfig(
                f"{where} names {source!r}, which is not in the job's code. Give a path from the code folder, "
                "and check that exclude= and gitignore= do not leave it out."
            )
    return asks


def _is_in_code(path: str) -> bool:
    """Anything else can be looked for only in the job."""
    return bool(path) and not path.startswith(("/", "file:")) and ":" not in path and "${" not in path
