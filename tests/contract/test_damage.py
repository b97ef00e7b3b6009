"""A job whose marks cannot be read, or whose results are gone, is said to be so and harms no other job."""

import asyncio
import base64
import json
from types import SimpleNamespace

import pytest

from airflow_trainjobs import TrainJobHook
from airflow_trainjobs.cli import main
from airflow_trainjobs.core.errors import TrainJobError
from airflow_trainjobs.core.names import unique_name
from airflow_trainjobs.core.spec import Owner
from airflow_trainjobs.core.status import State
from airflow_trainjobs.engine.backend import Payload
from airflow_trainjobs.engine.reaper import reap
from airflow_trainjobs.targets import load_backend, open_backend
from airflow_trainjobs.testing.driver import ended, eventually, make_spec, wait_for


def change_marks(backend, request, change):
    """`change` gets the stored JSON and the owner in it, and gives the text to store instead."""
    if backend.name == "kubernetes":
        marks, key = request[0]["metadata"]["annotations"], "airflow-trainjobs/owner"
        marks[key] = change(stored := json.loads(marks[key]), stored)
    elif backend.name == "ray":
        marks, key = request["metadata"], "trainjobs.job"
        marks[key] = change(stored := json.loads(marks[key]), stored["owner"])
    elif backend.name == "slurm":
        request["labels"] = change(stored := json.loads(request["labels"]), stored["owner"])
    elif backend.name == "sagemaker":
        tags = [tag for tag in request["Tags"] if "owner" in tag["Key"]]
        stored = json.loads(base64.b64decode("".join(tag["Value"] for tag in tags)))
        (tag,) = tags
        tag["Value"] = base64.b64encode(change(stored, stored).encode()).decode()


async def start(lab, backend, owner, change):
    spec = make_spec(lab, backend.target, "marks", command=["true"], code_digest=None, code_size=0, owner=owner)
    plan = backend.render(spec)
    change_marks(backend, plan.request, change)
    job = await backend.submit(plan, Payload())
    if backend.name == "local":
        await ended(backend, job)
        path = lab.workspace / "jobs" / job.name / "job.json"
        path.write_text(change(stored := json.loads(path.read_text()), stored["owner"]))
    return job


def with_a_new_field(stored, owner):
    stored["new"] = owner["new"] = 1
    return json.dumps(stored)


async def test_an_unreadable_job_is_reported_and_the_rest_are_followed_listed_and_reaped(lab, capsys):
    owner = Owner(unique_name("a"), "d", "t", "r", keep_for=0)
    changes = {"damaged": lambda *_: "{", "mistyped": lambda *_: json.dumps({"version": 1, "owner": 7, "instance": 7})}
    async with open_backend(lab.target) as backend:
        if backend.name != "sagemaker":  # there a newer version has other tags, and so is not found
            changes["newer"] = lambda *_: json.dumps({"version": 2})
        bad = {name: await start(lab, backend, owner, change) for name, change in changes.items()}
        good = await start(lab, backend, owner, with_a_new_field)
        await wait_for(backend, [good], lambda status: status.has_stopped)

        assert (await backend.observe([*bad.values(), good]))[good].state is State.SUCCEEDED
        assert [found.job for found in await backend.list_jobs() if found.owner == owner] == [good]

    listed = {row["job"]: row for row in await asyncio.to_thread(TrainJobHook(lab.target).list_jobs)}
    assert listed[good.name]["state"] == "succeeded"
    assert {listed[job.name]["state"] for job in bad.values()} == {"unreadable"}
    assert await asyncio.to_thread(main, ["list", lab.target]) == 0
    printed = capsys.readouterr()
    assert good.name in printed.out
    assert f"{bad['damaged'].name}: This" in printed.err

    await asyncio.sleep(1)  # some backends' clocks count whole seconds
    tasks = SimpleNamespace(instance_id=lambda: owner.instance, state=lambda _: "success")
    rows = {row.job: row for row in await reap([lab.target], tasks, load_backend, dry_run=False)}
    assert (rows[good.name].action, rows[good.name].ok) == ("remove", True)
    for name, job in bad.items():
        assert (rows[job.name].action, rows[job.name].ok) == ("leave", name == "newer")
        assert ("Upgrade" if name == "newer" else "damaged") in rows[job.name].reason

    async with open_backend(lab.target) as backend:
        await wait_for(backend, [good], lambda status: status.state is State.MISSING)
        with pytest.raises(TrainJobError) as raised:
            await backend.collect(good)
        assert raised.value.cause == "lost"
        for job in bad.values():  # other tests reap this lab
            await eventually(lambda job=job: lab.jobs(job.name) == {job.name: False}, "it has ended")
            await backend.cancel(job, remove=True)
