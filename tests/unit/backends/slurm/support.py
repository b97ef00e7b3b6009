import json

from airflow.sdk import Connection

from airflow_trainjobs.targets import parse_target


def make_target(**defaults):
    extra = {"trainjobs": {"workspace": "/work", **defaults}}
    return parse_target(Connection(conn_id="hpc", conn_type="trainjobs_slurm", extra=json.dumps(extra)))
