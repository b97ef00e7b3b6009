"""Deleting a job so that it stays stopped."""

from __future__ import annotations

from airflow_trainjobs.backends.kubernetes.client import ApiRefusal, KubernetesClient
from airflow_trainjobs.backends.kubernetes.kinds import TRAIN_JOB, Kind


async def delete_job(client: KubernetesClient, kind: Kind, path: str, uid: str, *, has_drained: bool = False) -> None:
    """The job stays visible until its pods have gone. `has_drained`: it is being deleted, and no pod is left."""
    if kind is not TRAIN_JOB:
        await client.delete(path, uid)
        return
    # Trainer makes a missing JobSet again, even for a TrainJob that is being deleted. A suspended one has no pods.
    # The deletion comes first, since Kueue would resume a TrainJob that is only suspended.
    if not has_drained:
        await client.delete(path, uid)
        try:
            await client.request("PATCH", path, {"metadata": {"uid": uid}, "spec": {"suspend": True}})
            return
        except ApiRefusal:  # it has gone already, or a webhook forbids the change
            pass
    await client.delete(path, uid, "Background")
