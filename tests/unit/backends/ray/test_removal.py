"""Ray's monitor writes a failed record for a job that is deleted just after its end."""

import time

import pytest

from airflow_trainjobs.backends.ray import backend as ray_backend
from airflow_trainjobs.core.spec import JobRef
from tests.unit.backends.ray.support import backend_for

JOB = JobRef("ray", "short", token="short")
WRITTEN_BACK = {"status": "FAILED", "entrypoint": "Entrypoint not found.", "error_type": "JOB_SUPERVISOR_ACTOR_DIED"}


@pytest.mark.parametrize(
    ("successor", "state", "is_kept"),
    [(WRITTEN_BACK, "missing", False), ({"status": "SUCCEEDED", "entrypoint": "true"}, "succeeded", True)],
)
async def test_a_removed_job_stays_gone_and_a_namesake_is_left_alone(monkeypatch, successor, state, is_kept):
    records = {JOB.name: {"status": "SUCCEEDED", "end_time": time.time() * 1000}}

    async def call_job(method, name):
        return records.pop(name) if method == "DELETE" else records.get(name)

    backend = backend_for(host="127.0.0.1")
    monkeypatch.setattr(backend.client, "call_job", call_job)
    monkeypatch.setattr(ray_backend, "_MONITOR_SECONDS", 0)

    await backend.cancel(JOB, remove=True)
    assert not records
    records[JOB.name] = successor

    assert (await backend.observe([JOB]))[JOB].state == state
    await backend.close()
    assert bool(records) is is_kept
