"""`trainjobs check`."""

from __future__ import annotations

import argparse
from typing import Any

from airflow_trainjobs.cli.check.result import Level
from airflow_trainjobs.cli.common import add_command, print_json, print_table, warn_if_out_of_reach
from airflow_trainjobs.compat.command_line import load_airflow


def register(commands: Any) -> None:
    summary = "try a target's credentials, permissions and workspace, and how Airflow is set up for jobs"
    parser = add_command(commands, "check", _check, summary, "local")
    parser.add_argument("target", help="a connection id, or local")
    parser.add_argument("--strict", action="store_true", help="count a warning, or a skipped check, as a problem")


def _check(arguments: argparse.Namespace) -> int:
    load_airflow()
    from airflow_trainjobs.cli.check.airflow_side import check_airflow
    from airflow_trainjobs.hooks.jobs import TrainJobHook

    warn_if_out_of_reach(target := arguments.target.strip())
    rows = [result._asdict() for result in TrainJobHook(target).check()]
    # Scripts rely on `ok` and the exit code to mean the target, even where no Airflow runs.
    for subject, level, message in check_airflow(target):
        ok = level is Level.OK or not arguments.strict
        rows.append({"subject": subject, "ok": ok, "message": message, "level": str(level)})
    if arguments.json:
        print_json(rows)
    else:
        table = [
            {
                "result": row.get("level", "ok") if row["ok"] else "PROBLEM",
                "check": row["subject"],
                "detail": row["message"],
            }
            for row in rows
        ]
        print_table(table, "Nothing to check.")
    return int(not all(row["ok"] for row in rows))
