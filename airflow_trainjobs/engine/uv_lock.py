"""What a uv.lock pins for running its project, as lines for pip.

The lock lists packages for every platform, extra and group. Which of them a job needs follows from the markers along
each path of dependencies, and only the job's pip can evaluate those.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from collections import defaultdict, deque
from typing import Any
from urllib.parse import parse_qs, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.engine.code_files import CodeFiles, with_marker
from airflow_trainjobs.engine.pyproject import check_extras, well_formed

Package = dict[str, Any]
Clause = frozenset[str]  # comparisons that must all hold. A package is needed if any of its clauses holds.

_PYPI = "https://pypi.org/simple"
_CHOICE = re.compile(r"extra ([=!])= '(.*)'")  # how uv marks a dependency that belongs to one of two conflicting extras


def lock_lines(files: CodeFiles, path: str, extras: list[str]) -> list[str]:
    """Neither dependency groups nor the project itself are in it."""
    lock = files.read_toml(path)
    with well_formed(path, "Write it again with `uv lock`."):
        if lock["version"] != 1:
            raise BadConfig(f"{path} has version {lock['version']}, and we read 1. Name a file from `uv export`.")
        packages = lock.get("package", [])
        roots = [package for package in packages if _is_root(package)]
        members = lock.get("manifest", {}).get("members", [])
        starts = roots or [package for package in packages if package["name"] in members]
        if not starts:
            raise BadConfig(f"{path} does not hold the project itself. Write it again with `uv lock`.")
        known = {name: None for package in starts for name in package.get("optional-dependencies", {})}
        check_extras(path, extras, known)
        for root in roots:
            _check_current(files, path, root)
        options, lines = [], []
        for index, clauses in sorted(_needed(packages, starts, list(map(canonicalize_name, extras))).items()):
            package = packages[index]
            if clauses and package not in roots and "virtual" not in package["source"]:
                options += _index_options(path, package)
                lines.append(_line(files, path, package, _marker(clauses)))
        return [*dict.fromkeys(options), *lines]


def _is_root(package: Package) -> bool:
    source = package["source"]
    return source.get("editable") == "." or source.get("virtual") == "."


def _check_current(files: CodeFiles, path: str, root: Package) -> None:
    beside = posixpath.join(posixpath.dirname(path), "pyproject.toml")
    if beside not in files.names or "metadata" not in root:
        return
    locked = {entry["name"] for entry in root["metadata"].get("requires-dist", [])}
    for text in files.read_toml(beside).get("project", {}).get("dependencies", []):
        if (name := canonicalize_name(Requirement(text).name)) not in locked:
            raise BadConfig(f"{path} is out of date: it lacks {name}, which {beside} lists. Run `uv lock`.")


def _needed(packages: list[Package], starts: list[Package], extras: list[str]) -> dict[int, set[Clause]]:
    """By each package's place in the list."""
    chosen = {f"extra-{len(start['name'])}-{start['name']}-{extra}" for start in starts for extra in extras}
    places = defaultdict(list)
    for index, package in enumerate(packages):
        places[package["name"]].append(index)
    reached: dict[tuple[int, str], set[Clause]] = defaultdict(set)
    waiting = deque((packages.index(start), extra, Clause()) for start in starts for extra in ("", *extras))
    while waiting:
        index, extra, clause = waiting.popleft()
        if any(earlier <= clause for earlier in reached[index, extra]):
            continue
        reached[index, extra] = {earlier for earlier in reached[index, extra] if not clause < earlier} | {clause}
        package = packages[index]
        edges = package.get("optional-dependencies", {}).get(extra, []) if extra else package.get("dependencies", [])
        for edge in edges:
            fitting = [place for place in places[edge["name"]] if _is_meant(edge, packages[place])]
            if not fitting:
                raise LookupError(edge["name"])
            for added in _clauses(edge.get("marker", ""), chosen):
                waiting.extend((fitting[0], name, clause | added) for name in ("", *edge.get("extra", [])))
    return {index: clauses for (index, extra), clauses in reached.items() if not extra}


def _is_meant(edge: dict[str, Any], package: Package) -> bool:
    return all(edge[key] == package.get(key) for key in ("version", "source") if key in edge)


def _clauses(marker: str, chosen: set[str]) -> list[Clause]:
    """uv writes every marker as `(a and b) or (c and d)`, with no deeper nesting."""
    clauses = []
    for alternative in marker.split(" or "):
        terms = set(alternative.strip("()").split(" and ")) - {""}
        choices = [found for found in map(_CHOICE.fullmatch, terms) if found]
        if all((found[2] in chosen) == (found[1] == "=") for found in choices):
            clauses.append(frozenset(terms - {found[0] for found in choices}))
    return clauses


def _marker(clauses: set[Clause]) -> str:
    return " or ".join(sorted(" and ".join(sorted(clause)) for clause in clauses))


def _index_options(path: str, package: Package) -> list[str]:
    """PyPI is left to pip's own settings, which may name a mirror."""
    registry = package["source"].get("registry", _PYPI)
    if registry.rstrip("/") == _PYPI:
        return []
    if "://" in registry:
        return [f"--extra-index-url {shlex.quote(registry)}"]
    return [f"--find-links {shlex.quote(posixpath.join(posixpath.dirname(path), registry))}"]


def _line(files: CodeFiles, path: str, package: Package, marker: str) -> str:
    name, source = package["name"], package["source"]
    if "registry" in source:
        return with_marker(f"{name}=={package['version']}", marker)
    if "git" in source:
        parts = urlsplit(source["git"])
        url = f"git+{parts.scheme}://{parts.netloc}{parts.path}@{parts.fragment}"
        digest, folder = "", parse_qs(parts.query).get("subdirectory", [""])[0]
    elif "url" in source:
        url, folder = source["url"], source.get("subdirectory")
        digest = (package.get("sdist") or package.get("wheels", [{}])[0]).get("hash", "")
    else:
        local = source.get("editable") or source.get("directory") or source["path"]
        return files.local_line(path, local, editable="editable" in source, marker=marker)
    fragment = "&".join(filter(None, [digest.replace(":", "="), folder and f"subdirectory={folder}"]))
    return with_marker(f"{name} @ {url}" + (f"#{fragment}" if fragment else ""), marker)
