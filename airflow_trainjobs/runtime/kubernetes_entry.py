"""The bootstrap in a pod: `python kubernetes_entry.py CONFIG_JSON WORD...`. Its result is the termination message."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from . import kubernetes_mpi, kubernetes_ray
from .bootstrap.console import log
from .bootstrap.folders import make_common_folder
from .bootstrap.launch import STOPPED
from .bootstrap.replica import run
from .bootstrap.report import LINE_BYTES, print_result
from .bootstrap.stage import folders_in_environment
from .kubernetes_peers import meet

TERMINATION_LOG = Path("/dev/termination-log")
MESSAGE_BYTES = 3800
UNCUT_BYTES = 1000  # a pod's containers share 12 KiB of messages, so a longer one may be cut
HOLD_SECONDS = 600


def join(parts: Path, destination: Path) -> None:
    """Put code on the volume, where it appears only when whole."""
    make_common_folder(destination.parent)
    with tempfile.NamedTemporaryFile(dir=destination.parent, delete=False) as file:
        for part in sorted(parts.glob("[0-9]*")):
            file.write(part.read_bytes())
    Path(file.name).chmod(0o644)
    Path(file.name).replace(destination)


def place(config: dict[str, Any]) -> dict[str, Any]:
    """This replica's rank and peers. Kubeflow's own variables count pods, where PyTorch counts processes."""
    index = os.environ.get("TRAINJOB_REPLICA_INDEX") or os.environ.get("JOB_COMPLETION_INDEX") or 0
    found: dict[str, Any] = {"rank": config.get("first_rank", 0) + int(index)}
    if "TF_CONFIG" in os.environ and config.get("framework") == "tensorflow":
        found["framework"] = None
    elif "hosts" not in config:
        lead = f"{os.environ.get('MASTER_ADDR', 'localhost')}:{os.environ.get('MASTER_PORT', 29500)}"
        found["hosts"] = [lead] * config["replicas"]
    return found


def leave_result(result: dict[str, Any]) -> None:
    """What may not fit in the termination message ends the log, where rotation does not reach it."""
    message = json.dumps({"trainjob": 1, "final": True, **result}, separators=(",", ":"))
    if len(message) <= UNCUT_BYTES:
        with contextlib.suppress(OSError):
            TERMINATION_LOG.write_text(message)
            return
    # The first release, which may yet collect this job during an upgrade, reads only plain reports.
    reports = [{"outputs": {name: value}} for name, value in result["outputs"].items()]
    for report in [{"metrics": result["metrics"]}, *reports]:
        line = json.dumps({"trainjob": 1, **report})
        if len(line) < LINE_BYTES:
            print(line, flush=True)
    print_result(result)
    message = json.dumps({"trainjob": 1, "final": True, "pieces": True, **result}, separators=(",", ":"))
    if len(message) > MESSAGE_BYTES:
        message = json.dumps({"trainjob": 1, "final": False, "pieces": True})
    with contextlib.suppress(OSError):
        TERMINATION_LOG.write_text(message)


def has_run_before(scratch: Path) -> bool:
    """Trainer restarts a crashed container, whose peers have moved on, and whose failure is for the task to handle."""
    started, held = scratch / "started", scratch / "held"
    if not started.exists():
        started.touch()
        return False
    log("the program has failed, and is not run again in this pod")
    if not held.exists():
        # A pod keeps only its last crash, so that one is left in sight until the task has seen it.
        held.touch()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))
        time.sleep(HOLD_SECONDS)
    return True


def main() -> int:
    if sys.argv[1] == "--join":
        join(Path(sys.argv[2]), Path(sys.argv[3]))
        return 0
    if sys.argv[1] == "--mpi":
        return kubernetes_mpi.STEPS[sys.argv[2]](Path(sys.argv[3]), sys.argv[4:])
    if sys.argv[1] == "--ray-driver":
        return kubernetes_ray.drive()
    if sys.argv[1] == "--ray-worker":
        return kubernetes_ray.prepare_worker()
    config = json.loads(sys.argv[1])
    if config.get("runs_once") and has_run_before(Path(config["scratch"])):
        return 1
    config.update(place(config), command=sys.argv[2:], make_folders=list(folders_in_environment().values()))
    finish = meet()
    if config.get("role") == "mpi":  # mpirun expects the same paths on every node
        code, result = kubernetes_mpi.run_replica(config)
    else:
        code, result = run({**config, "scratch": tempfile.mkdtemp(dir=config["scratch"])})
    if not code:  # otherwise the message stays empty, so that Kubernetes puts the log's last lines there
        finish()
        leave_result(result)
    return code
