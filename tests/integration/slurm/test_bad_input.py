"""Each mistake is `bad_config` with its fix, leaves nothing behind, and is found by `trainjobs check`."""

import asyncio
import subprocess

import pytest

from airflow_trainjobs import TrainJobHook
from airflow_trainjobs.api import BadConfig
from airflow_trainjobs.cli.check.airflow_side import check_gpus
from airflow_trainjobs.compat.deployment import AirflowSetup, JobTask
from airflow_trainjobs.testing.driver import ended, submit


async def problems(target):
    return [result.message for result in await asyncio.to_thread(TrainJobHook(target).check) if not result.ok]


@pytest.mark.parametrize(
    ("defaults", "fix"),
    [
        ({"partition": "gpus"}, "Set the target's `partition`"),
        ({"account": "nobodys"}, "Set the target's `account`"),
        ({"patch": {"slurm": {"gres": "gpu:3"}}}, "Lower gpus="),
        ({"patch": {"slurm": {"constrant": "a100"}}}, 'Correct patch["slurm"]'),
        ({"python": "python2.9"}, "default `python`"),
        ({"workspace": "/proc/work"}, "Check the target's workspace"),
    ],
)
async def test_a_wrong_default(cluster, defaults, fix):
    backend = await cluster.backend(**defaults)
    spec = cluster.spec(backend)

    with pytest.raises(BadConfig) as raised:
        await submit(backend, spec)

    assert fix in str(raised.value)
    assert not any(cluster.lab.jobs(spec.name).values())
    assert not cluster.lab.on_disk(f"{cluster.lab.workspace}/jobs/{spec.name}").exists()
    (found,) = await problems(backend.target.name)
    assert fix in found


async def test_more_gpus_than_a_node_has(cluster):
    backend = await cluster.backend()
    with pytest.raises(BadConfig, match="Lower gpus="):
        await submit(backend, cluster.spec(backend, gpus=3))

    tasks = [JobTask(f"dag.wants_{gpus}", "", backend.target.name, False, gpus) for gpus in (2, "3", "{{ n }}")]
    (finding,) = await asyncio.to_thread(check_gpus, AirflowSetup([], [], {}, tasks, []), backend.target.name)
    assert "at most 2, too few for dag.wants_3." in finding.message


async def test_a_refused_key_a_changed_host_key_and_no_check_of_it(cluster, tmp_path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "other"], check=True)
    cases = {
        "refused the key": {"key_file": str(tmp_path / "other")},
        "is unknown, or has changed": {"host_key": (tmp_path / "other.pub").read_text()},
        "cannot be read": {"key_file": str(tmp_path / "absent")},
        "Remove no_host_key_check": {"host_key": None, "no_host_key_check": "True"},
    }
    for words, extra in cases.items():
        ssh = cluster.lab.ssh_connection(**extra)
        with pytest.raises(BadConfig, match=words):
            backend = await cluster.backend(ssh=ssh)
            await submit(backend, cluster.spec(backend))
        (found,) = await problems(cluster.target(ssh=ssh))
        assert words in found


async def test_a_workspace_that_the_nodes_do_not_share(cluster):
    backend = await cluster.backend(workspace="/mnt/login/work")
    job = await submit(backend, cluster.spec(backend))

    status, (found,), none = await asyncio.gather(
        ended(backend, job), problems(backend.target.name), problems(cluster.target())
    )

    assert (status.cause, none) == ("bad_config", [])
    assert "does not see the workspace" in status.message and "does not see the workspace" in found
