"""Serving on SageMaker: an endpoint on AWS's Triton image for each model. SageMaker itself undoes a failed update."""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import json
import re
from typing import Any

from airflow_trainjobs.backends.sagemaker import encryption
from airflow_trainjobs.backends.sagemaker import serving_upkeep as upkeep
from airflow_trainjobs.backends.sagemaker.aws import Aws, AwsRefusal
from airflow_trainjobs.backends.sagemaker.backend import SageMakerBackend
from airflow_trainjobs.backends.sagemaker.images import TRITON_GPU_AMI, triton_image
from airflow_trainjobs.backends.sagemaker.instances import check_fit, has_gpus
from airflow_trainjobs.backends.sagemaker.request import NAME, as_arn, how_to_set, s3_uri
from airflow_trainjobs.backends.sagemaker.serving_models import ARTIFACT, S3Storage, handle
from airflow_trainjobs.backends.sagemaker.shapes import conform
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable, suggest
from airflow_trainjobs.core.names import slug
from airflow_trainjobs.core.patch import merge
from airflow_trainjobs.core.uris import split_s3
from airflow_trainjobs.engine.serving.backend import (
    AppSpec,
    MayStop,
    Phase,
    Readiness,
    ServerSpec,
    ServingBackend,
    any_owner,
)
from airflow_trainjobs.engine.serving.triton import newest_onnx
from airflow_trainjobs.runtime.serving import inference, ledger
from airflow_trainjobs.runtime.serving.clients import CARD_VARIABLE, VERSION_VARIABLE
from airflow_trainjobs.runtime.serving.layout import CARD

SERVER_TAG = "trainjobs-server"
OWNER_TAG = "trainjobs-server-owner"
_PATCH_SECTIONS = ("Model", "ProductionVariant", "EndpointConfig")
# A configuration's name holds its owner, since we may read tags only through Search, which lags behind a new endpoint.
_CONFIG_OWNER = re.compile(r".+-(af[0-9a-f]{10})-v\d+-[0-9a-f]{8}")
# By default an update undoes whatever a person or an autoscaler did to the instance count.
_KEEP_SIZE: dict[str, Any] = {
    "RetainAllVariantProperties": True,
    "ExcludeRetainedVariantProperties": [
        {"VariantPropertyType": "DesiredWeight"},
        {"VariantPropertyType": "DataCaptureConfig"},
    ],
}


class SageMakerServing(ServingBackend):
    backend: SageMakerBackend
    poll_seconds = 5
    ready_seconds = 3600

    @property
    def _aws(self) -> Aws:
        return self.backend.aws

    def root(self, server: ServerSpec) -> str:
        return s3_uri("The workspace", super().root(server))

    def mark(self, instance: str) -> str:
        return f"af{hashlib.sha256(instance.encode()).hexdigest()[:10]}"

    async def repository(self, server: ServerSpec, request: dict[str, Any], model_uri: str | None) -> dict[str, Any]:
        if model_uri is not None:
            model, _ = await self._requests(server, 1, self.root(server), has_card=False)
            request = {**request, "newest": newest_onnx(model.get("PrimaryContainer", {}).get("Image", ""))}
            model_uri = model_uri if request.get("files_here") else s3_uri("model", model_uri)
        if request["action"] in ("publish", "roll_back"):
            await self._own_endpoint(server)
        root, headers = self.root(server), encryption.of_target(self.target)
        reply = await self._aws.transfer(lambda s3: handle(s3, root, request, model_uri, headers))
        if reply["outcome"] == "promoted" and request.get("keep_versions"):
            try:
                await self._remove_old_versions(server)
            except (AwsRefusal, Unavailable) as error:
                reply["warning"] = f"Old versions are left for the next task to remove. {error}"
        return reply

    async def switch_version(self, server: ServerSpec, version: int) -> str:
        """The model changes, and the image and instances stay as they are deployed."""
        endpoint = await self._own_endpoint(server)
        if not endpoint:
            raise BadConfig(
                f"Endpoint {endpoint_name(server)} does not exist. Clear the task that served the current version, or "
                f"run one with model_version={version}."
            )
        coming = _coming_config(endpoint)
        if _version(coming) == version:
            return coming
        model, config = await upkeep.deployed_requests(self._aws, coming)
        folder, has_card = await self._stored(server, version)
        container, variant = model["PrimaryContainer"], config.pop("ProductionVariants")[0]
        container["Environment"].pop(CARD_VARIABLE, None)
        container = merge(container, _contents(server, version, folder, has_card=has_card))
        settings = dataclasses.replace(server, patch={NAME: {"EndpointConfig": config}})
        return await self._deploy(
            server, *self._named(settings, version, {**model, "PrimaryContainer": container}, variant)
        )

    async def predict(self, server: ServerSpec, instances: list[Any]) -> list[Any]:
        book = await self._aws.transfer(lambda s3: self._storage(s3, server).read())
        if not (inputs := ledger.entry(book, book["current"]).get("inputs")):
            raise BadConfig(
                f"The inputs of {server.model_name} are not on record, and an endpoint cannot be asked for them. "
                "Call the endpoint with tensors, or publish a new version."
            )
        loop, name = asyncio.get_running_loop(), endpoint_name(server)

        def infer(request: dict[str, Any]) -> Any:
            body = {"ContentType": "application/octet-stream", "Body": json.dumps(request)}
            call = self._aws.call("sagemaker-runtime", "InvokeEndpoint", EndpointName=name, **body)
            return json.loads(asyncio.run_coroutine_threadsafe(call, loop).result()["Body"])

        try:
            return await asyncio.to_thread(inference.predict, infer, inputs, instances)
        except inference.ModelError as error:
            raise BadConfig(str(error)) from None

    def render_server(self, server: ServerSpec, version: int) -> dict[str, Any]:
        folder = f"{self.root(server)}/artifacts/{server.model_name}/{version}-DIGEST"
        model, variant = self._model_and_variant(server, version, folder, has_card=False)
        role = model["ExecutionRoleArn"]
        model, config = self._named(server, version, {**model, "ExecutionRoleArn": as_arn(str(role))}, variant)
        endpoint = {"EndpointName": endpoint_name(server), "EndpointConfigName": config["EndpointConfigName"]}
        return {
            "CreateModel": {**model, "ExecutionRoleArn": role},
            "CreateEndpointConfig": config,
            "CreateEndpoint": {**endpoint, "Tags": [*_tags(server), self._owner_tag(server)]},
        }

    def render_app(self, app: AppSpec) -> Any:
        raise self._no_pages()

    async def deploy_server(self, server: ServerSpec, version: int) -> str:
        return await self._deploy(server, *await self._stored_requests(server, version))

    async def _deploy(self, server: ServerSpec, model: dict[str, Any], config: dict[str, Any]) -> str:
        change = {"EndpointName": endpoint_name(server), "EndpointConfigName": config["EndpointConfigName"]}
        endpoint = await self._own_endpoint(server)
        status, coming = endpoint.get("EndpointStatus"), _coming_config(endpoint)
        if status == "Failed":
            # It serves nothing, and cannot be updated.
            await self._aws.find("sagemaker", "DeleteEndpoint", EndpointName=change["EndpointName"])
            raise Unavailable(f"endpoint {change['EndpointName']} had failed, and is being deleted")
        owner_tag = self._owner_tag(server)
        if status not in (None, "Deleting") and not _CONFIG_OWNER.fullmatch(coming):
            await self._aws.call("sagemaker", "AddTags", ResourceArn=endpoint["EndpointArn"], Tags=[owner_tag])
        # By version and digest, so that adopting an endpoint does not replace its instances.
        if _is_same_config(coming, config) and status != "Deleting":
            return coming
        if status not in (None, "InService", "OutOfService", "UpdateRollbackFailed"):
            raise Unavailable(f"endpoint {change['EndpointName']} is {status}")
        await self._create("CreateModel", model)
        await self._create("CreateEndpointConfig", config)
        if endpoint:
            keeps_size = await self._keeps_size(server, endpoint, config)
            await self._create("UpdateEndpoint", change | (_KEEP_SIZE if keeps_size else {}))
        else:
            await self._create("CreateEndpoint", {**change, "Tags": [*_tags(server), owner_tag]})
        return config["EndpointConfigName"]

    async def server_status(self, server: ServerSpec, version: int) -> Readiness:
        name, endpoint = endpoint_name(server), await self._endpoint(server)
        status, reason = endpoint.get("EndpointStatus"), endpoint.get("FailureReason")
        config = endpoint.get("EndpointConfigName", "")
        # An update of only the image or the instances keeps the version, and can be rolled back too.
        if status == "InService" and _version(config) == version and server.revision in (None, config):
            origin = (await self._aws.client("sagemaker-runtime")).meta.endpoint_url.rstrip("/")
            return Readiness(Phase.READY, url=f"{origin}/endpoints/{name}/invocations")
        if status is None:
            return Readiness(Phase.FAILED, f"endpoint {name} does not exist")
        if status in ("InService", "Failed", "UpdateRollbackFailed"):
            told = (reason or f"it serves {config} instead").rstrip(".")
            if cause := await upkeep.load_failure(self._aws, name, server.model_name, version):
                told = f"{told}. Triton says: {cause.rstrip('.')}"
            return Readiness(Phase.FAILED, f"{told}. Its log group is /aws/sagemaker/Endpoints/{name}")
        return Readiness(Phase.WAITING, f"endpoint {name} is {status}")

    async def deploy_app(self, app: AppSpec) -> None:
        raise self._no_pages()

    async def app_status(self, app: AppSpec) -> Readiness:
        raise self._no_pages()

    async def stop(self, name: str | None = None, may_stop: MayStop = any_owner) -> list[str]:
        stopped, problems = set(), []
        for endpoint in [found async for found in self._aws.search("Endpoint", SERVER_TAG)]:
            server = _tag(endpoint, SERVER_TAG) or ""
            if name not in (None, server, endpoint["EndpointName"]) or not may_stop(server, _owner(endpoint)):
                continue
            try:
                if await self._aws.find("sagemaker", "DeleteEndpoint", EndpointName=endpoint["EndpointName"]):
                    stopped.add(server)
            except AwsRefusal as refusal:  # as for one that is being created or updated
                problems.append(f"Endpoint {endpoint['EndpointName']} is still charged for. {refusal}")
        if problems:
            raise BadConfig("\n".join([*problems, "Any others were deleted. Try again once that has changed."]))
        return sorted(stopped)

    def _no_pages(self) -> BadConfig:
        return BadConfig(
            f"Target {self.target.name!r} is SageMaker, which cannot host a page. "
            "Give WebAppOperator another target, such as 'local'; its server_url can stay the endpoint's."
        )

    async def _endpoint(self, server: ServerSpec) -> dict[str, Any]:
        """Empty if there is none."""
        return await self._aws.find("sagemaker", "DescribeEndpoint", EndpointName=endpoint_name(server)) or {}

    async def _own_endpoint(self, server: ServerSpec) -> dict[str, Any]:
        """The same, unless it is someone else's."""
        name, endpoint = endpoint_name(server), await self._endpoint(server)
        if _version(_coming_config(endpoint)) is None and "EndpointConfigName" in endpoint:
            raise BadConfig(f"Endpoint {name} was not deployed by airflow-trainjobs. Use another server_name.")
        owner = _owner(endpoint)
        if endpoint and not owner:
            async for tagged in self._aws.search("Endpoint", OWNER_TAG):
                if tagged["EndpointName"] == name:
                    owner = _tag(tagged, OWNER_TAG)
        self.check_owner(server, owner)
        return endpoint

    def _owner_tag(self, server: ServerSpec) -> dict[str, str]:
        return {"Key": OWNER_TAG, "Value": self.mark(server.owner.instance)}

    async def _keeps_size(self, server: ServerSpec, endpoint: dict[str, Any], config: dict[str, Any]) -> bool:
        """Yes, unless the task gives a count and has changed since the endpoint was last deployed."""
        present = {
            one["VariantName"] for one in endpoint.get("ProductionVariants", []) if one.get("DesiredInstanceCount")
        }
        wanted = {one["VariantName"]: one.get("InitialInstanceCount") for one in config["ProductionVariants"]}
        if present != wanted.keys() or not all(wanted.values()):  # as for a serverless one
            return False
        if "InitialInstanceCount" not in json.dumps(server.patch.get(NAME, {}), default=str):
            return True
        # Our rights do not let us read a configuration, but its name holds a digest of what made it.
        serving = endpoint["EndpointConfigName"]
        try:
            _, unchanged = await self._stored_requests(server, _version(serving) or 0)
        except KeyError:  # the ledger no longer has that version
            return False
        return _is_same_config(serving, unchanged)

    async def _stored_requests(self, server: ServerSpec, version: int) -> tuple[dict[str, Any], dict[str, Any]]:
        folder, has_card = await self._stored(server, version)
        return await self._requests(server, version, folder, has_card=has_card)

    async def _stored(self, server: ServerSpec, version: int) -> tuple[str, bool]:
        """A version's folder, and whether it has a card."""
        folder = await self._aws.transfer(lambda s3: self._storage(s3, server).folder_of(version))
        return folder, await self._aws.find("s3", "HeadObject", **split_s3(f"{folder}/{CARD}")) is not None

    def _storage(self, s3: Any, server: ServerSpec) -> S3Storage:
        return S3Storage(s3, self.root(server), server.model_name)

    async def _remove_old_versions(self, server: ServerSpec) -> None:
        await self._aws.transfer(lambda s3: self._storage(s3, server).remove_unwanted_files())
        book = await self._aws.transfer(lambda s3: self._storage(s3, server).read())
        gone = [int(number) for number, item in book["versions"].items() if not ledger.has_files(item)]
        prefix, artifacts = slug(endpoint_name(server), 23), self._storage(None, server).artifacts
        await upkeep.delete_versions(self._aws, prefix, artifacts, gone)

    async def _requests(
        self, server: ServerSpec, version: int, folder: str, *, has_card: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """CreateModel and CreateEndpointConfig."""
        model, variant = self._model_and_variant(server, version, folder, has_card=has_card)
        model["ExecutionRoleArn"] = await self._aws.role_arn(model["ExecutionRoleArn"])
        return self._named(server, version, model, variant)

    def _model_and_variant(
        self, server: ServerSpec, version: int, folder: str, *, has_card: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        patch = server.patch.get(NAME, {})
        if others := list(patch.keys() - _PATCH_SECTIONS):
            raise BadConfig(f"An endpoint's patch has no section {others[0]!r}. {suggest(others[0], _PATCH_SECTIONS)}")
        size = "m5.large" if not server.gpus else "g5.xlarge" if server.gpus <= 1 else "g5.12xlarge"
        variant = {"VariantName": "AllTraffic", "InstanceType": f"ml.{size}", "InitialInstanceCount": 1}
        variant = merge(variant, patch.get("ProductionVariant", {}))
        instance_type = str(variant.get("InstanceType", ""))
        check_fit(instance_type, gpus=server.gpus)
        container = {
            "Image": server.image or triton_image(instance_type, self._aws.region),
            **_contents(server, version, folder, has_card=has_card),
        }
        model = {"PrimaryContainer": container, "ExecutionRoleArn": self.target.defaults.get("role")}
        model = merge(model, patch.get("Model", {}))
        patched = model.get("PrimaryContainer")
        keeps_image = isinstance(patched, dict) and patched.get("Image") == container["Image"]
        if keeps_image and not server.image and has_gpus(instance_type):
            variant.setdefault("InferenceAmiVersion", TRITON_GPU_AMI)
        if not model.get("ExecutionRoleArn"):
            raise BadConfig(f"An endpoint needs an execution role. {how_to_set('role', self.target)}")
        return model, variant

    def _named(
        self, server: ServerSpec, version: int, model: dict[str, Any], variant: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Neither request's resource can be changed later, so they are named by their contents."""
        patch = server.patch.get(NAME, {})
        digest = hashlib.sha256(json.dumps([model, variant, patch], sort_keys=True, default=str).encode()).hexdigest()
        name = f"{slug(endpoint_name(server), 23)}-{self.mark(server.owner.instance)}-v{version}-{digest[:8]}"
        config = merge({"ProductionVariants": [{**variant, "ModelName": name}]}, patch.get("EndpointConfig", {}))
        model |= {"ModelName": name, "Tags": merge(model.get("Tags", []), _tags(server))}
        config |= {"EndpointConfigName": name, "Tags": merge(config.get("Tags", []), _tags(server))}
        shape = self._aws.request_shape
        return conform(model, shape("CreateModel")), conform(config, shape("CreateEndpointConfig"))

    async def _create(self, operation: str, request: dict[str, Any]) -> None:
        try:
            await self._aws.call("sagemaker", operation, **request)
        except AwsRefusal as refusal:
            if refusal.code == "ResourceLimitExceeded":
                raise TrainJobError(str(refusal), Cause.NO_CAPACITY) from None
            if "already existing" not in refusal.reason:
                raise


def endpoint_name(server: ServerSpec) -> str:
    """An endpoint holds one model, so models that share a server name still get one each."""
    whole = f"{server.name}-{server.model_name}"
    if slug(whole, 63) == whole:
        return whole
    return f"{slug(whole, 54)}-{hashlib.sha256(whole.encode()).hexdigest()[:8]}"


def _contents(server: ServerSpec, version: int, folder: str, *, has_card: bool) -> dict[str, Any]:
    """The part of a container that says which version it serves."""
    environment = {"SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": server.model_name, VERSION_VARIABLE: str(version)}
    card = {CARD_VARIABLE: f"{folder}/{CARD}"} if has_card else {}
    return {"ModelDataUrl": f"{folder}/{ARTIFACT}", "Environment": environment | card}


def _tags(server: ServerSpec) -> list[dict[str, str]]:
    return [{"Key": SERVER_TAG, "Value": server.name}]


def _tag(endpoint: dict[str, Any], key: str) -> str | None:
    return {tag["Key"]: tag["Value"] for tag in endpoint.get("Tags", [])}.get(key)


def _owner(endpoint: dict[str, Any]) -> str | None:
    named = _CONFIG_OWNER.fullmatch(_coming_config(endpoint))
    return named[1] if named else _tag(endpoint, OWNER_TAG)


def _coming_config(endpoint: dict[str, Any]) -> str:
    is_updating = endpoint.get("EndpointStatus") in ("Creating", "Updating")
    pending = endpoint.get("PendingDeploymentSummary") if is_updating else None
    return (pending or endpoint).get("EndpointConfigName", "")


def _is_same_config(name: str, config: dict[str, Any]) -> bool:
    return name.split("-")[-2:] == config["EndpointConfigName"].split("-")[-2:]


def _version(config_name: str) -> int | None:
    match = upkeep.CONFIG_NAME.fullmatch(config_name)
    return int(match[1]) if match else None
