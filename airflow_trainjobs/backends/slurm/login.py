"""The way to a cluster's commands: a stock SSH connection, or a process on this machine."""

from __future__ import annotations

import asyncio
import hashlib
import importlib
import json
import logging
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from airflow_trainjobs.api import BadConfig, Target, Unavailable

CONNECT_SECONDS = 45
# sbatch hands its whole environment to the job, and Airflow's holds its secrets.
_KEPT_VARIABLES = ("HOME", "USER", "LOGNAME", "PATH", "LANG", "TZ", "SHELL", "SLURM_CONF", "SLURM_CONF_SERVER")
_NO_HOST_KEY_CHECK = {"no_host_key_check": "true", "ignore_hostkey_verification": "true", "known_hosts": "none"}


class Pipes(NamedTuple):
    stdin: Any
    stdout: Any  # with its errors
    close: Callable[[], object]


class Login:
    """`address` is for people. `identity` differs whenever anything about signing in does."""

    address = "this machine"
    identity = ""

    async def start(self, program: str) -> Pipes:
        """Run Python on that source."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-c", program),
            env={name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ},
            cwd=os.environ.get("HOME", "/"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        assert process.stdin
        return Pipes(process.stdin, process.stdout, process.stdin.close)


class SshLogin(Login):
    def __init__(self, target: Target, conn_id: str, python: str) -> None:
        from airflow.providers.ssh.hooks.ssh import SSHHookAsync

        importlib.import_module("asyncssh")  # here, in a thread, since it is too slow for the event loop
        connection = target.find_connection(conn_id)
        if connection is None or connection.conn_type not in ("ssh", "sftp") or not connection.host:
            raise BadConfig(
                f"The ssh_conn_id of connection {target.name!r} is {conn_id!r}, which is no SSH connection with a "
                "host. Add one of type SSH for the login node."
            )
        extra = json.loads(connection.extra or "{}")
        for key, value in _NO_HOST_KEY_CHECK.items():
            if str(extra.get(key) or "").lower() == value:
                raise BadConfig(
                    f"SSH connection {conn_id!r} turns the check of host keys off, and jobs carry secrets. Remove "
                    f"{key} from its extra, and add host_key. {_how_to_scan(connection.host, connection.port)}"
                )
        self._conn_id, self._python, self._hook = conn_id, python, SSHHookAsync
        self._how_to_scan = _how_to_scan(connection.host, connection.port)
        self.address = f"{connection.login or ''}@{connection.host}:{connection.port or 22}".lstrip("@")
        self.identity = hashlib.sha256(repr((self.address, connection.password, extra, python)).encode()).hexdigest()
        logging.getLogger("asyncssh").setLevel(logging.WARNING)

    async def start(self, program: str) -> Pipes:
        import asyncssh

        connection = await self._connect()
        # A login shell, since that is where a site puts Slurm and its modules on the path.
        command = shlex.join(["bash", "-lc", 'exec "$0" -c "$1"', self._python, program])
        try:
            process = await connection.create_process(command, encoding=None, stderr=asyncssh.STDOUT)
        except BaseException as error:
            connection.close()
            if isinstance(error, asyncssh.Error | OSError):
                raise Unavailable(f"{self.address} started no command: {error}") from None
            raise
        return Pipes(process.stdin, process.stdout, connection.close)

    async def _connect(self) -> Any:
        import asyncssh

        fix = f"SSH connection {self._conn_id!r}"
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await self._hook(self._conn_id).get_conn()
        except asyncssh.HostKeyNotVerifiable:
            raise BadConfig(
                f"The host key of {self.address} is unknown, or has changed. Ask the site for the right one, and set "
                f"it as host_key in the extra of {fix}. {self._how_to_scan}"
            ) from None
        except asyncssh.PermissionDenied:
            raise BadConfig(
                f"{self.address} refused the key or password. Check the user and key of {fix}, and that the "
                "public key is in that user's ~/.ssh/authorized_keys."
            ) from None
        except (ValueError, FileNotFoundError, PermissionError) as error:
            raise BadConfig(f"A key in the extra of {fix} cannot be read: {error}. Correct it.") from None
        except Exception as error:  # of the network, or of Airflow's lookup
            raise Unavailable(f"{self.address} cannot be reached: {error or type(error).__name__}") from None


def _how_to_scan(host: str, port: int | None) -> str:
    command = f"ssh-keyscan -p {port or 22} {host}"
    return f"`{command}` prints the keys that are offered: take one line, without the host's name at its start."


def login_for(target: Target, python: str) -> Login:
    conn_id = str(target.extra.get("ssh_conn_id") or "").strip()
    return SshLogin(target, conn_id, python) if conn_id else Login()
