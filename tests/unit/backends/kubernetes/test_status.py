"""States and causes, from what the real controllers wrote and from the traps of each kind."""

import json
from pathlib import Path

import pytest

from airflow_trainjobs.backends.kubernetes.informer_cache import InformerCache
from airflow_trainjobs.backends.kubernetes.kinds import JOB, kind_of
from airflow_trainjobs.backends.kubernetes.status import job_status
from airflow_trainjobs.core.spec import JobRef
from tests.unit.backends.kubernetes.support import batch_job, kubeflow_job, ray_job, train_job

# For each step of a recording: state, cause, whether it lingers, and words that the status must hold.
RECORDED = {
    "complete": [("succeeded", None, False, "pod j-859qx")],
    "indexed": [("succeeded", None, False, "worker:2")],
    "logs_follow": [("succeeded", None, False, "Complete since")],
    "backoff0": [("failed", "program_error", False, "exited with code 3")],
    "backoff1": [("failed", "program_error", False, "exited with code 3")],
    "deadline": [("failed", "timeout", False, "DeadlineExceeded")],
    "eviction": [("running", None, False, "was disrupted"), ("failed", "preempted", False, "EvictionByEvictionAPI")],
    "preemption": [("running", None, False, "was disrupted"), ("failed", "preempted", False, "PreemptionByScheduler")],
    "eviction_ignored": [("running", None, False, "was disrupted"), ("running", None, False, "pod j-z4rjb")],
    "foreground_delete": [("failed", "cancelled", True, "deleted"), ("missing", "cancelled", False, "deleted")],
    "ttl": [("succeeded", None, False, ""), ("succeeded", None, False, "")],
    "unschedulable": [("pending", None, False, "worker:0 cannot start: Unschedulable")],
    "quota": [("pending", None, False, "message='FailedCreate: Error creating: pods is forbidden: exceeded quota")],
    "missing_sa": [("pending", None, False, "serviceaccount")],
    "deployment": [("missing", "lost", False, "no such job")],
}


def replay(case, steps=slice(None)):
    recording = json.loads((Path(__file__).with_name("recorded") / f"{case}.json").read_text())
    cache, job = InformerCache(), JobRef("cluster", "j")
    cache.follow(job, JOB)
    for step in [step for step in recording.values() if "job" in step][steps]:
        if step["job"]["kind"] == "Job":
            cache.put_job(JOB, step["job"])
        elif cache.jobs:
            cache.drop_job(cache.jobs[JOB]["j"])
        listed = {cache.put_pod(pod) for pod in step["pods"]}
        for pod in [pod for pod in cache.pods.get("j", {}).values() if pod.uid not in listed]:
            cache.drop_pod(pod)
        for event in step["events"]:
            if event["type"] == "Warning":
                cache.put_event(event)
        yield job_status(cache.snapshot(job, JOB), now=2e9)


@pytest.mark.parametrize("case", RECORDED)
def test_what_the_real_controllers_wrote_is_read_rightly(case):
    for status, (state, cause, has_live_resources, words) in zip(replay(case), RECORDED[case], strict=True):
        assert (status.state, status.cause, status.has_live_resources) == (state, cause, has_live_resources), status
        assert words in repr(status)


def test_a_failure_whose_evidence_is_gone_is_not_guessed_at():
    (status,) = replay("eviction", slice(1, None))

    assert (status.cause, "Its pods are gone" in status.message) == ("program_error", True)


def at(second):
    return f"2026-01-02T03:{second // 60:02d}:{second % 60:02d}Z"


def conditions(**holding):
    listed = [{"type": name, "status": str(value), "lastTransitionTime": at(3000)} for name, value in holding.items()]
    return {"conditions": listed}


def pod(role, code=None, ended=2990, reason="Error", *, waiting=None, deleted=None, disrupted=None, uid=""):
    state = {"terminated": {"exitCode": code, "reason": reason, "startedAt": at(1), "finishedAt": at(ended)}}
    state = (
        {"waiting": {"reason": waiting}} if waiting else {"running": {"startedAt": at(1)}} if code is None else state
    )
    labels = {"training.kubeflow.org/job-name": "j", "training.kubeflow.org/replica-type": role}
    metadata = {"name": f"j-{role}-0", "uid": role + uid, "resourceVersion": "1", "labels": labels}
    metadata |= {"creationTimestamp": at(len(uid)), "deletionTimestamp": deleted and at(deleted)}
    phase = "Running" if code is None else "Failed" if code else "Succeeded"
    status = {"phase": phase, "containerStatuses": [{"name": "pytorch", "state": state}]}
    if disrupted:
        status["conditions"] = [{"type": "DisruptionTarget", "status": "True", "lastTransitionTime": at(disrupted)}]
    return {"metadata": metadata, "spec": {"containers": [{"name": "pytorch"}]}, "status": status}


def status_of(manifest, status, *pods):
    cache, kind = InformerCache(), kind_of(manifest)
    metadata = {"name": "j", "uid": "job", "resourceVersion": "1", "creationTimestamp": at(0)}
    cache.put_job(kind, manifest | {"metadata": metadata, "status": status})
    for one in pods:
        cache.put_pod(one)
    return job_status(cache.snapshot(JobRef("cluster", "j"), kind), now=2e9)


TORCH = kubeflow_job("PyTorchJob", Worker=None, Master=None)
FAILED = conditions(Running=False, Failed=True)


def ray(deployment, job, **more):
    return {"jobDeploymentStatus": deployment, "jobStatus": job, **more}


@pytest.mark.parametrize(
    ("manifest", "status", "state", "cause"),
    [
        (TORCH, {}, "pending", None),
        (TORCH, conditions(SomethingNew=True), "pending", None),
        (TORCH, conditions(Running=True, Failed=False, Succeeded=False), "running", None),
        (TORCH, conditions(Succeeded=True, Running=False), "succeeded", None),
        (TORCH, conditions(Failed=True, Succeeded=True), "failed", "program_error"),
        (train_job(), conditions(Suspended=False), "pending", None),
        (train_job(), conditions(Suspended=False) | {"jobsStatus": [{"active": 1}]}, "running", None),
        (ray_job(), ray("Initializing", ""), "pending", None),
        (ray_job(), ray("Running", "RUNNING"), "running", None),
        (ray_job(), ray("Running", "FAILED"), "pending", None),
        (ray_job(), ray("Retrying", "FAILED"), "pending", None),
        (ray_job(), ray("Running", "SUCCEEDED"), "pending", None),
        (ray_job(), ray("Complete", "SUCCEEDED"), "succeeded", None),
        (ray_job(), ray("Complete", "STOPPED"), "failed", "cancelled"),
        (ray_job(), ray("Failed", "RUNNING", reason="DeadlineExceeded"), "failed", "timeout"),
        (ray_job(), ray("ValidationFailed", ""), "failed", "bad_config"),
    ],
)
def test_each_kinds_own_status_is_read_by_meaning_and_not_by_position(manifest, status, state, cause):
    found = status_of(manifest, status)

    assert (found.state, found.cause) == (state, cause)


@pytest.mark.parametrize(
    ("pods", "cause", "blamed"),
    [
        ([pod("master", 1, 2995), pod("worker", 137, reason="OOMKilled")], "out_of_memory", ["worker:0"]),
        ([pod("master", 1, 2995), pod("worker", 137)], "program_error", ["master:0", "worker:0"]),
        ([pod("master", 1, 2985), pod("worker", 143, deleted=2980, disrupted=2980)], "preempted", ["worker:0"]),
        ([pod("master", 143, 3001, deleted=3000), pod("worker", 7)], "program_error", ["worker:0"]),
        ([pod("master", 1), pod("worker", 143, 2981, deleted=2980)], "lost", ["worker:0"]),
        ([pod("master", 1), pod("worker", 143, 9, disrupted=8), pod("worker", uid="2")], "program_error", ["master:0"]),
        (
            [pod("master", 1), pod("worker", 143, 2971, deleted=2970), pod("worker", uid="2")],
            "program_error",
            ["master:0"],
        ),
    ],
    ids=["oom", "137 alone", "evicted", "cleaned up", "pod deleted", "survived eviction", "was suspended"],
)
def test_the_replica_that_brought_the_others_down_is_blamed(pods, cause, blamed):
    status = status_of(TORCH, FAILED, *pods)

    assert (status.cause, [one.name for one in status.replicas if one.state == "failed"]) == (cause, blamed)


def test_a_pod_stopped_before_it_ran_did_not_crash_and_one_drained_after_its_crash_did():
    never_ran = pod("master", 137, reason="ContainerStatusUnknown", deleted=3001)
    drained = pod("worker", 5, 2000, deleted=2500, disrupted=2500)

    status = status_of(TORCH, FAILED, never_ran, drained)

    assert (status.cause, [one.exit_code for one in status.replicas]) == ("program_error", [None, 5])


@pytest.mark.parametrize(("early", "final"), [("SuccessCriteriaMet", "Complete"), ("FailureTarget", "Failed")])
def test_a_jobs_end_keeps_its_time_when_the_final_condition_follows(early, final):
    first = conditions(**{early: True})
    later = [{"type": final, "status": "True", "lastTransitionTime": at(3030)}, *first["conditions"]]

    before, after = (
        status_of(batch_job(), status) for status in (first, {"conditions": later, "completionTime": at(3030)})
    )

    assert before.state.is_over
    assert (after.state, after.finished_at) == (before.state, before.finished_at)


def test_a_job_has_not_started_while_one_of_its_gang_cannot():
    status = status_of(TORCH, conditions(Running=True), pod("master"), pod("worker", waiting="ImagePullBackOff"))

    assert (status.state, status.started_at, status.message) == (
        "pending",
        None,
        "worker:0 cannot start: ImagePullBackOff",
    )


def test_an_image_name_that_can_never_work_fails_at_once():
    status = status_of(TORCH, {}, pod("master", waiting="InvalidImageName"))

    assert (status.state, status.cause, status.has_live_resources) == ("failed", "bad_config", True)


@pytest.mark.parametrize(
    ("started", "state"), [(["worker"], "pending"), (["launcher"], "pending"), (["launcher", "worker"], "running")]
)
def test_an_mpi_job_runs_once_its_launcher_has_a_worker(started, state):
    status = status_of(kubeflow_job("MPIJob", Launcher=None, Worker=None), {}, *map(pod, started))

    assert (status.state, status.started_at is None) == (state, state == "pending")


@pytest.mark.parametrize(("role", "state"), [("dataset-initializer", "pending"), ("node", "running")])
def test_a_train_jobs_initializer_is_not_its_start(role, state):
    started = pod(role)
    started["metadata"]["labels"] = {
        "jobset.sigs.k8s.io/jobset-name": "j",
        "jobset.sigs.k8s.io/replicatedjob-name": role,
    }

    status = status_of(train_job(), {"jobsStatus": [{"active": 1}]}, started)

    assert (status.state, status.started_at is None) == (state, state == "pending")


@pytest.mark.parametrize("code", [1, 137, 143])
def test_a_pod_that_takes_its_time_to_go_was_deleted_and_did_not_crash(code):
    """A kubelet's final deletion has no grace period, and the API server then moves the timestamp to that moment."""
    asked, final = pod("worker", deleted=2980), pod("worker", code, ended=2990, deleted=2991)
    final["metadata"] |= {"resourceVersion": "2", "deletionGracePeriodSeconds": 0}

    assert status_of(TORCH, FAILED, pod("master"), asked, final).cause == "lost"
