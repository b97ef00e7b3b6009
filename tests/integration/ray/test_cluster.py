"""What only Ray does, on the real cluster and with no Airflow running."""

import asyncio
import contextlib
import json
import subprocess
import time

import psutil
import pytest
from aiohttp import web

from airflow_trainjobs.backends.ray.versions import OLDEST
from airflow_trainjobs.core.errors import BadConfig, Cause
from airflow_trainjobs.core.spec import JobRef
from airflow_trainjobs.core.status import State
from airflow_trainjobs.core.usage import is_measurement
from airflow_trainjobs.engine import code
from airflow_trainjobs.engine.backend import Payload
from airflow_trainjobs.engine.job_control import stop
from airflow_trainjobs.hooks.ray import RayHook
from airflow_trainjobs.testing.driver import PATIENCE, ended, read_log, wait_for
from tests.harness.processes import free_port
from tests.unit.backends.ray.support import backend_for, spec_of, submit

SLEEP = "import time; print('ready'); time.sleep(1800)"


def waits_for(path):
    return f"import os, time\nwhile not os.path.exists({str(path)!r}): time.sleep(0.1)\n"


@pytest.mark.parametrize(
    ("change", "works", "words"),
    [
        ({}, True, "1 GPU"),
        ({"password": "wrong"}, False, "in the password of connection 'ray'"),
        ({"password": None}, False, "in the password of connection 'ray'"),
        ({"port": free_port()}, False, "Check the host and port"),
    ],
)
def test_the_connections_test_says_what_it_found(ray_lab, monkeypatch, change, works, words):
    monkeypatch.setenv("AIRFLOW_CONN_RAY", json.dumps({**ray_lab.connection(), **change}))

    ok, message = RayHook("ray").test_connection()

    assert (ok, words in message) == (works, True), message


async def test_check_has_a_job_try_the_workspace_and_leaves_no_job(ray_lab, tmp_path):
    async def check(workspace):
        backend = backend_for(**{**ray_lab.connection(), "extra": {"trainjobs": {"workspace": str(workspace)}}})
        *_, finding = await backend.check()
        await backend.close()
        return finding

    (tmp_path / "a file").touch()

    # Like a folder on each node's own disk, the last can be written, and is another folder for everyone else.
    good, bad, unshared = await asyncio.gather(*map(check, [tmp_path, tmp_path / "a file", "/proc/self/cwd/own"]))

    assert (good.ok, bad.ok, unshared.ok) == (True, False, False), unshared.message
    assert "1 other node read it" in good.message
    assert "NotADirectoryError" in bad.message
    # The lab's nodes share an address, so Ray may take either for the writer's.
    assert "127.0.0.1 could not read" in unshared.message.replace(" (the head)", "")
    assert list((tmp_path / "checks").iterdir()) == []
    assert ray_lab.jobs("check-") == {}


async def test_a_wrong_token_is_bad_config_and_creates_nothing(ray_lab):
    backend, spec = backend_for(**{**ray_lab.connection(), "password": "wrong"}), spec_of()

    with pytest.raises(BadConfig, match="RAY_AUTH_TOKEN"):
        await submit(backend, spec)

    await backend.close()
    assert ray_lab.jobs(spec.name) == {}


async def test_code_is_uploaded_once_and_each_job_gets_its_own_runnable_copy(backend, gateway, tmp_path):
    (tmp_path / "run.sh").write_text(f"#!/bin/sh\n# {tmp_path}\n[ ! -e mark ] && touch mark")
    archive = code.pack(tmp_path)

    for _ in range(2):
        job = await submit(backend, spec_of(command=["./run.sh"], code_digest=code.digest(archive)), archive)
        assert (await ended(backend, job)).state is State.SUCCEEDED

    assert [method for method, path in gateway.requests if code.digest(archive)[:40] in path] == ["GET", "PUT", "GET"]


async def test_a_runtime_env_that_ray_cannot_set_up_is_bad_config_in_rays_words(backend):
    options = {"ray": {"runtime_env": {"working_dir": "gcs://_ray_pkg_never_uploaded.zip"}}}

    status = await ended(backend, await submit(backend, spec_of(options=options)))

    assert (status.cause, status.started_at) == (Cause.BAD_CONFIG, None)
    assert "runtime_env setup failed" in status.message


async def test_an_entrypoint_can_use_ray_and_its_tasks_get_the_jobs_variables(backend):
    task = "ray.remote(lambda: os.environ['TEAM'] + os.environ['KEY']).remote()"
    line = f'python -c "import os, ray, trainjob; trainjob.output(seen=ray.get({task}))" && true'
    spec = spec_of(
        command=["/bin/sh", "-c", line], options={"ray": {"shell": True}}, env={"TEAM": "a"}, secret_env={"KEY": "k"}
    )
    job = await submit(backend, spec, KEY="b")

    assert (await ended(backend, job)).state is State.SUCCEEDED
    assert (await backend.collect(job)).outputs == {"seen": "ab"}


async def test_each_replica_gets_its_gpu_and_its_frameworks_environment(backend):
    program = (
        "import json, os, trainjob; config = json.loads(os.environ['TF_CONFIG']); "
        "trainjob.output(**{str(config['task']['index']): [config['cluster'], os.environ['CUDA_VISIBLE_DEVICES']]})"
    )
    job = await submit(backend, spec_of(program, framework="tensorflow", replicas=2, gpus=0.5))

    assert (await ended(backend, job)).state is State.SUCCEEDED
    outputs = (await backend.collect(job)).outputs
    assert outputs["0"] == outputs["1"]
    assert (len(set(outputs["0"][0]["worker"])), outputs["0"][1]) == (2, "0")


async def test_a_replica_that_asked_for_no_gpu_sees_none_and_its_ray_tasks_still_get_theirs(backend):
    seen = "os.environ.get('CUDA_VISIBLE_DEVICES')"
    own = f"import os, trainjob; trainjob.output(own={seen})"
    with_a_task = f"{own}; import ray; trainjob.output(task=ray.get(ray.remote(num_gpus=0.1)(lambda: {seen}).remote()))"
    jobs = [await submit(backend, spec) for spec in (spec_of(with_a_task), spec_of(own, replicas=2))]
    await wait_for(backend, jobs, lambda status: status.state.is_over)

    assert [(await backend.collect(job)).outputs for job in jobs] == [{"own": "", "task": "0"}, {"own": ""}]


async def test_dropped_connections_to_replicas_lose_neither_the_job_nor_a_line(backend, ray_lab, tmp_path):
    """Ray's own setting for tests fails half of the driver's calls, some before they run and some after."""
    call = "CoreWorkerService.grpc_client.PushTask"
    drops = json.dumps({call: {"num_failures": 24, "req_failure_prob": 15, "resp_failure_prob": 35}})
    if ray_lab.version() == OLDEST:
        drops = f"{call}=24:15:35"
    program = f"import time\nopen({str(tmp_path / 'starts')!r}, 'a').write('x')\n"
    program += "for n in range(30): print(n, flush=True); time.sleep(0.1)"
    plan = backend.render(spec_of(program, replicas=2))
    plan.request["entrypoint"] = f"export RAY_testing_rpc_failure='{drops}'; {plan.request['entrypoint']}"
    job = await backend.submit(plan, Payload())

    status = await ended(backend, job)
    assert status.state is State.SUCCEEDED, status.message
    assert (tmp_path / "starts").read_text() == "xx"
    for replica in plan.spec.replica_names:
        lines, _ = await read_log(backend, job, [replica], until="29")
        assert [line.text for line in lines if line.text.isdigit()] == list(map(str, range(30)))
    driver_logs = (ray_lab.folder / "session_latest" / "logs").glob("python-core-driver-*.log")
    assert any("Inject RPC" in path.read_text() for path in driver_logs)


async def test_replicas_run_whatever_the_list_of_placement_groups_says(backend, gateway, tmp_path):
    """Ray cuts that list at 10,000, removed groups included, and only then filters it."""
    cut = {"total": 10_002, "num_after_truncation": 10_000, "num_filtered": 0, "result": []}
    gateway.answer = lambda request: (
        web.json_response({"data": {"result": cut}}) if request.path.endswith("placement_groups") else None
    )
    plan = backend.render(spec_of(f"print('ready', flush=True)\n{waits_for(tmp_path / 'end')}", replicas=2))
    unmarked = backend.render(spec_of(plan.spec.command[2], replicas=2))
    # Like the first release's, this driver adds no start to Ray's record.
    unmarked.request["entrypoint"] = unmarked.request["entrypoint"].replace(unmarked.job.name, "another-name")
    jobs = [await backend.submit(one, Payload()) for one in (plan, unmarked)]
    try:
        statuses = await wait_for(backend, jobs, lambda status: status.state is State.RUNNING)
        assert statuses[unmarked.job].started_at is None
    finally:
        (tmp_path / "end").touch()


def test_the_labs_nodes_listen_and_connect_only_on_loopback(ray_lab):
    hosts = set()
    for process in ray_lab.processes("head") | ray_lab.processes("worker"):
        with contextlib.suppress(psutil.Error):
            hosts |= {end.ip for one in process.net_connections() for end in (one.laddr, one.raddr) if end}

    assert {host.removeprefix("::ffff:") for host in hosts} - {"::1"} == {"127.0.0.1"}


async def test_no_program_starts_late_or_after_a_cancel_when_the_gpu_comes_free(backend, ray_lab, tmp_path):
    def marking(name, **fields):
        return spec_of(f"open({str(tmp_path / name)!r}, 'w')", **fields)

    holder = await submit(backend, spec_of(SLEEP, gpus=0.6))
    await wait_for(backend, [holder], lambda status: status.state is State.RUNNING)
    start_by = time.time() + 3
    late = await submit(backend, marking("late", gpus=0.5, start_by=start_by))
    late_pair = await submit(backend, marking("late_pair", gpus=0.3, replicas=2, start_by=start_by))
    cancelled = await submit(backend, marking("cancelled", gpus=0.5))
    cancelled_pair = await submit(backend, marking("cancelled_pair", gpus=0.3, replicas=2))
    # There is room for one of the pair, which must not start alone.
    while not ray_lab.record(cancelled_pair.name)["driver_info"]:
        await asyncio.sleep(0.3)
    waiting = await backend.observe([late, cancelled, cancelled_pair])
    assert {status.state for status in waiting.values()} == {State.PENDING}
    assert "0.5 GPU" in waiting[late].message

    assert (await ended(backend, late_pair)).cause is Cause.NO_CAPACITY
    for job in (cancelled, cancelled_pair):
        assert await stop(backend, job, PATIENCE)
        assert (await ended(backend, job)).cause is Cause.CANCELLED
    await asyncio.sleep(start_by - time.time())
    await backend.cancel(holder)

    status = await ended(backend, late)
    assert (status.cause, status.started_at) == (Cause.NO_CAPACITY, None)
    assert list(tmp_path.iterdir()) == []
    await backend.cancel(cancelled, remove=True)
    assert ray_lab.jobs(cancelled.name) == {}


async def test_a_deadline_stops_the_job_with_nobody_watching(backend, ray_lab):
    """The deadline is set once the supervisor is up, since a busy machine can take any time over that."""
    plan = backend.render(spec_of(SLEEP, deadline=123456789.5))
    plan.request["entrypoint"] = plan.request["entrypoint"].replace("123456789.5", "'$(($(date +%s) + 4))'")
    await backend.client.upload(plan.request["runtime_env"]["py_modules"][0], backend._runtime)
    await backend.client.submit(plan.request)

    assert (await ended(backend, plan.job)).cause is Cause.TIMEOUT


async def test_a_stop_that_is_acknowledged_and_ignored_is_repeated(backend, gateway):
    job = await submit(backend, spec_of(SLEEP, replicas=2))
    await read_log(backend, job, ["worker:1"], until="ready")

    def ignore_first_stop(request):
        is_first = request.path.endswith("/stop") and gateway.requests.count(("POST", request.path)) == 1
        return web.json_response({"stopped": True}) if is_first else None

    gateway.answer = ignore_first_stop

    assert await stop(backend, job, PATIENCE)
    assert gateway.requests.count(("POST", f"/api/jobs/{job.name}/stop")) >= 2
    assert (await ended(backend, job)).cause is Cause.CANCELLED


async def test_results_survive_the_loss_of_the_log(backend, ray_lab):
    job = await submit(backend, spec_of("import trainjob; trainjob.output(answer=42)"))
    await ended(backend, job)

    (ray_lab.folder / "session_latest" / "logs" / f"job-driver-{job.name}.log").unlink()

    assert (await backend.logs(job, ["worker:0"], {})).lines == []
    assert (await backend.collect(job)).outputs == {"answer": 42}


async def test_results_come_from_the_log_where_the_driver_cannot_write_to_rays_record(backend, ray_lab):
    plan = backend.render(spec_of("import trainjob; trainjob.output(answer=42)"))
    plan.request["entrypoint"] = f"unset RAY_ADDRESS; {plan.request['entrypoint']}"
    await backend.client.upload(plan.request["runtime_env"]["py_modules"][0], backend._runtime)
    await backend.client.submit(plan.request)
    await ended(backend, plan.job)

    assert "trainjobs.verdict" not in ray_lab.record(plan.job.name)["metadata"]
    assert (await backend.collect(plan.job)).outputs == {"answer": 42}


@pytest.mark.parametrize("submitter", ["ours", "ray job submit"])
async def test_following_a_long_log_fetches_only_its_end(backend, gateway, ray_lab, tmp_path, submitter):
    program = "for n in range(20000): print('line', n, 'x' * 80)\nprint('pause')\n"
    program += waits_for(tmp_path / "go") + "for n in range(500): print('more', n)\nraise SystemExit('the end')"
    if submitter == "ours":
        job = await submit(backend, spec_of(program))
    else:
        job = JobRef("ray", f"by hand {tmp_path.name}")
        command = ["ray", "job", "submit", "--no-wait", "--address", ray_lab.url, "--submission-id", job.name]
        await asyncio.to_thread(
            subprocess.run, [*command, "--", "python", "-c", program], env=ray_lab.environment(), check=True
        )
    first, cursor = await read_log(backend, job, ["worker:0"], until="pause")
    while not any(line.text == "pause" for line in first):  # Ray's own first line quotes the program
        more, cursor = await read_log(backend, job, ["worker:0"], until="pause", cursor=cursor)
        first += more
    assert [line.text.split()[1] for line in first if line.text.startswith("line ")] == list(map(str, range(20000)))

    gateway.bytes_read = 0
    for _ in range(10):
        page = await backend.logs(job, ["worker:0"], cursor)
        assert [line for line in page.lines if not is_measurement(line.text)] == []
    (tmp_path / "go").touch()
    status = await ended(backend, job)
    rest, _ = await read_log(backend, job, ["worker:0"], until="the end", cursor=cursor)

    assert [line.text for line in rest] == [*(f"more {n}" for n in range(500)), "the end"]
    assert gateway.bytes_read < 20000 * 90 / 4
    assert status.message == "Job entrypoint command failed with exit code 1: the end"


async def test_a_queued_job_has_one_start_while_it_runs_and_after(backend, tmp_path):
    holder = await submit(backend, spec_of(waits_for(tmp_path / "free"), gpus=1))
    await wait_for(backend, [holder], lambda status: status.state is State.RUNNING)
    job = await submit(backend, spec_of(waits_for(tmp_path / "end"), gpus=1))
    queued_until = time.time()
    (tmp_path / "free").touch()
    running = (await wait_for(backend, [job], lambda status: status.started_at))[job]
    (tmp_path / "end").touch()

    assert running.state is State.RUNNING
    assert queued_until < running.started_at == (await ended(backend, job)).started_at
