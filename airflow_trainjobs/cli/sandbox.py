"""The demo's own Airflow: its real components as separate processes, on SQLite and loopback, in one folder."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from airflow_trainjobs.backends.local.processes import ProcessId, stop_tree
from airflow_trainjobs.core.errors import BadConfig, TrainJobError, Unavailable

MARKER = "trainjobs-demo.lock"
USER = "admin"
_START_SECONDS = 600
_OPTIONS = {"db": ["migrate"], "scheduler": ["--skip-serve-logs"], "triggerer": ["--skip-serve-logs"]}
_MOST_RESTARTS, _RESTARTS_SECONDS = 3, 300  # a component that dies more often than this will not recover
T = TypeVar("T")


def default_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "trainjobs" / "demo"


def loopback() -> str:
    """The components' host name, so that Airflow looks for logs nowhere else."""
    return "127.0.0.1"


def enter(home: Path) -> None:
    """Make this process and its children forget the user's own Airflow. Call it before importing Airflow."""
    for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
        del os.environ[name]
    os.environ["AIRFLOW_HOME"] = str(home)


@contextlib.contextmanager
def claim(home: Path) -> Iterator[None]:
    try:
        if home.is_dir() and not (home / MARKER).exists() and any(home.iterdir()):
            raise BadConfig(f"{home} holds files that are not the demo's. Give --home a new or empty folder.")
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (home / MARKER).open("a")
    except OSError as error:
        raise BadConfig(f"The demo cannot write to {home} ({error.strerror}). Give --home another folder.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadConfig(f"Another demo is running in {home}. Stop it, or give --home another folder.") from None
        yield


def http(method: str, url: str, body: object = None, token: str = "") -> Any:
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})}
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers, method=method)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise Unavailable(f"{method} {url} answered {error.code}: {error.read(500).decode(errors='replace')}") from None
    except OSError as error:
        raise Unavailable(f"{method} {url} got no answer: {error}") from None


def _free_port(preferred: int) -> int:
    with contextlib.suppress(OSError), socket.create_server((loopback(), preferred)) as probe:
        return probe.getsockname()[1]
    return _free_port(0)


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        stop_tree(ProcessId.of(process.pid), grace=0)
    # What a crashed component left behind is still in its group.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Sandbox:
    def __init__(self, home: Path, preferred_port: int = 0) -> None:
        self.home = home
        self.port = _free_port(preferred_port)
        self.url = f"http://{loopback()}:{self.port}"
        self.password = secrets.token_hex(8)
        self.log: Callable[[str], None] = print
        self._token = ""
        self._env: dict[str, str] = {}
        self._restarts: dict[str, list[float]] = {}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self) -> None:
        self._env = self._environment()
        (self.home / "logs").mkdir(exist_ok=True)
        (self.home / "passwords.json").touch(mode=0o600)
        (self.home / "passwords.json").write_text(json.dumps({USER: self.password}))
        if self._spawn("db").wait():
            raise self._crashed("db")
        del self._processes["db"]
        for name in ("api-server", "dag-processor", "triggerer"):
            self._spawn(name)
        credentials = {"username": USER, "password": self.password}
        self._token = self.wait_for(lambda: http("POST", f"{self.url}/auth/token", credentials))["access_token"]
        # Last, since a task that was waiting fails if it starts before the API server answers.
        self.wait_for(lambda: http("GET", f"{self.url}/execution/health"))
        self._spawn("scheduler")

    def stop(self) -> None:
        # Nothing here holds state worth a graceful stop, which takes Airflow ten seconds.
        for process in reversed(self._processes.values()):
            _end(process)
        self._processes.clear()

    def api(self, method: str, path: str, body: object = None) -> Any:
        return http(method, f"{self.url}/api/v2{path}", body, self._token)

    def check(self) -> None:
        """Start again whatever has died."""
        for name, process in list(self._processes.items()):
            if process.poll() is None:
                continue
            recent = [at for at in self._restarts.get(name, []) if at > time.monotonic() - _RESTARTS_SECONDS]
            if len(recent) >= _MOST_RESTARTS:
                raise self._crashed(name)
            self._restarts[name] = [*recent, time.monotonic()]
            self.log(f"airflow {name} stopped, so it is started again. Its output is in {self._log_path(name)}")
            _end(process)
            self._spawn(name)

    def wait_for(self, ask: Callable[[], T]) -> T:
        """Ask until Airflow answers."""
        return tenacity.Retrying(
            before=lambda _: self.check(),
            retry=tenacity.retry_if_exception_type(Unavailable),
            stop=tenacity.stop_after_delay(_START_SECONDS),
            wait=tenacity.wait_fixed(0.3),
            reraise=True,
        )(ask)

    def _spawn(self, name: str) -> subprocess.Popen[bytes]:
        with self._log_path(name).open("ab" if name in self._restarts else "wb") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", "airflow", name, *_OPTIONS.get(name, [])],
                env=self._env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self._processes[name]

    def _log_path(self, name: str) -> Path:
        return self.home / "logs" / f"{name}.out"

    def _crashed(self, name: str) -> TrainJobError:
        tail = "\n".join(self._log_path(name).read_text(errors="replace").splitlines()[-15:])
        return TrainJobError(f"airflow {name} stopped. The end of {self._log_path(name)}:\n{tail}")

    def _environment(self) -> dict[str, str]:
        key = self.home / "fernet.key"
        if not key.exists():
            key.touch(mode=0o600)
            key.write_bytes(base64.urlsafe_b64encode(secrets.token_bytes(32)))
        sections: dict[str, dict[str, object]] = {
            "core": {
                "load_examples": False,
                "parallelism": 4,
                "fernet_key": key.read_text(),
                "execution_api_server_url": f"{self.url}/execution/",
                "hostname_callable": f"{__name__}.loopback",
                "simple_auth_manager_users": f"{USER}:admin",
                "simple_auth_manager_passwords_file": self.home / "passwords.json",
                "dagbag_import_timeout": 180,
            },
            "database": {"sql_alchemy_connect_args": "airflow_trainjobs.compat.sqlite.CONNECT_ARGS"},
            "api": {"host": loopback(), "port": self.port, "base_url": self.url, "secret_key": secrets.token_hex(16)},
            "api_auth": {"jwt_secret": secrets.token_hex(64)},
            "workers": {"execution_api_timeout": 60},  # the API server takes seconds over its first such request
            "trainjobs": {"hold_back": 5},  # or the first worker, which waits for the API server, looks a busy one
            "scheduler": {"scheduler_idle_sleep_time": 0.5, "orphaned_tasks_check_interval": 30},
            "dag_processor": {"parsing_processes": 1, "min_file_process_interval": 300, "refresh_interval": 10},
        }
        settings = {
            f"AIRFLOW__{section}__{option}".upper(): str(value)
            for section, options in sections.items()
            for option, value in options.items()
        }
        # A job's `python` must be this one, whether or not its environment is activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), loopback()]))
        return {**os.environ, **settings, "PATH": path, "no_proxy": no_proxy, "NO_PROXY": no_proxy}
