"""What a program writes in its working folder: copied into the output if `keep_files` asks, and else named."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from .console import log, mask, secret_pieces

NAMED = 8
_NOT_WORTH_NAMING = ("__pycache__", "trainjob.py")


def list_files(folder: Path) -> dict[str, int]:
    """Each file's time of change, by its path from `folder`. Hidden folders hold only caches."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NOT_WORTH_NAMING]
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            with contextlib.suppress(OSError):
                found[path.relative_to(folder).as_posix()] = path.stat().st_mtime_ns
    return {name: changed for name, changed in found.items() if name not in _NOT_WORTH_NAMING}


def keep_files(patterns: list[str], before: dict[str, int] | None) -> bool:
    """`before` lists the working folder as the program found it, unless that folder is not the job's own."""
    folder = Path.cwd()
    written = [] if before is None else [name for name, at in list_files(folder).items() if before.get(name) != at]
    matches = {pattern: _matches(folder, pattern) for pattern in patterns}
    kept = {name for names in matches.values() for name in names}
    left = sorted(set(written) - kept)
    unmatched = [pattern for pattern, names in matches.items() if not names]
    if unmatched:
        kept.update(left)  # a mistyped pattern must not cost the model that it was meant for
    try:
        for name in kept:
            _copy(folder / name, Path(os.environ["TRAINJOB_OUTPUT_DIR"], name))
    except (OSError, KeyError) as error:
        log(f"keep_files could not be copied into the output folder: {error!r}")
        return False
    if unmatched:
        found = f"The program wrote {_name(left)}, now in the output. " if left else ""
        log(
            f"keep_files has {unmatched[0]!r}, which matches no file in the working folder. {found}Correct the pattern."
        )
    elif left:
        log(
            f"the program left {_name(left)} in its working folder, which is not kept. "
            "To have files in the output, name them in keep_files=, or write them to ${output_dir}."
        )
    return not unmatched


def _matches(folder: Path, pattern: str) -> list[str]:
    try:
        found = list(folder.glob(pattern))
    except ValueError:  # such as **.pt
        return []
    paths = [path for match in found for path in (match.rglob("*") if match.is_dir() else [match])]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(shutil.SameFileError):
        shutil.copyfile(source, destination)


def _name(files: list[str]) -> str:
    more = f" and {len(files) - NAMED} more" if len(files) > NAMED else ""
    return mask(", ".join(files[:NAMED]), secret_pieces()) + more
