"""The kinds of job, and where each keeps its roles, pods, deadline and TTL."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_trainjobs.backends.kubernetes.client import Json, resource_path
from airflow_trainjobs.core.errors import BadConfig, suggest

KUBEFLOW_LABEL = "training.kubeflow.org/job-name"
JOBSET_LABEL = "jobset.sigs.k8s.io/jobset-name"
RAY_CLUSTER_LABEL = "ray.io/cluster"
JOB_LABEL = "batch.kubernetes.io/job-name"
ENTRY = "kubernetes_entry.py"  # also how a job is known for one that leaves a result, so the name must stay


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    api_version: str
    project: str  # what installs it
    pod_label: str  # holds the job's name
    max_name: int = 63
    policy: tuple[str, ...] | None = None  # the path to its TTL and deadline, where it has both
    roles_key: str | None = None
    roles: tuple[str, ...] = ()  # whichever comes first in a job is its lead
    container: str | None = None  # the name that its controller insists on

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"

    @property
    def group(self) -> str:
        return self.api_version.partition("/")[0]

    @property
    def heeds_new_deadline(self) -> bool:
        """The MPI Operator copies the deadline to its launcher's Job once, at the start."""
        return self.policy is not None and self.api_version != "kubeflow.org/v2beta1"

    def path(self, namespace: str, name: str | None = None) -> str:
        return resource_path(self.api_version, self.plural, namespace, name)

    def role_specs(self, job: Json) -> dict[str, Any]:
        """Each role's part of the job, by its name in lower case, the lead first."""
        spec = job.get("spec") or {}
        if self.roles_key:
            given = {role.lower(): value for role, value in (spec.get(self.roles_key) or {}).items()}
            return {role.lower(): given[role.lower()] for role in self.roles if role.lower() in given} | given
        if self is TRAIN_JOB:
            return {"node": spec.get("trainer") or {}}
        if self is RAY_JOB:
            roles = {"head": dig(spec, "rayClusterSpec", "headGroupSpec")}
            for index, group in enumerate(dig(spec, "rayClusterSpec", "workerGroupSpecs") or []):
                roles[f"worker-{dig(group, 'groupName') or index}"] = group
            roles["submitter"] = spec.get("submitterPodTemplate") and {"template": spec["submitterPodTemplate"]}
            return {role: value for role, value in roles.items() if value}
        return {"worker": spec}

    def templates(self, job: Json) -> dict[str, Json]:
        """The pod templates inside `job`, by role. A TrainJob's are in its runtime, unless we are still building it."""
        if self is TRAIN_JOB:
            draft = dig(job, "spec", "template")
            return {"node": draft} if draft else {}
        return {role: dig(value, "template") for role, value in self.role_specs(job).items()}


def dig(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def nest(path: tuple[str, ...], value: Any) -> Any:
    return {path[0]: nest(path[1:], value)} if path else value


def _kubeflow(name: str, roles_key: str, roles: str, container: str | None, version: str = "v1") -> Kind:
    project = "the Kubeflow Training Operator" if version == "v1" else "the Kubeflow MPI Operator"
    return Kind(
        name,
        f"kubeflow.org/{version}",
        project,
        KUBEFLOW_LABEL,
        policy=("spec", "runPolicy"),
        roles_key=roles_key,
        roles=tuple(roles.split()),
        container=container,
    )


JOB = Kind("Job", "batch/v1", "Kubernetes", JOB_LABEL, policy=("spec",), roles=("Worker",))
TF_JOB = _kubeflow("TFJob", "tfReplicaSpecs", "Chief Master Worker PS Evaluator", "tensorflow")
PYTORCH_JOB = _kubeflow("PyTorchJob", "pytorchReplicaSpecs", "Master Worker", "pytorch")
MPI_JOB = _kubeflow("MPIJob", "mpiReplicaSpecs", "Launcher Worker", None)
MPI_OPERATOR_JOB = _kubeflow("MPIJob", "mpiReplicaSpecs", "Launcher Worker", None, "v2beta1")
TRAIN_JOB = Kind("TrainJob", "trainer.kubeflow.org/v1alpha1", "Kubeflow Trainer", JOBSET_LABEL)
# Its `ttlSecondsAfterFinished` is for its cluster, not for the job.
RAY_JOB = Kind("RayJob", "ray.io/v1", "KubeRay", JOB_LABEL, max_name=47)

# Job is last, since a RayJob makes one of its own name.
KINDS = (
    PYTORCH_JOB,
    TF_JOB,
    MPI_JOB,
    MPI_OPERATOR_JOB,
    _kubeflow("XGBoostJob", "xgbReplicaSpecs", "Master Worker", "xgboost"),
    _kubeflow("JAXJob", "jaxReplicaSpecs", "Worker", "jax"),
    TRAIN_JOB,
    RAY_JOB,
    JOB,
)


def kinds_named(name: str | None) -> list[Kind]:
    """Every version of that kind, or all kinds for None."""
    found = [kind for kind in KINDS if name is None or kind.name.lower() == name.strip().lower()]
    if not found:
        raise BadConfig(f"kind={name!r} is not a kind of job. {suggest(str(name), {kind.name for kind in KINDS})}")
    return found


def kind_of(job: Json) -> Kind:
    versions = {kind.api_version: kind for kind in kinds_named(job["kind"])}
    if (kind := versions.get(str(job.get("apiVersion")))) is None:
        raise BadConfig(
            f"{job['kind']} with apiVersion {job.get('apiVersion')!r} is retired or unknown. "
            f"Rewrite the manifest for {' or '.join(versions)}."
        )
    return kind


def runs_our_entry(kind: Kind, job: Json) -> bool:
    """Whether this TrainJob or RayJob runs its program under the bootstrap, and so owes a result."""
    if kind is RAY_JOB:
        return f"{ENTRY} " in str(dig(job, "spec", "entrypoint"))
    command = dig(job, "spec", "trainer", "command") if kind is TRAIN_JOB else None
    return leaves_result(command or [])


def leaves_result(command: list[Any]) -> bool:
    """Whether a container's command is our entry, or our shell wrapper with files to read."""
    return any(str(word).endswith(ENTRY) or "\nread_file " in str(word) for word in command)


def main_container(pod: Json) -> Json:
    """The container of a pod or template that runs the program."""
    containers = pod["spec"]["containers"]
    if len(containers) > 1:
        named = {container.get("name"): container for container in containers}
        chosen = dig(pod, "metadata", "annotations", "kubectl.kubernetes.io/default-container")
        for name in (chosen, "ray-job-submitter", "node", "main", *(kind.container for kind in KINDS)):
            if name and name in named:
                return named[name]
    return containers[0]
