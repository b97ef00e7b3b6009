"""The `trainjobs_local` connection type."""

from __future__ import annotations

from airflow.sdk import BaseHook


class LocalHook(BaseHook):
    """A local target with defaults of its own, such as another workspace."""

    conn_name_attr = "conn_id"
    default_conn_name = "local"
    conn_type = "trainjobs_local"
    hook_name = "Training jobs: local machine"

    def __init__(self, conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.conn_id = conn_id

    def test_connection(self) -> tuple[bool, str]:
        from airflow_trainjobs.hooks.jobs import TrainJobHook

        results = TrainJobHook(self.conn_id).check()
        return all(result.ok for result in results), " ".join(result.message for result in results)
