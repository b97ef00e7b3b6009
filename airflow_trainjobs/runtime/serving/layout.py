"""The folders and configuration that Triton reads."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path

CARD = "card.json"  # labels, preprocessing and samples, for the page
CONFIG = "config.pbtxt"
PYTHON_ENTRY = "trainjobs_model.py"  # what Triton's Python backend loads
# Inside a version's folder: what belongs beside it while it serves, such as its configuration and label files.
BESIDE = "model-files"
WARM_UP = "warmup"  # among those, Triton's folder for the samples' tensors
WARM_UP_CONFIG = f"{WARM_UP}/settings"
MAX_DEPTH = 64  # of a card, a configuration or the samples
OURS = "# Added by airflow-trainjobs."


def make_model(staged: Path, model: Path, version: int) -> None:
    """Move what `stage` made into the new folder `model`, which then serves that one version."""
    shutil.copytree(staged / BESIDE, model)
    staged.rename(model / str(version))
    (model / CONFIG).write_text(config_text(model, [version]), "utf-8")


def config_text(model: Path, versions: list[int]) -> str:
    """The `config.pbtxt` that serves exactly these versions of the model's folder, with their cards as parameters."""
    lines = [_config_naming(model / str(versions[-1]), versions)]
    for version in versions:
        if (model / str(version) / CARD).exists():
            card = json.dumps(read_card(model / str(version)))
            lines.append(f'parameters {{ key: "card.{version}" value {{ string_value: {json.dumps(card)} }} }}')
    warm_up = model / str(versions[-1]) / BESIDE / WARM_UP_CONFIG
    if warm_up.exists():
        lines.append(warm_up.read_text("utf-8"))
    return "\n".join(lines) + "\n"


def config_of_nothing(model: Path, version: int) -> str:
    """That version's configuration, naming only a version that never exists."""
    return _config_naming(model / str(version), [0]) + "\n"


def _config_naming(version: Path, versions: list[int]) -> str:
    return f"{own_config(version)}\n{OURS}\nversion_policy {{ specific {{ versions: {versions} }} }}"


def served_versions(config: str) -> list[int]:
    match = re.search(r"^version_policy \{ specific \{ versions: (\[[\d, ]*\])", config.rpartition(OURS)[2], re.M)
    return json.loads(match[1]) if match else []


def own_config(version: Path) -> str:
    return (version / BESIDE / CONFIG).read_text("utf-8")


def read_card(version: Path) -> object:
    return json.loads((version / CARD).read_bytes())


def is_deeper(value: object, limit: int) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    items = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(is_deeper(item, limit - 1) for item in items)
