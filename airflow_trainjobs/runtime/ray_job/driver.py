"""A job's entrypoint on Ray: `python -m trainjobs_runtime.ray_job.driver CONFIG_JSON`.

It prints every replica's lines as `[replica number] text`. Ray serves only the end of a log, and the numbers let a
reader ask for just what it lacks. It ends by filing a verdict in Ray's record of the job, which outlasts this node.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
from typing import Any

from .runner import NodeLost, Runner, place

VERDICT = "trainjobs.verdict"
STARTED = "trainjobs.started_at"
TOO_LATE = "The job got its resources only after its start_timeout, so its program was not started."
_LONGEST_WAIT = 30 * 86400


class Log:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0

    def write(self, replica: str, lines: list[bytes]) -> None:
        name = replica.encode()
        # A full disk must not take the job down.
        with self._lock, contextlib.suppress(OSError):
            numbered = [b"[%s %d] %s\n" % (name, n, line) for n, line in enumerate(lines, self._count + 1)]
            self._count += len(lines)
            sys.stdout.buffer.write(b"".join(numbered))
            sys.stdout.buffer.flush()


def _follow(name: str, runner: Runner, log: Log, endings: queue.SimpleQueue[Any]) -> None:
    rest = b""
    try:
        while isinstance(chunk := runner.read(), bytes):
            *lines, rest = (rest + chunk).split(b"\n")
            log.write(name, lines)
        ending = chunk
    except NodeLost as error:
        ending = {"lost": str(error)}
    except Exception as error:
        ending = {"lost": repr(error)}
    log.write(name, [rest] if rest else [])
    endings.put({"name": name, **ending})


def _supervise(config: dict[str, Any], runners: list[Runner], hosts: list[str]) -> dict[str, Any]:
    log, names = Log(), config["replicas"]
    endings: queue.SimpleQueue[Any] = queue.SimpleQueue()
    signal.signal(signal.SIGTERM, lambda *_: endings.put("cancelled"))
    verdict: dict[str, Any] = {"started_at": time.time()}
    for rank, runner in enumerate(runners):
        runner.start({**config, "rank": rank, "hosts": hosts})
        threading.Thread(target=_follow, args=(names[rank], runner, log, endings), daemon=True).start()
    with contextlib.suppress(Exception):  # Ray itself records only when a job was submitted
        _add_metadata(config["name"], STARTED, str(verdict["started_at"]))

    ended: dict[str, Any] = {}
    while len(ended) < len(names):
        has_deadline = config["deadline"] and "cause" not in verdict
        left = config["deadline"] - time.time() if has_deadline else _LONGEST_WAIT
        try:
            ending = endings.get(timeout=max(0, left))
        except queue.Empty:
            ending = "timeout" if config["deadline"] else None
        if isinstance(ending, str):
            verdict.setdefault("cause", ending)
        elif ending:
            ended[ending["name"]] = ending
            # The others see a dead node's connections break, and crash, well before Ray reports it.
            if "lost" in ending and verdict.get("cause") in (None, "program_error"):
                verdict.update(cause="lost", blame=ending["name"], message=ending["lost"][:2000])
            elif ending.get("exit_code") and "cause" not in verdict:
                verdict.update(cause="program_error", blame=ending["name"])
        if "cause" in verdict:
            for runner in runners:
                runner.stop()

    verdict["replicas"] = [{key: ended[name].get(key) for key in ("name", "exit_code", "where")} for name in names]
    verdict["outputs"] = {key: value for name in names[::-1] for key, value in ended[name].get("outputs", {}).items()}
    verdict["metrics"] = ended[names[0]].get("metrics", {})
    return verdict


def run(config: dict[str, Any]) -> dict[str, Any]:
    def seconds_to_start() -> float:
        limits = (config["start_by"], config["deadline"])
        return min(limit - time.time() if limit else _LONGEST_WAIT for limit in limits)

    too_late = {"cause": "no_capacity", "message": TOO_LATE}
    if seconds_to_start() <= 0:
        return too_late
    try:
        if len(config["replicas"]) == 1:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                hosts = [f"127.0.0.1:{probe.getsockname()[1]}"]
            return _supervise(config, [Runner()], hosts)
        runners = place(config, seconds_to_start())
        if not runners:
            return {"cause": "no_capacity", "message": f"Ray found no room for every replica's {config['bundle']}."}
        hosts = [runner.address() for runner in runners]
        return _supervise(config, runners, hosts) if seconds_to_start() > 0 else too_late
    except NodeLost as error:
        return {"cause": "lost", "message": str(error)[:2000]}


def _add_metadata(name: str, field: str, text: str) -> None:
    """Ray has no public way to add to a job's metadata. It carries ours over when it writes the final status."""
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    store, key = GcsClient(address=os.environ["RAY_ADDRESS"]), f"_ray_internal_job_info_{name}".encode()
    record = json.loads(store.internal_kv_get(key, b"job"))
    record["metadata"][field] = text
    store.internal_kv_put(key, json.dumps(record).encode(), True, b"job")


def main(config: dict[str, Any]) -> int:
    for stream in (sys.stdout, sys.stderr):
        # Unbuffered, Ray's own warnings come in two writes, and a replica's line between them would lose its number.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(write_through=False, line_buffering=True)
    verdict = {"version": 1, **run(config)}
    text = json.dumps(verdict, separators=(",", ":"))
    try:
        _add_metadata(config["name"], VERDICT, text)
    except Exception:
        print(VERDICT, text, flush=True)
    if "cause" not in verdict:
        return 0
    blamed = [one["exit_code"] for one in verdict.get("replicas", []) if one["name"] == verdict.get("blame")]
    return blamed[0] if blamed and blamed[0] else 1


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
