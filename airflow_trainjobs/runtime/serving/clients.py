"""How the page reaches a model: on a server that speaks the Open Inference Protocol, or on a SageMaker endpoint."""

from __future__ import annotations

import json
import re
from typing import Any

from . import protocol
from .inference import InferenceClient, ModelClient, error_in
from .inference import ModelError as ModelError

# Set this on a SageMaker model's container to the s3:// URI of its card.json, since an endpoint offers only inference.
CARD_VARIABLE = "TRAINJOBS_CARD_URI"
VERSION_VARIABLE = "TRAINJOBS_MODEL_VERSION"
_ENDPOINT = re.compile(r"(?P<origin>https?://[^/]+)/endpoints/(?P<name>[^/]+)/invocations")
_REGION = re.compile(r"\.([a-z]{2}(?:-[a-z]+)+-\d)\.")


def connect(url: str, model_name: str, version: int | None) -> InferenceClient | SageMakerClient:
    """A SageMaker endpoint's URL is https://runtime.sagemaker.REGION.amazonaws.com/endpoints/NAME/invocations."""
    if match := _ENDPOINT.fullmatch(url.rstrip("/")):
        return SageMakerClient(match["origin"], match["name"])
    return InferenceClient(url.rstrip("/"), model_name, version)


class SageMakerClient(ModelClient):
    """Signs in with the AWS credentials of the place where the page runs."""

    def __init__(self, origin: str, name: str) -> None:
        self.origin, self.name = origin, name
        self.clients: dict[str, Any] = {}
        self.cards: dict[str, tuple[str, dict[str, Any] | None]] = {}

    def describe(self) -> tuple[str, dict[str, Any] | None]:
        config_name = self._call("sagemaker", "describe_endpoint", EndpointName=self.name)["EndpointConfigName"]
        if config_name not in self.cards:
            config = self._call("sagemaker", "describe_endpoint_config", EndpointConfigName=config_name)
            model = self._call("sagemaker", "describe_model", ModelName=config["ProductionVariants"][0]["ModelName"])
            env, card = model["PrimaryContainer"].get("Environment", {}), None
            if CARD_VARIABLE in env:
                _, _, bucket, key = env[CARD_VARIABLE].split("/", 3)
                card = json.load(self._call("s3", "get_object", Bucket=bucket, Key=key)["Body"])
            self.cards[config_name] = (env.get(VERSION_VARIABLE, config_name), card)
        return self.cards[config_name]

    def infer(self, version: str, request: dict[str, Any]) -> dict[str, Any]:
        arguments = {"EndpointName": self.name, "ContentType": "application/octet-stream", "Body": json.dumps(request)}
        return json.load(self._call("sagemaker-runtime", "invoke_endpoint", **arguments)["Body"])

    def inputs(self, version: str) -> list[dict[str, Any]]:
        """An endpoint cannot be asked, so its model is taken to want JSON instances until it refuses them."""
        return protocol.JSON_TENSORS["input"]

    def introduce(self, version: str) -> dict[str, Any] | None:
        try:
            return super().introduce(version)
        except ModelError as error:
            if str(error).startswith(f"Endpoint {self.name}:"):  # AWS's failure, and not the model's refusal
                raise
            return None

    def _call(self, service: str, operation: str, **arguments: Any) -> Any:
        try:
            import boto3
            from botocore.exceptions import BotoCoreError, ClientError, ConnectionError
        except ImportError:
            raise ModelError("A page for a SageMaker endpoint needs boto3 where it runs.", lasting=True) from None
        try:
            if service not in self.clients:
                region = _REGION.search(self.origin)
                origin = self.origin if service == "sagemaker-runtime" else None
                session = boto3.Session(region_name=region[1] if region else None)
                self.clients[service] = session.client(service, endpoint_url=origin)
            return getattr(self.clients[service], operation)(**arguments)
        except ClientError as error:
            if error.response.get("OriginalStatusCode") == 400:  # the model's own refusal
                raise ModelError(error_in(error.response.get("OriginalMessage", "")), lasting=True) from None
            passing = error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500 or "Throttl" in str(error)
            raise ModelError(f"Endpoint {self.name}: {error}", lasting=not passing) from None
        except BotoCoreError as error:
            raise ModelError(f"Endpoint {self.name}: {error}", lasting=not isinstance(error, ConnectionError)) from None
