"""A job's instances: for each, a folder in place of /opt/ml and AWS's toolkit in place of the container."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

from airflow_trainjobs.runtime.bootstrap.processes import catches
from tests.labs.sagemaker import account

GROUP = "/aws/sagemaker/TrainingJobs"
GRACE_SECONDS = 1  # SageMaker allows 120. A job can ask for more, with the variable LAB_GRACE_SECONDS.
TRAIN = "from sagemaker_training.cli.train import main; main()"
# The toolkit spends seconds importing TensorFlow wherever it finds it, and only TensorFlow's own image has it.
WITHOUT_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None; "


class Machines:
    def __init__(self, training, request: dict):
        self.s3, self.logs, self.url = training.s3, training.logs, training.url
        self.request, self.name = request, request["TrainingJobName"]
        count = request["ResourceConfig"]["InstanceCount"]
        # Addresses, since nothing here resolves algo-1.
        self.hosts = [f"127.0.0.{number + 1}" for number in range(count)]
        self.bases = [training.folder / self.name / f"algo-{number + 1}" for number in range(count)]
        self.checkpoints = request.get("CheckpointConfig", {})
        key = request["OutputDataConfig"].get("KmsKeyId")
        self.encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key} if key else {}
        self.processes: list[subprocess.Popen] = []
        self.printed: list[str] = []

    def prepare(self):
        for host, base in zip(self.hosts, self.bases, strict=True):
            shutil.rmtree(base, ignore_errors=True)
            for folder in ("input/config", "model", "output/data"):
                (base / folder).mkdir(parents=True)
            channels = {channel["ChannelName"]: channel for channel in self.request.get("InputDataConfig", [])}
            for name, channel in channels.items():
                self._download(channel["DataSource"]["S3DataSource"]["S3Uri"], base / "input/data" / name)
            if self.checkpoints:
                self._download(f"{self.checkpoints['S3Uri'].rstrip('/')}/", self._checkpoint_folder(base))
            resources = {"current_host": host, "hosts": self.hosts, "network_interface_name": "lo"}
            resources["current_instance_type"] = self.request["ResourceConfig"]["InstanceType"]
            for name, content in {
                "hyperparameters": _mounted(self.request.get("HyperParameters", {}), base),
                "resourceconfig": resources,
                "inputdataconfig": {name: {"TrainingInputMode": "File"} for name in channels},
            }.items():
                (base / "input/config" / f"{name}.json").write_text(json.dumps(content))

    def run(self, until) -> str | None:
        """The FailureReason, if a host failed by itself."""
        self.processes = [self._start(base) for base in self.bases]
        relays = [
            threading.Thread(target=self._relay, args=(process, base))
            for process, base in zip(self.processes, self.bases, strict=True)
        ]
        for relay in relays:
            relay.start()
        while True:
            codes = [process.poll() for process in self.processes]
            if any(codes) or None not in codes or until():
                break
            time.sleep(0.05)
        # SageMaker sends SIGTERM to a container's first process alone. In AWS's images that is a shell with no trap,
        # and the kernel drops a signal that a first process does not handle.
        if "ContainerEntrypoint" in self.request["AlgorithmSpecification"]:
            for process in self.processes:
                if process.poll() is None and catches(process.pid, signal.SIGTERM):
                    process.terminate()
        kill_at = time.monotonic() + float(self.request.get("Environment", {}).get("LAB_GRACE_SECONDS", GRACE_SECONDS))
        for relay in relays:
            relay.join(max(0, kill_at - time.monotonic()))
        self.kill()
        for process, relay, base in zip(self.processes, relays, self.bases, strict=True):
            process.wait()
            relay.join()
            if self.checkpoints:
                self._upload(self._checkpoint_folder(base), self.checkpoints["S3Uri"].rstrip("/"))
        self.processes = []  # their ids may be given out again
        for code, base in zip(codes, self.bases, strict=True):
            if code:
                failure = base / "output/failure"
                return f"AlgorithmError: {failure.read_text()[:900] if failure.exists() else ''}, exit code: {code}"
        return None

    def kill(self):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def upload_results(self) -> dict:
        output = self.request["OutputDataConfig"]
        uri = f"{output['S3OutputPath'].rstrip('/')}/{self.name}/output/model"
        if output.get("CompressionType") == "NONE":
            for base in self.bases:
                self._upload(base / "model", uri)
        else:
            uri, buffer = f"{uri}.tar.gz", io.BytesIO()
            with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
                for path in (path for base in self.bases for path in (base / "model").iterdir()):
                    archive.add(path, path.name)
            self.s3.upload_fileobj(io.BytesIO(buffer.getvalue()), *account.split(uri), ExtraArgs=self.encryption)
        metrics = [
            {"MetricName": metric["Name"], "Value": float(values[-1]), "Timestamp": time.time()}
            for metric in self.request["AlgorithmSpecification"].get("MetricDefinitions", [])
            if (values := re.findall(metric["Regex"], "\n".join(self.printed)))
        ]
        return {"ModelArtifacts": {"S3ModelArtifacts": uri}, "FinalMetricDataList": metrics}

    def _start(self, base: Path) -> subprocess.Popen:
        algorithm, hyperparameters = self.request["AlgorithmSpecification"], self.request.get("HyperParameters", {})
        env = {
            **_mounted(self.request.get("Environment", {}), base),
            **account.environment(self.url),
            "HOME": str(base),
            "PYTHONPATH": str(account.TOOLKIT),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "SAGEMAKER_BASE_DIR": str(base),
            "TRAINING_JOB_NAME": self.name,
        }
        if self.request.get("EnableNetworkIsolation"):  # such a container is given no credentials either
            del env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"]
        env["PATH"] = os.pathsep.join([env["PATH"], str(account.TOOLKIT / "bin")])
        # The PyTorch image's own module takes seconds to import torch, so only distributed jobs pay for it.
        is_distributed = len(self.hosts) > 1 or "sagemaker_torch_distributed_enabled" in hyperparameters
        if "pytorch" in algorithm["TrainingImage"] and is_distributed:
            env["SAGEMAKER_TRAINING_MODULE"] = "sagemaker_pytorch_container.training:main"
        toolkit = TRAIN if "tensorflow" in algorithm["TrainingImage"] else WITHOUT_TENSORFLOW + TRAIN
        command = algorithm.get("ContainerEntrypoint", [sys.executable, "-c", toolkit])
        command = [*command, *algorithm.get("ContainerArguments", [])]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=env, cwd=base, start_new_session=True, **pipes)

    def _relay(self, process: subprocess.Popen, base: Path):
        stream = {"logGroupName": GROUP, "logStreamName": f"{self.name}/{base.name}-{time.time_ns() // 10**6}"}
        self.logs.create_log_stream(**stream)
        rest = b""
        with process.stdout:
            while (chunk := os.read(process.stdout.fileno(), 2**16)) or rest:
                *lines, rest = (rest + (chunk or b"\n")).split(b"\n")
                texts = [line.decode(errors="replace").replace("\r", "#015") for line in lines if line]
                self.printed += texts
                now = int(time.time() * 1000)
                for start in range(0, len(texts), 5000):
                    events = [{"timestamp": now, "message": text} for text in texts[start : start + 5000]]
                    self.logs.put_log_events(**stream, logEvents=events)

    def _checkpoint_folder(self, base: Path) -> Path:
        return base / self.checkpoints.get("LocalPath", "/opt/ml/checkpoints").removeprefix("/opt/ml/").lstrip("/")

    def _download(self, uri: str, folder: Path):
        folder.mkdir(parents=True, exist_ok=True)
        bucket, prefix = account.split(uri)
        for key in account.keys_under(self.s3, uri):
            path = folder / (key.removeprefix(prefix).lstrip("/") or key.rpartition("/")[2])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.s3.get_object(Bucket=bucket, Key=key)["Body"].read())

    def _upload(self, folder: Path, uri: str):
        for path in folder.rglob("*"):
            if path.is_file():
                bucket, key = account.split(f"{uri}/{path.relative_to(folder)}")
                self.s3.put_object(Bucket=bucket, Key=key, Body=path.read_bytes(), **self.encryption)


def _mounted(values: dict[str, str], base: Path) -> dict[str, str]:
    """With no container there is no mount, so paths under /opt/ml are rewritten."""
    return {key: value.replace("/opt/ml/", f"{base}/") for key, value in values.items()}
