"""Fitting a plan to the kinds that the cluster serves. It only reads, and the engine saves its choice before submit."""

from __future__ import annotations

import dataclasses

from airflow_trainjobs.backends.kubernetes import access
from airflow_trainjobs.backends.kubernetes.client import KubernetesClient
from airflow_trainjobs.backends.kubernetes.kinds import (
    JOB,
    MPI_JOB,
    MPI_OPERATOR_JOB,
    PYTORCH_JOB,
    TF_JOB,
    TRAIN_JOB,
    Kind,
    dig,
    kind_of,
)
from airflow_trainjobs.backends.kubernetes.render import render
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.patch import merge
from airflow_trainjobs.core.spec import JobRef, JobSpec
from airflow_trainjobs.engine.backend import Plan

_KUBEFLOW_FIELDS = {"runPolicy", "elasticPolicy", "nprocPerNode", "enableDynamicWorker"}


async def adapt(client: KubernetesClient, plan: Plan, requested: JobRef | None) -> Plan:
    kind = kind_of(plan.request[0])
    if requested and requested.namespace != plan.job.namespace:  # the connection has been edited since
        plan = render(dataclasses.replace(plan.spec, namespace=requested.namespace), client.target)
    if requested and kind is TRAIN_JOB:
        return _named(plan, requested.name)
    substitute = _substitute(plan.spec, kind)
    if substitute is None:
        return plan
    if requested:  # the cluster may have changed since, and the job that may exist has not
        is_needed = requested.extra.get("api_version") == substitute.api_version
    else:
        is_needed = await access.is_missing(client, kind) and await access.is_installed(client, substitute)
    if not is_needed:
        return plan
    if substitute is MPI_OPERATOR_JOB:
        options = merge(plan.spec.options, {"kubernetes": {"api_version": substitute.api_version}})
        return render(dataclasses.replace(plan.spec, options=options), client.target)
    if not requested:
        _check_patch(client, plan.spec, kind)
    as_job = render(dataclasses.replace(plan.spec, kind=JOB.name), client.target)
    note = (
        f"The cluster has no {kind.name}, so this runs as an Indexed Job, with the same group of processes. "
        "Give kind='Job', or make that the target's default, to skip this check."
    )
    return dataclasses.replace(as_job, notes=[note, *as_job.notes])


def _substitute(spec: JobSpec, kind: Kind) -> Kind | None:
    if spec.manifest is not None:
        return None
    if kind is MPI_JOB:
        return MPI_OPERATOR_JOB
    was_asked_for = (spec.kind or "").strip().lower() == kind.name.lower()
    return JOB if kind in (PYTORCH_JOB, TF_JOB) and not was_asked_for else None


def _check_patch(client: KubernetesClient, spec: JobSpec, kind: Kind) -> None:
    fields = set(dig(spec.patch, "kubernetes", "spec") or ())
    is_lost = spec.patch.get(kind.name) and JOB.name not in spec.patch
    containers = [dig(one, "name") for one in dig(spec.patch, "Pod", "spec", "containers") or ()]
    if is_lost or kind.container in containers or fields & {kind.roles_key, *_KUBEFLOW_FIELDS}:
        raise BadConfig(
            f"{access.not_installed(client, kind)} It did not become a Job by itself, since patch= is written for a "
            f"{kind.name}. Move those settings to the patch's keys 'Pod' and 'Job', and call the container 'main'."
        )


def _named(plan: Plan, name: str) -> Plan:
    """The first release gave a TrainJob a longer name, and may have sent its request just before an upgrade."""
    job, *companions = plan.request
    request = [job | {"metadata": job["metadata"] | {"name": name}}, *companions]
    return dataclasses.replace(plan, job=dataclasses.replace(plan.job, name=name), request=request)
