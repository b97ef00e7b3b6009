"""Fitting Lightning's `devices` and `num_nodes` to the job, so that the replicas form one group."""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

from .. import group_state
from ..launcher_rules import IF_ON_PURPOSE, INDEPENDENT_VARIABLE, is_independent
from .autolog import LIGHTNING_LAUNCHES
from .group_checks import fail, has_joined
from .imports import harmless, log


class Contradiction(ValueError):
    pass


class GroupSize(NamedTuple):
    replicas: int
    processes: int  # in each replica


class _Remembered:
    """Kept here, since Lightning removes WORLD_SIZE from the environment after a run."""

    group: GroupSize | None = None
    first_devices: int | None = None


def hook_connector(module: Any) -> None:
    """The connector of the Trainer or of Fabric, which is given their arguments however those were set."""
    connector = getattr(module, "_AcceleratorConnector", None) or module._Connector
    construct = connector.__init__

    @functools.wraps(construct)
    def construct_for_job(self: Any, *args: Any, **kwargs: Any) -> None:
        problem = None
        with harmless("fitting Lightning to the replicas"):
            try:
                if not args:
                    kwargs.update(_settings(kwargs))
            except Contradiction as error:
                problem = str(error)
        if problem:
            raise ValueError(problem)
        construct(self, *args, **kwargs)

    connector.__init__ = construct_for_job


def check_group(trainer: Any) -> None:
    """For a script whose own strategy keeps it out of the group, which nothing else would notice."""
    if trainer.world_size > 1 or group_state.LAYOUT_VARIABLE not in os.environ or has_joined():
        return
    job = group_state.read_layout()
    if job.replicas > 1 and job.is_pytorch:
        fail(
            f"the {job.replicas} replicas train apart: Lightning runs here as one process, with "
            f'{type(trainer.strategy).__name__}. Use strategy="auto" or "ddp". {IF_ON_PURPOSE}'
        )


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    is_first = _Remembered.group is None
    group = _Remembered.group or _read_group_size()
    if group is None or _places_itself(given):
        return {}
    devices, nodes = _count(given.get("devices")), given.get("num_nodes") or 1
    if is_first:
        _Remembered.group, _Remembered.first_devices = group, devices
    elif devices == 1 and nodes == 1 and _Remembered.first_devices != 1:
        return {}  # Lightning advises testing on one device, which rank 0 may do alone
    if nodes not in (1, group.replicas):
        raise Contradiction(
            f"Lightning was given num_nodes={nodes}, but the job has {group.replicas} replica(s). "
            f"Remove num_nodes from the script, or set replicas={nodes} on the task."
        )
    is_launched = group.processes > 1 or "TORCHELASTIC_RUN_ID" in os.environ
    if is_launched and _spawns(given.get("strategy")) and (is_first or not os.environ.get(LIGHTNING_LAUNCHES)):
        raise Contradiction(
            "Lightning's strategy spawns its own processes, but the job has already started them. "
            'Use strategy="ddp", or set nproc_per_node=1 on the task and run the script with python.'
        )
    if devices not in (None, group.processes):
        if is_launched:
            raise Contradiction(
                f"Lightning was given {devices} device(s), but the job runs {group.processes} process(es) in each "
                f'replica. Use devices="auto", or set nproc_per_node={devices} (with GPUs, gpus={devices}) on the task.'
            )
        group = _Remembered.group = _let_lightning_launch(group.replicas, devices or 1)
    if group == (1, 1):
        return {}
    if is_first and os.environ.get("RANK") == "0":
        log(f"Lightning runs with num_nodes={group.replicas} and devices={group.processes}, as one group")
    return {"num_nodes": group.replicas, "devices": group.processes if devices is None else given["devices"]}


def _read_group_size() -> GroupSize | None:
    if not all(os.environ.get(name, "").isdigit() for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK")):
        return None
    size, processes = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if not processes or size % processes:
        return None
    # Under a launcher, the size is already that of one replica's group.
    if size > processes and is_independent(os.environ.get(INDEPENDENT_VARIABLE)):
        return None
    return GroupSize(size // processes, processes)


def _let_lightning_launch(replicas: int, devices: int) -> GroupSize:
    """With LOCAL_RANK set, Lightning would wait for processes that nobody starts."""
    del os.environ["LOCAL_RANK"]
    os.environ[LIGHTNING_LAUNCHES] = "1"
    os.environ["RANK"] = str(int(os.environ.get("NODE_RANK", "0")) * devices)
    os.environ["WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"] = str(replicas * devices), str(devices)
    return GroupSize(replicas, devices)


def _count(devices: Any) -> int | None:
    """None for as many as there are."""
    if isinstance(devices, str) and "," in devices:
        return len([index for index in devices.split(",") if index.strip()])
    if devices is None or str(devices).strip() in ("auto", "-1"):
        return None
    return int(devices) if isinstance(devices, (int, str)) else len(devices)


def _places_itself(given: dict[str, Any]) -> bool:
    """A script that names a cluster environment, as one for Ray Train does, or asks for one device alone."""
    strategy, plugins = given.get("strategy"), given.get("plugins")
    plugins = list(plugins) if isinstance(plugins, (list, tuple)) else [plugins]
    if any(hasattr(plugin, "creates_processes_externally") for plugin in plugins):
        return True
    if getattr(strategy, "cluster_environment", None) is not None:
        return True
    names = [strategy] if isinstance(strategy, str) else [kind.__name__ for kind in type(strategy).__mro__]
    is_alone = any(name.lower().startswith("single") or name == "dp" for name in names)
    return is_alone or given.get("accelerator") in ("tpu", "xla")


def _spawns(strategy: Any) -> bool:
    method = strategy if isinstance(strategy, str) else str(getattr(strategy, "_start_method", ""))
    return any(word in method for word in ("spawn", "fork", "notebook"))
