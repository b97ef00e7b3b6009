"""What a wait does for a task's MLflow run: it sends the curves as they come, and ends a killed task's run."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.watch import TrackedRun
from airflow_trainjobs.tracking.mlflow import runs
from airflow_trainjobs.tracking.mlflow.client import Server

SEND_SECONDS = 5
SENDS_A_SECOND = 10  # for all of a triggerer's jobs together
PATIENCE_SECONDS = 20
_sending: set[asyncio.Task[None]] = set()

FindServer = Callable[[str], Awaitable[Server]]


@contextlib.asynccontextmanager
async def sending(
    run: TrackedRun, progress: Progress, find: FindServer, log: Callable[[str], None]
) -> AsyncIterator[None]:
    """Beside the wait, and never in its way."""
    task = asyncio.create_task(_keep_sending(run, progress, find, log))
    _sending.add(task)
    try:
        yield
    finally:
        _sending.discard(task)
        task.cancel()


async def _keep_sending(run: TrackedRun, progress: Progress, find: FindServer, log: Callable[[str], None]) -> None:
    server, sent, complaint = None, None, ""
    known: set[str] = set()
    while True:
        await asyncio.sleep(max(SEND_SECONDS, len(_sending) / SENDS_A_SECOND))
        # A metric waits one turn, by which time a script that logs it for itself has done so.
        names, known = known & progress.curves.keys(), set(progress.curves)
        news = {name: progress.curves[name].points[-1:] for name in names}
        if not news or news == sent:
            continue
        try:
            server = server or await find(run.conn_id)
            async with server.client(PATIENCE_SECONDS) as client:
                await runs.send_curves(client, run.run_id, progress, names)
            sent, complaint = news, ""
        except Exception as error:
            if not complaint:
                log(f"The curves do not reach MLflow for now, and the job goes on: {error}.")
            server, complaint = None, str(error)


async def end_killed(run: TrackedRun, progress: Progress | None, find: FindServer, log: Callable[[str], None]) -> None:
    try:
        async with (await find(run.conn_id)).client(PATIENCE_SECONDS) as client:
            await runs.set_status(client, run.run_id, "KILLED")
            if progress:
                await runs.send_curves(client, run.run_id, progress)
    except Exception as error:
        log(f"MLflow run {run.run_id} was not told that its job was stopped: {error}.")
