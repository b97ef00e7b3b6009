"""What to run, in terms that every backend understands, and the handle to a job that runs it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from airflow_trainjobs.core.codec import VERSION, Stored
from airflow_trainjobs.core.patch import apply_patches

DAY = 86400.0


@dataclass(frozen=True)
class Owner:
    """Whose job it is. Backends store this with the job and give it back whole, for the reaper."""

    instance: str
    dag_id: str
    task_id: str
    run_id: str
    map_index: int = -1
    detached: bool = False  # submitted with wait=False, so it is meant to outlive its task
    keep_for: float = DAY


@dataclass(frozen=True)
class JobSpec:
    """One job, with templates rendered and the target's defaults applied. Plain JSON, stored only encrypted."""

    name: str  # unique for ever, and valid on every backend
    owner: Owner
    command: list[str] = field(default_factory=list)  # placeholders are still in it: see `command.expand`
    code_digest: str | None = None  # SHA-256 of the zip that `submit` is handed
    code_size: int = 0
    requirements: list[str] = field(default_factory=list)
    image: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    secret_env: dict[str, str] = field(default_factory=dict)  # variable name -> Airflow Variable key
    framework: str | None = None
    replicas: int = 1
    nproc_per_node: int | None = None
    cpus: float | None = None
    memory: int | None = None  # bytes
    gpus: float = 0
    inputs: dict[str, str] = field(default_factory=dict)
    output_uri: str | None = None  # this job's own folder; None when the target has no workspace
    checkpoint_uri: str | None = None  # shared with the jobs that this one resumes
    output_files: dict[str, str] = field(default_factory=dict)  # relative to the working folder; may hold placeholders
    namespace: str | None = None
    kind: str | None = None
    manifest: Any = None  # a dict, a list of them, or YAML/JSON text
    patch: dict[str, Any] = field(default_factory=dict)
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # backend name -> a preset's own arguments
    keep_files: list[str] = field(default_factory=list)  # patterns, from the working folder, to copy into the output
    autolog: bool = True
    metrics: dict[str, str] = field(default_factory=dict)  # name -> a regular expression, read from the log
    stop_grace: float | None = None  # seconds to save in; None leaves it to the platform
    commit: str | None = None  # of the code
    submitted_at: float = 0  # times are seconds since the epoch; this one stands in for "now" in `render`
    start_by: float | None = None  # the program must not start after this
    deadline: float | None = None  # the job must not run after this
    stall_timeout: float | None = None  # the task enforces these two. The job prints its stacks as one draws near.
    idle_timeout: float | None = None

    @property
    def processes_per_replica(self) -> int:
        return self.nproc_per_node or (max(1, int(self.gpus)) if self.framework == "pytorch" else 1)

    @property
    def replica_names(self) -> list[str]:
        """In rank order, and as Kubeflow names them, so that one `logs=` selector suits every backend."""
        if self.framework == "pytorch":
            return ["master:0", *(f"worker:{index}" for index in range(self.replicas - 1))]
        return [f"worker:{index}" for index in range(self.replicas)]

    def patched(self, rendered: Any, *names: str) -> Any:
        """Apply the patches filed under a backend's or kind's names, in that order."""
        return apply_patches(rendered, self.patch, names)


@dataclass(frozen=True)
class JobRef(Stored):
    """The handle to one job. It is known, and stored, before the job is submitted."""

    title = "job handle"

    target: str
    name: str
    namespace: str | None = None
    kind: str | None = None
    # `JobSpec.name`. Where a manifest fixes the name, this tells our job from another of that name.
    # None means whichever job has the name, as for a sensor.
    token: str | None = None
    extra: dict[str, Any] = field(default_factory=dict, compare=False)  # the backend's own, such as a UID
    version: int = VERSION

    @property
    def location(self) -> str | None:
        """The cluster, or the account and region, that the job was sent to. Its connection may since have moved."""
        return self.extra.get("location")

    def at(self, location: str | None) -> JobRef:
        extra = {name: value for name, value in self.extra.items() if name != "location"}
        return dataclasses.replace(self, extra={**extra, "location": location} if location else extra)
