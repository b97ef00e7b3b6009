"""A real Ray cluster on loopback, with token auth: a head that runs no work, and a worker with one logical GPU.

TEST_RAY_ENVIRONMENT names a virtual environment whose Ray runs the nodes. Before trying another version, read its
source for what `environment` relies on.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest

from airflow_trainjobs.testing import Lab
from tests.harness.processes import free_port
from tests.labs.empty_cluster import empty_cluster

REPOSITORY = Path(__file__).parents[2]
OTHER_ENVIRONMENT = os.environ.get("TEST_RAY_ENVIRONMENT")
PROGRAMS = Path(OTHER_ENVIRONMENT, "bin").absolute() if OTHER_ENVIRONMENT else Path(sys.executable).parent
# docker-compose.yaml is checked against these.
HEAD_COMMAND = ["ray", "start", "--head", "--block", "--num-cpus=0", "--num-gpus=0", "--disable-usage-stats"]
NODE_SETTINGS = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}
_QUIET = {
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_NUM_THREADS": "1",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_num_workers_soft_limit": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_health_check_period_ms": "1000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}


class RayLab(Lab):
    target = "ray"
    job_defaults = {}  # noqa: RUF012

    def __init__(self):
        # Not pytest's folder: Ray's socket paths must fit 107 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="ray-"))
        self.workspace = self.folder / "workspace"
        self.workspace.mkdir()
        self.token = secrets.token_hex(16)
        self.port, self.serve_port, self._gcs_port = free_port(), free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.api = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {self.token}"}, timeout=120, trust_env=False
        )
        self._nodes = {}

    def connection(self):
        extra = {"serve_url": f"http://127.0.0.1:{self.serve_port}", "trainjobs": {"workspace": str(self.workspace)}}
        return {"conn_type": "ray", "host": "127.0.0.1", "port": self.port, "password": self.token, "extra": extra}

    @contextlib.contextmanager
    def elsewhere(self):
        with empty_cluster() as port:
            yield {**self.connection(), "port": port}

    def jobs(self, prefix):
        return {
            job["submission_id"]: job["status"] in ("PENDING", "RUNNING")
            for job in self.api.get("/api/jobs/").raise_for_status().json()
            if (job["submission_id"] or "").startswith(prefix)
        }

    def record(self, name):
        return self.api.get(f"/api/jobs/{name}").raise_for_status().json()

    def version(self):
        text = self.api.get("/api/version").raise_for_status().json()["ray_version"]
        return tuple(map(int, text.split(".")[:2]))

    def environment(self):
        home = self.folder / "home"
        home.mkdir(exist_ok=True)
        # Without this file a head asks the clouds' metadata addresses where it runs, even with usage stats off.
        (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        return {
            **NODE_SETTINGS,
            **_QUIET,
            "HOME": str(home),
            "PATH": f"{PROGRAMS}{os.pathsep}{os.defpath}",
            "LANG": "C.UTF-8",
            "RAY_AUTH_TOKEN": self.token,
            # It also reports that usage stats are off. The dashboard refuses that report.
            "RAY_USAGE_STATS_REPORT_URL": f"{self.url}/usage",
            # Despite its name, this is what keeps every Ray process on loopback.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        self._start_node(
            "head",
            [
                *HEAD_COMMAND,
                "--node-ip-address=127.0.0.1",
                f"--port={self._gcs_port}",
                f"--dashboard-port={self.port}",
                f"--dashboard-agent-listen-port={free_port()}",
                # A node gives its agents only seconds to say which ports they chose, too few on a busy machine.
                f"--dashboard-agent-grpc-port={free_port()}",
                f"--metrics-export-port={free_port()}",
                f"--runtime-env-agent-port={free_port()}",
                f"--ray-client-server-port={free_port()}",
                "--no-monitor",
                "--include-log-monitor=false",  # the worker's reads the same folder
                "--min-worker-port=0",
                "--max-worker-port=0",
                f"--object-store-memory={80 * 2**20}",
                f"--temp-dir={self.folder}",
            ],
            lambda: len(self._live_nodes()) == 1,
        )
        self.start_worker()

    def start_worker(self):
        self.worker_port = free_port()
        self._join("worker", self.worker_port, gpus=1)

    @contextlib.contextmanager
    def cpu_worker(self):
        """One more node for a while, with no GPU. Yields its id."""
        node = self._join("cpu_worker", free_port(), gpus=0)
        try:
            yield node
        finally:
            self._kill("cpu_worker")
            self._wait_for(lambda: node not in self._live_nodes())

    def replace_worker(self):
        self._kill("worker")
        self.start_worker()

    def restart_head(self):
        self.stop()
        self.start()

    def stop(self):
        for node in list(self._nodes):
            self._kill(node)

    def processes(self, node):
        """By a mark in their environment, since jobs leave their parents' sessions and can outlive them."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("RAY_LAB_NODE") == f"{self.folder}/{node}":
                    found.append(process)
        with contextlib.suppress(psutil.Error):
            found += psutil.Process(self._nodes[node].pid).children(recursive=True)
        return set(found)

    def _join(self, node, port, gpus):
        known = self._live_nodes()
        arguments = [f"127.0.0.1:{self._gcs_port}", self.folder, gpus, port, *(free_port() for _ in range(3))]
        self._start_node(
            node,
            ["python", "-m", "tests.labs.ray_worker", *map(str, arguments)],
            lambda: self._live_nodes() - known and httpx.get(f"http://127.0.0.1:{port}", trust_env=False),
        )
        return (self._live_nodes() - known).pop()

    def _start_node(self, node, command, is_ready):
        """A raylet aborts if its agent takes over 15 s to start, as it may on a busy machine."""
        for _ in range(4):
            self._launch(node, command)
            self._wait_for(lambda: self._has_lost_its_raylet(node) or is_ready())
            if not self._has_lost_its_raylet(node):
                return
            self._kill(node)
        raise RuntimeError(f"The raylet of the {node} aborted each time. Its logs are in {self.folder}.")

    def _has_lost_its_raylet(self, node):
        for child in psutil.Process(self._nodes[node].pid).children():
            with contextlib.suppress(psutil.Error):
                if child.name() == "raylet" and child.status() == psutil.STATUS_ZOMBIE:
                    return True
        return False

    def _launch(self, node, command):
        with (self.folder / f"{node}.log").open("ab") as log:
            self._nodes[node] = subprocess.Popen(
                command,
                env={**self.environment(), "RAY_LAB_NODE": f"{self.folder}/{node}"},
                cwd=REPOSITORY,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _kill(self, node):
        for _ in range(2):  # the second pass finds whatever was starting during the first
            for process in self.processes(node):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._nodes[node].kill()
        self._nodes.pop(node).wait()

    def _live_nodes(self):
        nodes = self.api.get("/api/v0/nodes").raise_for_status().json()["data"]["result"]["result"]
        return {node["node_id"] for node in nodes if node["state"] == "ALIVE"}

    def _wait_for(self, condition):
        deadline = time.monotonic() + 300
        while time.monotonic() < deadline and all(node.poll() is None for node in self._nodes.values()):
            with contextlib.suppress(httpx.HTTPError, json.JSONDecodeError):
                if condition():
                    return
            time.sleep(0.5)
        logs = "\n".join(path.read_text()[-3000:] for path in self.folder.glob("*.log"))
        raise RuntimeError(f"Ray did not start:\n{logs}")


@contextlib.contextmanager
def running_lab():
    lab = RayLab()
    try:
        lab.start()
        yield lab
    finally:
        lab.stop()
        lab.api.close()
        shutil.rmtree(lab.folder, ignore_errors=True)


@pytest.fixture(scope="session")
def ray_lab():
    with running_lab() as lab:
        yield lab
