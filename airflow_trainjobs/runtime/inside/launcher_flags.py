"""The flags that make each launcher start this replica's share of the job's group."""

from __future__ import annotations

import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from .. import group_state as state
from ..launcher_calls import ACCELERATE, TORCHRUN, Call
from ..launcher_rules import ADDRESS_FLAG, PORT_FLAG, RANK_FLAG, Layout, is_loopback, number

# With these, Accelerate starts its processes through torchrun's code without being told --multi_gpu.
_ACCELERATE_MODES = {
    "multi_gpu": "MULTI_GPU",
    "use_fsdp": "FSDP",
    "use_megatron_lm": "MEGATRON_LM",
    "use_deepspeed": "DEEPSPEED",
    "tpu": "XLA",
}


class Placement(NamedTuple):
    flags: dict[str, str | None]  # as `Call.changed` takes them
    variables: dict[str, str]


def place(call: Call, layout: Layout) -> Placement:
    if call.launcher == TORCHRUN:
        return Placement(_torchrun(call, layout), {})
    return _accelerate(call, layout) if call.launcher == ACCELERATE else _deepspeed(call, layout)


def _meeting_point(call: Call, layout: Layout, given: dict[str, str]) -> dict[str, str | None]:
    """An address or port of the user's is kept, unless the replicas could not meet there."""
    address, port, rank = ADDRESS_FLAG[call.launcher], PORT_FLAG[call.launcher], RANK_FLAG[call.launcher]
    if layout.replicas == 1:
        return {} if port in given else {port: _free_port()}
    flags: dict[str, str | None] = {}
    if rank not in given:
        flags[rank] = str(layout.rank)
    if _is_unreachable(given.get(address), layout):
        flags[address] = layout.address
    if given.get(port, "0") == "0":
        flags[port] = layout.port
    return flags


def _is_unreachable(address: str | None, layout: Layout) -> bool:
    return not address or (is_loopback(address) and not is_loopback(layout.address))


def _free_port() -> str:
    """Jobs that share a machine would all take 29500."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def _torchrun(call: Call, layout: Layout) -> dict[str, str | None]:
    # Each flag's default is a variable, which the bootstrap, Kubeflow or the user may have set.
    given = {name[4:].lower(): value for name, value in os.environ.items() if name.startswith("PET_")}
    if given.get("nproc_per_node") == "auto" and (layout.processes > 1 or not layout.gpus):
        del given["nproc_per_node"]  # Kubeflow's default, which without GPUs is one for each core of the node
    given.update(call.values)
    flags = _meeting_point(call, layout, given)
    if "nproc_per_node" not in given:
        uses_gpus = layout.replicas > 1 and not layout.is_pytorch
        flags["nproc_per_node"] = str(max(1, layout.gpus) if uses_gpus else layout.processes)
    if layout.replicas == 1:
        return flags
    if number(given.get("nnodes")) is None:  # a range would let the group start before every replica is there
        flags["nnodes"] = str(layout.replicas)
    backend, endpoint = given.get("rdzv_backend", "static"), given.get("rdzv_endpoint", "")
    if backend not in ("static", "c10d") or (backend == "static" and not endpoint):
        return flags
    if _is_unreachable(endpoint, layout) or endpoint.endswith(":0"):
        flags["rdzv_endpoint"] = f"{layout.address}:{layout.port}"
        if backend == "c10d" and "is_host" not in given.get("rdzv_conf", ""):
            # Left to itself it compares host names, and a pod does not know its Service's.
            flags["rdzv_conf"] = ",".join(filter(None, [given.get("rdzv_conf"), f"is_host={int(layout.rank == 0)}"]))
    return flags


def _processes(layout: Layout) -> int:
    """Left alone, Accelerate and DeepSpeed start one for each GPU, so nproc_per_node=1 only asks for one launcher."""
    return layout.processes if layout.processes > 1 else max(1, layout.gpus)


def _accelerate(call: Call, layout: Layout) -> Placement:
    """A flag beats the config file, whose machines and ports are those of wherever it was written."""
    given = call.values
    flags, config = _meeting_point(call, layout, given), _accelerate_config(given)
    if layout.replicas == layout.processes == 1:
        joins_other_jobs = config.get("num_machines", "1") != "1"  # at the port that the file gives
        return Placement({} if joins_other_jobs else flags, {})
    flags["num_machines"] = str(layout.replicas)
    flags["num_processes"] = given.get("num_processes") or str(layout.replicas * _processes(layout))
    if layout.replicas == 1:
        flags["machine_rank"] = "0"
    modes = [mode for flag, mode in _ACCELERATE_MODES.items() if flag in given]
    modes = modes or [config.get("distributed_type", "NO")]
    if "DEEPSPEED" in modes:
        flags["deepspeed_multinode_launcher"] = "standard"  # the others need ssh or MPI
    if modes[0] not in _ACCELERATE_MODES.values() and flags["num_processes"] != "1":
        # Otherwise it starts one process and forms no group. Despite its name, this mode also runs on CPUs.
        flags.update(multi_gpu="", cpu=None)
    wants_cpu = "cpu" in given or modes == ["MULTI_CPU"] or config.get("use_cpu", "").lower() == "true"
    return Placement(flags, {"ACCELERATE_USE_CPU": "true"} if wants_cpu else {})


def _accelerate_config(given: dict[str, str]) -> dict[str, str]:
    """The few settings that we need, from YAML or JSON. The standard library has no YAML parser."""
    if "cpu" in given:
        return {}
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    path = Path(given.get("config_file") or Path(home, "accelerate/default_config.yaml").expanduser())
    try:
        text = re.sub(r"#.*", "", path.read_text("utf-8", "replace"))
    except OSError:
        return {}
    return dict(re.findall(r"""\b(distributed_type|use_cpu|num_machines)["']? *: *["']?(\w+)""", text))


def _deepspeed(call: Call, layout: Layout) -> Placement:
    given = call.values
    flags = _meeting_point(call, layout, given)
    count = number(given.get("num_gpus")) or _processes(layout)
    devices = [str(index) for index in range(count)]
    # It sets CUDA_VISIBLE_DEVICES to its slots' numbers, which must stay the GPUs that this replica was given.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if len(visible) >= count and all(device.isdecimal() for device in visible):
        devices = visible[:count]
    chosen = re.fullmatch(r"localhost:(\d+(?:,\d+)*)", given.get("include", ""))
    if chosen:
        devices = chosen[1].split(",")
    variables = {"LOCAL_WORLD_SIZE": str(len(devices))}  # which it does not set
    if layout.replicas == 1:
        if layout.processes == 1:
            return Placement(flags, {})
        if not given.keys() & {"num_gpus", "include", "exclude"}:
            if layout.gpus:
                flags["include"] = f"localhost:{','.join(devices)}"
            else:
                flags["num_gpus"] = str(count)
            flags["num_nodes"] = None
        return Placement(flags, variables)
    if "no_ssh" in given and "hostfile" in given:
        return Placement(flags, {})
    # With --no_ssh the names are never looked up: each node only counts the hosts and their slots.
    names = [f"replica-{rank}" for rank in range(layout.replicas)]
    hostfile = state.path_of(f"hostfile-{os.getpid()}")
    hostfile.write_text("".join(f"{name} slots={max(map(int, devices)) + 1}\n" for name in names))
    include = "@".join(f"{name}:{','.join(devices)}" for name in names)
    flags.update(hostfile=str(hostfile), include=include, no_ssh="", num_nodes=None, num_gpus=None, exclude=None)
    return Placement(flags, variables)
