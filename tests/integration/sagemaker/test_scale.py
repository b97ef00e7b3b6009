"""How many requests waiting costs. They are counted at the server, in an account with 5,000 old jobs."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from airflow_trainjobs.backends.sagemaker import aws, tracker
from airflow_trainjobs.backends.sagemaker.backend import SageMakerBackend
from airflow_trainjobs.core.errors import Cause, Unavailable
from airflow_trainjobs.core.spec import JobRef
from airflow_trainjobs.core.status import State
from airflow_trainjobs.testing.driver import wait_for
from tests.labs.sagemaker import running_lab
from tests.unit.backends.sagemaker.support import SCRIPT, operator, prepare

LIST, DESCRIBE = "sagemaker:ListTrainingJobs", "sagemaker:DescribeTrainingJob"
STOCK_POLL_SECONDS = 30  # SageMakerTrigger describes each job this often


@pytest.fixture(scope="module")
def sagemaker_lab(tmp_path_factory):
    """An account of its own, so that no other test's jobs are in the counts."""
    with running_lab(tmp_path_factory.mktemp("sagemaker-scale")) as lab:
        lab.seed("old", 5000, "Completed", age=86400)
        yield lab


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    """One `observe` stands for one poll, without the wait between them."""
    monkeypatch.setattr(tracker, "SHORTEST_GAP_SECONDS", 0)
    monkeypatch.setattr(aws, "RATES", {})
    monkeypatch.setattr(aws, "DEFAULT_RATE", 200)


@pytest.fixture
def seed(sagemaker_lab):
    """Running jobs, which are deleted afterwards."""
    names = []

    def make(count, age=600):
        made = sagemaker_lab.seed(f"job-{len(names)}", count, age=age)
        names.extend(made)
        return [JobRef("aws", name) for name in made]

    yield make
    sagemaker_lab.unseed(names)


@contextlib.contextmanager
def counting(lab):
    before, made = lab.calls(), {}
    yield made
    made.update(lab.calls() - before)


def names(jobs):
    return [job.name for job in jobs]


async def test_a_minute_of_waiting_on_1000_jobs_takes_a_fiftieth_of_the_stock_triggers_requests(
    sagemaker_lab, backend, seed
):
    jobs, polls = seed(1000), round(60 / SageMakerBackend.poll_seconds)

    with counting(sagemaker_lab) as start:
        statuses = await backend.observe(jobs)
    assert [statuses[job].state for job in jobs] == [State.RUNNING] * 1000
    with counting(sagemaker_lab) as waiting:
        for poll in range(polls):
            sagemaker_lab.move(names(jobs[4 * poll : 4 * poll + 4]), "Completed", "Completed")
            statuses = await backend.observe(jobs)
            # Each finish is seen by the very next look.
            assert sum(status.state is State.SUCCEEDED for status in statuses.values()) == 4 * poll + 4

    assert (start, waiting) == ({LIST: 10}, {LIST: polls})
    assert start[LIST] + waiting[LIST] <= 1000 * 60 / STOCK_POLL_SECONDS / 50
    assert SageMakerBackend.poll_seconds <= STOCK_POLL_SECONDS / 4


async def test_jobs_that_arrive_in_waves_are_mostly_found_in_pages_already_read(sagemaker_lab, backend, seed):
    jobs = seed(1000)

    with counting(sagemaker_lab) as made:
        for wave in range(10):
            assert len(await backend.observe(jobs[wave::10])) == 100

    assert DESCRIBE not in made
    assert made[LIST] <= 20


async def test_a_thousand_finishes_at_once_cost_ten_pages_and_only_failures_are_described(sagemaker_lab, backend, seed):
    jobs = seed(1000)
    await backend.observe(jobs)
    sagemaker_lab.move(names(jobs[3:]), "Completed", "Completed")
    sagemaker_lab.move(names(jobs[:3]), "Failed", "Failed", "AlgorithmError: boom")

    with counting(sagemaker_lab) as made:
        statuses = await backend.observe(jobs)

    assert made == {LIST: 10, DESCRIBE: 3}
    assert [statuses[job].message for job in jobs[:4]] == ["AlgorithmError: boom"] * 3 + ["Completed"]


async def test_a_few_jobs_older_than_all_the_history_do_not_page_through_it(sagemaker_lab, backend, seed):
    jobs = seed(5, age=10 * 86400)

    with counting(sagemaker_lab) as made:
        for _ in range(4):
            assert len(await backend.observe(jobs)) == 5

    assert made == {LIST: 4, DESCRIBE: 5}


async def test_a_finish_that_a_lagging_list_missed_and_a_deleted_job_are_found_by_the_recheck(
    sagemaker_lab, backend, seed, monkeypatch
):
    jobs = seed(60)
    await backend.observe(jobs)
    sagemaker_lab.seed(jobs[0].name.rpartition("-")[0], 1, "Completed", age=600)  # rewrites the first, in the past
    sagemaker_lab.unseed([jobs[1].name])
    assert (await backend.observe(jobs))[jobs[0]].state is State.RUNNING

    monkeypatch.setattr(tracker, "RECHECK_SECONDS", 0)
    statuses = await backend.observe(jobs)

    assert statuses[jobs[0]].state is State.SUCCEEDED
    assert (statuses[jobs[1]].state, statuses[jobs[1]].cause) == (State.MISSING, Cause.CANCELLED)


async def test_without_leave_to_list_jobs_are_described_instead(sagemaker_lab, backend, seed):
    jobs = seed(5)

    with sagemaker_lab.fault(LIST, "AccessDeniedException"):
        await backend.observe(jobs)
        sagemaker_lab.move(names(jobs), "Completed", "Completed")
        statuses = await backend.observe(jobs)

    assert [statuses[job].state for job in jobs] == [State.SUCCEEDED] * 5


async def test_an_outage_is_never_a_jobs_state(sagemaker_lab, backend, seed):
    for jobs in (seed(1), seed(20)):
        await backend.observe(jobs)
        with sagemaker_lab.fault("sagemaker:*", "ServiceUnavailable"), pytest.raises(Unavailable):
            await backend.observe(jobs)


async def test_fifty_jobs_all_succeed_while_a_third_of_the_calls_are_throttled(sagemaker_lab, backend):
    async def submit(plan, payload):
        while True:
            with contextlib.suppress(Unavailable):
                return await backend.submit(plan, payload)

    task = operator(**SCRIPT, job_name="throttled", role="arn:aws:iam::123456789012:role/SageMakerRole")
    prepared = [prepare(backend, task) for _ in range(50)]
    with (
        sagemaker_lab.fault("sagemaker:*", "ThrottlingException", "Rate exceeded", every=3),
        sagemaker_lab.fault("sagemaker:CreateTrainingJob", "Hold"),
    ):
        jobs = await asyncio.gather(*(submit(*pair) for pair in prepared))
        with counting(sagemaker_lab) as made:
            await backend.observe(jobs)
            sagemaker_lab.move(names(jobs), "Completed", "Completed")
            await wait_for(backend, jobs, lambda status: status.state is State.SUCCEEDED)

    assert len(sagemaker_lab.jobs("throttled")) == 50
    assert made[LIST] <= 4 and made[DESCRIBE] <= 32
    sagemaker_lab.unseed(names(jobs))


async def test_calls_are_spaced_to_the_limit_and_further_after_throttling(monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(aws, "asyncio", SimpleNamespace(sleep=sleep, Lock=asyncio.Lock))
    monkeypatch.setattr(aws, "time", SimpleNamespace(monotonic=lambda: 0))
    pace = aws.RateLimiter(2)

    for outcome in (pace.succeeded, pace.throttled, pace.throttled, pace.succeeded, pace.succeeded):
        outcome()
        await pace.wait()

    assert pauses == [0, 0.5, 1, 2, 1 / 0.75]
