"""The test Airflow's configuration: loopback only, quick to react, and light on two cores."""

import base64
import json
import os
import secrets
from pathlib import Path

from tests.harness.processes import free_port

REPOSITORY = Path(__file__).parents[2]
# Taken before any lab puts its own connections or credentials there.
_ISOLATED = dict(os.environ)


def loopback() -> str:
    """Every component's host name, so that the API server looks for logs nowhere else."""
    return "127.0.0.1"


def environment(home: Path, database_url: str, port: int) -> dict[str, str]:
    url = f"http://127.0.0.1:{port}"
    bundles = [
        {"name": name, "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle", "kwargs": kwargs}
        for name, kwargs in {
            "dags-folder": {},
            "examples": {"path": str(REPOSITORY / "dags"), "refresh_interval": 300},
        }.items()
    ]
    sections = {
        "core": {
            "executor": "LocalExecutor",
            "parallelism": 6,
            "auth_manager": "tests.harness.auth.PrivateDagsAuthManager",
            "max_active_tasks_per_dag": 1000,
            "max_active_runs_per_dag": 1000,
            "default_task_retry_delay": 1,
            "execution_api_server_url": f"{url}/execution/",
            "hostname_callable": f"{__name__}.loopback",
            "plugins_folder": Path(__file__).with_name("plugins"),
            "fernet_key": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
            "simple_auth_manager_users": "admin:admin,viewer:viewer",
            "simple_auth_manager_passwords_file": home / "passwords.json",
            "dagbag_import_timeout": 180,
            "min_serialized_dag_update_interval": 0,
        },
        "database": {"sql_alchemy_conn": database_url.replace("postgresql:", "postgresql+psycopg2:")},
        "api": {
            "host": "127.0.0.1",
            "port": port,
            "base_url": url,
            "secret_key": secrets.token_hex(16),
            "auto_refresh_interval": 10,  # of Airflow's own pages, and not of ours
        },
        "api_auth": {"jwt_secret": secrets.token_hex(32)},
        "scheduler": {"max_tis_per_query": 6, "max_dagruns_per_loop_to_schedule": 100},
        "dag_processor": {
            "dag_bundle_config_list": json.dumps(bundles),
            "dag_bundle_storage_path": home / "bundles",
            "refresh_interval": 3,
            "bundle_refresh_check_interval": 1,
            # A new or changed file is still parsed at once.
            "min_file_process_interval": 3600,
            "dag_file_processor_timeout": 240,
            "parsing_processes": 1,
            "print_stats_interval": 0,
        },
        "triggerer": {"job_heartbeat_sec": 2, "triggerer_health_check_threshold": 15},
        "workers": {"execution_api_timeout": 60},
        # Airflow's log servers can only listen on every interface, so none is started, and logs are read from disk.
        "logging": {"worker_log_server_port": free_port(), "trigger_log_server_port": free_port()},
    }
    return {**_ISOLATED, **variables(sections), "AIRFLOW_HOME": str(home), "PYTHONPATH": str(REPOSITORY)}


def variables(sections: dict[str, dict]) -> dict[str, str]:
    return {
        f"AIRFLOW__{section}__{key}".upper(): str(value)
        for section, options in sections.items()
        for key, value in options.items()
    }
