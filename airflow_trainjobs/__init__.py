"""Run training jobs from Airflow on Kubernetes, Ray, SageMaker, the local machine or another backend."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_trainjobs.core.errors import TrainJobError as TrainJobError
    from airflow_trainjobs.hooks.jobs import TrainJobHook as TrainJobHook
    from airflow_trainjobs.hooks.models import ModelHook as ModelHook
    from airflow_trainjobs.operators.approval import ApproveModelOperator as ApproveModelOperator
    from airflow_trainjobs.operators.best import PickBestOperator as PickBestOperator
    from airflow_trainjobs.operators.job import TrainJobOperator as TrainJobOperator
    from airflow_trainjobs.operators.kubeflow import PyTorchJobOperator as PyTorchJobOperator
    from airflow_trainjobs.operators.kubeflow import TFJobOperator as TFJobOperator
    from airflow_trainjobs.operators.ray import RayJobOperator as RayJobOperator
    from airflow_trainjobs.operators.reap import ReapJobsOperator as ReapJobsOperator
    from airflow_trainjobs.operators.sagemaker import SageMakerJobOperator as SageMakerJobOperator
    from airflow_trainjobs.operators.search import search as search
    from airflow_trainjobs.operators.serving import ServeModelOperator as ServeModelOperator
    from airflow_trainjobs.operators.serving import WebAppOperator as WebAppOperator
    from airflow_trainjobs.sensors import TrainJobSensor as TrainJobSensor

# Loaded on first use, so that `trainjobs --help` and code inside jobs never wait for Airflow.
_HOMES = {
    "ApproveModelOperator": "operators.approval",
    "ModelHook": "hooks.models",
    "PickBestOperator": "operators.best",
    "PyTorchJobOperator": "operators.kubeflow",
    "TFJobOperator": "operators.kubeflow",
    "RayJobOperator": "operators.ray",
    "SageMakerJobOperator": "operators.sagemaker",
    "ServeModelOperator": "operators.serving",
    "ReapJobsOperator": "operators.reap",
    "TrainJobError": "core.errors",
    "TrainJobHook": "hooks.jobs",
    "TrainJobOperator": "operators.job",
    "TrainJobSensor": "sensors",
    "WebAppOperator": "operators.serving",
    "search": "operators.search",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
