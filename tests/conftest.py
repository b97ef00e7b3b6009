"""Keeps the tests away from the developer's own Airflow, cluster and cloud account, and offers the labs."""

import atexit
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.labs import LABS


def _isolate():
    """Runs at import, since Airflow reads its settings when it is first imported."""
    home = Path(tempfile.mkdtemp(prefix="trainjobs-tests-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    for name in list(os.environ):
        if name.startswith(("AIRFLOW", "AWS_", "KUBERNETES_", "RAY_", "TRAINJOB")):
            del os.environ[name]
    os.environ.update(
        AIRFLOW_HOME=str(home),
        AIRFLOW__CORE__LOAD_EXAMPLES="false",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=str(home / "no-aws-config"),
        AWS_SHARED_CREDENTIALS_FILE=str(home / "no-aws-credentials"),
        BOTO_CONFIG=str(home / "no-boto-config"),
        KUBECONFIG=str(home / "no-kubeconfig"),
        RAY_USAGE_STATS_ENABLED="0",
        # Threads that spin while they wait would take the CPU from the other lanes.
        OMP_WAIT_POLICY="PASSIVE",
        OPENBLAS_NUM_THREADS="1",
        # So that a job's `python` is this one, whether or not the environment is activated.
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
    )


_isolate()

pytest_plugins = [
    "tests.published",
    *(f"tests.labs.{name}" for name in LABS),
    "tests.harness.deployment",
    "tests.harness.production",
    "tests.harness.reporting",
    "tests.harness.suites",
]


def pytest_sessionstart():
    # So that a cancelled run still tears its services down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _airflow_settings():
    return {name: value for name, value in os.environ.items() if name.startswith(("AIRFLOW", "_AIRFLOW"))}


@pytest.fixture(autouse=True)
def _keep_airflow_settings():
    """A command that runs in this process changes them, and later tests' processes would inherit its log level."""
    before = _airflow_settings()
    yield
    for name in _airflow_settings().keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


@pytest.fixture(scope="module", params=LABS)
def lab(request):
    """Each registered lab in turn, with its connections visible to this process. Choose one with `-k NAME`."""
    chosen = request.getfixturevalue(f"{request.param}_lab")
    with pytest.MonkeyPatch.context() as patch:
        for conn_id, connection in chosen.all_connections().items():
            patch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(connection))
        yield chosen
