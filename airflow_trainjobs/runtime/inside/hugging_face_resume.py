"""Keeping Hugging Face's Trainer from resuming a checkpoint that a kill left half written. Nothing is deleted."""

from __future__ import annotations

import functools
import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any

from .imports import harmless, log
from .stopping import is_in_checkpoint_folder

_NAME = re.compile(r"checkpoint-(\d+)")


def hook_search(module: Any) -> None:
    search = module.get_last_checkpoint

    @functools.wraps(search)
    def get_last_checkpoint(folder: Any) -> Any:
        return whole_checkpoint(search(folder), folder)

    module.get_last_checkpoint = get_last_checkpoint


def whole_checkpoint(wanted: Any, output_dir: Any) -> Any:
    """What to resume, given a value for `resume_from_checkpoint`: the same, an earlier checkpoint, or None."""
    with harmless("the check of a checkpoint"):
        if wanted is True:
            candidates = _newest_first(Path(output_dir))
        elif isinstance(wanted, (str, os.PathLike)) and _NAME.fullmatch(Path(wanted).name) and Path(wanted).is_dir():
            candidates = [path for path in _newest_first(Path(wanted).parent) if _step(path) <= _step(Path(wanted))]
        else:
            return wanted
        if not candidates or not is_in_checkpoint_folder(candidates[0]) or _is_whole(candidates[0]):
            return wanted
        earlier = next((str(path) for path in candidates[1:] if _is_whole(path)), None)
        log(f"{candidates[0]} is half written, so training goes on from {earlier or 'the start'}")
        return earlier
    return wanted


def _step(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _newest_first(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("checkpoint-*") if _NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=_step, reverse=True)


def _is_whole(folder: Path) -> bool:
    """Rank 0 writes the state last. Another rank may still have been writing a file of its own."""
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    if (folder / "checkpoint-is-incomplete.txt").exists():  # the mark of `enable_jit_checkpoint`
        return False
    if _lacks_files(folder):
        return False
    return not any(_is_cut_short(path) for path in folder.rglob("*") if path.is_file())


def _lacks_files(folder: Path) -> bool:
    """A platform that copies files one by one, as SageMaker does, may have brought the state and not the rest."""
    names = {path.name for path in folder.iterdir()}
    for index in folder.glob("*.index.json"):
        if not set(json.loads(index.read_bytes()).get("weight_map", {}).values()) <= names:
            return True
    if any(path.is_dir() for path in folder.iterdir()):
        return False  # DeepSpeed and FSDP have layouts of their own, and fail on a shard that is missing
    weights = [name for name in names if name.endswith((".safetensors", ".bin", ".pt", ".pth", ".ckpt"))]
    if all(name.startswith(("training_args", "optimizer", "scheduler", "scaler", "rng_state")) for name in weights):
        return True
    # The Trainer would silently start a new optimizer. With `save_only_model` there is none of the three.
    saved = {part for part in ("optimizer", "scheduler", "rng_state") if any(part in name for name in names)}
    return bool(saved) and not {"optimizer", "scheduler"} <= saved


def _is_cut_short(path: Path) -> bool:
    if path.suffix not in (".pt", ".pth", ".bin", ".safetensors"):
        return False
    with path.open("rb") as file:
        start = file.read(8)
        if path.suffix != ".safetensors":
            return not start or (start.startswith(b"PK") and not zipfile.is_zipfile(path))
        size, header_size = path.stat().st_size, int.from_bytes(start, "little")
        if not header_size or 8 + header_size > size:
            return True
        header = json.loads(file.read(header_size))
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    return bool(8 + header_size + max(ends, default=0) > size)
