"""The hook behind the `ray` connection type."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, cast

from airflow.sdk import BaseHook

from airflow_trainjobs.core.errors import TrainJobError

if TYPE_CHECKING:
    from airflow_trainjobs.backends.ray.backend import RayBackend


class RayHook(BaseHook):
    """It only tests the connection. `TrainJobHook` works with the jobs."""

    conn_name_attr = "conn_id"
    default_conn_name = "ray"
    conn_type = "ray"
    hook_name = "Ray"

    def __init__(self, conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.conn_id = conn_id

    def test_connection(self) -> tuple[bool, str]:
        # In a thread, since the caller may be running an event loop of its own.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self._test()).result()

    async def _test(self) -> tuple[bool, str]:
        from airflow_trainjobs.targets import open_backend

        try:
            async with open_backend(self.conn_id) as backend:
                from airflow_trainjobs.backends.ray.checks import check_connection

                ray = cast("RayBackend", backend)
                result = await check_connection(ray.client, ray.endpoint.url)
        except TrainJobError as error:
            return False, str(error)
        return result.ok, result.message
