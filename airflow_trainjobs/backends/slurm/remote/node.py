"""What a job runs: `node.py batch` on its first node, which has srun start `node.py replica` on each.

The two talk through srun's pipes, so that no order waits on a network disk's cache. Slurm can only signal all of a
step's processes at once, and this way a stop reaches the bootstrap alone.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any

HERE = Path(__file__).absolute().parent
MARK = "trainjobs-replica "
STOPPED = 128 + signal.SIGTERM
# The shell outlives a signal to the whole step, and reports a replica that could not speak for itself.
_WRAPPER = f'trap : TERM; "$@"; echo "{MARK}{{\\"rank\\": $SLURM_PROCID, \\"gone\\": $?}}"'
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _load(name: str) -> Any:
    return json.loads((HERE / name).read_text())


def _save(name: str, value: object) -> None:
    partial = HERE / f".{name}"
    partial.write_text(json.dumps(value))
    partial.replace(HERE / name)


def batch() -> int:
    try:
        (HERE / "claim").symlink_to(os.environ["SLURM_JOB_ID"])
    except FileExistsError:
        print("Another job has already taken this work, so this one does nothing.")
        return 0
    launch = _load("launch.json")
    ending: dict[str, Any] = {"version": 1, "stopped": None, "replicas": {}, "blamed": None}
    if (HERE / "cancelled.json").exists():
        ending["stopped"] = "told"
    elif time.time() >= min(launch["start_by"] or float("inf"), launch["deadline"] or float("inf")):
        ending["stopped"] = "too_late"
    else:
        ending["started_at"] = time.time()
        (_run_script if launch["is_script"] else _run_replicas)(launch, ending)
    (HERE / "environment.json").unlink(missing_ok=True)
    _save("ending.json", {**ending, "finished_at": time.time()})
    if ending["blamed"] is not None:
        return ending["replicas"][ending["blamed"]]["exit_code"]
    return STOPPED if ending["stopped"] else 0


def _run_replicas(launch: dict[str, Any], ending: dict[str, Any]) -> None:
    news: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    signal.signal(signal.SIGTERM, lambda *_: news.put({"stop": "told"}))
    signal.signal(signal.SIGUSR1, lambda *_: news.put({"stop": "warned"}))  # of its time limit, or of pre-emption
    signal.signal(signal.SIGUSR2, lambda *_: news.put({"stacks": True}))
    if launch["deadline"]:
        signal.signal(signal.SIGALRM, lambda *_: news.put({"stop": "deadline"}))
        signal.setitimer(signal.ITIMER_REAL, max(0.01, launch["deadline"] - time.time()))
    count, addresses = launch["replicas"], {}
    srun = _start_srun(launch)
    threading.Thread(target=_listen, args=(srun, news), daemon=True).start()

    def order(**message: Any) -> None:
        with contextlib.suppress(OSError):
            srun.stdin.write(json.dumps(message).encode() + b"\n")

    while "srun" not in (item := news.get()):
        if "address" in item:
            addresses[item["rank"]] = item["address"]
            if len(addresses) == count:
                order(hosts=[addresses[rank] for rank in range(count)])
        elif "stacks" in item:
            order(stacks=True)
        elif "stop" in item:
            ending["stopped"] = ending["stopped"] or item["stop"]
            order(stop=True)
        elif _note_end(ending, item):
            order(stop=True)
    for rank in range(count):
        _note_end(ending, {"rank": rank, "gone": item["srun"] or 1})


def _start_srun(launch: dict[str, Any]) -> Any:
    count = launch["replicas"]
    words = ["srun", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--input=all", "--export=ALL"]
    words += ["--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--cpu-bind=none", *launch["srun"]]
    if "SLURM_CPUS_PER_TASK" in os.environ:  # since 22.05, srun does not inherit it
        words.append(f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}")
    words += ["/bin/sh", "-c", _WRAPPER, "sh", *launch["python"], str(HERE / "node.py"), "replica"]
    return subprocess.Popen(words, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _listen(srun: Any, news: queue.SimpleQueue[dict[str, Any]]) -> None:
    for line in srun.stdout:
        _, mark, text = line.decode(errors="replace").partition(MARK)
        with contextlib.suppress(ValueError):
            if mark:
                news.put(json.loads(text))
    news.put({"srun": srun.wait()})


def _note_end(ending: dict[str, Any], item: dict[str, Any]) -> bool:
    """Whether the others must stop."""
    rank = str(item["rank"])
    if rank in ending["replicas"]:
        return False
    code = item["exit_code"] if "exit_code" in item else item["gone"] or 1
    ending["replicas"][rank] = {"exit_code": code, "node": item.get("node", "")}
    if item.get("was_signalled"):
        ending["stopped"] = ending["stopped"] or "signalled"
    if code and ending["blamed"] is None and not ending["stopped"]:
        ending["blamed"] = rank
    return bool(code)


def _run_script(launch: dict[str, Any], ending: dict[str, Any]) -> None:
    """A team's own script gets the signals that Slurm meant for it, and keeps its own output files."""
    script = HERE / "script"
    interpreter = script.read_bytes().partition(b"\n")[0][2:].decode().split(None, 1)
    try:
        process = subprocess.Popen([*interpreter, str(script)], 0, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        (HERE / "log-0").write_text(f"The script cannot be started: {error}. Correct its #! line.\n")
        _note_end(ending, {"rank": 0, "exit_code": 127, "node": os.environ.get("SLURMD_NODENAME", "")})
        return

    def forward(number: int, _frame: object) -> None:
        if number == signal.SIGTERM:
            ending["stopped"] = "told"
        elif launch["asks_for_warning"]:  # it may now save and exit 0, with its work half done
            ending["stopped"] = ending["stopped"] or "warned"
        process.send_signal(number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    with (HERE / "log-0").open("ab", 0) as log:
        copiers = []
        for source, own in ((process.stdout, sys.stdout.buffer), (process.stderr, sys.stderr.buffer)):
            sinks = [log, own] if launch["keeps_output"] else [log]
            copiers.append(threading.Thread(target=_copy, args=(source, sinks), daemon=True))
            copiers[-1].start()
        code = _as_exit_code(process.wait())
        for copier in copiers:
            copier.join(2)  # what it left in the background may hold the pipe
    # Only Slurm knows whether a script that exits 0 was cut short, and it soon forgets.
    words = ["squeue", "--noheader", f"--jobs={os.environ['SLURM_JOB_ID']}", "--Format=PreemptTime"]
    env = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if subprocess.check_output(words, env=env, timeout=20).strip()[:1].isdigit():
            ending["stopped"] = "preempted"
    _note_end(ending, {"rank": 0, "exit_code": code, "node": os.environ.get("SLURMD_NODENAME", "")})


def _copy(source: IO[bytes], sinks: list[IO[bytes]]) -> None:
    while data := source.read(2**16):
        for sink in sinks:
            with contextlib.suppress(OSError, ValueError):
                sink.write(data)
                sink.flush()


def _as_exit_code(status: int) -> int:
    return status if status >= 0 else 128 - status


class Replica:
    def __init__(self) -> None:
        self._rank = int(os.environ["SLURM_PROCID"])
        self._process: subprocess.Popen[bytes] | None = None
        self._was_signalled = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._note_signal)
        self._tell(address=_own_address())
        first = json.loads(sys.stdin.readline() or "{}")
        while "stacks" in first:
            first = json.loads(sys.stdin.readline() or "{}")
        code = STOPPED
        if "hosts" in first and not self._was_signalled:
            scratch = Path(tempfile.mkdtemp(prefix="trainjob-"))
            try:
                code = self._launch(first["hosts"], scratch)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
        self._tell(exit_code=code, node=os.environ.get("SLURMD_NODENAME", ""), was_signalled=self._was_signalled)

    def _note_signal(self, _number: int, _frame: object) -> None:
        self._was_signalled = True  # and so was the bootstrap

    def _tell(self, **message: Any) -> None:
        os.write(1, f"\n{MARK}{json.dumps({'rank': self._rank, **message})}\n".encode())

    def _launch(self, hosts: list[str], scratch: Path) -> int:
        config = {**_load("launch.json")["config"], "hosts": hosts, "rank": self._rank, "scratch": str(scratch)}
        config["result_file"] = str(HERE / f"result-{self._rank}.json")
        (scratch / "config.json").write_text(json.dumps(config))
        (scratch / "work").mkdir()
        with (HERE / f"log-{self._rank}").open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, str(HERE / "launch.py"), str(scratch / "config.json")],
                env=_environment(config, scratch),
                cwd=scratch / "work",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        threading.Thread(target=self._obey, args=(self._process, scratch), daemon=True).start()
        return _as_exit_code(self._process.wait())

    def _obey(self, process: subprocess.Popen[bytes], scratch: Path) -> None:
        while "stacks" in json.loads(sys.stdin.readline() or "{}"):
            (scratch / "stacks-request").touch()
        process.terminate()


def _own_address() -> str:
    """The one by which this node reaches the first, since a node's name need not resolve. Nothing is sent."""
    first = os.environ["SLURM_LAUNCH_NODE_IPADDR"]
    family = socket.AF_INET6 if ":" in first else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as route, socket.socket(family) as probe:
        route.connect((first, 9))
        probe.bind((route.getsockname()[0], 0))
        return "{}:{}".format(*probe.getsockname()[:2])


def _environment(config: dict[str, Any], scratch: Path) -> dict[str, str]:
    env = dict(os.environ)
    if config["framework"]:  # Lightning would take these, and not the bootstrap's, for the size of the group
        env.pop("SLURM_NTASKS", None)
        env.pop("SLURM_NPROCS", None)
    # `python` is the one that the target names, even on a cluster that has only `python3`.
    shim = scratch / "bin" / "python"
    shim.parent.mkdir()
    shim.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    shim.chmod(0o755)
    folders = [str(Path(sys.executable).parent), str(shim.parent), env.get("PATH", os.defpath)]
    return {**env, "PATH": os.pathsep.join(folders), **_load("environment.json")}


if __name__ == "__main__":
    if sys.argv[1] == "batch":
        sys.exit(batch())
    Replica().run()
    os._exit(0)  # a thread still reads standard input
