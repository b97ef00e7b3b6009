"""What a task asks for, a team's own scripts, and jobs that others submitted."""

import asyncio
import dataclasses
import json
import re
import time
from pathlib import Path

import psutil

from airflow_trainjobs.api import JobRef, Payload, State
from airflow_trainjobs.engine import code
from airflow_trainjobs.targets import load_backend
from airflow_trainjobs.testing.driver import ended, read_log, submit, wait_for
from tests.harness.wheels import wheel
from tests.labs.slurm import ACCOUNT, SHARED

GROUP = """
import os, spice, torch, torch.distributed as dist, trainjob
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
gpus = {os.environ["SLURMD_NODENAME"]: os.environ["CUDA_VISIBLE_DEVICES"]}
trainjob.output(**gpus, size=int(total), spice=spice.VERSION)
dist.barrier()
dist.destroy_process_group()  # or gloo may abort as Python exits
"""
SCRIPT = f"""\ufeff
    #!/bin/bash\r
    #SBATCH -N 2 --time=0:10:00 # both nodes\r
    #SBATCH --job-name=theirs -p high\r
    #SBATCH --output={SHARED}/own-%j.out\r
    nodes=($(srun printenv SLURMD_NODENAME | sort))\r
    echo "ran on ${{nodes[*]}} in $SLURM_JOB_PARTITION as $SLURM_JOB_ACCOUNT" >&2\r
    echo '{{"trainjob": 1, "metrics": {{"loss": 0.5}}}}'\r
"""


async def test_replicas_are_nodes_with_slurms_own_limits_and_a_launcher_and_requirements_work(cluster, tmp_path):
    backend = await cluster.backend(account=ACCOUNT)
    archive = code.pack(
        None, {"train.py": GROUP.encode(), "spice-1.0-py3-none-any.whl": wheel(tmp_path, "spice").read_bytes()}
    )
    asked = {"replicas": 2, "gpus": 1, "cpus": 1.5, "memory": 3 * 2**30, "deadline": time.time() + 3500}
    spec = cluster.spec(backend, command=["torchrun", "train.py"], framework="pytorch", **asked)
    spec = dataclasses.replace(
        spec, requirements=["--no-index", "./spice-1.0-py3-none-any.whl"], patch={"slurm": {"comment": "a; $(b) 'c'"}}
    )

    job = await backend.submit(backend.render(spec), Payload(archive))

    shown = cluster.lab.run("scontrol", "show", "job", job.extra["id"])
    for expected in (
        "TimeLimit=01:00:00",
        "CPUs/Task=2",
        "MinMemoryNode=3G",
        "gpu:1",
        "Account=research",
        "a; $(b) 'c'",
    ):
        assert expected in shown
    status = await ended(backend, job)
    assert status.state is State.SUCCEEDED, await backend.logs(job, spec.replica_names, {})
    assert [replica.where for replica in status.replicas] == ["on n1", "on n2"]
    assert (await backend.collect(job)).outputs == {"n1": "0", "n2": "0", "size": 2, "spice": "1.0"}


async def test_a_teams_script_keeps_its_directives_and_its_output_file(cluster):
    backend = await cluster.backend(partition="low", account=ACCOUNT)
    good, bad = [await submit(backend, cluster.spec(backend, manifest=text)) for text in (SCRIPT, "#!/bin/sh\nexit 4")]

    assert (await ended(backend, good)).state is State.SUCCEEDED
    await read_log(backend, good, ["worker:0"], until="ran on n1 n2 in high as research")
    assert "ran on n1 n2" in cluster.lab.on_disk(f"{SHARED}/own-{good.extra['id']}.out").read_text()
    assert (await backend.collect(good)).metrics == {"loss": 0.5}
    status = await ended(backend, bad)
    assert (status.cause, status.replicas[0].exit_code) == ("program_error", 4)


async def test_the_time_is_capped_by_the_partition_that_sbatch_will_choose(cluster):
    lab = cluster.lab
    with_profile = Path(lab.python_with())
    with_profile.write_text(with_profile.read_text().replace("PATH=", "SBATCH_PARTITION=short PATH=", 1))
    cases = [({"python": str(with_profile)}, "-p low", "1:00"), ({}, "--part=short", "1:00"), ({}, "-p low", "30:00")]

    for defaults, line, limit in cases:
        backend = await cluster.backend(**defaults)
        spec = cluster.spec(backend, manifest=f"#!/bin/sh\n#SBATCH {line}\ntrue", patch={"slurm": {"time": 30}})
        job = await submit(backend, spec)

        assert lab.run("squeue", "-h", "--states=all", f"--name={job.name}", "-o", "%l").strip() == limit


async def test_any_job_is_followed_by_its_id(cluster):
    def sbatch(line, *options):
        words = ["sbatch", "--parsable", "--job-name=a|b", f"--output={cluster.lab.folder}/by-hand-%j.out", *options]
        return JobRef(backend.target.name, cluster.lab.run(*words, f"--wrap={line}").strip())

    backend = await cluster.backend()
    good = sbatch("""echo '{"trainjob": 1, "outputs": {"answer": 42}}'; printf last""")
    bad, array, held = sbatch("exit 3"), sbatch("exit $SLURM_ARRAY_TASK_ID", "--array=0-1"), sbatch("true", "--hold")
    first_task, unknown = (JobRef(backend.target.name, name) for name in (f"{array.name}_0", "999999"))

    seen = await wait_for(backend, [good, bad, array, first_task, unknown], lambda status: status.state.is_over)

    assert [seen[job].state for job in (good, first_task, unknown)] == ["succeeded", "succeeded", "missing"]
    assert [seen[job].replicas[0].exit_code for job in (bad, array)] == [3, 1]
    await read_log(backend, good, ["worker:0"], until="last")
    assert (await backend.collect(good)).outputs == {"answer": 42}
    assert "Slurm's reason: JobHeld" in (await backend.observe([held]))[held].message
    await backend.cancel(held)
    assert (await ended(backend, held)).cause == "cancelled"


async def test_without_ssh_the_commands_run_here_and_airflows_variables_stay_behind(cluster, monkeypatch, tmp_path):
    for name, value in cluster.lab.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "not-for-jobs")
    cluster.add("here", {"conn_type": "trainjobs_slurm", "extra": {"trainjobs": {"workspace": str(tmp_path)}}})
    cluster.opened.append(backend := await load_backend("here"))

    job = await submit(backend, cluster.spec(backend, "import os, trainjob; trainjob.output(env=dict(os.environ))"))

    assert (await ended(backend, job)).state is State.SUCCEEDED
    seen = (await backend.collect(job)).outputs["env"]
    assert "SLURM_JOB_ID" in seen and "not-for-jobs" not in json.dumps(seen)
    assert not cluster.lab.logins()


async def test_a_secret_is_in_no_script_no_arguments_and_no_file_that_others_can_read(cluster):
    backend, secret = await cluster.backend(), "a-made-up-secret"
    spec = cluster.spec(backend, "import time; print('up'); time.sleep(600)", secret_env={"KEY": "key"})
    job = await submit(backend, spec, KEY=secret)
    await read_log(backend, job, ["worker:0"], until="up")

    def holders():
        return [path for path in cluster.lab.folder.rglob("*") if _holds(path, secret)]

    (file,) = holders()
    assert (file.stat().st_mode & 0o77, file.parent.stat().st_mode & 0o77) == (0, 0)
    assert not [process for process in psutil.process_iter(["cmdline"]) if secret in str(process.info["cmdline"])]
    await backend.cancel(job)
    assert (await ended(backend, job)).cause == "cancelled"
    assert not holders()


def _holds(path, text):
    is_skipped = re.search("/(database|packages|pretrained|outputs|checkpoints)/", str(path)) or not path.is_file()
    return not is_skipped and text.encode() in path.read_bytes()


async def test_many_backends_share_one_connection_and_one_squeue_in_five_seconds(cluster):
    backends = [await cluster.backend() for _ in range(3)]
    specs = [cluster.spec(backends[0], patch={"slurm": {"hold": True}}) for _ in range(9)]
    jobs = await asyncio.gather(*(submit(backends[0], spec) for spec in specs))
    before, began = cluster.lab.requests("REQUEST_JOB"), time.monotonic()

    while time.monotonic() < began + 6:
        await asyncio.gather(*(backend.observe([job]) for backend in backends for job in jobs))
        await asyncio.sleep(0.3)

    assert 1 <= cluster.lab.requests("REQUEST_JOB") - before <= 1 + (time.monotonic() - began) // 5
    assert len(cluster.lab.logins()) == 1
    await asyncio.gather(*(backends[0].cancel(job) for job in jobs))
