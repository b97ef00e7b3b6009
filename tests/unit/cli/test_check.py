"""What `trainjobs check` says of Airflow's side, given what the database holds."""

import dataclasses
import json
import os
import threading
from types import SimpleNamespace

import psutil
import pytest

from airflow_trainjobs.cli import main
from airflow_trainjobs.cli.check import airflow_side, storage
from airflow_trainjobs.compat.deployment import AirflowSetup, Janitor, JobTask

JANITOR = Janitor("janitor", is_paused=False, is_scheduled=True, targets=["local", "ray"], dry_run_only=False)
HEALTHY = AirflowSetup(["one"], ["one"], {"default_pool": False}, [], [JANITOR])


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Gives the messages that are not `ok`, by subject."""
    monkeypatch.setenv("AIRFLOW__TRAINJOBS__RECORDS", str(tmp_path / "records"))
    monkeypatch.setattr(airflow_side, "check_readable", lambda: None)
    mount(monkeypatch)

    def run(target="local", executors=(), **changes):
        monkeypatch.setattr(airflow_side, "remote_executors", lambda: executors)
        monkeypatch.setattr(airflow_side, "load_deployment", lambda: dataclasses.replace(HEALTHY, **changes))
        return {one.subject: one.message for one in airflow_side.check_airflow(target) if one.level != "ok"}

    return run


def mount(monkeypatch, **kinds):
    mounts = [SimpleNamespace(mountpoint=str(at), fstype=kind) for kind, at in {"ext4": "/", **kinds}.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


def connect(monkeypatch, name, conn_type, **defaults):
    connection = {"conn_type": conn_type, "host": "127.0.0.1", "extra": {"trainjobs": defaults}}
    monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", json.dumps(connection))


def test_one_machine_needs_no_setting_and_gains_no_folder(check, tmp_path):
    assert check() == {}
    assert not (tmp_path / "records").exists()


def test_a_missing_triggerer_is_told_from_an_airflow_that_is_off(check):
    assert "will never end" in check(triggerers=[])["triggerer"]
    assert "Airflow is not running" in check(triggerers=[], schedulers=[])["triggerer"]


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"is_paused": True}, "airflow dags unpause janitor"),
        ({"is_scheduled": False}, "give it a schedule"),
        ({"targets": "ray"}, "add 'local' to its targets"),
        ({"dry_run_only": "True"}, "turn off its dry run"),
    ],
)
def test_a_janitor_that_would_not_reap_this_target_is_named_with_its_fix(check, change, fix):
    idle = dataclasses.replace(JANITOR, **change)
    assert fix in check(janitors=[idle])["janitor"]
    assert check(janitors=[idle, JANITOR]) == {}


def test_a_janitor_whose_targets_only_a_run_knows_is_trusted(check):
    assert check(janitors=[dataclasses.replace(JANITOR, targets="{{ var.json.targets }}")]) == {}


def test_only_a_chosen_pool_that_jobs_use_must_count_deferred_tasks(check):
    pools = {"default_pool": False, "gpus": False, "good": True, "others": False}

    def using(pool):
        return check(pools=pools, tasks=[JobTask("dag.train", pool, "local", False)])

    assert using("default_pool") == using("good") == {}
    assert "ignores deferred tasks, so it does not limit the running jobs of dag.train" in using("gpus")["pools"]
    assert "does not exist" in using("gpsu")["pools"]


@pytest.mark.parametrize("evidence", [{"executors": ["CeleryExecutor"]}, {"triggerers": ["two"]}])
def test_several_machines_with_no_shared_disk_are_given_each_setting(check, monkeypatch, evidence):
    monkeypatch.setenv("AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH", "file:///xcoms")
    found = check(**evidence)
    assert set(found) == {"records", "logs", "XComs", "shared disk"}
    assert "[trainjobs] records" in found["records"]
    assert "[logging] remote_logging" in found["logs"]
    assert "[common.io] xcom_objectstorage_path" in found["XComs"]
    assert '"workspace"' in found["shared disk"]


def test_a_network_disk_counts_as_shared_unless_another_is_mounted_inside_it(check, monkeypatch, tmp_path):
    connect(monkeypatch, "local", "trainjobs_local", workspace=str(tmp_path / "workspace"))
    monkeypatch.setenv("AIRFLOW__LOGGING__BASE_LOG_FOLDER", str(tmp_path / "logs"))
    mount(monkeypatch, nfs4=tmp_path)
    assert check(executors=["CeleryExecutor"]) == {}
    mount(monkeypatch, nfs4=tmp_path, tmpfs=tmp_path / "records")
    assert set(check(executors=["CeleryExecutor"])) == {"records"}


def test_a_task_left_on_local_is_found_while_a_cluster_is_checked(check, monkeypatch):
    connect(monkeypatch, "ray", "ray")
    tasks = [JobTask("dag.moved", "default_pool", "ray", False), JobTask("dag.left", "default_pool", "local", False)]
    assert "The jobs of dag.left on local" in check("ray", ["CeleryExecutor"], tasks=tasks)["shared disk"]
    assert "shared disk" not in check("ray", ["CeleryExecutor"], tasks=tasks[:1])


def test_reuse_needs_a_workspace_that_airflow_sees(check, monkeypatch, tmp_path):
    def with_workspace(workspace, reuse=True, **more):
        connect(monkeypatch, "ray", "ray", workspace=workspace, **more)
        return check("ray", tasks=[JobTask("dag.train", "default_pool", "ray", reuse)])

    assert "Mount it" in with_workspace(str(tmp_path / "elsewhere"))["reuse"]
    assert "workspace_conn_id" in with_workspace("s3://bucket/jobs")["reuse"]
    assert with_workspace(str(tmp_path)) == with_workspace("s3://bucket/jobs", workspace_conn_id="store") == {}
    assert with_workspace("s3://bucket/jobs", reuse=False) == {}


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ("records", "relative path"),
        (f"{os.devnull}/records", "cannot be written"),
        ("nonesuch://a/b", "cannot be used"),
    ],
)
def test_records_that_cannot_work_are_a_warning(check, monkeypatch, records, message):
    monkeypatch.setenv("AIRFLOW__TRAINJOBS__RECORDS", records)
    assert message in check()["records"]


def test_a_store_is_not_tried_with_ambient_credentials_when_its_connection_is_out_of_reach(monkeypatch):
    monkeypatch.setenv("AIRFLOW__TRAINJOBS__RECORDS", "s3://in_the_database@bucket/records")
    monkeypatch.setattr(storage, "open_place", None)
    assert storage.check_records("", has_database=False).level == "skipped"


def test_a_silent_database_does_not_hold_up_the_rest(check, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(airflow_side, "check_readable", release.wait)
    monkeypatch.setattr(airflow_side, "DATABASE_SECONDS", 0.01)
    found = check(executors=["CeleryExecutor"])
    release.set()
    assert "gives no answer" in found["database"]
    assert "records" in found


def test_airflows_side_changes_neither_ok_nor_the_exit_code_unless_strict(check, capsys):
    check(triggerers=[])
    assert main(["check", "local", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert all(row["ok"] for row in rows)
    assert list(rows[0]) == ["subject", "ok", "message"]
    assert [row["subject"] for row in rows if row.get("level") == "warning"] == ["triggerer"]
    assert main(["check", "local"]) == 0
    assert "PROBLEM" not in capsys.readouterr().out
    assert main(["check", "local", "--strict"]) == 1
    assert "PROBLEM  triggerer" in capsys.readouterr().out
