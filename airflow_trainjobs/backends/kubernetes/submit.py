"""Creating a job exactly once, with its companions, under a name that may have been used before."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import re

from airflow.sdk import ObjectStoragePath

from airflow_trainjobs.backends.kubernetes import access, code_upload, labels, program, train_job
from airflow_trainjobs.backends.kubernetes.client import (
    STRICT,
    ApiConflict,
    ApiRefusal,
    Json,
    KubernetesClient,
    NotFound,
)
from airflow_trainjobs.backends.kubernetes.deletion import delete_job
from airflow_trainjobs.backends.kubernetes.job_reading import read_job
from airflow_trainjobs.backends.kubernetes.kinds import JOB, RAY_JOB, TRAIN_JOB, Kind, kind_of
from airflow_trainjobs.backends.kubernetes.render import filled_in, is_code_part
from airflow_trainjobs.core.errors import BadConfig, TrainJobError, Unavailable
from airflow_trainjobs.core.redaction import Redactor
from airflow_trainjobs.core.spec import JobRef, Owner
from airflow_trainjobs.core.uris import has_scheme
from airflow_trainjobs.engine.backend import Payload, Plan
from airflow_trainjobs.engine.target import Target

_GONE_SECONDS = 60
_COMPANION_GONE_SECONDS = 10
_PAUSE = 0.25


async def submit(client: KubernetesClient, plan: Plan, payload: Payload) -> JobRef:
    job, *companions = await asyncio.to_thread(filled_in, plan, payload, client.target)
    secrets = [[item.get("data"), item.get("stringData")] for item in companions if item["kind"] == "Secret"]
    with Redactor(secrets).errors():
        return await _submit(client, plan, payload, job, companions)


async def _submit(client: KubernetesClient, plan: Plan, payload: Payload, job: Json, companions: list[Json]) -> JobRef:
    kind, namespace = kind_of(job), job["metadata"]["namespace"]
    if await access.is_missing(client, kind):
        raise access.not_installed(client, kind)
    if problems := await access.denied(client, namespace, access.needed_for(kind)):
        raise BadConfig(problems[0])
    placed = [(await access.collection_of(client, item), item) for item in companions]

    created = await _ours_or_room(client, kind, plan)
    if created is None:
        for path, item in placed:
            await _try_companion(client, path, item, plan)
        if payload.code and has_scheme(uri := program.large_code_uri(plan.spec, client.target.workspace)):
            await asyncio.to_thread(_upload, client.target, str(uri), payload.code)
        try:
            created = await _create(client, kind, job, plan)
        except ApiConflict:
            raise Unavailable(f"{kind.name} {plan.job.name} appeared while it was being submitted.") from None
    if not read_job(kind, created).verdict.state.is_over:
        await _add_companions(client, kind, created, placed, plan)
    return dataclasses.replace(plan.job, extra=plan.job.extra | {"uid": created["metadata"]["uid"]})


async def _create(client: KubernetesClient, kind: Kind, job: Json, plan: Plan) -> Json:
    """Trainer and KubeRay have added fields under the same apiVersion."""
    path = kind.path(job["metadata"]["namespace"])
    try:
        return await client.request("POST", path, job, params=STRICT)
    except ApiRefusal as refusal:
        unknown = re.findall(r'unknown field "spec\.([^"]+)"', str(refusal))
        if kind is TRAIN_JOB and plan.spec.manifest is None:
            train_job.check_version(plan.spec, unknown)
        if kind not in (TRAIN_JOB, RAY_JOB) or unknown != ["activeDeadlineSeconds"] or plan.spec.deadline is None:
            raise
    del job["spec"]["activeDeadlineSeconds"]  # the task itself still enforces its execution_timeout
    return await client.request("POST", path, job, params=STRICT)


async def _ours_or_room(client: KubernetesClient, kind: Kind, plan: Plan) -> Json | None:
    """The job if an earlier call made it. Otherwise None, once its name is free."""
    path = kind.path(str(plan.job.namespace), plan.job.name)
    for _ in range(int(_GONE_SECONDS / _PAUSE)):
        found = await client.get(path)
        if found is None:
            return None
        if "deletionTimestamp" not in found["metadata"]:
            if labels.token_of(found) == plan.job.token:
                return found
            _check_replaceable(kind, found, plan.spec.owner)
            await client.delete(path, found["metadata"]["uid"])
        await asyncio.sleep(_PAUSE)
    raise Unavailable(f"An earlier {kind.name} named {plan.job.name} is still being deleted.")


def _check_replaceable(kind: Kind, found: Json, owner: Owner) -> None:
    theirs, name, namespace = labels.owner_of(found), found["metadata"]["name"], found["metadata"]["namespace"]
    if theirs is None or theirs.instance != owner.instance:
        problem = "this Airflow did not submit it"
    else:
        whose = f"task {theirs.task_id} of {theirs.dag_id}, run {theirs.run_id},"
        is_same_task = dataclasses.replace(theirs, detached=owner.detached, keep_for=owner.keep_for) == owner
        if not read_job(kind, found).verdict.state.is_over:
            problem = f"{whose} is still running it"
        elif not is_same_task and not labels.annotation(found, labels.COLLECTED):
            problem = f"{whose} has not collected its result"
        else:
            return
    raise BadConfig(
        f"{kind.name} {namespace}/{name} exists already, and {problem}. Use generateName or a name templated for "
        f"each run; or, if nobody needs that job: kubectl -n {namespace} delete {kind.name.lower()} {name}"
    )


async def _try_companion(client: KubernetesClient, path: str, item: Json, plan: Plan) -> None:
    """A dry run, so that a refusal comes before anything exists, and a name found taken later is taken by us."""
    if is_code_part(plan.spec, item):
        return
    for _ in range(int(_COMPANION_GONE_SECONDS / _PAUSE)):  # an earlier job's may be on its way out
        try:
            await client.request("POST", path, item, params=STRICT | {"dryRun": "All"})
            return
        except ApiConflict as conflict:
            is_leaving = "being deleted" in str(conflict)
        except NotFound as error:
            raise BadConfig(f"{error}. Check the namespace and the apiVersion of the {item['kind']}.") from None
        await asyncio.sleep(_PAUSE)
    what = f"{item['kind']} {item['metadata']['namespace']}/{item['metadata']['name']}"
    if is_leaving:
        raise Unavailable(f"An earlier {what} is still being deleted.")
    raise BadConfig(
        f"{what} exists already, and the job would take it along when it is deleted. "
        "Take it out of the manifest to use it as it is, or give it another name."
    )


async def _add_companions(
    client: KubernetesClient, kind: Kind, job: Json, placed: list[tuple[str, Json]], plan: Plan
) -> None:
    """After the job, so that each is owned from the start and no crash can orphan it. Pods wait for them."""
    namespace, name, uid = (job["metadata"][key] for key in ("namespace", "name", "uid"))
    try:
        upload_job = None
        for path, item in placed:
            owner = job
            if is_code_part(plan.spec, item):  # these go as soon as they are delivered
                upload_job = upload_job or await client.get(
                    JOB.path(namespace, code_upload.code_upload_name(plan.spec))
                )
                owner = upload_job or job
            reference = {key: owner[key] for key in ("apiVersion", "kind")}
            reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
            item["metadata"]["ownerReferences"] = [reference]
            with contextlib.suppress(ApiConflict):
                await client.request("POST", path, item, params=STRICT)
    except TrainJobError:
        await delete_job(client, kind, kind.path(namespace, name), uid)
        raise


def _upload(target: Target, uri: str, code: bytes) -> None:
    try:
        path = ObjectStoragePath(uri, conn_id=target.defaults.get("workspace_conn_id"))
        if not path.exists():
            path.write_bytes(code)
    except (PermissionError, FileNotFoundError, ImportError, ValueError) as error:
        raise BadConfig(f"The code cannot be written to {uri}: {error}. Check workspace_conn_id.") from None
    except Exception as error:  # each store has errors of its own
        raise Unavailable(f"The code could not be written to {uri}: {error}") from None
