"""Specs to options, and the texts that Slurm and its users write."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from airflow.sdk import Connection
from hypothesis import given, settings
from hypothesis import strategies as st

import airflow_trainjobs
from airflow_trainjobs.api import BadConfig, JobSpec, Owner
from airflow_trainjobs.backends.slurm import batch_script, refusals, request
from airflow_trainjobs.backends.slurm.partitions import find_partitions
from airflow_trainjobs.backends.slurm.remote.controller import read_rows
from airflow_trainjobs.targets import parse_target
from airflow_trainjobs.tracking.record import identity_fields
from tests.unit.backends.slurm.support import make_target

PACKAGE = Path(airflow_trainjobs.__file__).parent
FOLDER = PACKAGE / "backends" / "slurm"


def render(defaults=None, **fields):
    spec = JobSpec("job-abc", Owner("", "", "", ""), **{"command": ["true"], **fields})
    return request.render(spec, make_target(**defaults or {}))


def test_it_imports_nothing_of_ours_but_the_api_and_nothing_else_names_it():
    for path in FOLDER.rglob("*.py"):
        is_remote = path.parent.name == "remote"
        tree = ast.parse(path.read_text(), feature_version=(3, 8) if is_remote else (3, 11))
        names = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
        names += [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
        assert not [name for name in names if re.match(r"airflow_trainjobs(?!\.api$|\.backends\.slurm)", name)], path
        assert not is_remote or {name.partition(".")[0] for name in names} <= sys.stdlib_module_names, path
    others = [path for folder in (PACKAGE, PACKAGE.with_name("dags")) for path in folder.rglob("*.*")]
    sources = [path for path in others if path.suffix in (".py", ".js", ".sh") and not path.is_relative_to(FOLDER)]
    assert [path for path in sources if "slurm" in path.read_text().lower()] == []


def test_its_defaults_mean_nothing_in_a_released_connection():
    extra = json.dumps({"account": "123", "partition": "aws-cn", "python": "3", "tracking": "x"})
    for conn_type in ("aws", "ray", "trainjobs_local"):
        assert not parse_target(Connection(conn_id="old", conn_type=conn_type, extra=extra)).refuses_jobs


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\\"), min_size=1))
@settings(max_examples=25, derandomize=True, deadline=None)
def test_a_workspace_of_any_name_stays_one_word_in_the_script(name):
    rendered, _ = render({"workspace": f"/a{name}z", "python": "echo"})
    printed = subprocess.check_output(["sh", "-c", rendered["job.sh"]], text=True)
    assert printed == f"/a{name}z/jobs/job-abc/node.py batch\n"


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("1:30", 1.5), ("2:00:30", 120.5), ("1-2", 1560), ("1-0:5", 1445), ("infinite", None), ("0", None)],
)
def test_times(text, minutes):
    assert request.read_minutes(text) == minutes


def test_the_partitions_limit_caps_the_time_and_the_warning():
    rendered, _ = render(deadline=86400, stop_grace=600)
    assert {"--time=1451", "--signal=B:USR1@600"} <= set(request.sbatch_words(rendered, None))
    assert {"--time=20", "--signal=B:USR1@300"} <= set(request.sbatch_words(rendered, 20))


def test_a_patch_is_read_as_people_type_it():
    patch = {"--mail-type": ["END", "FAIL"], "mem_per_cpu": "2G", "-p": "debug", "exclusive": True, "qos": None}
    rendered, _ = render({"partition": "gpu", "qos": "high"}, memory=2**30, patch={"slurm": patch})
    words = request.sbatch_words(rendered, None)
    assert {"--mail-type=END,FAIL", "--mem-per-cpu=2G", "--partition=debug", "--exclusive"} <= set(words)
    assert not [word for word in words if word.startswith(("--qos", "--mem="))]


@pytest.mark.parametrize(
    ("defaults", "fields", "words"),
    [
        ({"workspace": "~/work"}, {}, "whole path"),
        ({"workspace": "s3://bucket"}, {}, "whole path"),
        ({"container": "docker"}, {}, "pyxis or apptainer"),
        ({}, {"patch": {"slurm": {"nodes": 2}}}, "Set replicas="),
        ({}, {"patch": {"slurm": {"a b": 2}}}, "long name"),
        ({}, {"patch": {"slurm": "--exclusive"}}, "must be a dict"),
        ({}, {"manifest": {"kind": "Job"}}, "is a batch script"),
        ({}, {"manifest": "#!/bin/sh\n#SBATCH -a 1-9\ntrue"}, r"\.expand\(\)"),
        ({}, {"manifest": "#!/bin/sh\n#SBATCH --comment='a\ntrue"}, "cannot be read"),
    ],
)
def test_what_cannot_be_honoured_is_refused(defaults, fields, words):
    with pytest.raises(BadConfig, match=words):
        render(defaults, **fields)


def test_an_image_runs_in_the_container_runtime_that_the_target_names():
    job = {
        "image": "nvcr.io/nvidia/pytorch:25.01",
        "gpus": 1,
        "inputs": {"a": "/data/a", "b": "/work/b", "c": "s3://c"},
    }
    mounts = "/data/a:/data/a,/work:/work"
    pyxis, apptainer = (render({"container": name}, **job)[0]["launch"] for name in ("Pyxis", "apptainer"))
    assert pyxis["srun"] == ["--container-image=nvcr.io#nvidia/pytorch:25.01", f"--container-mounts={mounts}"]
    assert apptainer["python"] == [
        "apptainer",
        "exec",
        "--nv",
        f"--bind={mounts}",
        f"docker://{job['image']}",
        "python3",
    ]
    assert "has no effect" in render(**job)[1][0]


def test_only_directives_before_the_first_command_count_and_they_set_a_job_apart():
    script = "#!/bin/bash\n\n# note\n#SBATCH -pgpu --qos high # --time=1\nmodule load x\n#SBATCH --account=late\n"
    assert batch_script.options_in(script) == {"partition": "gpu", "qos": "high"}
    one, other = (
        JobSpec("a", Owner("", "", "", ""), manifest=text) for text in (script, script.replace("high", "low"))
    )
    assert identity_fields(one) != identity_fields(other)


def test_the_output_file_that_a_patch_gives_a_script_gets_its_output():
    rendered, _ = render(manifest="#!/bin/sh\ntrue", patch={"slurm": {"output": "/logs/%j.out"}})
    assert rendered["launch"]["keeps_output"]


def test_the_partition_that_is_checked_is_the_one_that_jobs_get():
    assert request.partition_of(make_target(partition="cpu", patch={"slurm": {"-p": ["a", "b"]}})) == "a,b"


def test_partitions():
    listing = "motd\ngpu*|2-00:00:00|4|gpu:a100:4(S:0-1),shard:8\ngpu*|2-00:00:00|2|gpu:8\ncpu|infinite|9|(null)\n"
    assert [(one.minutes, one.gpus) for one in find_partitions(listing, None)] == [(2880, 4), (2880, 8)]
    assert [(one.minutes, one.gpus) for one in find_partitions(listing, "cpu,other")] == [(None, 0)]


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\n")))
@settings(max_examples=50, derandomize=True)
def test_a_job_of_any_name_spoils_no_other_field(name):
    (row,) = read_rows(f"a banner\nCANCELLED by 7\x1f768\x1fN/A\x1f{name}\x1f\n", ["state", "exit", "ended_at", "name"])
    assert (row["state"], row["exit_code"], row["ended_at"]) == ("CANCELLED", 3, None)


def test_a_limit_on_queued_jobs_is_waited_out():
    said = "sbatch: error: QOSMaxSubmitJobPerUserLimit\nsbatch: error: Batch job submission failed: Job violates policy"
    assert refusals.as_error(said).cause == "no_capacity"
