"""What an endpoint needs beyond being deployed. Each of these uses rights that serving alone does not."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Collection
from typing import Any

from airflow_trainjobs.backends.sagemaker.aws import Aws, AwsRefusal
from airflow_trainjobs.core.errors import Unavailable

# How our endpoint configurations are named, which is how an endpoint shows what it serves, and that it is ours.
CONFIG_NAME = re.compile(r".+-v(\d+)-[0-9a-f]{8}")
_LOG_SECONDS = 3600
_LOAD_FAILURE = "failed to load"  # Triton's words


async def deployed_requests(aws: Aws, config_name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The CreateModel and CreateEndpointConfig that would make the same again."""
    config = await aws.call("sagemaker", "DescribeEndpointConfig", EndpointConfigName=config_name)
    model = await aws.call("sagemaker", "DescribeModel", ModelName=config["ProductionVariants"][0]["ModelName"])
    # AWS describes a model's data in two ways, and takes only one.
    model["PrimaryContainer"].pop("ModelDataSource", None)
    return _as_request(aws, "CreateModel", model), _as_request(aws, "CreateEndpointConfig", config)


def _as_request(aws: Aws, operation: str, described: dict[str, Any]) -> dict[str, Any]:
    members = aws.request_shape(operation).members
    return {key: value for key, value in described.items() if key in members}


async def delete_versions(aws: Aws, prefix: str, artifacts: str, versions: Collection[int]) -> None:
    """Their models, whose data lies under `artifacts`, and the configurations of the same names."""
    request: dict[str, Any] = {"NameContains": prefix, "MaxResults": 100}
    names: list[str] = []
    while versions and request.get("NextToken", True):
        page = await aws.call("sagemaker", "ListModels", **request)
        names += [model["ModelName"] for model in page["Models"]]
        request["NextToken"] = page.get("NextToken")
    for name in names:
        named = CONFIG_NAME.fullmatch(name)
        if not named or int(named[1]) not in versions:
            continue
        # Names are cut short, so another model's can start alike.
        model = await aws.find("sagemaker", "DescribeModel", ModelName=name) or {}
        if model.get("PrimaryContainer", {}).get("ModelDataUrl", "").startswith(f"{artifacts}/{named[1]}-"):
            # The model goes last, since it is how a second attempt finds the rest.
            await aws.find("sagemaker", "DeleteEndpointConfig", EndpointConfigName=name)
            await aws.find("sagemaker", "DeleteModel", ModelName=name)


async def load_failure(aws: Aws, endpoint: str, model_name: str, version: int) -> str | None:
    """Triton's own reason. SageMaker says only that a health check failed."""
    words = f"{_LOAD_FAILURE} '{model_name}' version {version}:"
    request = {
        "logGroupName": f"/aws/sagemaker/Endpoints/{endpoint}",
        "filterPattern": f'"{words}"',
        "startTime": int(1000 * (time.time() - _LOG_SECONDS)),
    }
    with contextlib.suppress(AwsRefusal, Unavailable):
        for _ in range(10):  # a page can be empty before the end
            page = await aws.call("logs", "FilterLogEvents", **request)
            if page["events"]:
                return page["events"][-1]["message"].partition(words)[2].strip(' "\n')[:2000]
            if "nextToken" not in page:
                break
            request["nextToken"] = page["nextToken"]
    return None
