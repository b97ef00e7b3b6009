"""Where `trainjobs run` prints: the job's lines and its result on standard output, and the rest on standard error."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, TextIO

from airflow_trainjobs.cli.run.arguments import in_our_terms
from airflow_trainjobs.core.logs import readable
from airflow_trainjobs.core.money import format_cost
from airflow_trainjobs.core.values import format_seconds

_JOB_LINE = re.compile(r"\[[^\s\]]+:\d+\] ")


class Terminal:
    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self.on_closed: Callable[[], None] = lambda: None

    def log(self, line: str) -> None:
        if _JOB_LINE.match(line):
            self._write(sys.stderr if self._as_json else sys.stdout, line)
        else:
            self._write(sys.stderr, in_our_terms(line))

    def show_result(self, result: Mapping[str, Any]) -> None:
        if self._as_json:
            self._write(sys.stdout, json.dumps(result, indent=2))
            return
        seconds = result["duration_seconds"]
        took = "" if seconds is None else f" in {format_seconds(seconds)}"
        facts = [("files", result["output_uri"])] if result["output_uri"] else []
        if result["cost"] is not None:
            facts.append(("cost", format_cost(result["cost"])))
        facts += [("metric", f"{name} = {json.dumps(value)}") for name, value in result["metrics"].items()]
        facts += [("output", f"{name} = {json.dumps(value)}") for name, value in result["outputs"].items()]
        lines = [f"  {kind:7} {readable(text)}" for kind, text in facts]
        self._write(sys.stdout, "\n".join([f"{result['job']} succeeded{took}.", *lines]))

    def show_failure(
        self, job: str | None, target: str, cause: str, message: str, diagnosis: str | None = None
    ) -> None:
        message = in_our_terms(message)
        self._write(sys.stderr, f"trainjobs: {message}")
        if self._as_json:
            failure = {"job": job, "target": target, "cause": cause, "message": message}
            if diagnosis:
                failure["diagnosis"] = diagnosis
            self._write(sys.stdout, json.dumps(failure, indent=2))

    def _write(self, stream: TextIO, text: str) -> None:
        """Never raises, since a job must be stopped in good order when nobody reads any more."""
        try:
            encoding = stream.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
        except OSError:  # a closed pipe, or a terminal that has gone
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            self.on_closed()
