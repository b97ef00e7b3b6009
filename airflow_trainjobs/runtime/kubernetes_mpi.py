"""An MPIJob's pods. Each prepares the job's files under the bootstrap, and the launcher, as rank 0's node, runs mpirun.

Open MPI starts a daemon in each worker, through the operator's `kubectl exec` or SSH. That daemon is started through
`enter`, which gives it, and so the ranks, the folder and the variables that the worker's bootstrap has prepared.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from .bootstrap.console import log, write
from .bootstrap.launch import STOPPED
from .bootstrap.replica import run
from .mpi_output import whole_lines

OPERATORS_HOSTFILE = Path("/etc/mpi/hostfile")
SSHD = "/usr/sbin/sshd"
_CALL = re.compile(r"(?:^|[\s/;&|(])(?:mpirun|mpiexec|orterun|horovodrun)(?:\s|$)")
_SCRIPT_BYTES = 256 * 1024
# Files in a worker's scratch folder.
_READY, _FINISH, _ENDED = "mpi-ready", "mpi-finish", "mpi-ended"


def _step(name: str, scratch: Path) -> list[str]:
    return [sys.executable, sys.argv[0], "--mpi", name, str(scratch)]


def run_replica(config: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    scratch = Path(config["scratch"])
    if config["rank"]:
        return _run_worker(config, scratch), {"outputs": {}, "metrics": {}}
    _configure(config, scratch)
    code, result = run({**config, "command": [*_step("launch", scratch), *config["command"]]})
    has_uploads = any(not name.startswith("inputs.") for name in config.get("remote", {}))
    if not code and has_uploads and config["replicas"] > 1:
        # The job ends with the launcher, so the workers' files have to be in the store by then.
        code = subprocess.call(["mpirun", "--map-by", "ppr:1:node", "--bind-to", "none", *_step("finish", scratch)])
    return code, result


def _configure(config: dict[str, Any], scratch: Path) -> None:
    """Through variables, so that they hold for the user's own mpirun too."""
    hosts = OPERATORS_HOSTFILE.read_text().splitlines()
    workers = [line for line in hosts if line.strip() and not re.match(r"[^.\s]+-launcher\b(?!-)", line)]
    hostfile = scratch / "hostfile"
    hostfile.write_text("\n".join([f"{socket.gethostname()} slots={config['slots']}", *workers, ""]))
    enter = " ".join(_step("enter", scratch))
    os.environ.update(
        OMPI_MCA_orte_default_hostfile=str(hostfile),
        PRTE_MCA_prte_default_hostfile=str(hostfile),  # Open MPI 5's names
        OMPI_MCA_orte_launch_agent=f"{enter} orted",
        PRTE_MCA_prte_launch_agent=f"{enter} prted",
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    )
    os.environ.setdefault("OMPI_MCA_plm_rsh_no_tree_spawn", "1")  # only the launcher may reach into other pods


def _run_worker(config: dict[str, Any], scratch: Path) -> int:
    """It stays even after a failure, so that mpirun hears of that, rather than waiting for a pod that is gone."""
    if config.get("sshd"):
        try:
            subprocess.Popen([SSHD, "-De"])
        except OSError as error:
            log(f"the MPI Operator reaches workers by SSH, so the image needs {SSHD}: {error.strerror}")
    code, _ = run({**config, "command": _step("hold", scratch)})
    if code == STOPPED:
        return code
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))
    _write(scratch / _ENDED, code)
    while True:
        signal.pause()


def _write(path: Path, value: Any) -> None:
    draft = path.with_suffix(".draft")
    draft.touch(0o600)  # the variables hold secrets
    draft.write_text(json.dumps(value))
    draft.replace(path)


def _wait_for(*paths: Path) -> None:
    while not any(path.exists() for path in paths):
        time.sleep(0.2)


def _become(words: list[str], variables: dict[str, str]) -> int:
    try:
        os.execvpe(words[0], words, variables)
    except OSError as error:
        log(f"cannot run {words[0]!r}: {error.strerror}. An MPIJob's image needs Open MPI on its PATH.")
    return 127


def hold(scratch: Path, _words: list[str]) -> int:
    """A worker's program."""
    _write(scratch / _READY, {"folder": str(Path.cwd()), "variables": dict(os.environ)})
    _wait_for(scratch / _FINISH)
    return 0


def enter(scratch: Path, words: list[str]) -> int:
    _wait_for(scratch / _READY, scratch / _ENDED)
    if not (scratch / _READY).exists():
        log(f"{socket.gethostname()} could not prepare the job's code, inputs or requirements. Its own log says why.")
        return 1
    prepared = json.loads((scratch / _READY).read_text())
    os.chdir(prepared["folder"])
    variables = {**os.environ, **prepared["variables"]}
    for name in ("PATH", "LD_LIBRARY_PATH"):  # mpirun may have added its own prefix
        if name in os.environ and name in prepared["variables"]:
            variables[name] += os.pathsep + os.environ[name]
    return _become(words, variables)


def finish(scratch: Path, _words: list[str]) -> int:
    """On each node, once the program has succeeded."""
    if not (scratch / _READY).exists():
        return 0  # the launcher
    (scratch / _FINISH).touch()
    _wait_for(scratch / _ENDED)
    code = int((scratch / _ENDED).read_text())
    if code:
        log(f"{socket.gethostname()} could not copy its files to the workspace. Its own log says why.")
    return code


def launch(scratch: Path, words: list[str]) -> int:
    """The launcher's program."""
    joiner = subprocess.Popen(_step("join_lines", scratch), stdin=subprocess.PIPE)
    assert joiner.stdin
    for stream in (1, 2):
        os.dup2(joiner.stdin.fileno(), stream)
    return _become(launch_command(words, scratch / "hostfile"), dict(os.environ))


def join_lines(_scratch: Path, _words: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends with mpirun's output
    for line in whole_lines(iter(lambda: os.read(0, 2**16), b"")):
        write(line)
    return 0


def launch_command(words: list[str], hostfile: Path) -> list[str]:
    program, *arguments = words
    if Path(program).name == "horovodrun":
        # Left alone, it would use Gloo, and only this node.
        added = [] if "--mpi" in arguments else ["--mpi"]
        if not any(word.partition("=")[0] in ("-H", "--hosts", "-hostfile", "--hostfile") for word in arguments):
            added += ["--hostfile", str(hostfile)]
        return [program, *added, *arguments]
    if Path(program).name in ("mpirun", "mpiexec", "orterun"):
        is_tagged = "--tag-output" in arguments or "-tag-output" in arguments
        return words if is_tagged else [program, "--tag-output", *arguments]
    if _calls_mpirun(words):
        return words
    # Binding a rank to one core would starve its data loaders.
    return ["mpirun", "--tag-output", "--bind-to", "none", "--map-by", "slot", *words]


def _calls_mpirun(words: list[str]) -> bool:
    """In the command itself, or in a shell script that it names."""
    is_shell = Path(words[0]).name in ("sh", "bash", "dash", "zsh", "env")
    texts = list(words) if is_shell else words[:1]
    for word in list(texts):
        with contextlib.suppress(OSError, ValueError), Path(word).open("rb") as file:
            text = file.read(_SCRIPT_BYTES).decode()
            if word.endswith(".sh") or re.match(r"#!.*sh\b", text):
                texts += [line for line in text.splitlines() if not line.lstrip().startswith("#")]
    return any(_CALL.search(text) for text in texts)


STEPS = {step.__name__: step for step in (hold, enter, finish, launch, join_lines)}
