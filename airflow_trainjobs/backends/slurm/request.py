"""From a job's spec to sbatch's options and the files in its folder. Pure."""

from __future__ import annotations

import dataclasses
import math
import re
import shlex
from collections.abc import Mapping
from typing import Any

from airflow_trainjobs.api import BadConfig, JobSpec, Owner, Target, build_bootstrap
from airflow_trainjobs.backends.slurm import batch_script

GRACE_SECONDS = 30  # for a job with no stop_grace, and also Slurm's usual KillWait
WARNING_SLACK = 60  # Slurm's warning may come this much earlier than asked
_LONGEST_WARNING = 65535
_OPTION = re.compile(r"[a-z][a-z0-9-]*")
_OURS = {
    **batch_script.NOT_ONE_JOB,
    **dict.fromkeys(("job-name", "wrap", "parsable", "test-only"), "The job is found and started by it."),
    **dict.fromkeys(("requeue", "no-requeue"), "The task restarts a job itself, up to max_restarts=."),
}
_OURS_IN_A_COMMAND = {
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node"), "Set replicas= and nproc_per_node=."),
    **dict.fromkeys(("output", "error", "chdir"), "The job's folder is in the workspace."),
    "signal": "Set stop_grace=.",
}


@dataclasses.dataclass
class Labels:
    """`job.json`, by which a job's owner is known."""

    owner: Owner
    replicas: list[str]
    version: int = 1


def workspace_of(target: Target) -> str:
    workspace = (target.workspace or "").removeprefix("file://")
    if not workspace.startswith("/") or re.search(r"[\\\n]", workspace):
        raise BadConfig(
            f"Connection {target.name!r} needs a workspace: the whole path, with no ~, of a folder that the login node "
            'and all nodes share. Add {"trainjobs": {"workspace": "/scratch/me/trainjobs"}} to its extra.'
        )
    return workspace


def python_of(target: Target) -> str:
    return target.defaults.get("python", "python3")


def partition_of(target: Target) -> str | None:
    patch = _read_patch(target.defaults.get("patch", {}).get("slurm") or {}, {})
    return patch.get("partition") or target.defaults.get("partition")


def render(spec: JobSpec, target: Target) -> tuple[dict[str, Any], list[str]]:
    """The request, and notes for the log."""
    folder = f"{workspace_of(target)}/jobs/{spec.name}"
    script = None if spec.manifest is None else batch_script.read_script(spec.manifest)
    written = batch_script.options_in(script) if script else {}
    grace = GRACE_SECONDS if spec.stop_grace is None else spec.stop_grace
    options: dict[str, Any] = {name: target.defaults.get(name) for name in ("partition", "account", "qos")}
    options["output"] = f"{folder.replace('%', '%%')}/slurm.out"
    if spec.deadline:
        # The job stops itself at the deadline. Slurm's limit comes once it has had time to save.
        options["time"] = math.ceil((max(0, spec.deadline - spec.submitted_at) + grace + WARNING_SLACK) / 60)
    options = {name: value for name, value in options.items() if name not in written}
    launch: dict[str, Any] = {"is_script": bool(script), "grace": grace}
    launch |= {"start_by": spec.start_by, "deadline": spec.deadline}
    elsewhere = {"namespace": spec.namespace, "kind": spec.kind}
    notes = [f"{key}={value!r} has no effect on a Slurm target." for key, value in elsewhere.items() if value]
    patch = _read_patch(spec.patch.get("slurm") or {}, _OURS if script else _OURS | _OURS_IN_A_COMMAND)
    if script:
        if spec.output_files:
            raise BadConfig("output_files cannot be read after a batch script. Have it print a report line instead.")
        launch["keeps_output"] = bool({*written, *patch} & {"output", "error"})
        launch["asks_for_warning"] = "signal" in written or "signal" in patch
    else:
        options |= _resources(spec, notes)
        launch |= {"replicas": spec.replicas, "config": _config(spec, target, folder, grace)}
        launch |= _container(spec, target, notes)
    if patch.keys() & {"gpus", "gpus-per-node", "gpus-per-task"}:
        options.pop("gres", None)
    if patch.keys() & {"mem-per-cpu", "mem-per-gpu"}:
        options.pop("mem", None)
    options = {"job-name": spec.name, "no-requeue": True, **options, **patch}
    start = f"exec {shlex.join([python_of(target), f'{folder}/node.py', 'batch'])}"
    request = {
        "sbatch": {name: value for name, value in options.items() if value is not None and value is not False},
        "job.sh": "\n".join(["#!/bin/sh", *batch_script.directives(script or ""), start, ""]),
        "script": script,
        "launch": launch,
        "environment": dict(spec.env),
    }
    return request, notes


def _resources(spec: JobSpec, notes: list[str]) -> dict[str, Any]:
    if spec.gpus % 1:
        notes.append(f"Slurm gives whole GPUs, so each replica gets {math.ceil(spec.gpus)}, not {spec.gpus:g}.")
    return {
        "nodes": spec.replicas,
        "ntasks-per-node": 1,
        "cpus-per-task": math.ceil(spec.cpus) if spec.cpus else None,
        "mem": f"{math.ceil(spec.memory / 2**20)}M" if spec.memory else None,
        "gres": f"gpu:{math.ceil(spec.gpus)}" if spec.gpus else None,
    }


def _config(spec: JobSpec, target: Target, folder: str, grace: float) -> dict[str, Any]:
    config = {**build_bootstrap(spec).config, "stop_grace": grace, "own_folder": True}
    config["cache"] = f"{workspace_of(target)}/packages"
    return {**config, "code": f"{folder}/code.zip"} if spec.code_digest else config


def _container(spec: JobSpec, target: Target, notes: list[str]) -> dict[str, list[str]]:
    """More options for srun, and the words that start Python."""
    runtime = target.defaults.get("container", "").lower()
    if runtime not in ("", "pyxis", "apptainer"):
        raise BadConfig(f"The default `container` of connection {target.name!r} must be pyxis or apptainer.")
    if spec.image and not runtime:
        notes.append(f"image={spec.image!r} has no effect until the target's `container` is pyxis or apptainer.")
    if not (spec.image and runtime):
        return {"srun": [], "python": [python_of(target)]}
    parents = [uri.rpartition("/")[0] for uri in (spec.output_uri, spec.checkpoint_uri) if uri]
    workspace = workspace_of(target)
    paths = [uri.removeprefix("file://") for uri in (*parents, *spec.inputs.values())]
    mounts = sorted({workspace, *(path for path in paths if path[:1] == "/" and not path.startswith(f"{workspace}/"))})
    if odd := [path for path in mounts if re.search("[,:]", path)]:
        raise BadConfig(f"A container cannot mount {odd[0]}, which has a comma or a colon. Rename it.")
    binds, image = ",".join(f"{path}:{path}" for path in mounts), spec.image
    is_name = not (image.startswith("/") or "://" in image)
    if runtime == "apptainer":
        words = ["apptainer", "exec", *(["--nv"] if spec.gpus else []), f"--bind={binds}"]
        return {"srun": [], "python": [*words, f"docker://{image}" if is_name else image, "python3"]}
    if is_name and "#" not in image:  # Enroot parts a registry from the rest with a #
        image = re.sub(r"^([^/]*[.:][^/]*)/", r"\1#", image)
    return {"srun": [f"--container-image={image}", f"--container-mounts={binds}"], "python": ["python3"]}


def _read_patch(patch: Any, ours: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(patch, Mapping):
        raise BadConfig('patch["slurm"] must be a dict of sbatch\'s options, such as {"constraint": "a100"}.')
    options = {}
    for key, value in patch.items():
        name = str(key).strip().lstrip("-").replace("_", "-")
        name = batch_script.SHORT_OPTIONS.get(name, name)
        if not _OPTION.fullmatch(name) or len(name) == 1 or isinstance(value, Mapping):
            raise BadConfig(
                f'patch["slurm"] has {key!r}. Give the long name of an option of sbatch, and a plain value.'
            )
        if refused := batch_script.option_among(name, ours):
            raise BadConfig(f'patch["slurm"] cannot set {refused}. {ours[refused]}')
        options[batch_script.in_full(name)] = ",".join(map(str, value)) if isinstance(value, list) else value
    return options


def read_minutes(text: object) -> float | None:
    """A time in any of Slurm's forms. None for no limit."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", str(text).strip())
    if not found:
        return None
    days, first, second, third = (int(part or 0) for part in found.groups())
    minutes = days * 1440 + first * 60 + second + third / 60 if found[1] or found[4] else first + second / 60
    return minutes or None


def sbatch_words(request: Mapping[str, Any], longest: float | None) -> list[str]:
    """`longest` is the partition's limit in minutes. A job that asks for more would wait for ever."""
    options, launch = dict(request["sbatch"]), request["launch"]
    minutes = read_minutes(options.get("time"))
    if minutes and longest and minutes > longest:
        options["time"] = minutes = math.ceil(longest)
    if not launch["is_script"]:
        # Or else a long grace would stop the job as it starts.
        warning = min(launch["grace"], _LONGEST_WARNING, (minutes or longest or math.inf) * 60 / 4)
        options["signal"] = f"B:USR1@{max(1, math.ceil(warning))}"
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
