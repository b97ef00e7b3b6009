"""From a job's output to one version's folder, refusing what no server could load."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from . import batches, formats, package, protocol, signature, triton_config
from .errors import PredictionError, RepositoryError
from .formats import SAMPLES
from .layout import BESIDE, CARD, CONFIG, MAX_DEPTH, OURS, PYTHON_ENTRY, WARM_UP, WARM_UP_CONFIG, is_deeper

CARD_BYTES = 256 * 1024
CONFIG_BYTES = 1024 * 1024
SAMPLES_BYTES = 16 * 2**20
_PROGRAMS = "trainjobs-server.zip"  # as `triton_entry.py` has it
_LABEL_FILE = re.compile(r"""label_filename\s*:\s*["']([^"']+)""")


def stage(source: Path, folder: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Copy a model to the new `folder`, and return its `digest`, `weights`, `format` and tensor `inputs`.

    The request may have `requirements`, and `newest`: the `opset` and `IR version` that its `server` runs up to.
    """
    if not source.exists():
        raise RepositoryError(
            f"The model {source} does not exist on the target. Give a job's result, or a path that it reads."
        )
    (folder / BESIDE).mkdir(parents=True)
    kind = formats.ONNX if source.is_file() else _format_of(source)
    is_python = kind not in (None, formats.ONNX)
    if source.is_file():
        _copy_graph(source, folder)
    elif kind and is_python:
        _copy_python(source, folder, kind)
    else:
        _copy_tensor_model(source, folder, is_numbered=kind is None)
    if (folder / CARD).is_dir():
        raise RepositoryError(f"The model's {CARD} is a folder. Make it a JSON file, or leave it out.")
    if (source / CARD).is_file():
        shutil.copyfile(source / CARD, folder / CARD)
    _check_card(folder / CARD)
    inputs = protocol.JSON_TENSORS["input"] if is_python else _configure_onnx(source, folder, request.get("newest"))
    if request.get("requirements"):
        (folder / formats.MORE_REQUIREMENTS).write_text("\n".join(request["requirements"]), "utf-8")
    _check_size(folder / BESIDE / CONFIG, CONFIG_BYTES)
    facts = {**_digests(folder), "format": kind.name if kind else "triton", "inputs": inputs}
    if is_python:  # after the digests, so that a later release knows the same model
        shutil.copyfile(Path(__file__).with_name("triton_entry.py"), folder / PYTHON_ENTRY)
        (folder / _PROGRAMS).write_bytes(package.archive())
    return facts


def _format_of(source: Path) -> formats.Format | None:
    """None for a Triton model folder."""
    # Before the weights, which can take minutes to copy.
    _check_card(source / CARD)
    _check_size(source / CONFIG, CONFIG_BYTES)
    kind, numbered = formats.find(source), _newest_numbered(source)
    if kind is formats.ONNX:
        return kind
    if numbered and (kind is None or (source / CONFIG).is_file() or (numbered / "model.onnx").exists()):
        return None
    if kind is None:
        held = ", ".join(sorted(path.name for path in source.iterdir())[:10]) or "nothing"
        raise RepositoryError(f"{source} holds no model (it has {held}). Have the job write one of: {formats.KNOWN}.")
    kind.check(source)
    return kind


def _newest_numbered(source: Path) -> Path | None:
    numbered = [path for path in source.iterdir() if path.is_dir() and re.fullmatch("[0-9]+", path.name)]
    return max(numbered, key=lambda path: int(path.name), default=None)


def _copy(file: Path, copy: Path) -> None:
    if file.is_file() and not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _copy_python(source: Path, folder: Path, kind: formats.Format) -> None:
    if (source / SAMPLES).is_file():
        samples = _read_json(source / SAMPLES, SAMPLES_BYTES)
        if not isinstance(samples, list) or len(samples) > protocol.MAX_INSTANCES:
            raise RepositoryError(
                f"The model's {SAMPLES} must be a list of up to {protocol.MAX_INSTANCES:,} instances."
            )
    for pattern in kind.files:
        for path in source.glob(pattern):
            name = path.relative_to(source)
            is_ours = name.parts[0] in (BESIDE, PYTHON_ENTRY, _PROGRAMS)  # when a published version is published again
            if not (is_ours or name.parts[0] in (".git", ".venv") or any(map(name.match, kind.left_out))):
                _copy(path, folder / name)
    if (source / "MLmodel").is_file() and kind.name not in ("mlflow", "custom"):
        _drop_mlflow(folder / formats.REQUIREMENTS)
    config = triton_config.for_tensors("python", protocol.JSON_TENSORS)
    # Left alone, Triton would load one copy of the model for each GPU.
    settings = [config, f'default_model_filename: "{PYTHON_ENTRY}"', "instance_group { count: 1 kind: KIND_MODEL }"]
    (folder / BESIDE / CONFIG).write_text("\n".join(settings), "utf-8")


def _drop_mlflow(requirements: Path) -> None:
    """MLflow lists itself, with its hundreds of megabytes, for a model that we load without it."""
    if requirements.is_file():
        requirements.write_bytes(re.sub(rb"(?m)^mlflow[=<>\[].*\n?", b"", requirements.read_bytes()))


def _copy_graph(graph: Path, folder: Path) -> None:
    """With the files that hold its weights."""
    _copy(graph, folder / "model.onnx")
    try:
        names = signature.weight_files(graph)
    except ValueError:
        return  # reading its inputs says what is wrong
    for name in sorted(names):
        if Path(name).is_absolute() or ".." in Path(name).parts or not (graph.parent / name).is_file():
            raise RepositoryError(
                f"The ONNX model {graph} keeps weights in {name!r:.200}, which is not a file in its folder. "
                "Save them beside it, and give that folder as the model."
            )
        _copy(graph.parent / name, folder / name)


def _copy_tensor_model(source: Path, folder: Path, *, is_numbered: bool) -> None:
    if is_numbered:
        shutil.copytree(str(_newest_numbered(source)), folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        folder.chmod(0o755)
        for path in source.iterdir():
            if path.name != CARD:
                _copy(path, folder / BESIDE / path.name)
    else:
        # A job's folder may hold much else, such as checkpoints.
        _copy_graph(signature.graph_file(source), folder)
        for pattern in ("model.onnx*", "*.data", "*.onnx_data"):  # these have always been part of a version's digest
            for path in source.glob(pattern):
                _copy(path, folder / path.name)
    if (source / CONFIG).is_file():
        text = (source / CONFIG).read_text("utf-8-sig", "replace").partition(OURS)[0]
        (folder / BESIDE / CONFIG).write_text(triton_config.without(text, ("name", "version_policy")), "utf-8")
        label_files = set(_LABEL_FILE.findall(text))
        for path in source.iterdir():
            if path.name in label_files:
                _copy(path, folder / BESIDE / path.name)


def _configure_onnx(source: Path, folder: Path, newest: dict[str, Any] | None) -> list[dict[str, Any]] | None:
    """Returns its inputs, if they can be read. A configuration that came with the model stands."""
    config, graph = folder / BESIDE / CONFIG, signature.graph_file(folder)
    has_own_config = config.exists()
    if not graph.is_file():
        config.touch()  # Triton works out the configuration of TensorRT and TensorFlow models
        return None
    try:
        tensors, versions = signature.read(graph), signature.versions(graph)
    except ValueError as error:
        if has_own_config:
            return None
        if isinstance(error, signature.NotATensor):
            raise RepositoryError(f"The ONNX model in {source} cannot be served: {error}.") from None
        raise RepositoryError(f"The model in {source} is not a usable ONNX file ({error}). Export it again.") from None
    for name, version in versions.items():
        if newest and version > newest[name]:
            raise RepositoryError(
                f"The model in {source} has {name} {version}, and {newest['server']} runs up to {newest[name]}. "
                f"Export it with that {name}, or give a newer image=."
            )
    if not has_own_config:
        config.write_text(triton_config.for_tensors("onnxruntime", tensors), "utf-8")
    _add_onnx_samples(source / SAMPLES, folder, tensors["input"], warms_up=not has_own_config)
    return tensors["input"]


def _add_onnx_samples(file: Path, folder: Path, inputs: list[dict[str, Any]], *, warms_up: bool) -> None:
    """Beside an ONNX model, a file of this name may be for something else."""
    try:
        samples = _read_json(file, SAMPLES_BYTES) if file.is_file() else []
    except RepositoryError:
        return
    if not batches.are_instances(samples, inputs):
        return
    try:
        settings, tensors = triton_config.warm_up(samples, inputs)
    except PredictionError as error:
        raise RepositoryError(f"The model's {SAMPLES} does not fit it. {error}") from None
    _copy(file, folder / SAMPLES)
    if warms_up:
        (folder / BESIDE / WARM_UP).mkdir()
        (folder / BESIDE / WARM_UP_CONFIG).write_text(settings, "utf-8")
        for name, data in tensors.items():
            (folder / BESIDE / WARM_UP / name).write_bytes(data)


def _digests(folder: Path) -> dict[str, str]:
    """`weights` leaves out what cannot change the model's answers."""
    whole, weights = hashlib.sha256(), hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        name = path.relative_to(folder)
        only_describes = str(name) in (CARD, SAMPLES) or name.parts[0] == BESIDE
        digests = [whole] if only_describes else [whole, weights]
        for digest in digests:
            digest.update(f"{name}\0{path.stat().st_size}\0".encode())
        with path.open("rb") as file:
            for block in iter(lambda: file.read(2**20), b""):
                for digest in digests:
                    digest.update(block)
            os.fsync(file.fileno())
    return {"digest": whole.hexdigest(), "weights": weights.hexdigest()}


def _check_size(path: Path, limit: int, fix: str = "Shorten it.") -> None:
    if path.is_file() and path.stat().st_size > limit:
        raise RepositoryError(f"The model's {path.name} is over {limit // 1024} KiB. {fix}")


def _read_json(path: Path, limit: int) -> Any:
    _check_size(path, limit, "Give it fewer or smaller samples.")
    too_deep = RepositoryError(f"The model's {path.name} is nested more than {MAX_DEPTH} deep. Flatten it.")
    try:
        value = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RepositoryError(f"The model's {path.name} is not JSON ({error}). Correct it, or leave it out.") from None
    if is_deeper(value, MAX_DEPTH):
        raise too_deep
    return value


def _check_card(path: Path) -> None:
    if not path.is_file():
        return
    card = _read_json(path, CARD_BYTES)
    if not isinstance(card, dict) or card.get("version") != 1:
        raise RepositoryError(f'The model\'s {CARD} must be a JSON object with "version": 1.')
