"""What the connection may do, and what the cluster serves."""

from __future__ import annotations

from typing import NamedTuple

from airflow_trainjobs.backends.kubernetes.client import Json, KubernetesClient, missing_permission, resource_path
from airflow_trainjobs.backends.kubernetes.kinds import JOB, KINDS, Kind
from airflow_trainjobs.core.errors import BadConfig, suggest
from airflow_trainjobs.engine.backend import CheckResult

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubject{}reviews"
_COMMON = {"ConfigMap": "configmaps", "Secret": "secrets", "Service": "services", "Job": "jobs"}


class Permission(NamedTuple):
    verb: str
    resource: str
    group: str = ""


def _on_the_job(kind: Kind) -> list[Permission]:
    return [Permission(verb, kind.plural, kind.group) for verb in ("create", "get", "list", "watch", "patch", "delete")]


def needed_for(kind: Kind) -> list[Permission]:
    """To see a job through to its end."""
    watched = [Permission(verb, resource) for resource in ("pods", "events") for verb in ("list", "watch")]
    return [*_on_the_job(kind), *watched, Permission("delete", "pods"), Permission("get", "pods/log")]


async def denied(client: KubernetesClient, namespace: str, wanted: list[Permission]) -> list[str]:
    """A message for each permission that is missing. One request, when RBAC grants them all."""
    review = await client.request("POST", _REVIEWS.format("rules"), {"spec": {"namespace": namespace}})
    rules = [rule for rule in review["status"].get("resourceRules") or [] if not rule.get("resourceNames")]
    unproven = [permission for permission in wanted if not any(_grants(rule, permission) for rule in rules)]
    if unproven:
        await client.require_ready()
    messages = []
    for verb, path, group in unproven:  # a cloud's own authorizer lists no rules, and answers only such questions
        resource, _, subresource = path.partition("/")
        asked = {"namespace": namespace, "verb": verb, "group": group, "resource": resource, "subresource": subresource}
        answer = await client.request("POST", _REVIEWS.format("access"), {"spec": {"resourceAttributes": asked}})
        if not answer["status"]["allowed"]:
            messages.append(missing_permission(client.target.name, verb, path, group, namespace))
    return messages


def _grants(rule: Json, permission: Permission) -> bool:
    pairs = zip(permission, ("verbs", "resources", "apiGroups"), strict=True)
    return all({word, "*"} & set(rule.get(key) or []) for word, key in pairs)


async def _served(client: KubernetesClient, api_version: str) -> dict[str, Json]:
    found = await client.get(f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}") or {}
    return {entry["kind"]: entry for entry in found.get("resources") or [] if "/" not in entry["name"]}


async def is_installed(client: KubernetesClient, kind: Kind) -> bool:
    return kind is JOB or kind.name in await _served(client, kind.api_version)


async def is_missing(client: KubernetesClient, kind: Kind) -> bool:
    """For certain. An API server that is starting has not read its CRDs yet, and may get ready between two requests."""
    if await is_installed(client, kind):
        return False
    await client.require_ready()
    return not await is_installed(client, kind)


def not_installed(client: KubernetesClient, kind: Kind) -> BadConfig:
    return BadConfig(
        f"The cluster of {client.target.name!r} has no {kind.name} ({kind.api_version}). "
        f"Install {kind.project}, or use kind='Job', which needs nothing installed."
    )


async def collection_of(client: KubernetesClient, item: Json) -> str:
    """Where to create one of a job's companions."""
    api_version, kind = item["apiVersion"], item["kind"]
    plural = _COMMON.get(kind) if api_version in ("v1", JOB.api_version) else None
    if plural is None:
        served = await _served(client, api_version)
        if kind not in served:
            raise BadConfig(
                f"The manifest has a {kind} ({api_version}), unknown to the cluster. {suggest(kind, served)}"
            )
        if not served[kind]["namespaced"]:
            raise BadConfig(f"A {kind} is in no namespace, so a job cannot own it. Take it out of the manifest.")
        plural = served[kind]["name"]
    return resource_path(api_version, plural, item["metadata"]["namespace"])


async def check_cluster(client: KubernetesClient) -> list[CheckResult]:
    namespace = client.namespace
    companions = [Permission("create", resource) for resource in ("configmaps", "secrets", "services")]
    problems = await denied(client, namespace, needed_for(JOB) + companions)
    findings = [CheckResult("credentials", True, "The API server accepts them.")]
    findings += [CheckResult("permissions", False, problem) for problem in problems]
    if not problems:
        findings.append(CheckResult("permissions", True, f"Jobs can run in namespace {namespace}."))
    installed = [kind for kind in KINDS if await is_installed(client, kind)]
    usable = [kind for kind in installed if kind is JOB or not await denied(client, namespace, _on_the_job(kind))]
    summary = f"Ready: {', '.join(kind.name for kind in usable)}."
    if barred := [kind.name for kind in installed if kind not in usable]:
        summary += f" Installed, but not granted to this connection: {', '.join(barred)}."
    default = client.target.defaults.get("kind", JOB.name)
    if default.lower() not in [kind.name.lower() for kind in usable]:
        return [*findings, CheckResult("kinds", False, f"Install and grant the default kind, {default}. {summary}")]
    return [*findings, CheckResult("kinds", True, summary)]
