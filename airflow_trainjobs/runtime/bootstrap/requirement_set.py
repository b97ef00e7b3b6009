"""What a job's requirements come to, with the files that they name: the text for pip, and what a cache must know."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import sys
from pathlib import Path

from .console import log
from .requirement_files import INCLUDES, LOCKED, as_path, decode, is_url, location, logical_lines, parse_option

CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt")
_PINNED = re.compile(r"[@/][0-9a-f]{40}\b|[#&]sha\d+=|\s--hash")  # to a commit, or to a file's hash
_INDEX_OPTIONS = ("--index-url", "--pypi-url", "--extra-index-url", "--no-index", "--trusted-host")
_PATH_VARIABLES = ("PIP_FIND_LINKS", "PIP_CONSTRAINT", "PIP_REQUIREMENT", "PIP_CONFIG_FILE")


class RequirementSet:
    """Relative paths start at the working folder."""

    def __init__(self, lines: list[str]) -> None:
        self.lines: list[str] = []  # for a file that may lie anywhere
        self.pip_options: list[str] = []
        self.contents: list[str] = []  # everything here that decides what pip installs
        self.projects: list[str] = []  # folders, whose code may differ in every job
        self.changeable: str | None = None  # something whose content cannot be known without fetching it
        self.direct: list[str] = []  # the lines that name an archive or a repository
        self.index_lines: list[str] = []  # the lines that say where other packages come from
        self._seen: set[Path] = set()
        lock = None
        for line in lines:
            option, value = parse_option(line)
            if option == LOCKED:
                lock = Path(value)
            elif option in INCLUDES and not is_url(value):
                self.lines.append(f"{option} {shlex.quote(str(Path(as_path(_expand(value))).absolute()))}")
            else:
                self.lines.append(line)
        self._read(lines, Path())
        if lock:
            self._follow_lock(lock)
        for name, value in sorted(os.environ.items()):
            if name.startswith("PIP_"):
                self.contents.append(f"{name}={value}")
            if name in _PATH_VARIABLES:
                for path in value.split():
                    self._note_files(Path(as_path(path)))

    def _read(self, lines: list[str], folder: Path, *, only_constrains: bool = False) -> None:
        for line in map(_expand, lines):
            self.contents.append(line)
            option, value = parse_option(line)
            value, source = as_path(value), location(line)
            if source and not (option or only_constrains or os.path.isdir(source)):  # noqa: PTH112 (a URL may be long)
                self.direct.append(line)
            if option in _INDEX_OPTIONS:
                self.index_lines.append(line)
            elif option in INCLUDES and is_url(value):
                self.changeable = value
            elif option in INCLUDES:
                self._include(folder / value, only_constrains=option == "--constraint")
            elif option == "--find-links":
                links = str((folder / value).absolute()) if (folder / value).exists() else value
                self.index_lines.append(f"{option} {shlex.quote(links)}")
                self._note_files(Path(links))
            elif is_url(source):
                if option or not _PINNED.search(line):
                    self.changeable = source
            elif source and Path(source).is_dir():
                self.projects.append(source)
                for pattern in _PROJECT_FILES:
                    for path in sorted(Path(source).glob(pattern)):
                        self._note_files(path)
            elif source:
                self._note_files(Path(source))

    def _include(self, path: Path, *, only_constrains: bool) -> None:
        if path.is_file() and path.resolve() not in self._seen:  # pip says what is wrong with the others
            self._seen.add(path.resolve())
            self._read(logical_lines(decode(path.read_bytes())), path.parent, only_constrains=only_constrains)

    def _note_files(self, path: Path) -> None:
        """A wheel that is built again keeps its name."""
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        for file in files:
            if not file.is_file():
                continue
            if Path.cwd() in file.absolute().parents:  # unpacked for this job, so its time says nothing
                stamp = hashlib.sha256(file.read_bytes()).hexdigest()
            else:
                stamp = f"{file.stat().st_size} {file.stat().st_mtime_ns}"
            self.contents.append(f"{file.name} {stamp}")

    def _follow_lock(self, lock: Path) -> None:
        """The hashes are read here, since they are too long for a job's request. Python 3.8 cannot parse TOML."""
        text = decode(lock.read_bytes())
        oldest = re.search(r'^requires-python = "[>=~]=\s*3\.(\d+)', text, re.MULTILINE)
        if oldest and sys.version_info < (3, int(oldest[1])):
            log(
                f"{lock} is for Python 3.{oldest[1]} or later, and the job has 3.{sys.version_info[1]}, so pip adds "
                "whatever that lacks. For exactly what is locked, use a newer image or lower requires-python."
            )
            return
        self.pip_options.append("--no-deps")  # the lock is complete, and may override what packages ask for
        hashes: dict[str, list[str]] = {}
        for package in text.split("[[package]]")[1:]:
            found = re.search(r'^name = "(.+)"\s+version = "(.+)"', package, re.MULTILINE)
            if found:
                hashes.setdefault(f"{found[1]}=={found[2]}", []).extend(re.findall(r'hash = "(\w+:\w+)"', package))
        hashed = []
        for line in self.lines:
            own = hashes.get(line.partition(" ;")[0], [])
            if not own and parse_option(line)[0] in ("", "--editable"):
                return  # pip checks the hashes of every package, or of none
            hashed.append(" --hash=".join([line, *own]))
        self.lines = hashed
        self.contents += hashed


def _expand(line: str) -> str:
    """As pip does."""
    return re.sub(r"\$\{([A-Z0-9_]+)\}", lambda match: os.environ.get(match[1]) or match[0], line)
