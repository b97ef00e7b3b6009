"""One async client for each AWS service of a target, paced to AWS's rate limits, with errors in our terms."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from email.utils import parsedate_to_datetime
from typing import Any, cast

import aiohttp
import botocore.session
from aiobotocore.config import AioConfig
from aiobotocore.credentials import AioCredentials
from aiobotocore.session import AioSession
from airflow.providers.amazon.aws.hooks.base_aws import AwsGenericHook
from airflow.providers.amazon.aws.utils.connection_wrapper import AwsConnectionWrapper
from airflow.sdk import Connection
from boto3.exceptions import Boto3Error
from botocore import xform_name
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
)
from botocore.loaders import create_loader
from botocore.model import ServiceModel, Shape
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from airflow_trainjobs.core.errors import BadConfig, Unavailable
from airflow_trainjobs.core.redaction import without_credentials
from airflow_trainjobs.engine.target import Target

# Requests a second. AWS counts them for the whole account and region, so a throttled call slows us further.
RATES: dict[str, float] = {"CreateTrainingJob": 1, "ListTrainingJobs": 2, "Search": 2}
# CloudWatch's lowest quotas in any region are 10, 5 and 25. The rest is left to the account's other users.
RATES |= {"GetLogEvents": 6, "FilterLogEvents": 2.5, "DescribeLogStreams": 5}
DEFAULT_RATE = 5
S3_RATE = 500
ATTEMPTS = 5
STS_SECONDS = 4

_LOADER = create_loader()  # shared, since the models are megabytes of JSON
_THROTTLED = {"Throttling", "ThrottlingException", "TooManyRequestsException", "RequestLimitExceeded", "SlowDown"}
_PASSING = {"ExpiredToken", "ExpiredTokenException", "RequestExpired", "RequestTimeout", "RequestTimeTooSkewed"}
_DENIED = {"AccessDenied", "AccessDeniedException", "403"}
_UNKNOWN_CALLER = {
    "UnrecognizedClientException",
    "InvalidClientTokenId",
    "InvalidAccessKeyId",
    "InvalidSignatureException",
    "SignatureDoesNotMatch",
}
_S3_ACTIONS = {"ListObjectsV2": "ListBucket", "HeadObject": "GetObject", "CreateMultipartUpload": "PutObject"}


class AwsRefusal(BadConfig):
    """AWS understood the request and said no. Callers catch the refusals that they expect."""

    def __init__(self, operation: str, code: str, reason: str, advice: str = "") -> None:
        super().__init__(f"AWS refused {operation} ({code}): {reason} {advice}".strip())
        self.code, self.reason = code, reason

    @property
    def is_not_found(self) -> bool:
        if self.code == "ValidationException":
            return "not found" in self.reason.lower() or "could not find" in self.reason.lower()
        return self.code in ("ResourceNotFound", "ResourceNotFoundException", "NoSuchKey", "NoSuchEntity", "404")


class _Throttled(Unavailable):
    """AWS asked us to slow down."""


class RateLimiter:
    """Spaces calls out. Being throttled halves the rate, and each success wins a little of it back."""

    def __init__(self, limit: float) -> None:
        self.limit = self.rate = limit
        self._next = 0.0
        self._turn = asyncio.Lock()

    async def wait(self) -> None:
        async with self._turn:
            await asyncio.sleep(self._next - time.monotonic())
            self._next = time.monotonic() + 1 / self.rate

    def throttled(self) -> None:
        self.rate = max(self.rate / 2, self.limit / 8)

    def succeeded(self) -> None:
        self.rate = min(self.rate + self.limit / 8, self.limit)


class _HookCredentials(AioCredentials):
    """The stock hook's credentials, for an async client. Its own async ones refresh on the event loop."""

    def __init__(self, credentials: Any) -> None:
        super().__init__("", "", method="airflow")
        self._credentials = credentials

    async def load_credentials(self) -> _HookCredentials:
        return self

    async def get_frozen_credentials(self) -> Any:
        return await asyncio.to_thread(self._credentials.get_frozen_credentials)


class Aws:
    """Building it blocks on reading files, and makes no request."""

    def __init__(self, target: Target) -> None:
        self._name = target.name
        self._hook: AwsGenericHook[Any] = AwsGenericHook(aws_conn_id=target.name)
        self._hook.conn_config = AwsConnectionWrapper(conn=cast(Connection, target.connection))
        self._session = AioSession()
        self._session.register_component("data_loader", _LOADER)
        self._model = ServiceModel(_LOADER.load_service_model("sagemaker", "service-2", api_version=None))
        self._region = (self._hook.region_name or "").strip() or _profile_region(self._hook.conn_config.profile_name)
        self._signed_in = False
        self._account: str | None = None
        self._clients: dict[str, Any] = {}
        self._blocking_s3: Any = None
        self._opening = asyncio.Lock()
        self._limiters: dict[str, RateLimiter] = {}

    @property
    def region(self) -> str:
        if not self._region:
            raise BadConfig(f'Connection {self._name!r} names no AWS region. Add "region_name" to its extra.')
        return self._region

    def request_shape(self, operation: str) -> Shape:
        return self._model.operation_model(operation).input_shape

    async def call(self, service: str, operation: str, **parameters: Any) -> dict[str, Any]:
        """Every call here must be safe to repeat. A streamed `Body` comes back as bytes."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_Throttled),
            wait=wait_random_exponential(multiplier=0.25),
            stop=stop_after_attempt(ATTEMPTS),
            reraise=True,
        )
        return await retrying(self._call_once, service, operation, parameters)

    async def _call_once(self, service: str, operation: str, parameters: dict[str, Any]) -> dict[str, Any]:
        rate = S3_RATE if service in ("s3", "sagemaker-runtime") else RATES.get(operation, DEFAULT_RATE)
        limiter = self._limiters.setdefault(operation, RateLimiter(rate))
        await limiter.wait()
        try:
            reply = await getattr(await self.client(service), xform_name(operation))(**parameters)
            if "Body" in reply:
                async with reply["Body"] as body:
                    reply["Body"] = await body.read()
        except ClientError as error:
            if error.response.get("Error", {}).get("Code") not in _THROTTLED:
                raise self._translate(service, error) from None
            limiter.throttled()
            raise _Throttled(f"AWS is throttling {operation}.") from None
        except (ParamValidationError, PartialCredentialsError, ProfileNotFound) as error:
            raise BadConfig(f"{operation} cannot be sent to {self._name!r}: {error}") from None
        except (BotoCoreError, aiohttp.ClientError, OSError) as error:
            raise Unavailable(f"AWS gave no answer to {operation}: {without_credentials(str(error))}") from None
        limiter.succeeded()
        return reply

    async def find(self, service: str, operation: str, **parameters: Any) -> dict[str, Any] | None:
        """As `call`, but None when AWS has no such thing."""
        try:
            return await self.call(service, operation, **parameters)
        except AwsRefusal as refusal:
            if refusal.is_not_found:
                return None
            raise

    async def search(self, resource: str, tag: str) -> AsyncIterator[dict[str, Any]]:
        """The SageMaker resources that have this tag. No other call filters by tag, or returns tags."""
        filters = [{"Name": f"Tags.{tag}", "Operator": "Exists"}]
        request = {"Resource": resource, "SearchExpression": {"Filters": filters}, "MaxResults": 100}
        while True:
            page = await self.call("sagemaker", "Search", **request)
            for result in page.get("Results", []):
                yield result[resource]
            if not page.get("NextToken"):
                return
            request["NextToken"] = page["NextToken"]

    async def account(self) -> str | None:
        """None if STS does not say. That needs no permission, but a VPC may have no way to it."""
        if self._account is None:
            with contextlib.suppress(Exception):  # whatever also keeps us from SageMaker is reported there
                await self.client("sts")  # signing in is not timed
                async with asyncio.timeout(STS_SECONDS):
                    self._account = (await self.call("sts", "GetCallerIdentity"))["Account"]
        return self._account

    async def role_arn(self, role: str) -> str:
        """A name is looked up, because a role's ARN includes its path."""
        if role.startswith("arn:"):
            return role
        found = await self.find("iam", "GetRole", RoleName=role.rpartition("/")[2])
        if found is None:
            raise BadConfig(
                f"IAM has no role named {role!r}. Give the name or ARN of a role that SageMaker can assume."
            )
        return found["Role"]["Arn"]

    async def transfer(self, copy: Callable[[Any], Any]) -> Any:
        """Run `copy` in a thread with a blocking S3 client, since only that one moves large files in parts."""

        def run() -> Any:
            if self._blocking_s3 is None:
                session = self._hook.get_session(region_name=self.region)
                self._blocking_s3 = session.client("s3", config=self._hook.config, **self._endpoint("s3"))
            return copy(self._blocking_s3)

        try:
            return await asyncio.to_thread(run)
        except ClientError as error:
            raise self._translate("s3", error) from None
        except (BotoCoreError, Boto3Error) as error:
            if isinstance(error.__context__, ClientError):  # an upload wraps its refusal
                raise self._translate("s3", error.__context__) from None
            raise Unavailable(f"S3 gave no answer: {without_credentials(str(error))}") from None

    async def client(self, service: str) -> Any:
        if service not in self._clients:
            async with self._opening:
                if service not in self._clients:
                    # Signing in and reading a service's model both block. A client binds to a loop only on first use.
                    self._clients[service] = await asyncio.to_thread(lambda: asyncio.run(self._open(service)))
        return self._clients[service]

    async def close(self) -> None:
        if self._blocking_s3:
            self._blocking_s3.close()
        while self._clients:
            await self._clients.popitem()[1].close()

    async def _open(self, service: str) -> Any:
        connection = self._hook.conn_config
        if not self._signed_in:
            credentials = self._hook.get_session(region_name=self.region).get_credentials()
            if credentials is None:
                raise BadConfig(
                    f"Connection {self._name!r} has no AWS credentials. Give it a key, a profile or a role_arn, "
                    "or give the workers and the triggerer a role of their own."
                )
            self._session.register_component("credential_provider", _HookCredentials(credentials))
            self._signed_in = True
        options = {"connect_timeout": 10, "read_timeout": 60, **connection.extra_config.get("config_kwargs", {})}
        return await self._session.create_client(
            service,
            region_name=self.region,
            config=AioConfig(**{**options, "retries": {"total_max_attempts": 1}}),
            **self._endpoint(service),
        ).__aenter__()

    def _endpoint(self, service: str) -> dict[str, Any]:
        return {"endpoint_url": self._hook.conn_config.get_service_endpoint_url(service), "verify": self._hook.verify}

    def _translate(self, service: str, error: ClientError) -> Exception:
        operation, details = error.operation_name, error.response.get("Error", {})
        code, reason = details.get("Code") or "", details.get("Message") or ""
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if status >= 500 or status == 429 or code in _PASSING:
            return Unavailable(f"AWS could not answer {operation} ({code}): {reason}")
        advice = ""
        if code in _DENIED:
            prefix = "sts" if operation.startswith("AssumeRole") else service.removesuffix("-runtime")
            action = "iam:PassRole" if "iam:PassRole" in reason else f"{prefix}:{_S3_ACTIONS.get(operation, operation)}"
            advice = (
                f"Allow {action} for connection {self._name!r}; deploy/sagemaker-iam-policy.json lists all it needs."
            )
        elif code in _UNKNOWN_CALLER:
            advice = f"Check the credentials of connection {self._name!r}."
        elif code == "NoSuchBucket":
            advice = "Create the bucket, or correct its name."
        return AwsRefusal(operation, code, reason, advice)


def by_aws_clock(reply: dict[str, Any], asked: float) -> float:
    """When a request was sent, so that neither a slow reply nor a wrong clock here can hide a change."""
    date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
    return (parsedate_to_datetime(date).timestamp() if date else time.time()) - (time.monotonic() - asked)


def _profile_region(profile: str | None) -> str | None:
    try:
        return botocore.session.Session(profile=profile).get_config_variable("region")
    except ProfileNotFound as error:
        raise BadConfig(f"{error}. Correct the connection's profile_name.") from None
