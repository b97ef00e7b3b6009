"""What Airflow's provider manager reads."""

from __future__ import annotations

from typing import Any

from airflow_trainjobs.core.forms import MLFLOW_FORM
from airflow_trainjobs.core.keys import ASSET_SCHEME
from airflow_trainjobs.core.registry import declarations


def _option(description: str, example: str) -> dict[str, Any]:
    return {"description": description, "version_added": "0.1.0", "type": "string", "example": example, "default": ""}


def _modules(*names: str) -> list[dict[str, Any]]:
    return [{"integration-name": "Training jobs", "python-modules": [f"airflow_trainjobs.{name}" for name in names]}]


def _backend_forms() -> list[dict[str, Any]]:
    forms: list[dict[str, Any]] = []
    for connection_type, declaration in declarations().items():
        if declaration.connection_form:
            forms.append({"connection-type": connection_type, **declaration.connection_form})
    return forms


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-trainjobs",
        "name": "Training jobs",
        "description": "Run training jobs on clusters, in the cloud or on the local machine.",
        "connection-types": [*_backend_forms(), MLFLOW_FORM],
        "operators": _modules(
            *("operators.job", "operators.kubeflow", "operators.ray", "operators.sagemaker"),
            *("operators.serving", "operators.approval", "operators.best", "operators.search", "operators.reap"),
        ),
        "sensors": _modules("sensors"),
        "hooks": _modules("hooks.jobs", "hooks.local", "hooks.mlflow", "hooks.models", "hooks.ray"),
        "triggers": _modules("triggers"),
        "asset-uris": [{"schemes": [ASSET_SCHEME], "handler": None}],
        "extra-links": ["airflow_trainjobs.links.JobLink", "airflow_trainjobs.links.MlflowLink"],
        "task-decorators": [{"name": "train_job", "class-name": "airflow_trainjobs.decorators.train_job"}],
        "config": {
            "trainjobs": {
                "description": "Settings of airflow-trainjobs.",
                "options": {
                    "instance_id": _option(
                        "Marks this Airflow's jobs on a shared backend. If empty, one is made and kept in the "
                        "Variable trainjobs_instance_id. Two Airflows must never share one.",
                        "ml-prod",
                    ),
                    "hold_back": _option(
                        "The least time, in seconds, from a task's deferring to its resuming. It must outlast one turn "
                        "of the scheduler's loop, or the scheduler may fail a healthy task. "
                        "If empty, it is 4 seconds, rising to 20 when Airflow is busy.",
                        "30",
                    ),
                    "records": _option(
                        "A folder or object-store URI that every Airflow component can reach, for our own records. "
                        "If empty, trainjobs/records under AIRFLOW_HOME.",
                        "s3://aws_default@my-bucket/trainjobs",
                    ),
                },
            }
        },
    }
