"""The backend and what runs on the cluster, with Slurm's answers made up."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_trainjobs.api import BadConfig, JobRef, JobSpec, Owner, Payload
from airflow_trainjobs.backends.slurm.backend import SlurmBackend
from airflow_trainjobs.backends.slurm.remote import agent, controller, node
from airflow_trainjobs.backends.slurm.remote.folder import ClusterFolder
from tests.harness.processes import wait_until
from tests.unit.backends.slurm.support import make_target

ARRAY = JobRef("hpc", "7")


@pytest.fixture
def backend(tmp_path, monkeypatch):
    async def call(name, /, **arguments):
        return agent.REQUESTS[name](**arguments)

    found = SlurmBackend(make_target(workspace=str(tmp_path)))
    monkeypatch.setattr(found, "call", call)
    return found


def slurm_holds(monkeypatch, queued, accounted=(), folder="/home", name="theirs"):
    """The states of array 7's tasks, by their numbers."""

    def rows(states):
        same = {"uid": "1", "user": "me", "name": name, "nodes": "n1", "folder": str(folder), "reason": "None"}
        same |= {"started_at": 1, "ended_at": 2, "exit_code": 0, "signal": 0}
        return [
            {"id": str(8 + task), "array_id": f"7_{task}", "state": state, **same}
            for task, state in dict(states).items()
        ]

    monkeypatch.setattr(agent._queue, "rows", lambda **_: (rows(queued), time.time()))
    monkeypatch.setattr(controller, "accounted", lambda _: rows(accounted))


@pytest.mark.parametrize(
    ("queued", "accounted", "state"),
    [
        ({1: "FAILED"}, {0: "COMPLETED"}, "failed"),  # accounting lags
        ({1: "COMPLETED"}, {0: "FAILED"}, "failed"),
        ({1: "COMPLETED"}, {0: "COMPLETED"}, "succeeded"),
        ({1: "FAILED"}, {}, "failed"),
        ({1: "COMPLETED"}, {}, "missing"),  # task 0 may have failed
    ],
)
async def test_an_array_succeeds_only_if_all_its_tasks_did(backend, monkeypatch, queued, accounted, state):
    slurm_holds(monkeypatch, queued, accounted)
    assert (await backend.observe([ARRAY]))[ARRAY].state == state


async def test_an_arrays_log_stays_that_of_its_first_task(backend, monkeypatch, tmp_path):
    for task in (2, 10):
        (tmp_path / f"slurm-7_{task}.out").write_text(f"task {task}\n")
    for queued in ({10: "PENDING", 2: "RUNNING"}, {10: "RUNNING"}):
        slurm_holds(monkeypatch, queued, folder=tmp_path)
        await backend.observe([ARRAY])
        assert [line.text for line in (await backend.logs(ARRAY, ["worker:0"], {})).lines] == ["task 2"]


@pytest.mark.parametrize(("line", "minutes"), [("", 60), ("#SBATCH -p long", 120), ("#SBATCH --partition=long", 120)])
async def test_a_scripts_time_is_capped_by_the_partition_that_it_runs_in(backend, monkeypatch, line, minutes):
    commands = []

    def run(words):
        commands.append(words)
        return 0, {"sinfo": "short*|1:00:00|2|\nlong|2:00:00|2|", "printenv": "", "sbatch": "7"}[words[0]], ""

    monkeypatch.setattr(controller, "run", run)
    monkeypatch.setitem(agent.REQUESTS, "run", run)
    spec = JobSpec("job-abc", Owner("", "", "", ""), manifest=f"#!/bin/sh\n{line}\ntrue", deadline=86400)
    await backend.submit(backend.render(spec), Payload())
    assert f"--time={minutes}" in commands[-1]


def test_requests_for_one_job_that_arrive_together_all_get_the_one_id(tmp_path, monkeypatch):
    commands = []

    def run(words):
        commands.append(words)
        time.sleep(0.1)
        return 0, "7", ""

    monkeypatch.setattr(controller, "run", run)
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: agent.submit(str(tmp_path), "job-abc", [], {}), range(3)))
    assert (replies, len(commands)) == ([{"id": "7"}] * 3, 1)


def test_a_folder_that_cannot_be_read_just_now_is_not_removed(tmp_path, monkeypatch):
    def read_job(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(controller, "run", lambda _: (0, "7", ""))
    agent.submit(str(tmp_path), "job-abc", [], {"job.json": ""})
    slurm_holds(monkeypatch, {})
    monkeypatch.setattr(agent, "_read_job", read_job)
    with pytest.raises(controller.NoAnswer, match="Stale"):
        agent.cancel(str(tmp_path), "job-abc", remove=True)
    assert (tmp_path / "jobs" / "job-abc" / "id").exists()


def test_a_full_disk_leaves_no_partial_file(tmp_path, monkeypatch):
    def write_bytes(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    folder = ClusterFolder(str(tmp_path), "job-abc")
    folder.create()
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(OSError, match="quota"):
        folder.write("environment.json", b"{}")
    assert not folder.names()


def test_a_job_does_not_inherit_our_format_for_times(tmp_path, monkeypatch):
    for name in ("sbatch", "squeue"):
        (tmp_path / name).write_text('#!/bin/sh\necho "$SLURM_TIME_FORMAT"\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_TIME_FORMAT", "relative")
    assert [controller.ask([name]) for name in ("sbatch", "squeue")] == ["relative\n", "%s\n"]


def test_a_script_whose_interpreter_is_absent_fails_with_the_fix(tmp_path):
    shutil.copy(node.__file__, tmp_path)
    (tmp_path / "script").write_text("#!/bin/absent\ntrue\n")
    (tmp_path / "launch.json").write_text(json.dumps({"is_script": True, "start_by": None, "deadline": None}))
    done = subprocess.run([sys.executable, tmp_path / "node.py", "batch"], env={"SLURM_JOB_ID": "7"})
    assert (done.returncode, json.loads((tmp_path / "ending.json").read_text())["blamed"]) == (127, "0")
    assert "Correct its #! line" in (tmp_path / "log-0").read_text()


@pytest.mark.parametrize(("asks_for_warning", "stopped"), [(True, "warned"), (False, None)])
def test_a_script_that_exits_0_on_its_own_warning_has_not_finished(tmp_path, asks_for_warning, stopped):
    shutil.copy(node.__file__, tmp_path)
    (tmp_path / "script").write_text("#!/bin/sh\ntrap 'exit 0' USR1; echo up; while :; do /bin/sleep 0.1; done\n")
    launch = {"is_script": True, "start_by": None, "deadline": None, "keeps_output": False}
    (tmp_path / "launch.json").write_text(json.dumps({**launch, "asks_for_warning": asks_for_warning}))
    log, env = tmp_path / "log-0", {"SLURM_JOB_ID": "7", "PATH": str(tmp_path)}
    with subprocess.Popen([sys.executable, tmp_path / "node.py", "batch"], env=env) as batch:
        wait_until(lambda: log.exists() and log.read_text(), "the script to start")
        batch.send_signal(signal.SIGUSR1)
    assert json.loads((tmp_path / "ending.json").read_text())["stopped"] == stopped


@pytest.mark.parametrize(("name", "sent"), [("theirs", [["scancel", "7"]]), ("a stranger's", [])])
async def test_an_id_that_has_gone_to_another_job_is_not_cancelled(backend, monkeypatch, name, sent):
    commands = []
    monkeypatch.setattr(agent, "_send", commands.append)
    slurm_holds(monkeypatch, {0: "RUNNING"})
    await backend.observe([ARRAY])
    slurm_holds(monkeypatch, {0: "RUNNING"}, name=name)
    await backend.cancel(ARRAY)
    assert commands == sent


def test_a_profile_cannot_turn_a_job_into_an_array(monkeypatch):
    for name in ("SBATCH_ARRAY_INX", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "1")
    variables = controller.ask(["env"])
    assert "SBATCH_ACCOUNT=1" in variables and "SBATCH_ARRAY_INX" not in variables


@pytest.mark.parametrize(
    ("line", "patch", "refused"),
    [("#SBATCH --arr=0-3", {}, "array"), ("#SBATCH --cluster=b", {}, "clusters"), ("", {"job": "x"}, "job-name")],
)
def test_a_shortened_option_is_refused_as_the_whole_one_is(backend, line, patch, refused):
    spec = JobSpec("job-abc", Owner("", "", "", ""), manifest=f"#!/bin/sh\n{line}\ntrue", patch={"slurm": patch})
    with pytest.raises(BadConfig, match=f"cannot (use|set) {refused}"):
        backend.render(spec)


async def test_an_older_job_with_the_same_id_is_not_taken_for_part_of_an_array(backend, monkeypatch):
    slurm_holds(monkeypatch, {}, {0: "CANCELLED"}, name="older")
    older = controller.accounted([])
    slurm_holds(monkeypatch, {0: "COMPLETED", 1: "FAILED"})
    for accounted in (older, []):
        monkeypatch.setattr(controller, "accounted", lambda _, rows=accounted: rows)
        assert (await backend.observe([ARRAY]))[ARRAY].cause == "program_error"
