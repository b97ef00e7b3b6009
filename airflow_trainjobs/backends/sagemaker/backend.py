"""SageMaker training jobs, behind an `aws` connection."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from airflow_trainjobs.backends.sagemaker import checks, encryption, instances, program, results
from airflow_trainjobs.backends.sagemaker.aws import Aws, AwsRefusal
from airflow_trainjobs.backends.sagemaker.cloudwatch import CloudWatch
from airflow_trainjobs.backends.sagemaker.log_news import READ_SECONDS, READS_A_SECOND
from airflow_trainjobs.backends.sagemaker.request import NAME, build_request
from airflow_trainjobs.backends.sagemaker.status import OVER, replica_names, to_status
from airflow_trainjobs.backends.sagemaker.tags import FIRST_OWNER_TAG, read_owner
from airflow_trainjobs.backends.sagemaker.tracker import SageMakerTracker, TrackedJob
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable, Unreadable
from airflow_trainjobs.core.logs import LogPage
from airflow_trainjobs.core.money import Footprint
from airflow_trainjobs.core.redaction import MASK
from airflow_trainjobs.core.spec import JobRef, JobSpec
from airflow_trainjobs.core.status import JobStatus, State
from airflow_trainjobs.core.uris import is_s3, split_s3
from airflow_trainjobs.engine.backend import Backend, CheckResult, JobOutputs, OwnedJob, Payload, Plan, UnreadableJob
from airflow_trainjobs.engine.target import Target

_JOB_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")
_CONSOLES = {"cn-": "console.amazonaws.cn", "us-gov-": "console.amazonaws-us-gov.com"}
_ACCOUNT = ", account "
_READ_IN_TURN = 10  # up to this many jobs, reading each log costs about what a search for news would
# SageMaker keeps every job until it is asked not to.
_MISSING = JobStatus(State.MISSING, Cause.CANCELLED, "SageMaker has no such job: it was deleted, or never made here")


class SageMakerBackend(Backend):
    name = NAME
    poll_seconds = 3
    log_seconds = READ_SECONDS
    log_reads_a_second = READS_A_SECOND
    has_machine_types = True

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.aws = Aws(target)
        self._tracker = SageMakerTracker(self.aws)
        self._cloudwatch = CloudWatch(self.aws)

    def render(self, spec: JobSpec) -> Plan:
        with self.redactor.errors():
            request, notes = build_request(
                spec, self.target, self.aws.region, self.aws.request_shape("CreateTrainingJob")
            )
        return Plan(spec, self._ref(spec.name, spec.replica_names if spec.manifest is None else []), request, notes)

    async def submit(self, plan: Plan, payload: Payload) -> JobRef:
        with self.redactor.errors():
            return await self._submit(plan, payload)

    async def _submit(self, plan: Plan, payload: Payload) -> JobRef:
        request = {**plan.request, "RoleArn": await self.aws.role_arn(plan.request["RoleArn"])}
        for name, value in payload.secrets.items():
            if len(value) > program.VARIABLE_LENGTH:
                raise BadConfig(
                    f"secret_env[{name!r}] is over the {program.VARIABLE_LENGTH} characters that SageMaker takes. "
                    "Keep it in AWS Secrets Manager, and have the job read it."
                )
            request["Environment"] = {**request.get("Environment", {}), name: value}
        source = await self._upload_source(plan, payload)
        try:
            await self.aws.call("sagemaker", "CreateTrainingJob", **request)
        except AwsRefusal as refusal:
            # A job that we already made can be what uses up the quota, so any refusal may hide it.
            if refusal.code != "ResourceInUse" and not await self._tracker.describe(plan.job.name):
                if source:
                    with contextlib.suppress(AwsRefusal):
                        await self.aws.call("s3", "DeleteObject", **source)
                raise _explain(refusal, payload.secrets.values()) from None
        self._tracker.forget(plan.job.name)
        return plan.job

    async def observe(self, jobs: Collection[JobRef]) -> dict[JobRef, JobStatus]:
        possible = [job for job in jobs if _could_exist(job)]
        records = await self._tracker.get_status([job.name for job in possible])
        statuses = {job: self._status(job, records[job.name]) for job in possible if job.name in records}
        if len(possible) < len(jobs):
            statuses |= {job: _MISSING for job in jobs if not _could_exist(job)}
        return statuses

    def _status(self, job: JobRef, record: TrackedJob) -> JobStatus:
        """Made once for each change, since a look at 1,000 jobs mostly finds none."""
        if not record.job:
            return _MISSING
        if record.status is None:
            status = to_status(record.job, record.replicas or job.extra.get("replicas") or ["worker:0"])
            record.status = self.redactor.statuses({job: status})[job]
        return record.status

    async def logs(
        self, job: JobRef, replicas: Sequence[str], cursor: Mapping[str, Any], *, tail: int | None = None
    ) -> LogPage:
        if not _could_exist(job):
            return LogPage(cursor=dict(cursor))
        record = self._tracker.records.get(job.name)
        names = (record and record.replicas) or job.extra.get("replicas")
        names = names or replica_names(await self._tracker.describe(job.name) or {})
        hosts = {host: name for host, name in enumerate(names, 1) if name in replicas}
        revision = record.job.get("LastModifiedTime") if record else None
        is_live = bool(record and record.is_live)
        return await self._cloudwatch.read(job.name, hosts, cursor, tail, revision, is_live=is_live)

    def announce_lines(self, job: JobRef, wake: Callable[[], None]) -> bool:
        if len(self._tracker.records) <= _READ_IN_TURN:
            self._cloudwatch.news.forget(job.name)
            return False
        return self._cloudwatch.news.announce(job.name, wake)

    async def cancel(self, job: JobRef, *, remove: bool = False) -> None:
        found = await self._tracker.describe(job.name) if _could_exist(job) else None
        if found and found["TrainingJobStatus"] == "InProgress":
            try:
                await self.aws.find("sagemaker", "StopTrainingJob", TrainingJobName=job.name)
            except AwsRefusal as refusal:
                if refusal.code != "ValidationException":  # which says that it has ended since
                    raise
        elif found and found["TrainingJobStatus"] in OVER and remove:
            try:
                await self.aws.find("sagemaker", "DeleteTrainingJob", TrainingJobName=job.name)
            except AwsRefusal as refusal:
                if refusal.code != "ResourceInUse":  # it is being deleted, or still has a warm pool
                    raise
            self.forget(job)

    async def collect(self, job: JobRef) -> JobOutputs:
        found = await self._tracker.describe(job.name) if _could_exist(job) else None
        if not found:
            raise TrainJobError("SageMaker has no record of the job, so its results cannot be found.", Cause.LOST)
        collected = await results.collect(self.aws, self._cloudwatch, found)
        shown = self.redactor.json(json.loads(collected.final_job))
        return dataclasses.replace(collected, final_job=json.dumps(shown, indent=2))

    async def list_all_jobs(self) -> list[OwnedJob | UnreadableJob]:
        found: list[OwnedJob | UnreadableJob] = []
        async for item in self.aws.search("TrainingJob", FIRST_OWNER_TAG):
            names = replica_names(item)
            job = self._ref(item["TrainingJobName"], names)
            try:
                if owner := read_owner(item.get("Tags", [])):
                    found.append(OwnedJob(job, owner, to_status(item, names)))
            except Unreadable as error:
                found.append(UnreadableJob(job, error))
        return found

    async def location(self) -> str:
        region, account = self.aws.region, await self.aws.account()
        return f"{region}{_ACCOUNT}{account}" if account else region

    def is_same_location(self, recorded: str, present: str) -> bool:
        recorded_region, _, recorded_account = recorded.partition(_ACCOUNT)
        region, _, account = present.partition(_ACCOUNT)
        if region != recorded_region:
            return False
        if recorded_account and not account:
            raise Unavailable(f"AWS STS does not say whether connection {self.target.name!r} is still in {recorded}.")
        return recorded_account in ("", account)

    def forget(self, job: JobRef) -> None:
        self._tracker.forget(job.name)
        self._cloudwatch.forget(job.name)

    def reaches(self, uri: str) -> bool:
        return is_s3(uri)

    def other_inputs(self, spec: JobSpec) -> list[str]:
        request = self.render(spec).request
        sources = [
            channel.get("DataSource", {}).get("S3DataSource", {}) for channel in request.get("InputDataConfig", [])
        ]
        code = program.source_uri({"HyperParameters": {}, **request})
        return [source["S3Uri"] for source in sources if source.get("S3Uri", code) != code]

    def fetched_code(self, spec: JobSpec) -> dict[str, str]:
        uri = spec.options.get(NAME, {}).get("source_uri")
        return {"source_dir": str(uri)} if uri else {}

    def count_gpus(self, spec: JobSpec) -> float | None:
        """Whole instances are held, whatever the job asked for."""
        resources = self.render(spec).request.get("ResourceConfig", {})
        size = instances.size_of(resources.get("InstanceType", ""))
        return size and size.gpus * resources.get("InstanceCount", 1)

    def footprint(self, spec: JobSpec) -> Footprint:
        resources = self.render(spec).request.get("ResourceConfig", {})
        if "InstanceType" not in resources:  # groups of different types
            return Footprint(None, None)
        size, count = instances.size_of(resources["InstanceType"]), resources.get("InstanceCount", 1)
        return Footprint(count, size and size.cpus * count, resources["InstanceType"])

    async def billed_seconds(self, job: JobRef) -> float | None:
        """Of each instance. For a spot job it is already lowered by the discount."""
        return (await self._tracker.describe(job.name) or {}).get("BillableTimeInSeconds")

    def why_not_sampled(self, spec: JobSpec) -> str | None:
        if "entry_point" in spec.options.get(NAME, {}):
            return "SageMaker runs an entry_point with nothing of ours around it. Give command= and code= instead."
        return super().why_not_sampled(spec)

    async def request_stacks(self, job: JobRef) -> None:
        raise BadConfig("SageMaker offers no way into a running job.")

    def title(self, job: JobRef) -> str:
        return f"SageMaker job {job.name}"

    def link(self, job: JobRef) -> str | None:
        region = self.aws.region
        host = next((host for start, host in _CONSOLES.items() if region.startswith(start)), "console.aws.amazon.com")
        return f"https://{host}/sagemaker/home?region={region}#/jobs/{job.name}"

    def inspect_hint(self, job: JobRef) -> str:
        return f"aws sagemaker describe-training-job --region {self.aws.region} --training-job-name {job.name}"

    async def check(self) -> list[CheckResult]:
        return await checks.check(self.aws, self.target)

    async def close(self) -> None:
        await self._cloudwatch.news.close()
        await self.aws.close()

    def _ref(self, name: str, replicas: list[str]) -> JobRef:
        # A list of jobs does not count their hosts, so the handle carries that.
        return JobRef(self.target.name, name, token=name, extra={"replicas": replicas} if replicas else {})

    async def _upload_source(self, plan: Plan, payload: Payload) -> dict[str, str] | None:
        options = plan.spec.options.get(NAME, {})
        if plan.spec.manifest is not None or options.get("source_uri"):
            return None
        archive = await asyncio.to_thread(program.source_archive, plan.spec, options.get("entry_point"), payload.code)
        place = split_s3(program.source_uri(plan.request))
        await self.aws.call("s3", "PutObject", Body=archive, **place, **encryption.of_request(plan.request))
        return place


def _could_exist(job: JobRef) -> bool:
    """Ours are always named by their token."""
    return job.token in (None, job.name) and bool(_JOB_NAME.fullmatch(job.name))


def _explain(refusal: AwsRefusal, secrets: Collection[str]) -> TrainJobError:
    message = str(refusal)
    for secret in filter(None, secrets):
        message = message.replace(secret, MASK)
    if re.search(r"longest run ?time|MaxRuntimeInSeconds", message, re.IGNORECASE):
        return BadConfig(
            f"{message} Lower execution_timeout, or raise the quota 'Longest run time for a training job'."
        )
    if refusal.code == "ResourceLimitExceeded":
        return TrainJobError(message, Cause.NO_CAPACITY)
    return BadConfig(message)
