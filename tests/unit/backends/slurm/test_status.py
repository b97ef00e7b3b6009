"""Ends that a real cluster is slow to bring about, and what may never pass for success."""

import itertools

import pytest

from airflow_trainjobs.backends.slurm.remote.controller import ENDED
from airflow_trainjobs.backends.slurm.status import FORGOTTEN, own_status


def status(state, ending=None, now=1000, **more):
    record = {
        "id": "7",
        "state": state,
        "reason": "None",
        "nodes": "n1",
        "partition": "low",
        "started_at": 1,
        "ended_at": 2,
    }
    record |= {name: more.pop(name) for name in ("reason", "preempted_at") if name in more}
    ending = None if ending is None else {"stopped": None, "blamed": None, "replicas": {}, **ending}
    job = {"id": "7", "labels": "{}", "record": record, "ending": ending, "output": "", "has_run": True}
    return own_status({"was_cancelled": False, "is_new": False, **job, **more}, ["worker:0"], now)


@pytest.mark.parametrize(
    ("state", "ending", "more", "cause"),
    [
        (FORGOTTEN, {"stopped": "warned"}, {}, "preempted"),
        (FORGOTTEN, {"stopped": "told"}, {}, "lost"),
        (FORGOTTEN, {"stopped": "told"}, {"was_cancelled": True}, "cancelled"),
        ("TIMEOUT", None, {}, "preempted"),
        ("FAILED", {"stopped": "too_late"}, {}, "no_capacity"),
        ("FAILED", {"stopped": "deadline"}, {}, "timeout"),
        ("FAILED", {"blamed": "0"}, {"output": "Detected 1 oom-kill event(s) in StepId=7.0"}, "out_of_memory"),
        ("FAILED", None, {"has_run": False, "output": "python3: not found"}, "bad_config"),
        ("COMPLETED", None, {}, "lost"),
        ("PENDING", None, {"reason": "QOSMaxWallDurationPerJobLimit"}, "bad_config"),
        ("PENDING", None, {"reason": "QOSMaxGRESPerUser"}, None),
        ("A_STATE_OF_TOMORROW", None, {}, None),
    ],
)
def test_causes(state, ending, more, cause):
    assert status(state, ending, **more).cause == cause


def test_a_job_that_left_no_record_is_explained_by_its_last_words():
    assert "'srun'" in status("FAILED", output="FileNotFoundError: No such file or directory: 'srun'").message


def test_files_that_a_network_disk_has_yet_to_show_are_waited_for():
    assert status("COMPLETED", now=30) is None


def test_only_a_whole_run_that_nothing_disturbed_succeeds():
    endings = [None, {}, {"blamed": "0"}, *({"stopped": why} for why in ("told", "warned", "signalled", "preempted"))]
    cases = itertools.product((*ENDED, FORGOTTEN), endings, (None, 5))
    green = [case for case in cases if status(*case[:2], preempted_at=case[2]).state == "succeeded"]
    assert green == [("COMPLETED", {}, None), (FORGOTTEN, {}, None)]
