"""A job's outputs and metrics, and the job itself as it may be shown."""

from __future__ import annotations

import base64
import contextlib
import json
import time

import yaml

from airflow_trainjobs.backends.kubernetes import labels
from airflow_trainjobs.backends.kubernetes.client import CHUNK_BYTES, ApiRefusal, Json, KubernetesClient, resource_path
from airflow_trainjobs.backends.kubernetes.records import PodRecord
from airflow_trainjobs.backends.kubernetes.snapshot import JobSnapshot
from airflow_trainjobs.backends.kubernetes.status import job_status
from airflow_trainjobs.core.errors import TrainJobError
from airflow_trainjobs.core.redaction import without_named_secrets
from airflow_trainjobs.core.reports import MARKER, MAX_RESULT_BYTES, ResultReader, incomplete, parse_report
from airflow_trainjobs.core.status import State

_SCANNED_LINES = 5000
_IN_THE_LOG = '{"trainjob":1,"final":false,"pieces":true}'  # a termination message that says so


def has_left_result(seen: JobSnapshot) -> bool:
    if seen.job and seen.job.has_result_in_log and seen.job.verdict.state is State.SUCCEEDED:
        return True
    return any(pod.exit and pod.exit.code == 0 and pod.exit.message.startswith(MARKER) for pod in seen.pods)


async def read_result(
    client: KubernetesClient, namespace: str, seen: JobSnapshot, *, was_too_large: bool = False
) -> Json:
    """Raises for a job that succeeded and whose result is known not to be whole.

    `was_too_large` says that there was a result, which the job could not hold a copy of.
    """
    result: Json = {"outputs": {}, "metrics": {}}
    problem = None
    latest = [pods[-1] if pods else None for pods in seen.pods_by_replica().values()]
    for pod in filter(None, reversed(latest)):  # the lead has the last word
        is_lead = pod is latest[0]
        promised = is_lead and bool(seen.job and seen.job.has_result_in_log)
        reader, missing = await _read_pod(client, namespace, pod, is_lead=is_lead, promised=promised)
        if missing:  # a connection that the API server loses to the node ends like a whole log
            reader, missing = await _read_pod(client, namespace, pod, is_lead=is_lead, promised=promised)
        result["outputs"] |= reader.outputs
        result["metrics"] |= reader.metrics
        problem = problem or missing
    lead = latest[0] if latest else None
    if was_too_large and (lead is None or lead.is_gone or not any(result.values())):
        problem = incomplete("the job could not hold a copy, and its pod's log is gone")
    if problem and job_status(seen, time.time()).state is State.SUCCEEDED:
        raise problem
    return result


async def _read_pod(
    client: KubernetesClient, namespace: str, pod: PodRecord, *, is_lead: bool, promised: bool
) -> tuple[ResultReader, TrainJobError | None]:
    """From its termination message, and where that does not say that it is all, from the end of the log."""
    reader = ResultReader()
    message = pod.exit.message if pod.exit and pod.exit.code == 0 else ""
    if promised:
        message = _IN_THE_LOG
    lines = message.strip().split("\n")
    is_cut = message.startswith(MARKER) and parse_report(lines[-1]) is None  # by the kubelet
    head = message[:60].replace(" ", "")
    if '"final":true' in head and not is_cut:
        _note(message, reader)
        return reader, None
    is_in_log = is_cut or '"final":false' in head
    if not pod.is_gone and pod.started_at and (is_lead or MARKER in message):
        try:
            await _scan_log(client, namespace, pod, reader)
        except ApiRefusal as refusal:
            if is_in_log and refusal.status not in (400, 404):
                raise  # the log is still there, for when we may read it
    is_found = reader.has_pieces if '"pieces":true' in head else reader.reports > 0
    if is_in_log and not is_found:
        return reader, reader.problem() or incomplete(f"it was in the log of pod {pod.name}, which no longer has it")
    whole_lines = lines[:-1] if is_cut else lines
    for line in whole_lines:
        _note(line, reader)
    return reader, reader.problem()


async def _scan_log(client: KubernetesClient, namespace: str, pod: PodRecord, reader: ResultReader) -> None:
    path, rest = resource_path("v1", "pods", namespace, f"{pod.name}/log"), b""
    params = {"container": pod.container, "tailLines": str(_SCANNED_LINES)}
    async with client.stream("GET", path, params=params) as response:
        async for chunk in response.content.iter_chunked(CHUNK_BYTES):
            *whole, rest = (rest + chunk).split(b"\n")
            # Only a report is worth holding, and one that is too long reads as cut.
            start = rest.find(MARKER.encode())
            rest = rest[-len(MARKER) :] if start < 0 else rest[start:]
            if len(rest) > 4 * MAX_RESULT_BYTES:
                whole, rest = [*whole, rest], b""
            for line in whole:
                if MARKER.encode() in line:
                    _note(line.decode(errors="replace"), reader)
    _note(rest.decode(errors="replace"), reader)


def _note(line: str, reader: ResultReader) -> None:
    reader.read(line)
    if '"files":' not in line[:40]:  # only the shell wrapper's lines have them
        return
    with contextlib.suppress(ValueError, TypeError, AttributeError, KeyError, RecursionError):
        for name, encoded in json.loads(line)["files"].items():
            data = base64.b64decode(encoded)
            text = data.decode(json.detect_encoding(data), "replace")
            reader.outputs[name] = text.replace("\r\n", "\n").strip()


def shown(job: Json) -> str:
    """Without the server's bookkeeping, or our copy of the results."""
    hidden = (labels.RESULT, "kubectl.kubernetes.io/last-applied-configuration")
    metadata = {key: value for key, value in job["metadata"].items() if key != "managedFields"}
    metadata["annotations"] = {key: text for key, text in metadata.get("annotations", {}).items() if key not in hidden}
    return yaml.safe_dump(
        without_named_secrets(job | {"metadata": metadata}), sort_keys=False, allow_unicode=True, width=120
    )
