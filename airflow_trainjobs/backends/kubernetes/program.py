"""The pod that runs a job's `command`: how its code arrives, where its folders are, and how results leave."""

from __future__ import annotations

import json
import math
import posixpath
import re
import shlex

from airflow_trainjobs.backends.kubernetes import pods
from airflow_trainjobs.backends.kubernetes.client import Json
from airflow_trainjobs.backends.kubernetes.kinds import ENTRY as ENTRY
from airflow_trainjobs.backends.kubernetes.kinds import JOB, MPI_JOB, RAY_JOB, Kind
from airflow_trainjobs.core.command import placeholders
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.launchers import calls_launcher
from airflow_trainjobs.core.spec import JobSpec
from airflow_trainjobs.core.uris import has_scheme
from airflow_trainjobs.engine.bootstrap import build_bootstrap
from airflow_trainjobs.engine.code import runtime_file
from airflow_trainjobs.engine.target import Target

CONFIG_MAP_BYTES = 900 * 1024  # of a ConfigMap's 1 MiB
FILES = "/trainjob/files"
SCRATCH = "/trainjob/scratch"
PORT = 29500
UPLOAD_SECONDS = 120  # for the last checkpoint, once the program has ended

_WRAPPER = runtime_file("kubernetes_wrapper.sh").decode()
_INDEX = "TRAINJOB_REPLICA_INDEX"


def files_name(spec: JobSpec) -> str:
    return f"{spec.name}-files"


def secret_name(spec: JobSpec) -> str:
    return f"{spec.name}-env"


def needs_python(spec: JobSpec) -> bool:
    """Other jobs run in any image."""
    stored = (spec.output_uri, spec.checkpoint_uri, *spec.inputs.values())
    wanted = spec.code_digest or spec.requirements or spec.framework or spec.processes_per_replica > 1
    wanted = wanted or spec.keep_files or (spec.replicas > 1 and calls_launcher(spec))
    wanted = wanted or (spec.kind or "").strip().lower() in (MPI_JOB.name.lower(), RAY_JOB.name.lower())
    return bool(spec.command and (wanted or any(map(has_scheme, stored))))


def python_of(spec: JobSpec) -> str:
    return spec.command[0] if re.fullmatch(r"python[\d.]*", posixpath.basename(spec.command[0])) else "python3"


def large_code_uri(spec: JobSpec, workspace: str | None) -> str | None:
    """Where code goes that does not fit in a ConfigMap."""
    if spec.code_size <= CONFIG_MAP_BYTES:
        return None
    if not workspace:
        raise BadConfig(
            f"code= packs to {spec.code_size // 1024} KiB, and more than {CONFIG_MAP_BYTES // 1024} KiB travels "
            "through the workspace. Give the target a workspace, or move data out of the folder."
        )
    return f"{workspace}/code/{spec.code_digest}.zip"


def addresses(hosts: list[str]) -> list[str]:
    return [f"{host}:{PORT}" for host in (hosts if len(hosts) > 1 else ["localhost"])]


def replica_pod(
    spec: JobSpec,
    kind: Kind,
    target: Target,
    *,
    first_rank: int = 0,
    has_gpus: bool = True,
    settings: Json | None = None,
) -> Json:
    """For the role whose index 0 has `first_rank`. `settings` are the kind's own, for the entry."""
    settings = {**(settings or {}), **({} if has_gpus else {"gpus": 0})}
    pod = _pod_spec(spec, kind, first_rank, target.workspace, settings)
    if wanted := pods.resources(spec.cpus, spec.memory, spec.gpus if has_gpus else 0):
        pod["containers"][0]["resources"] = wanted
    if volume := pods.Volume.of(target):
        volume.mount_in(pod)
    return pod


def _pod_spec(spec: JobSpec, kind: Kind, first_rank: int, workspace: str | None, settings: Json) -> Json:
    container: Json = {"name": "main", "image": spec.image}
    # Kubeflow takes the policy from the role, and warns about each pod whose template has one too.
    pod: Json = ({"restartPolicy": "Never"} if kind is JOB else {}) | {"containers": [container]}
    folders = {"output_dir": spec.output_uri, "checkpoint_dir": spec.checkpoint_uri}
    uris = {name: uri for name, uri in folders.items() if uri} | {f"inputs.{k}": v for k, v in spec.inputs.items()}
    if unknown := placeholders([*spec.command, *spec.output_files.values()]) - set(uris):
        raise BadConfig(f"${{{min(unknown)}}} has no place here. Give the target a workspace, or the task that input.")
    if spec.keep_files and not spec.output_uri:
        raise BadConfig("keep_files= has no output folder to copy to. Give the target a workspace, or output_dir=.")
    paths = {name: f"{SCRATCH}/{name}/files" if has_scheme(uri) else uri for name, uri in uris.items()}
    config = build_bootstrap(spec, paths=paths).config
    # The words go in `args`, where a patch can reach them.
    words, output_files = config.pop("command"), config["output_files"]
    own_folders = {f"TRAINJOB_{name.upper()}": paths[name] for name in folders if name in paths}
    container["env"] = _variables(spec, kind, own_folders)

    if needs_python(spec):
        config |= _placement(spec, kind, first_rank, workspace) | settings
        config["remote"] = {name: [uri, paths[name]] for name, uri in uris.items() if has_scheme(uri)}
        command = [python_of(spec), f"{FILES}/{ENTRY}", json.dumps(_without_defaults(config))]
        pods.mount(pod, "trainjob-files", {"configMap": {"name": files_name(spec)}}, FILES)
        pods.mount(pod, "trainjob-scratch", {"emptyDir": {}}, SCRATCH)
    elif words and (output_files or own_folders or spec.stop_grace):
        command = ["sh", "-c", _shell_wrapper(output_files if first_rank == 0 else {}), "trainjob"]
    else:
        command, words = words, []
    if command:
        container["command"] = list(map(pods.literal, command))
    if words:
        container["args"] = list(map(pods.literal, words))
    if spec.stop_grace is not None:
        upload = UPLOAD_SECONDS if has_scheme(spec.checkpoint_uri) else 5
        pod["terminationGracePeriodSeconds"] = math.ceil(spec.stop_grace) + upload
    # The default of 64 MiB starves data loaders and NCCL. What is used counts towards the container's memory.
    pods.mount(pod, "shared-memory", {"emptyDir": {"medium": "Memory"}}, "/dev/shm")
    return pod


def _without_defaults(config: Json) -> Json:
    return {key: value for key, value in config.items() if value or key == "stop_grace"}


def _variables(spec: JobSpec, kind: Kind, own_folders: dict[str, str]) -> list[Json]:
    to_mask = {"TRAINJOB_SECRET_NAMES": ",".join(spec.secret_env)} if spec.secret_env else {}
    plain = {"PYTHONUNBUFFERED": "1"} | spec.env | own_folders | to_mask
    sources = {name: {"secretKeyRef": {"name": secret_name(spec), "key": name}} for name in spec.secret_env}
    if kind.roles_key:  # a Job's controller sets JOB_COMPLETION_INDEX
        sources[_INDEX] = {"fieldRef": {"fieldPath": "metadata.labels['training.kubeflow.org/replica-index']"}}
    return pods.variables(plain) + [{"name": name, "valueFrom": source} for name, source in sources.items()]


def _placement(spec: JobSpec, kind: Kind, first_rank: int, workspace: str | None) -> Json:
    config: Json = {
        "scratch": SCRATCH,
        "replicas": spec.replicas,
        "first_rank": first_rank,
        "code": spec.code_digest and (large_code_uri(spec, workspace) or f"{FILES}/code.zip"),
    }
    if spec.requirements and workspace and not has_scheme(workspace):
        config["cache"] = f"{workspace}/packages"
    if kind is JOB:
        config["hosts"] = addresses([f"{spec.name}-{index}.{spec.name}" for index in range(spec.replicas)])
    return config


def _shell_wrapper(output_files: dict[str, str]) -> str:
    reads = [f"read_file {shlex.quote(json.dumps(name))} {shlex.quote(path)}" for name, path in output_files.items()]
    script = "\n".join(line for line in _WRAPPER.splitlines() if line and not line.startswith("#"))
    return script.replace("READ_FILES", "\n".join(reads) or ":")
