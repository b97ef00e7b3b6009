"""Signing in, with no server."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest

from airflow_trainjobs.api import BadConfig, Unavailable
from airflow_trainjobs.backends.slurm import session
from airflow_trainjobs.backends.slurm.login import Login, Pipes, SshLogin


def ssh_login(**extra):
    fields = {"conn_type": "ssh", "host": "login.invalid", "port": 2222, "login": "me", "password": None}
    connection = SimpleNamespace(extra=json.dumps(extra), **fields)
    return SshLogin(SimpleNamespace(name="hpc", find_connection=lambda _: connection), "login", "python3")


async def call_once(login):
    joined = session.Session.join(login)
    try:
        await joined.call("find_jobs")
    finally:
        await joined.leave()


@pytest.mark.parametrize(
    ("extra", "key"),
    [
        ({"no_host_key_check": True}, "no_host_key_check"),
        ({"no_host_key_check": None, "ignore_hostkey_verification": "true"}, "ignore_hostkey_verification"),
        ({"known_hosts": "None"}, "known_hosts"),
    ],
)
def test_every_way_to_skip_the_check_of_host_keys_is_refused(extra, key):
    with pytest.raises(BadConfig, match=f"Remove {key} .* -p 2222 .* without the host's name"):
        ssh_login(**extra)


def test_asyncssh_is_imported_before_the_event_loop_needs_it(monkeypatch):
    ssh_login()
    monkeypatch.setitem(sys.modules, "asyncssh", None)
    with pytest.raises(ImportError, match="asyncssh"):
        ssh_login()


async def test_a_refused_key_is_not_offered_again_by_the_next_backend(monkeypatch):
    monkeypatch.setattr(session, "_refusals", {})
    tries = []

    class Refusing(Login):
        async def start(self, program):
            tries.append(program)
            raise BadConfig("It refused the key.")

    for _ in range(2):
        with pytest.raises(BadConfig, match="refused the key"):
            await call_once(Refusing())
    assert len(tries) == 1


async def test_a_login_node_that_hangs_up_is_quoted():
    class HangingUp(Login):
        async def start(self, program):
            output = asyncio.StreamReader()
            output.feed_data(b"Welcome\nYour password has expired.\n")
            output.feed_eof()
            return Pipes(None, output, lambda: None)

    with pytest.raises(Unavailable, match="Your password has expired"):
        await call_once(HangingUp())
