"""Which of this machine's variables reach a job."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from airflow_trainjobs.core.redaction import without_named_secrets
from airflow_trainjobs.core.uris import has_scheme

MAX_NAMED = 3
# An allow list, since a secret can hide under any name.
_BASICS = (
    *("HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "TMPDIR", "XDG_*", "PYTHONPATH", "VIRTUAL_ENV"),
    *("LD_LIBRARY_PATH", "SSL_CERT_*", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_EC2_METADATA_DISABLED"),
    *("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)
_LIBRARIES = (
    *("PIP_*", "UV_*"),
    *("CUDA_*", "CUDNN_*", "CUBLAS_*", "NVIDIA_*", "NVTE_*", "HIP_*", "HSA_*", "ROCM_*", "ROCR_*", "MIOPEN_*"),
    *("OMP_*", "KMP_*", "GOMP_*", "MKL_*", "OPENBLAS_*", "NUMEXPR_*", "NUMBA_*", "ONEDNN_*"),
    *("NCCL_*", "RCCL_*", "NVSHMEM_*", "GLOO_*", "UCX_*", "UCC_*", "FI_*"),
    *("OMPI_*", "OPAL_*", "PMIX_*", "PRTE_MCA_*", "HWLOC_*", "MPICH_*", "I_MPI_*", "MPI4PY_*"),
    *("TORCH_*", "PYTORCH_*", "TORCHINDUCTOR_*", "TORCHDYNAMO_*", "TRITON_*", "DEEPSPEED_*", "DS_ACCELERATOR"),
    *("TF_*", "XLA_*", "JAX_*", "KERAS_*", "HF_*", "TRANSFORMERS_*", "TOKENIZERS_*", "MLFLOW_*", "WANDB_*"),
)
# These say which group, run or environment the worker itself belongs to, and a job must not join it.
_NOT_THE_JOBS = (
    *("*_RANK", "*_RANKS", "*_WORLD_*", "*_RUN_ID", "NCCL_COMM_ID", "TF_CONFIG"),
    *("JAX_COORDINATOR_*", "JAX_PROCESS_*", "JAX_NUM_PROCESSES"),
    *("PMIX_NAMESPACE", "PMIX_ID", "PMIX_HOSTNAME", "PMIX_SERVER_*", "PMIX_SYSTEM_TMPDIR", "PMIX_DSTORE_*"),
    *("OMPI_UNIVERSE_SIZE", "OMPI_*APP_CTX*", "OMPI_COMMAND", "OMPI_ARGV", "OMPI_FILE_LOCATION"),
    *("OMPI_MCA_ess", "OMPI_MCA_ess_base_*", "OMPI_MCA_initial_wdir", "OMPI_MCA_num_procs", "OMPI_MCA_orte_ess_*"),
    *("OMPI_MCA_orte_*_uri", "OMPI_MCA_orte_*_session_dir", "OMPI_MCA_orte_launch", "OMPI_MCA_orte_app_num"),
    *("OMPI_MCA_orte_num_nodes", "OMPI_MCA_orte_precondition_transports"),
    *("MLFLOW_RUN_*", "MLFLOW_ACTIVE_MODEL_ID", "WANDB_RUN_*", "WANDB_NAME", "WANDB_RESUME*", "WANDB_SWEEP_*"),
    *("WANDB_SERVICE", "UV_PROJECT", "UV_PROJECT_ENVIRONMENT", "UV_WORKING_DIR*", "UV_INTERNAL_*"),
    *("TF_VAR_*", "TF_CLI_*"),  # Terraform's, which are often secrets
)
# No job misses these, so a failure does not name them.
_UNREMARKABLE = (
    *("PATH", "PWD", "OLDPWD", "SHELL", "SHLVL", "TERM*", "COLORTERM", "LS_COLORS", "LESS*", "PS[0-9]", "MAIL"),
    *("HOSTNAME", "EDITOR", "PAGER", "DISPLAY", "SSH_*", "DBUS_*", "TMUX*", "DEBIAN_FRONTEND", "PYTHONUNBUFFERED"),
    *("_*", "AIRFLOW*", "KUBERNETES_*", "*_SERVICE_HOST", "*_SERVICE_PORT*", "*_PORT_[0-9]*"),
)
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|AUTHORIZATION|(API|ACCESS|PRIVATE|LICENSE)KEY"
    r"|(^|_)(KEYS?|PASS|PWD|PAT|AUTH|JWT|BEARER|HEADERS?|USERNAME|CONNECTION_STRING)(_|$)",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"PRIVATE KEY-----|[?&](sig|signature|key|auth|x-amz-signature)=", re.IGNORECASE)
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off")


def scrubbed_environment() -> dict[str, str]:
    """What a program needs from our environment, with none of Airflow's secrets. Its `python` is ours."""
    kept = {name: value for name, value in os.environ.items() if _is_kept(name, value)}
    return {**kept, "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])}


def withheld_names(given: Collection[str] = ()) -> list[str]:
    """The likeliest to matter come first. Called where the job is submitted. `given` are the job's own variables."""
    names = [name for name, value in os.environ.items() if not _is_kept(name, value) and name not in given]
    names = [name for name in names if re.fullmatch(r"\w{1,80}", name) and not _is_any(name, _UNREMARKABLE)]

    def rank(name: str) -> tuple[bool, bool, str]:
        return not _is_setting(name), not _SECRET_NAME.search(name), name

    return sorted(names, key=rank)


def withheld_note(names: Sequence[str], last_output: str, listed_in: Path) -> str:
    """One line for the message of a program error. Those that the program complains of are the ones to name."""
    if not names:
        return ""
    words = set(re.findall(r"\w+", last_output))
    if mentioned := [name for name in names if name in words]:
        listed = ", ".join(mentioned[:MAX_NAMED])
        return f"Its output names {listed}, which this machine withheld. Give what it needs in env= or secret_env=."
    rest = f' and {len(names) - MAX_NAMED} more (see "withheld" in {listed_in})' if len(names) > MAX_NAMED else ""
    listed = ", ".join(names[:MAX_NAMED]) + rest
    return f"Its program ended with an error. If it needs a withheld variable, use env= or secret_env=: {listed}."


def _is_kept(name: str, value: str) -> bool:
    return _is_setting(name) and not _is_secret(name, value)


def _is_setting(name: str) -> bool:
    return _is_any(name, _BASICS + _LIBRARIES) and not _is_any(name, _NOT_THE_JOBS)


def _is_secret(name: str, value: str) -> bool:
    if value.lower() in _SWITCHES:
        return False  # such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1
    if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value):
        return True
    has_password = "@" in value and (has_scheme(value) or name.lower().endswith("_proxy"))
    return has_password or without_named_secrets(value) != value


def _is_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
