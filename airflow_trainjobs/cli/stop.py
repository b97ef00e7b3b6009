"""`trainjobs stop`: takes down servers and pages, which outlive the tasks that deployed them."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from airflow_trainjobs.cli import demo_work, sandbox
from airflow_trainjobs.cli.common import add_command, print_json
from airflow_trainjobs.compat.command_line import load_airflow
from airflow_trainjobs.core.errors import BadConfig, Unavailable


def register(commands: Any) -> None:
    summary = "take down inference servers and pages, and keep their published models"
    parser = add_command(commands, "stop", run, summary, "local inference")
    parser.add_argument("target", nargs="?", help="a connection id (default: local, and the demo's)")
    parser.add_argument("name", nargs="?", help="one server or page (default: all of ours there)")
    parser.add_argument("--home", type=Path, metavar="DIR", help="the folder that `trainjobs demo --home` was given")
    parser.add_argument("--any-owner", action="store_true", help="also those that another Airflow deployed")


def run(arguments: argparse.Namespace) -> None:
    target = arguments.target
    demo_home = None if target else sandbox.default_home()
    if arguments.home:
        if target not in (None, "local"):
            raise BadConfig("A demo runs only on the local target. Give a target or --home, not both.")
        target, demo_home = None, arguments.home.expanduser().resolve()
        if not (demo_home / sandbox.MARKER).exists():
            raise BadConfig(f"No demo has run in {demo_home}. Give the folder that `trainjobs demo` printed.")
    elif Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser().exists():
        target = target or "local"
    if demo_home and not (demo_home / sandbox.MARKER).exists():
        demo_home = None  # loading Airflow there would leave files that make the first demo refuse the folder
    if demo_home and not target:
        sandbox.enter(demo_home)
    if target:
        load_airflow()
    stopped: list[str] = []
    left: list[str] = []
    if demo_home:
        stopped += asyncio.run(demo_work.stop_serving(demo_home, arguments.name))
    if target:
        stopped_there, left = asyncio.run(_stop(target, arguments.name, arguments.any_owner))
        stopped += stopped_there
    if arguments.name and left and not stopped:
        raise BadConfig("\n".join(left))
    for message in left:
        print(f"trainjobs: {message}", file=sys.stderr)
    if arguments.name and not stopped:
        raise BadConfig(f"No server or page named {arguments.name!r} is running. Leave the name out to stop them all.")
    if arguments.json:
        print_json({"stopped": stopped})
    elif stopped:
        print("\n".join(f"Stopped {name}" for name in stopped))
    else:
        print("Nothing was stopped." if left else "No server or page is running.")


async def _stop(target: str, name: str | None, any_owner: bool) -> tuple[list[str], list[str]]:
    """The names of those that were stopped, and a message for each that was left."""
    from airflow_trainjobs.backends.local.serving import host_in
    from airflow_trainjobs.settings import airflow_home
    from airflow_trainjobs.targets import open_serving

    left = []
    async with contextlib.AsyncExitStack() as stack:
        try:
            host = await stack.enter_async_context(open_serving(target))
        except Unavailable as error:
            if target != "local":
                raise
            print(f"trainjobs: {error} Looking in the default workspace.", file=sys.stderr)
            host = host_in(airflow_home())
        instance = None if any_owner else _instance_id()
        # With no id to go by, what runs in this Airflow's own folder is still its own.
        workspace = Path(str(host.target.workspace))
        is_at_home = host.target.declaration.is_local and workspace.is_relative_to(airflow_home())
        if any_owner or (instance is None and is_at_home):
            return await host.stop(name), []

        def may_stop(found: str, mark: str | None) -> bool:
            if mark is None or (instance and mark == host.mark(instance)):
                return True
            whose = f"another Airflow ({mark})" if instance else f"Airflow {mark}, and no id of this one can be read"
            left.append(
                f"Left {found} alone: it belongs to {whose}. "
                f"Stop it from that Airflow, or run: trainjobs stop {target} {found} --any-owner"
            )
            return False

        return await host.stop(name, may_stop), left


def _instance_id() -> str | None:
    """None if this Airflow has none yet, or has no database here."""
    from airflow_trainjobs.compat.database import TasksFromDatabase
    from airflow_trainjobs.settings import configured_instance_id

    try:
        return configured_instance_id() or TasksFromDatabase().instance_id()
    except BadConfig:
        return None
