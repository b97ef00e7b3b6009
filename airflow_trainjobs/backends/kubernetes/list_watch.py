"""One list and watch, kept going."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Mapping

from airflow_trainjobs.backends.kubernetes.client import Expired, Json, KubernetesClient
from airflow_trainjobs.core.errors import TrainJobError, Unavailable

_LONGEST_PAUSE = 5


class ListWatch:
    def __init__(
        self,
        client: KubernetesClient,
        path: str,
        params: Mapping[str, str],
        *,
        put: Callable[[Json, bool], str],
        keep_only: Callable[[set[str], int], None],
        on_health: Callable[[], None],
    ) -> None:
        """`put` takes an object and whether it is gone, and returns its UID. `keep_only` follows each full list."""
        self.error: Exception | None = None
        self.has_tried = asyncio.Event()
        self._client, self._path, self._params = client, path, params
        self._put, self._keep_only, self._on_health = put, keep_only, on_health
        # An empty context, so that it holds nothing of the trigger that happened to start it.
        self.task = asyncio.create_task(self._run(), name=f"trainjobs watch {path}", context=contextvars.Context())
        self.task.add_done_callback(lambda _: self.has_tried.set())

    @property
    def is_current(self) -> bool:
        return self.has_tried.is_set() and self.error is None and not self.task.done()

    async def _run(self) -> None:
        failures = 0
        while True:
            try:
                version = await self._list()
                self._set_error(None)
                while True:
                    version = await self._watch(version)
                    failures = 0
                    await asyncio.sleep(0.1)  # in case something in between ends every watch at once
            except Expired:
                pass
            except (Unavailable, TrainJobError) as error:
                self._set_error(error)
            except Exception as error:  # an answer that we cannot read must not end the watch for good
                self._set_error(Unavailable(f"The answer for {self._path} could not be read: {error!r}"))
            await asyncio.sleep(min(0.25 * 2**failures, _LONGEST_PAUSE))
            failures = min(failures + 1, 10)

    async def _list(self) -> str:
        listed: set[str] = set()
        version = await self._client.list_each(
            self._path, lambda item: listed.add(self._put(item, False)), self._params
        )
        self._keep_only(listed, int(version))
        return version

    async def _watch(self, version: str) -> str:
        async with contextlib.aclosing(self._client.watch(self._path, version, self._params)) as changes:
            async for change, item in changes:
                version = item["metadata"]["resourceVersion"]
                if change != "BOOKMARK":
                    self._put(item, change == "DELETED")
        return version

    def _set_error(self, error: Exception | None) -> None:
        flipped = (error is None) != (self.error is None)
        self.error = error
        self.has_tried.set()
        if flipped:
            self._on_health()
