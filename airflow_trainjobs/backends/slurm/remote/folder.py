"""A job's folder in the workspace, which only its user can open. `docs/slurm.md` lists the files."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import uuid
from pathlib import Path
from typing import Any

TAIL_BYTES = 4000


class ClusterFolder:
    def __init__(self, workspace: str, name: str) -> None:
        self.name = name
        self.path = Path(workspace, "jobs", name)

    def create(self) -> None:
        _make_common(self.path.parent)
        self.path.mkdir(mode=0o700, exist_ok=True)

    def names(self) -> set[str]:
        """Listing a folder also makes NFS look again for files that it remembers as missing."""
        try:
            return {path.name for path in self.path.iterdir()}
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def write(self, name: str, data: bytes) -> None:
        partial = self.path / f".{uuid.uuid4().hex}"
        partial.touch(0o600)
        try:
            partial.write_bytes(data)
            partial.replace(self.path / name)
        except OSError:  # or else each try on a full disk would leave one, with any secrets in it
            partial.unlink()
            raise

    def write_json(self, name: str, value: object) -> None:
        self.write(name, json.dumps(value).encode())

    def read_text(self, name: str) -> str | None:
        try:
            return (self.path / name).read_text(encoding="utf-8", errors="replace")
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_json(self, name: str) -> Any:
        with contextlib.suppress(ValueError):  # a full disk leaves an empty one
            return json.loads(self.read_text(name) or "null")
        return None

    def tail(self, name: str) -> str:
        with (self.path / name).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return file.read().decode(errors="replace")

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)


def _make_common(folder: Path) -> None:
    """As open as the folder above it, so that a team can share a workspace."""
    if folder.is_dir():
        return
    _make_common(folder.parent)
    folder.mkdir(exist_ok=True)
    with contextlib.suppress(PermissionError):  # another user was quicker
        folder.chmod(stat.S_IMODE(folder.parent.stat().st_mode) | stat.S_IRWXU)
