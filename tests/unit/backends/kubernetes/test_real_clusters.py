"""What real kubelets, controllers and neighbours do, and the stand-ins do not."""

import json
import subprocess

import pytest

from airflow_trainjobs.backends.kubernetes import labels
from airflow_trainjobs.core.errors import BadConfig, Unavailable
from airflow_trainjobs.core.redaction import without_named_secrets as masked
from airflow_trainjobs.core.spec import JobRef
from airflow_trainjobs.runtime import kubernetes_entry
from airflow_trainjobs.testing.driver import eventually
from tests.unit.backends.kubernetes.fake_api import COMPLETE, TIME
from tests.unit.backends.kubernetes.support import OWNER, batch_job, kubeflow_job, ray_job, render
from tests.unit.backends.kubernetes.test_status import TORCH, at, conditions, pod, status_of

KUBEFLOW = "training.kubeflow.org/"
RUNNING = {"running": {"startedAt": TIME}}
DONE = {"terminated": {"exitCode": 0, "startedAt": TIME, "finishedAt": TIME}}
OURS = {"labels": {labels.TOKEN: "token"}, "annotations": labels.owner_annotation(OWNER)}


def add_pod(api, name, labels, owner=None, **states):
    owners = [{"kind": owner, "uid": "another", "controller": True}] if owner else []
    api.put(
        "pods",
        name,
        metadata={"labels": labels, "ownerReferences": owners},
        spec={"restartPolicy": "Never", "containers": [{"name": one} for one in states]},
        status={"phase": "Running", "containerStatuses": [{"name": k, "state": v} for k, v in states.items()]},
    )


def writes_of(api, backend, monkeypatch):
    """Every request but a read, as method and object name. Annotations and deletions take effect."""
    writes, request = [], backend.client.request

    async def record(method, path, body=None, **options):
        if method == "GET":
            return await request(method, path, body, **options)
        *_, plural, name = path.split("/")
        writes.append((method, name))
        if method == "PATCH":
            known = api.objects[plural][name]["metadata"].get("annotations", {})
            api.put(plural, name, metadata={"annotations": known | body["metadata"]["annotations"]})
        else:
            api.put(plural, name, "DELETED")
        return {}

    monkeypatch.setattr(backend.client, "request", record)
    return writes


async def test_stopping_a_ray_job_leaves_the_shared_cluster_that_it_ran_on_alone(api, monkeypatch):
    backend, job = api.backend(), JobRef("cluster", "job", "ml", "RayJob", "token")
    spec = {"entrypoint": "train", "clusterSelector": {"ray.io/cluster": "shared"}}
    api.put("rayjobs", "job", metadata=OURS, spec=spec, status={"rayClusterName": "shared"})
    add_pod(api, "shared-head", {"ray.io/cluster": "shared", "ray.io/node-type": "head"}, "RayCluster", ray=RUNNING)
    writes = writes_of(api, backend, monkeypatch)

    await backend.cancel(job)
    await backend.cancel(job)

    assert writes == [("DELETE", "job")]
    assert (await backend.observe([job]))[job].has_stopped


async def test_the_pods_of_another_kind_of_job_with_the_same_name_are_left_alone(api, monkeypatch):
    backend, job = api.backend(), JobRef("cluster", "mnist", "ml", "PyTorchJob", "token")
    api.put("pytorchjobs", "mnist", metadata=OURS, spec=TORCH["spec"], status=conditions(Succeeded=True))
    add_pod(api, "mnist-ps-0", {f"{KUBEFLOW}job-name": "mnist", f"{KUBEFLOW}replica-type": "ps"}, "TFJob", tf=RUNNING)
    writes = writes_of(api, backend, monkeypatch)

    await backend.cancel(job)

    assert ("DELETE", "mnist-ps-0") not in writes


@pytest.mark.parametrize(
    ("pods", "cause"),
    [
        ([pod("master", 0, 2990, disrupted=2985), pod("worker", 0)], "preempted"),
        ([pod("master", 0, 2990, disrupted=2995), pod("worker", 0)], None),
        ([pod("master", 0), pod("worker", 0, 2990, disrupted=2985)], None),
        ([pod("master", 0, 9, disrupted=8), pod("master", 0, uid="2"), pod("worker", 0)], None),
    ],
    ids=["evicted", "drained after its end", "the master finished", "replaced"],
)
def test_a_program_that_exits_0_because_it_is_evicted_has_not_succeeded(pods, cause):
    status = status_of(TORCH, conditions(Succeeded=True), *pods)

    assert (status.state, status.cause) == ("failed" if cause else "succeeded", cause)


async def test_an_eviction_that_passed_for_success_is_remembered_after_the_pod_is_gone(api, monkeypatch):
    backend, others = api.backend(), [api.add_job(name) for name in ("job", "b", "c")][1:]
    job = JobRef("cluster", "job", "ml", "Job", "token")
    api.put("jobs", "job", metadata=OURS, status=COMPLETE)
    api.end_pod("job")
    evicted = {"conditions": [{"type": "DisruptionTarget", "status": "True", "lastTransitionTime": TIME}]}
    api.put("pods", "job-pod", status=api.objects["pods"]["job-pod"]["status"] | evicted)
    writes = writes_of(api, backend, monkeypatch)

    assert (await backend.observe([job, *others]))[job].cause == "preempted"
    await eventually(lambda: writes, "the job is annotated")
    api.put("pods", "job-pod", "DELETED")

    assert (await api.backend().observe([job]))[job].cause == "preempted"


@pytest.mark.parametrize(("completions", "state"), [(1, "succeeded"), (5, "running")])
def test_one_pod_held_open_by_a_sidecar_does_not_stand_for_a_jobs_other_completions(completions, state):
    held = pod("worker", 0)
    held["metadata"]["labels"] = {"batch.kubernetes.io/job-name": "j"}
    held["status"]["phase"] = "Running"
    held["status"]["containerStatuses"].append({"name": "proxy", "state": {"running": {"startedAt": at(1)}}})

    assert status_of(batch_job(completions=completions), {}, held).state == state


async def test_an_mpi_operators_job_that_a_sidecar_holds_open_is_deleted_since_it_heeds_no_new_deadline(
    api, monkeypatch
):
    backend = api.backend()
    job = JobRef("cluster", "job", "ml", "MPIJob", "token", {"api_version": "kubeflow.org/v2beta1"})
    api.put("mpijobs", "job", metadata=OURS, spec=kubeflow_job("MPIJob", Launcher=None)["spec"])
    pod_labels = {f"{KUBEFLOW}job-name": "job", f"{KUBEFLOW}job-role": "launcher", labels.TOKEN: "token"}
    add_pod(api, "job-launcher-abcde", pod_labels, "Job", mpi=DONE, proxy=RUNNING)
    api.send_log = lambda _, response: response.write(b"")
    writes = writes_of(api, backend, monkeypatch)
    monkeypatch.setattr("airflow_trainjobs.backends.kubernetes.job_reading.SIDECAR_SECONDS", -(10**9))

    await backend.collect(job)
    await backend.cancel(job)

    assert [name for method, name in writes if method == "DELETE"] == ["job"]


def test_mpi_workers_keep_their_numbers_when_the_launcher_works_too():
    worker = pod("worker")
    worker["metadata"]["labels"] |= {f"{KUBEFLOW}operator-name": "mpi-operator", f"{KUBEFLOW}replica-index": "1"}

    status = status_of(kubeflow_job("MPIJob", version="v2beta1", Launcher=None, Worker=None), {}, worker)

    assert [(one.name, one.where) for one in status.replicas] == [("launcher:0", ""), ("worker:0", "pod j-worker-0")]


def test_an_mpi_job_with_no_launcher_is_refused():
    with pytest.raises(BadConfig, match="needs a Launcher"):
        render(manifest=kubeflow_job("MPIJob", Worker=None))


def test_a_kubeflow_job_from_arguments_draws_no_warning_about_its_templates_restart_policy():
    job = render(image="trainer:1", command=["train"], framework="pytorch").request[0]

    assert "restartPolicy" not in job["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]


async def test_a_clash_over_a_quotas_counter_is_tried_again_and_not_taken_for_an_object_that_exists(api):
    api.refusal = (409, 'Operation cannot be fulfilled on resourcequotas "team": the object has been modified')

    with pytest.raises(Unavailable):
        await api.backend().client.request("POST", "/api/v1/namespaces/ml/secrets", {})


@pytest.mark.parametrize("has_python", [True, False])
async def test_outputs_survive_a_termination_message_cut_to_its_share_among_many_containers(
    api, has_python, tmp_path, monkeypatch, capsys
):
    message, text = tmp_path / "message", "x" * 2500
    if has_python:
        monkeypatch.setattr(kubernetes_entry, "TERMINATION_LOG", message)
        kubernetes_entry.leave_result({"outputs": {"text": text}, "metrics": {}})
        log = capsys.readouterr().out.encode()
    else:
        (tmp_path / "text").write_text(text)
        plan = render(image="busybox", command=["true"], output_files={"text": str(tmp_path / "text")})
        script = plan.request[0]["spec"]["template"]["spec"]["containers"][0]["command"][2]
        script = script.replace("$$", "$").replace("/dev/termination-log", str(message))
        log = subprocess.run(["sh", "-c", script, "trainjob", "true"], capture_output=True, check=True).stdout
    job = api.add_job("job")
    api.end_pod("job", message=message.read_text()[: 12 * 1024 // 6])
    api.send_log = lambda _, response: response.write(log)

    assert (await api.backend().collect(job)).outputs == {"text": text}


def test_secrets_in_mappings_and_as_a_urls_user_are_masked():
    job = ray_job(script="pip install git+https://hush@example.com/team/model")
    job["spec"]["rayClusterSpec"]["headGroupSpec"]["rayStartParams"] = {"redis-password": "hush"}
    harmless = {"secret": {"secretName": "keys"}, "automountServiceAccountToken": False, labels.TOKEN: "name"}

    assert "hush" not in json.dumps(masked(job))
    assert masked(harmless) == harmless
