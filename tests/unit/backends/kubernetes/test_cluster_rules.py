"""What is rendered for, and read from, clusters with meshes, taints, queues and admission rules."""

import pytest

from airflow_trainjobs.backends.kubernetes import labels
from airflow_trainjobs.backends.kubernetes.informer_cache import InformerCache
from airflow_trainjobs.backends.kubernetes.kinds import kind_of
from airflow_trainjobs.backends.kubernetes.records import moment
from airflow_trainjobs.backends.kubernetes.status import job_status
from airflow_trainjobs.core.spec import JobRef
from tests.unit.backends.kubernetes.support import kubeflow_job, render
from tests.unit.backends.kubernetes.test_status import TORCH, at, conditions, pod

VOLUME = {"workspace": "/data/work", "volume": {"claim": "data", "mount_path": "/data"}}
PROGRAM = {"image": "trainer:1", "command": ["python", "train.py"]}
LARGE = {"code_digest": "d", "code_size": 1_000_000}
QUEUED = {"kubernetes": {"metadata": {"labels": {labels.KUEUE_QUEUE: "gpus", "team": "vision"}}}}
INJECT = "sidecar.istio.io/inject"
RESTRICTED = 'pods "j-worker-0" is forbidden: violates PodSecurity "restricted:latest"'


def templates(**fields):
    job = render(**PROGRAM | fields).request[0]
    return kind_of(job).templates(job)


def upload(**fields):
    return next(item for item in render(VOLUME, **PROGRAM, **LARGE, **fields).request[1:] if item["kind"] == "Job")


def status_of(status, *pods, event=None, about="j", now=3000):
    cache, kind = InformerCache(), kind_of(TORCH)
    metadata = {"name": "j", "uid": "job", "resourceVersion": "1", "creationTimestamp": at(0)}
    metadata |= {"labels": {labels.TOKEN: "j"}, "annotations": {labels.NEEDS: "worker"}}
    cache.put_job(kind, TORCH | {"metadata": metadata, "status": status})
    for one in pods:
        is_gone = one.pop("gone", False)
        cache.follow(JobRef("cluster", "j"), kind)
        cache.put_pod(one, is_gone)
    if event:
        refusal = {"reason": "FailedCreate", "message": event, "lastTimestamp": at(0), "metadata": {"uid": "event"}}
        cache.put_event(refusal | {"involvedObject": {"name": about, "uid": "job"}})
    return job_status(cache.snapshot(JobRef("cluster", "j"), kind), now=moment(at(now)))


@pytest.mark.parametrize(
    "metadata", [{"labels": {INJECT: "true"}}, {"annotations": {INJECT: "true"}}, {"labels": {"istio.io/rev": "1-24"}}]
)
def test_a_patch_that_asks_for_istio_is_not_contradicted(metadata):
    rendered = templates(patch={"Pod": {"metadata": metadata}})["worker"]["metadata"]

    assert "false" not in [rendered.get(part, {}).get(INJECT) for part in ("labels", "annotations")]


def test_a_manifest_keeps_its_own_mesh_and_ending():
    job = render(manifest=kubeflow_job("PyTorchJob", Master=None, Worker=None)).request[0]

    assert (INJECT in str(job), labels.NEEDS in str(job), "wait-for-master" in str(job)) == (False, False, False)


@pytest.mark.parametrize(
    ("patch", "keys"),
    [
        ({}, []),
        (QUEUED, ["nvidia.com/gpu"]),
        ({"Pod": {"spec": {"nodeSelector": {"a": "b"}, "tolerations": [{"key": "own"}]}}}, ["own", "nvidia.com/gpu"]),
    ],
)
def test_a_parameter_server_tolerates_gpu_nodes_only_where_it_is_sent_to_them(patch, keys):
    roles = {"kubernetes": {"roles": {"PS": 1}}}
    server = templates(framework="tensorflow", gpus=1, options=roles, patch=patch)["ps"]["spec"]

    assert [toleration["key"] for toleration in server.get("tolerations", [])] == keys


def test_the_upload_keeps_the_pods_metadata_and_the_jobs_queue_and_takes_none_of_its_share():
    metadata = {"annotations": {"gke-gcsfuse/volumes": "true"}, "labels": {"azure.workload.identity/use": "true"}}
    job = upload(gpus=1, cpus=8, patch=QUEUED | {"Pod": {"metadata": metadata}})

    template = job["spec"]["template"]
    assert all(metadata[part].items() <= template["metadata"][part].items() for part in metadata)
    assert (job["metadata"]["labels"][labels.KUEUE_QUEUE], "team" in job["metadata"]["labels"]) == ("gpus", False)
    assert "resources" not in template["spec"]["containers"][0]


def test_the_upload_states_each_amount_that_the_job_does_and_asks_for_no_gpu():
    (container,) = upload(gpus=1, cpus=8, memory=2**34)["spec"]["template"]["spec"]["containers"]

    assert container["resources"] == {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "128Mi"}}


def test_a_job_whose_pods_outlive_its_master_still_ends_at_its_deadline_while_airflow_is_down():
    job = render(**PROGRAM, kind="XGBoostJob", replicas=2, submitted_at=100, deadline=160).request[0]

    assert job["spec"]["runPolicy"]["cleanPodPolicy"] == "None"
    assert [one["spec"]["activeDeadlineSeconds"] for one in kind_of(job).templates(job).values()] == [60, 60]


def test_a_job_under_the_bootstrap_is_still_cleaned_up_by_its_operator():
    job = render(**PROGRAM, framework="pytorch", replicas=2).request[0]

    assert job["spec"]["runPolicy"]["cleanPodPolicy"] == "Running"


@pytest.mark.parametrize(
    ("worker", "state", "cause"),
    [
        (pod("worker"), "running", None),
        (pod("worker", 0, 3100), "succeeded", None),
        (pod("worker", 3, 3100), "failed", "program_error"),
        (pod("worker", 137, 3100, "OOMKilled"), "failed", "out_of_memory"),
        (pod("worker", 0, 3100, disrupted=3090), "failed", "preempted"),
        (pod("worker", 143, 3002, deleted=3001), "failed", "lost"),
        (pod("worker") | {"gone": True}, "succeeded", None),
    ],
    ids=["runs", "ends", "crashes", "out of memory", "evicted", "cut off", "gone with no word"],
)
def test_a_worker_has_the_last_word_after_the_controllers_success(worker, state, cause):
    status = status_of(conditions(Succeeded=True), pod("master", 0), worker)

    assert (status.state, status.cause) == (state, cause)
    assert status.finished_at == moment(at(3100)) or worker["status"]["phase"] != "Succeeded"


@pytest.mark.parametrize(("counts", "state"), [({}, "failed"), ({"succeeded": 1}, "succeeded")])
def test_a_worker_with_no_pod_is_judged_by_the_controllers_count(counts, state):
    ended = conditions(Succeeded=True) | {"replicaStatuses": {"Worker": counts}}

    assert status_of(ended, pod("master", 0)).state == state


@pytest.mark.parametrize(("running", "cause"), [({}, "no_capacity"), ({"Running": False}, "program_error")])
def test_a_worker_that_gives_up_on_a_master_that_did_run_is_no_matter_of_capacity(running, cause):
    worker = pod("worker", 1)
    worker["status"]["initContainerStatuses"] = [worker["status"]["containerStatuses"].pop() | {"name": "init-pytorch"}]

    assert status_of(conditions(Failed=True, **running), worker).cause == cause


@pytest.mark.parametrize(
    ("event", "pods", "state"),
    [
        (RESTRICTED, [pod("master")], "failed"),
        (RESTRICTED, [pod("master"), pod("worker")], "running"),
        (RESTRICTED, [pod("master", uid="later")], "pending"),
        ("pods is forbidden: exceeded quota: team, requested: limits.cpu=2", [], "pending"),
    ],
    ids=["refused", "since admitted", "since mended", "a full quota"],
)
def test_a_refusal_fails_a_job_only_while_it_holds_and_cannot_pass(event, pods, state):
    assert status_of({}, *pods, event=event).state == state


@pytest.mark.parametrize(("now", "cause"), [(5, "bad_config"), (3000, None)])
def test_a_refused_upload_fails_the_job_that_waits_for_it_unless_that_was_long_ago(now, cause):
    assert status_of({}, pod("master"), pod("worker"), event=RESTRICTED, about="j-code", now=now).cause == cause
