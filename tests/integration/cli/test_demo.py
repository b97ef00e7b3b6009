"""`trainjobs demo`, from a wheel installed outside the checkout."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from hatchling.builders.wheel import WheelBuilder

from airflow_trainjobs.cli.sandbox import MARKER
from tests.harness.processes import Service, wait_until
from tests.labs.local import end_processes_under, processes_under
from tests.unit.runtime.models import custom_model

BACKFILLS = 4  # each day has two runs, and is backfilled twice
BUSY = """
from datetime import datetime
from airflow.sdk import DAG
from airflow_trainjobs import ServeModelOperator, TrainJobOperator

REPORTS = 'until [ -e {gate} ]; do echo \\'{{"trainjob": 1, "metrics": {{"loss": 1}}}}\\'; sleep 0.3; done'
ON = {{"is_paused_upon_creation": False}}
with DAG("busy_sweep", **ON):
    TrainJobOperator.partial(task_id="trial", command=["sh", "-c", REPORTS]).expand(args=[["a"], ["b"], ["c"]])
with DAG("busy_days", schedule="0 */12 * * *", start_date=datetime(2025, 1, 1), end_date=datetime(2025, 2, 1), **ON):
    TrainJobOperator(task_id="train", command="true", deferrable=False)
with DAG("busy_serving", **ON):
    ServeModelOperator(task_id="serve", target="other", model={model!r}, model_name="m")
"""


class Installed:
    def __init__(self, folder: Path):
        self.folder, self.site, self.home = folder, folder / "site", folder / "demo home"
        self.own_airflow = folder / "own-airflow"
        (wheel,) = WheelBuilder(str(Path(__file__).parents[3])).build(directory=str(folder), versions=["standard"])
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--no-index",
            "--target",
            self.site,
            wheel,
        ]
        subprocess.run(pip, check=True)
        self.options = {
            "cwd": folder,
            "env": {
                **os.environ,
                "PATH": os.defpath,
                "PYTHONPATH": str(self.site),
                "XDG_CACHE_HOME": str(folder / "cache"),
                "AIRFLOW_HOME": str(self.own_airflow),
                "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.own_airflow}/airflow.db",
            },
        }

    def run(self, *words):
        return subprocess.run([self.site / "bin/trainjobs", *words], capture_output=True, text=True, **self.options)

    def start(self, log, *words):
        return Service([self.site / "bin/trainjobs", "demo", "--home", self.home, *words], log, **self.options)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    yield Installed(folder)
    end_processes_under(folder)


def get(url, **options):
    return httpx.get(url, trust_env=False, timeout=60, **options)


class RunningDemo:
    """With `--ui`. Its own first job is held still, so it trains nothing, and takes its whole grace to be stopped."""

    def __init__(self, installed, log):
        def find_program():
            job = processes_under(installed.home / "trainjobs" / "jobs")
            return [process for process, text in job.items() if "python preprocess.py" in text]

        self.service = installed.start(log, "--ui")
        for process in self.service.wait_until(find_program, "a job's program to start"):
            process.suspend()
        self.url, self.headers = sign_in(self.service.tail())

    def get(self, path):
        return get(self.url + path, headers=self.headers).raise_for_status().json()

    def api(self, method, path, **body):
        options = {"json": body or None, "headers": self.headers, "trust_env": False, "timeout": 180}
        reply = httpx.request(method, f"{self.url}/api/v2{path}", **options)
        assert reply.is_success, reply.text
        return reply.json()

    def states(self, dag_id):
        return [task["state"] for task in self.api("GET", f"/dags/{dag_id}/dagRuns/~/taskInstances")["task_instances"]]

    def wait_for_backfill(self, number):
        """Airflow takes up to two minutes to see that one is over, and refuses the next until then."""

        def has_run():
            runs = self.api("GET", "/dags/busy_days/dagRuns")["dag_runs"]
            return {run["state"] for run in runs} == {"success"}

        wait_until(has_run, "the backfill's runs", pause=0.5)
        httpx.put(f"{self.url}/api/v2/backfills/{number}/cancel", headers=self.headers, trust_env=False, timeout=180)

    def component(self, name):
        children = psutil.Process(self.service.process.pid).children()
        return next(child for child in children if re.search(name, " ".join(child.cmdline())))

    def interrupt(self):
        self.service.process.send_signal(signal.SIGTERM)
        assert self.service.process.wait(120) == 130, self.service.tail()


def sign_in(output):
    url, user, password = re.search(r"Airflow: (\S+) \(sign in as (\w+) with the password (\w+)\)", output).groups()
    token = httpx.post(f"{url}/auth/token", json={"username": user, "password": password}, trust_env=False, timeout=60)
    return url, {"Authorization": f"Bearer {token.json()['access_token']}"}


def test_the_demo_trains_serves_shows_airflow_and_keeps_only_what_was_asked(installed, tmp_path):
    demo = installed.start(tmp_path / "output", "--json", "--keep", "--ui")
    wait_until(lambda: "\n{" in demo.tail() or not demo.alive, demo.tail, timeout=500)
    output = demo.tail()
    assert demo.alive, output
    result = json.loads(output.splitlines()[-1])
    assert result["accuracy"] >= 0.97 and result["model_name"] == "resnet"
    assert "train: deferred" in output and "epoch 8/8" in output

    url, headers = sign_in(output)
    signed_in = {"headers": headers}
    examples = {path.name for path in (installed.site / "airflow_trainjobs/example_dags").glob("*.py")}
    wait_until(
        lambda: {dag["relative_fileloc"] for dag in get(f"{url}/api/v2/dags", **signed_in).json()["dags"]} == examples,
        lambda: f"every example to load: {get(f'{url}/api/v2/importErrors', **signed_in).text}",
    )
    assert "Another demo is running" in installed.run("demo", "--home", installed.home).stderr

    demo.process.send_signal(signal.SIGINT)
    assert demo.process.wait(120) == 0
    assert demo.tail() == output
    assert len(processes_under(installed.home)) == 3, "the server, its model and the page"
    assert get(f"{result['server_url']}/v2/models/resnet/ready").is_success and get(result["webapp_url"]).is_success
    assert installed.run("stop", "--home", installed.home).stdout == "Stopped page-webapp\nStopped inference\n"
    assert not in_home(installed)
    assert not installed.own_airflow.exists()


@pytest.mark.slow
def test_it_lives_through_backfills_a_sweep_a_crash_and_a_restart_and_leaves_nothing_running(installed, tmp_path):
    gate, other = tmp_path / "gate", installed.folder / "other workspace"
    installed.home.mkdir(exist_ok=True)
    (installed.home / MARKER).touch()
    (installed.home / "dags").mkdir(exist_ok=True)
    model = custom_model(tmp_path / "model")
    (installed.home / "dags" / "busy.py").write_text(BUSY.format(gate=str(gate), model=str(model)))
    demo = RunningDemo(installed, tmp_path / "first")
    demo.api(
        "POST",
        "/connections",
        connection_id="other",
        conn_type="trainjobs_local",
        extra=json.dumps({"workspace": str(other)}),
    )
    wait_until(lambda: len(demo.api("GET", "/dags?dag_id_pattern=busy_")["dags"]) == 3, "the DAGs")
    for dag_id in ("busy_sweep", "busy_serving"):
        demo.api("POST", f"/dags/{dag_id}/dagRuns", dag_run_id="one", logical_date=None)
    wait_until(lambda: demo.states("busy_sweep") == ["deferred"] * 3, "the sweep to run")

    for number in range(BACKFILLS):
        days = {
            "from_date": f"2025-01-{number // 2 + 1:02}T00:00:00Z",
            "to_date": f"2025-01-{number // 2 + 1:02}T12:00:00Z",
        }
        backfill = demo.api("POST", "/backfills", dag_id="busy_days", reprocess_behavior="completed", **days)
        demo.wait_for_backfill(backfill["id"])

    rows = demo.get("/trainjobs/dags/busy_days/experiments")["rows"]
    assert [(row["state"], row["earlier"]) for row in rows] == [("success", "succeeded")] * BACKFILLS
    assert "started again" not in demo.service.tail()
    assert not demo.api("GET", "/dags/trainjobs_janitor")["is_paused"]
    wait_until(lambda: demo.states("busy_serving") == ["success"], "the other target to serve")
    assert processes_under(other)
    demo.component("scheduler").kill()
    demo.service.wait_until(lambda: "airflow scheduler stopped, so it is started again" in demo.service.tail(), "that")
    demo.interrupt()
    assert not in_home(installed) and not processes_under(other)

    gate.touch()
    demo = RunningDemo(installed, tmp_path / "second")
    assert demo.component("scheduler").create_time() > demo.component("api.server").create_time() + 1
    wait_until(lambda: set(demo.states("busy_sweep")) <= {"success", "failed"}, "the sweep to go on")
    rows = demo.get("/trainjobs/dags/busy_sweep/experiments")["rows"]
    assert [(row["state"], row["earlier"]) for row in rows] == [("success", "preempted")] * 3
    demo.interrupt()
    assert not in_home(installed)


def test_the_demo_refuses_a_folder_that_holds_something_else(installed, tmp_path):
    (tmp_path / "airflow.cfg").write_text("[core]")
    for command in ("demo", "stop"):
        done = installed.run(command, "--home", tmp_path)
        assert done.returncode == 1 and str(tmp_path) in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["airflow.cfg"]


def in_home(installed):
    """Airflow's components only have it as their working folder."""
    return [text for text in processes_under(installed.folder).values() if str(installed.home) in text]
