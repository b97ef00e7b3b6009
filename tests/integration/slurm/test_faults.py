"""Lost replies, a controller that forgets, pre-emption, limits and nodes that fail."""

import asyncio
import subprocess

import pytest

from airflow_trainjobs.api import JobRef, State, Unavailable
from airflow_trainjobs.testing.driver import ended, eventually, read_log, submit, wait_for

SAVES_AND_EXITS_ZERO = """
import time, trainjob
trainjob.should_stop()
print("training")
while not trainjob.should_stop():
    time.sleep(0.1)
print("saved")
"""
LOSES_ITS_REPLY = '{}/sbatch "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'


async def training(cluster, backend, **fields):
    job = await submit(backend, cluster.spec(backend, SAVES_AND_EXITS_ZERO, **fields))
    await read_log(backend, job, ["worker:0"], until="training")
    return job


async def test_a_lost_reply_finds_the_first_job_even_once_slurm_has_given_its_id_to_another(cluster):
    lab = cluster.lab
    deaf = await cluster.backend(python=lab.python_with(sbatch=LOSES_ITS_REPLY.format(lab.bin)))
    waiting, quick = cluster.spec(deaf, patch={"slurm": {"hold": True}}), cluster.spec(deaf, "print('once')")
    crash, counted = cluster.spec(deaf, "raise SystemExit(5)"), cluster.spec(deaf, patch={"slurm": {"hold": True}})
    for spec in (waiting, quick, crash, counted):
        with pytest.raises(Unavailable, match="timed out"):
            await submit(deaf, spec)
    assert (await submit(deaf, waiting)).extra["id"] == lab.id_of(waiting.name)
    counted_id = (await submit(deaf, counted)).extra["id"]
    lab.run("scancel", f"--name={counted.name}")
    await eventually(
        lambda: [*lab.jobs(quick.name).values(), *lab.jobs(crash.name).values()] == [False] * 2, "both end"
    )
    first_id, waiting_id = lab.id_of(quick.name), lab.id_of(waiting.name)
    await eventually(lambda: "CANCELLED" in lab.run("sacct", "-X", f"--jobs={counted_id}"), "accounting has it")

    conf = lab.folder / "slurm.conf"
    conf.write_text(f"{conf.read_text()}FirstJobId={waiting_id}\n")
    lab.stop_controller()
    for saved in lab.folder.glob("state/job_state*"):  # even a clean start takes the last id from these
        saved.unlink()
    lab.start_controller("-c")
    strangers = [lab.run("sbatch", "--parsable", "--hold", "--wrap=true").strip() for _ in range(2)]

    assert strangers == [waiting_id, first_id]
    backend = await cluster.backend(python=lab.python_without_accounting())
    jobs = [await submit(backend, spec) for spec in (quick, crash, waiting)]
    assert lab.jobs("contract-slurm") == {}
    accounting = await cluster.backend()
    assert (await ended(accounting, accounting.render(counted).job)).cause == "cancelled"
    statuses = [await ended(backend, job) for job in jobs]
    assert [status.cause for status in statuses] == [None, "program_error", "lost"]
    for job in jobs:
        await backend.cancel(job, remove=True)
    assert lab.run("squeue", "-h", "-o", "%T").split() == ["PENDING"] * 2
    lab.run("scancel", *strangers)
    await eventually(lambda: lab.run("sinfo", "-h", "-p", "low", "-o", "%T") == "idle\n", "the nodes are back")


async def test_a_pre_empted_job_that_exits_zero_has_not_succeeded(cluster):
    backend, lab = await cluster.backend(), cluster.lab
    step = """srun sh -c 'trap "exit 0" TERM; echo training; while :; do sleep 0.2; done'"""
    script = await submit(backend, cluster.spec(backend, manifest=f"#!/bin/sh\n{step}\nexit 0"))
    words = ["sbatch", "--parsable", "--no-requeue", f"--output={lab.folder}/by-hand.out", f"--wrap={step}; exit 0"]
    by_hand = JobRef(backend.target.name, lab.run(*words).strip())
    ours = await training(cluster, backend, replicas=2)
    for job in (script, by_hand):
        await read_log(backend, job, ["worker:0"], until="training")

    lab.pre_empt()

    seen = await wait_for(backend, [ours, script, by_hand], lambda status: status.has_stopped)
    assert [status.cause for status in seen.values()] == ["preempted"] * 3
    assert "COMPLETED" in lab.run("scontrol", "show", "job", by_hand.name)
    await read_log(backend, ours, ["worker:1"], until="saved")


async def test_a_partitions_limit_lets_the_job_save_and_too_much_memory_is_named(cluster):
    backend = await cluster.backend(partition="short")
    hungry = cluster.spec(backend, "import time; held = b'x' * 300 * 2**20; time.sleep(600)", memory=100 * 2**20)
    hungry = await submit(backend, hungry)
    job = await training(cluster, backend, patch={"slurm": {"time": "2:00:00"}})

    status = await ended(backend, job)

    assert (status.cause, "time limit on Slurm (1:00)" in status.message) == ("preempted", True)
    await read_log(backend, job, ["worker:0"], until="saved")
    assert (await ended(backend, hungry)).cause == "out_of_memory"


async def test_a_job_too_long_for_one_of_its_partitions_waits_for_the_other(cluster):
    backend, lab = await cluster.backend(partition="low,short"), cluster.lab
    # The first in the queue is always said to wait for Resources.
    words = ["sbatch", "--parsable", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 600"]
    ahead = [lab.run(*words).strip() for _ in ("running", "waiting")]
    try:
        job = await submit(backend, cluster.spec(backend, patch={"slurm": {"time": "30"}}))
        seen = await wait_for(backend, [job], lambda status: "PartitionTimeLimit" in status.message)
    finally:
        lab.run("scancel", *ahead)

    assert seen[job].state is State.PENDING
    assert (await ended(backend, job)).state is State.SUCCEEDED


async def test_dropped_connections_lose_nothing_and_a_node_that_fails_loses_the_job(cluster):
    backend, lab = await cluster.backend(), cluster.lab
    spec = cluster.spec(backend, SAVES_AND_EXITS_ZERO, replicas=2)
    submitting = asyncio.create_task(submit(backend, spec))
    while not lab.on_disk(f"{lab.workspace}/jobs/{spec.name}").exists():
        await asyncio.sleep(0.001)
    lab.drop_connections()
    try:
        job = await submitting
    except Unavailable:
        job = await submit(backend, spec)
    _, cursor = await read_log(backend, job, ["worker:0"], until="training")
    lab.drop_connections()
    assert "training" not in str((await backend.logs(job, ["worker:0"], cursor)).lines)
    await wait_for(backend, [job], lambda status: status.state is State.RUNNING)
    assert lab.jobs(spec.name) == {spec.name: True}

    lab.run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    subprocess.run(["scontrol", "update", "nodename=n2", "state=resume"], env=lab.env)  # it may be back already
    status = await ended(backend, job)
    assert (status.cause, "nodes failed" in status.message) == ("lost", True)
