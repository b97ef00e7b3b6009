"""`trainjobs demo`: the ResNet pipeline, from preprocessing to a prediction, on an Airflow of its own."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import shlex
import shutil
import signal
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from airflow_trainjobs.cli import demo_work, sandbox
from airflow_trainjobs.cli.common import add_command
from airflow_trainjobs.core.errors import BadConfig, TrainJobError, Unavailable
from airflow_trainjobs.core.keys import INSTANCE_VARIABLE

DAG_ID = "resnet_pipeline"
MIN_ACCURACY = 0.97
_NEEDED = ("torch", "onnx", "onnxruntime", "sklearn", "PIL")
_DAG = f"/dags/{DAG_ID}"
_JANITOR = "trainjobs_janitor"
_WATCH_SECONDS = 2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def register(commands: Any) -> None:
    summary = "preprocess, train, serve and show a ResNet, on an Airflow of its own"
    parser = add_command(commands, "demo", run, summary, "--ui")
    parser.add_argument("--home", type=Path, metavar="DIR", help="its folder (default: ~/.cache/trainjobs/demo)")
    parser.add_argument("--keep", action="store_true", help="leave the server and the page up")
    parser.add_argument("--ui", action="store_true", help="load every example, and keep Airflow up until Ctrl-C")


def run(arguments: argparse.Namespace) -> int:
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise BadConfig(f"The demo needs {', '.join(missing)}. Run: pip install 'airflow-trainjobs[demo]'")
    home = (arguments.home or sandbox.default_home()).expanduser().resolve()
    with sandbox.claim(home):
        sandbox.enter(home)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        demo = Demo(sandbox.Sandbox(home, 8080 if arguments.ui else 0))
        keep = False
        try:
            demo.start(with_ui=arguments.ui)
            result = demo.classify(demo.run_dag())
            keep = arguments.keep
            demo.report(result, keep=keep, with_ui=arguments.ui)
            if arguments.json:
                print(json.dumps(result), flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                while arguments.ui:
                    demo.watch()
                    time.sleep(_WATCH_SECONDS)
        finally:
            # A second Ctrl-C must not leave anything running.
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            demo.note_workspaces()
            demo.airflow.stop()
            asyncio.run(demo_work.interrupt_jobs(home))
            if not keep:
                asyncio.run(demo_work.stop_serving(home))
    return 0


def _examples() -> Path:
    package = Path(__file__).parent.parent
    return package / "example_dags" if (package / "example_dags").is_dir() else package.parent / "dags"


class Demo:
    def __init__(self, airflow: sandbox.Sandbox) -> None:
        self.airflow = airflow
        self.run_id = f"demo-{time.strftime('%Y%m%d-%H%M%S')}"
        self._started = time.monotonic()
        self._read: dict[Path, int] = {}
        self._lacks_janitor = False
        airflow.log = self.log

    def log(self, text: str) -> None:
        print(f"{time.monotonic() - self._started:4.0f} s  {text}", flush=True)

    def start(self, with_ui: bool) -> None:
        self.log(f"Starting Airflow in {self.airflow.home}")
        dags = self.airflow.home / "dags"
        shutil.copytree(_examples() / "jobs", dags / "jobs", dirs_exist_ok=True)
        shutil.copyfile(_examples() / f"{DAG_ID}.py", dags / f"{DAG_ID}.py")
        if with_ui:
            shutil.copytree(_examples(), dags, dirs_exist_ok=True, copy_function=shutil.copyfile)
        self.airflow.start()
        if with_ui:
            # The retraining example needs its pool.
            if "gpus" not in [pool["name"] for pool in self._api("GET", "/pools")["pools"]]:
                self._api("POST", "/pools", {"name": "gpus", "slots": 2, "include_deferred": True})
            self._lacks_janitor = True
            self.log(self._sign_in())

    def watch(self) -> None:
        self.airflow.check()
        self.note_workspaces()
        if self._lacks_janitor:
            with contextlib.suppress(Unavailable):  # it may not have been parsed yet
                self.airflow.api("PATCH", f"/dags/{_JANITOR}", {"is_paused": False})
                self._lacks_janitor = False

    def note_workspaces(self) -> None:
        """Those of the local targets that someone has added, for when Airflow is no longer there to ask."""
        with contextlib.suppress(Unavailable):
            connections = self.airflow.api("GET", "/connections?limit=100")["connections"]
            extras = [one["extra"] for one in connections if one["conn_type"] == "trainjobs_local"]
            if extras:
                demo_work.note(
                    self.airflow.home, extras, self.airflow.api("GET", f"/variables/{INSTANCE_VARIABLE}")["value"]
                )

    def run_dag(self) -> dict[str, Any]:
        """Each task's result."""
        self.airflow.wait_for(self._unpause)
        # An interrupted demo's run would otherwise carry on beside this one.
        for stale in self._api("GET", f"{_DAG}/dagRuns?state=running&state=queued")["dag_runs"]:
            if stale["dag_run_id"].startswith("demo-"):
                self._api("PATCH", f"{_DAG}/dagRuns/{stale['dag_run_id']}", {"state": "failed"})
        self._api("POST", f"{_DAG}/dagRuns", {"dag_run_id": self.run_id, "logical_date": None})
        self.log(f"Running {DAG_ID}")
        tasks, states = f"{_DAG}/dagRuns/{self.run_id}/taskInstances", dict[str, str]()
        while set(states.values()) != {"success"}:
            time.sleep(1)
            self.watch()
            for task in self._api("GET", tasks)["task_instances"]:
                name, state = task["task_id"], task["state"]
                for record in self._new_records(name):
                    if "] epoch " in (line := str(record.get("event"))):
                        self.log(f"{name}: {line.partition('] ')[2]}")
                if state != states.get(name) and state in ("deferred", "success", "up_for_retry"):
                    self.log(f"{name}: {state}")
                if state in ("failed", "skipped"):
                    raise self._failure(name, state)
                states[name] = state
        return {name: self._api("GET", f"{tasks}/{name}/xcomEntries/return_value")["value"] for name in states}

    def classify(self, results: dict[str, Any]) -> dict[str, Any]:
        import numpy as np

        server = results["deploy_server"]
        with np.load(Path(results["preprocess"]["output_uri"]) / "test.npz") as held_out:
            images, labels = held_out["images"] / 255, held_out["labels"]
        tensor = {"name": "images", "datatype": "FP32", "shape": images.shape, "data": images.ravel().tolist()}
        url = f"{server['url']}/v2/models/{server['model_name']}/versions/{server['model_version']}/infer"
        (logits,) = sandbox.http("POST", url, {"inputs": [tensor]})["outputs"]
        right = int((np.reshape(logits["data"], logits["shape"]).argmax(1) == labels).sum())
        accuracy = right / len(labels)
        self.log(f"The server classified {right} of {len(labels)} held-out images correctly: accuracy {accuracy:.4f}")
        if accuracy < MIN_ACCURACY:
            raise TrainJobError(f"The accuracy is below {MIN_ACCURACY}. The logs are in {self._logs('train')}.")
        return {
            "accuracy": accuracy,
            "server_url": server["url"],
            "webapp_url": results["deploy_webapp"]["url"],
            "model_name": server["model_name"],
            "model_version": server["model_version"],
        }

    def report(self, result: dict[str, Any], *, keep: bool, with_ui: bool) -> None:
        if not keep and not with_ui:
            self.log("Done. Add --keep to try the page yourself, or --ui to look around Airflow.")
            return
        self.log(f"The page: {result['webapp_url']}")
        self.log(f"The server: {result['server_url']}")
        if with_ui:
            self.log(f"{self._sign_in()} Ctrl-C stops it.")
        if keep:
            self.log(f"To stop the server and the page: trainjobs stop --home {shlex.quote(str(self.airflow.home))}")

    def _sign_in(self) -> str:
        return f"Airflow: {self.airflow.url} (sign in as {sandbox.USER} with the password {self.airflow.password})."

    def _api(self, method: str, path: str, body: object = None) -> Any:
        return self.airflow.wait_for(lambda: self.airflow.api(method, path, body))

    def _unpause(self) -> None:
        try:
            self.airflow.api("PATCH", _DAG, {"is_paused": False})
        except Unavailable:
            for error in self.airflow.api("GET", "/importErrors")["import_errors"]:
                if Path(error["filename"]).stem == DAG_ID:
                    raise TrainJobError(f"Airflow cannot load {DAG_ID}:\n{error['stack_trace']}") from None
            raise

    def _logs(self, task: str) -> Path:
        return self.airflow.home / "logs" / f"dag_id={DAG_ID}" / f"run_id={self.run_id}" / f"task_id={task}"

    def _new_records(self, task: str) -> Iterator[dict[str, Any]]:
        for path in sorted(self._logs(task).glob("*.log"), key=lambda path: (".trigger." not in path.name, path)):
            lines = path.read_bytes().split(b"\n")[:-1]
            for line in lines[self._read.get(path, 0) :]:
                with contextlib.suppress(ValueError):
                    yield json.loads(line)
            self._read[path] = len(lines)

    def _failure(self, task: str, state: str) -> TrainJobError:
        self._read.clear()
        errors = [error["exc_value"] for record in self._new_records(task) for error in record.get("error_detail", [])]
        why = f": {errors[-1]}\n" if errors else ". "
        return TrainJobError(f"The task {task} ended as {state}{why}Its logs are in {self._logs(task)}")
