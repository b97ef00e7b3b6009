"""What `trainjobs check` tries on a SageMaker target. It starts no job, so it costs nothing."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable

from airflow_trainjobs.backends.sagemaker import encryption
from airflow_trainjobs.backends.sagemaker.aws import Aws, AwsRefusal
from airflow_trainjobs.backends.sagemaker.cloudwatch import GROUP
from airflow_trainjobs.backends.sagemaker.instance_choice import parse_instance_types, retirement_notes
from airflow_trainjobs.backends.sagemaker.request import how_to_set, s3_uri
from airflow_trainjobs.core.errors import BadConfig, TrainJobError, Unavailable
from airflow_trainjobs.core.uris import split_s3
from airflow_trainjobs.engine.backend import CheckResult
from airflow_trainjobs.engine.target import Target


async def check(aws: Aws, target: Target) -> list[CheckResult]:
    signed_in = await _try("credentials", _identity(aws))
    if not signed_in.ok:
        return [signed_in]
    return [
        signed_in,
        await _try("training jobs", _jobs(aws)),
        await _try("logs", _logs(aws)),
        await _try("role", _role(aws, target)),
        await _try("instance type", _instance_type(aws, target)),
        await _try("workspace", _workspace(aws, target)),
    ]


async def _try(subject: str, attempt: Awaitable[str]) -> CheckResult:
    try:
        return CheckResult(subject, True, await attempt)
    except (TrainJobError, Unavailable) as error:
        return CheckResult(subject, False, str(error))


def _default(target: Target, key: str) -> str:
    if key not in target.defaults:
        raise BadConfig(f"The target has no {key}. {how_to_set(key, target)}")
    return target.defaults[key]


async def _identity(aws: Aws) -> str:
    return f"{(await aws.call('sts', 'GetCallerIdentity'))['Arn']} in {aws.region}"


async def _jobs(aws: Aws) -> str:
    await aws.call("sagemaker", "ListTrainingJobs", MaxResults=1)
    await aws.call("sagemaker", "Search", Resource="TrainingJob", MaxResults=1)
    await aws.find("sagemaker", "DescribeTrainingJob", TrainingJobName="trainjobs-check")
    return "can be listed and described; only a real job shows whether one can be created"


async def _logs(aws: Aws) -> str:
    await aws.find("logs", "DescribeLogStreams", logGroupName=GROUP, limit=1)
    await aws.find("logs", "GetLogEvents", logGroupName=GROUP, logStreamName="trainjobs-check")
    return f"{GROUP} can be read"


async def _role(aws: Aws, target: Target) -> str:
    return await aws.role_arn(_default(target, "role"))


async def _instance_type(aws: Aws, target: Target) -> str:
    types = parse_instance_types(target.defaults.get("instance_type"), aws.request_shape("CreateTrainingJob"))
    if not types:
        raise BadConfig(f"The target has no instance_type. {how_to_set('instance_type', target)}")
    return ". ".join([", ".join(types), *retirement_notes(types)])


async def _workspace(aws: Aws, target: Target) -> str:
    workspace = s3_uri("The workspace", _default(target, "workspace"))
    probe = split_s3(f"{workspace}/check-{secrets.token_hex(4)}")
    headers = encryption.of_target(target)
    try:
        await aws.call("s3", "PutObject", Body=b"", **probe, **headers)
    except AwsRefusal as refusal:
        if refusal.code == "AccessDenied" and not headers:
            raise BadConfig(f"{refusal} {encryption.HOW_TO_SET}") from None
        raise
    try:
        await aws.call("s3", "GetObject", **probe)
    finally:
        await aws.call("s3", "DeleteObject", **probe)
    await aws.call("s3", "ListObjectsV2", Bucket=probe["Bucket"], Prefix=probe["Key"])
    return f"{workspace} can be written, read and listed"
