"""Samples, idleness, budgets and explanations, through the real lifecycle and a model of a backend."""

import asyncio
import dataclasses
import json
import time
from types import SimpleNamespace

import pytest

from airflow_trainjobs.core.errors import Cause
from airflow_trainjobs.core.logs import LogLine, LogPage
from airflow_trainjobs.core.redaction import Masker
from airflow_trainjobs.core.status import Replica, State
from airflow_trainjobs.engine import code
from airflow_trainjobs.engine.follower import JobFollower, note_status
from airflow_trainjobs.engine.target import Target
from airflow_trainjobs.tracking import rows, spending
from airflow_trainjobs.tracking.changes import ChangeFinder
from airflow_trainjobs.tracking.record import Experiment
from airflow_trainjobs.tracking.recorder import ExperimentRecorder
from airflow_trainjobs.tracking.situation import JobObservation, situation_of
from airflow_trainjobs.tracking.table import build_table
from tests.labs.gpu import recorded_log
from tests.unit.core.test_diagnosis import LOST_PEER
from tests.unit.core.test_usage import ALL_REDUCE, LOADER, sample, stack
from tests.unit.engine.world import ModelBackend, World
from tests.unit.tracking.plain_task import Store

HOUR, GIB = 3600, 2**30
PRICE = {"gpu_hour": 2, "cpu_hour": 0.05, "replica_hour": 0.1}
SIZE = {"gpus": 2, "cpus": 8}  # 2 * 2 + 8 * 0.05 + 0.1 = 4.5 an hour


class Backend(ModelBackend):
    async def logs(self, job, replicas, cursor, *, tail=None):
        logs = self.world.logs.get(job.name, {})
        unread = {name: logs.get(name, [])[cursor.get(name, 0) :][-(tail or 0) :] for name in replicas}
        lines = [LogLine(name, text) for name in replicas for text in unread[name]]
        return LogPage(lines, {**cursor, **{name: len(logs.get(name, [])) for name in replicas}})

    async def billed_seconds(self, job):
        return self.world.billed


class Inside(World):
    def __init__(self, price=PRICE, **arguments):
        super().__init__(**arguments)
        self.price, self.billed, self.logs, self.store = price, None, {}, Store()
        self.listeners = [ExperimentRecorder(self.store, lambda _: None)]

    async def backend(self, target):
        return Backend(Target(target, None, None, {"workspace": "/first", "price": self.price}), self)

    def say(self, *lines, replica="worker:0"):
        self.logs.setdefault(self.last.spec.name, {}).setdefault(replica, []).extend(line.strip("\n") for line in lines)

    def report(self, replica="worker:0", **fields):
        self.now += 0.01
        self.say(sample(self.now, **fields), replica=replica)

    def has_replicas(self, *states):
        replicas = [Replica(f"worker:{index}", state, int(state == State.FAILED)) for index, state in enumerate(states)]
        self.last.status = dataclasses.replace(self.last.status, replicas=replicas)

    def follow(self, watch, after=0):
        """One look by a trigger. Returns the limit that it finds broken."""
        self.now += after
        backend = asyncio.run(self.backend("first"))
        follower = JobFollower(watch, self.progress, log=self.log, masker=Masker())
        follower._subscription = SimpleNamespace(watcher=SimpleNamespace(log_slots=asyncio.Semaphore()))
        follower._schedule = SimpleNamespace(is_due=lambda *_, **__: True, note_read=lambda *_, **__: None)
        asyncio.run(follower._take(self.last.status, backend))
        return watch.broken_limit(self.progress, self.now)

    def run_for(self, seconds, cause=None):
        self.now += seconds
        self.end(cause)
        return self.resume(after=30)  # a worker's delay costs nothing

    def said(self, words):
        return [line for line in self.lines if words in line]

    def row(self, state="success"):
        record = Experiment.from_json(self.store["trainjob_experiment"])
        task = SimpleNamespace(state=state, max_tries=record.max_tries, end_date=None)
        return rows.figures(record, situation_of(record, task, JobObservation(self.progress), time.time()))


@pytest.fixture
def make(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__TRAINJOBS__RECORDS", str(tmp_path))
    return lambda **arguments: Inside(**arguments).install(monkeypatch)


def test_a_preempted_and_retried_jobs_cost_is_the_sum_worked_out_by_hand(make):
    world = make(retries=1, **SIZE)
    world.begin()
    world.run_for(2 * HOUR, Cause.PREEMPTED)
    world.run_for(HOUR / 2, Cause.PROGRAM_ERROR)
    world.price = {**PRICE, "gpu_hour": 3}  # 6.5 an hour, for the next job alone
    world.now += 300
    world.retry()
    world.now += HOUR
    world.report(has_gpus=True, all_idle=HOUR, mean_gpu=0.6, exit_code=0)
    result = world.run_for(3 * HOUR - 0.01)

    assert result["cost"] == pytest.approx(2 * 4.5 + 0.5 * 4.5 + 4 * 6.5)
    assert result["usage"]["gpu_hours"] == pytest.approx(2 * 6.5)
    assert world.said("The task cost 37.25, over 3 jobs.")
    totals = spending.totals([world.row()])
    assert world.row()["cost"] == result["cost"]
    assert totals["cost"] == {"useful": 19.5, "failed": 2.25, "preempted": 9, "idle": 6.5, "running": 0, "saved": 0}
    assert (
        spending.describe_totals(totals)
        == "Spent 37.25: 19.50 useful, 2.25 failed, 9.00 lost to pre-emption, 6.50 idle."
    )


def test_the_cost_is_live_and_a_clear_starts_it_again_but_stays_in_the_totals(make):
    world = make(**SIZE)
    world.begin()
    world.run_for(HOUR, Cause.PROGRAM_ERROR)
    world.clear()
    world.now += 2 * HOUR

    assert world.row("deferred")["cost"] == 9
    assert world.run_for(0)["cost"] == 9
    assert spending.totals([world.row()])["cost"].items() >= {"useful": 9, "failed": 4.5}.items()


def test_with_no_price_the_cost_is_unknown_and_the_totals_are_in_gpu_hours(make):
    world = make(price={}, **SIZE)
    world.begin()
    result = world.run_for(HOUR)

    assert (result["cost"], "cost" in world.row()) == (None, False)
    assert result["usage"] == {**dict.fromkeys(result["usage"]), "gpu_hours": 2}
    assert spending.describe_totals(spending.totals([world.row()])) == "Spent 2.00 GPU-hours: 2.00 useful."


def test_the_platforms_own_count_of_billable_seconds_stands(make):
    world = make(**SIZE)
    world.billed = HOUR
    world.begin()
    result = world.run_for(3 * HOUR)

    assert (result["cost"], result["usage"]["gpu_hours"]) == (4.5, 6)


@pytest.mark.parametrize("is_suspended", [True, False], ids=["by Kueue", "for a spot machine"])
def test_time_back_in_the_queue_costs_nothing_and_holds_the_budget(make, is_suspended):
    world = make(max_cost=10, **SIZE)
    watch, running = world.begin(), world.last.status
    world.now += HOUR
    for status in (running, dataclasses.replace(running, state=State.PENDING, is_suspended=is_suspended)):
        note_status(world.progress, status, "", world.log)
    world.now += 5 * HOUR

    assert watch.broken_limit(world.progress, world.now) is None
    assert world.follow(watch) is None
    assert world.run_for(HOUR)["cost"] == 9


def test_max_cost_counts_earlier_jobs_warns_once_and_stops_for_good(make):
    world = make(retries=5, max_cost=9, stop_grace=600, **SIZE)
    world.begin()
    watch = world.run_for(HOUR, Cause.PREEMPTED)
    for step in range(1, 6):
        world.say(json.dumps({"trainjob": 1, "time": world.now + 60, "step": step, "total": 120}))
        assert world.follow(watch, after=60) is None

    assert world.said("Warning") == [
        "Warning: at this pace the task will cost 13.50, and its max_cost is 9.00. "
        "The job is stopped in 57 min, unless it has finished."
    ]
    assert world.follow(watch, after=HOUR - 301) is None
    assert world.follow(watch, after=1) == Cause.OVER_BUDGET
    world.ignored_stops = 1000  # it saves
    world.resume()
    world.now += 100
    world.end(Cause.CANCELLED)
    stopping = world.now - world.last.status.started_at - HOUR
    error = world.resume(after=50)

    assert (error.cause, error.cause.is_final) == ("over_budget", True)
    assert "Raise max_cost=" in str(error)
    assert world.row("failed")["cost"] == pytest.approx(9 + 4.5 * stopping / HOUR)


def test_a_job_that_will_finish_within_its_budget_is_not_warned_of(make):
    world = make(max_cost=9, **SIZE)
    watch = world.begin()
    for step in range(1, 6):
        world.say(json.dumps({"trainjob": 1, "time": world.now + 60, "step": step, "total": 100}))
        world.follow(watch, after=60)

    assert not world.said("Warning")


def test_no_job_is_started_on_a_budget_that_is_used_up(make):
    world = make(retries=1, max_cost=4, **SIZE)
    world.begin()
    world.run_for(HOUR, Cause.PROGRAM_ERROR)
    error = world.retry()

    assert (error.cause, len(world.jobs)) == ("over_budget", 1)
    assert "the task has cost 4.50, and its max_cost is 4.00" in str(error)


@pytest.mark.parametrize(
    "arguments", [{"max_cost": 5, "price": {}}, {"idle_timeout": "5m"}, {"price": {"cpu_hour": -1}}]
)
def test_bad_input_is_refused_before_submit(make, arguments):
    world = make(**arguments)

    assert (world.begin().cause, world.jobs) == ("bad_config", {})


def test_a_limit_from_default_args_is_passed_over_where_it_cannot_apply(make):
    world = make(idle_timeout="5m", max_cost=5)
    world.doubtful = ("idle_timeout", "max_cost")
    watch = world.begin()

    assert (watch.idle_timeout, watch.budget.limit) == (None, 5)
    assert world.said("idle_timeout, from default_args or a subclass, is passed over")


def test_samples_are_neither_shown_nor_output_nor_matched(make):
    world = make(stall_timeout=100, metrics={"score": r"(\d+)"})
    watch = world.begin()
    world.say("score 7")
    world.follow(watch)
    world.report(cpu=1.5, memory=GIB)
    world.say(stack(LOADER, 0))

    assert world.follow(watch, after=99) is None
    assert world.follow(watch, after=1) == Cause.STALLED
    assert world.said("[worker:0]") == ["[worker:0] score 7"]
    assert world.progress.usage_curves["worker:0"][0][1:3] == [1.5, 1070000000]
    assert world.run_for(0)["metrics"]["score"] == 7


def test_a_stalled_job_says_where_its_ranks_are_and_shows_its_last_lines_from_behind_the_samples(make):
    world = make(stall_timeout=100, replicas=2)
    watch = world.begin()
    world.has_replicas(State.RUNNING, State.RUNNING)
    world.say(stack(LOADER, 0), "epoch 3")
    world.follow(watch)
    for _ in range(300):
        world.report()
    world.say(stack(ALL_REDUCE, 0, time=2))
    world.say(stack(LOADER, 1), replica="worker:1")
    world.follow(watch, after=100)
    lines = str(world.resume()).splitlines()

    assert lines[1].startswith("  rank 1 (worker:1) differs from the rest. It is at train.py:37 in main")
    assert lines[4:6] == ["  The last lines of worker:0:", "    epoch 3"]


def test_stacks_from_before_the_last_output_are_not_passed_off_as_the_hang(make):
    world = make(stall_timeout=100)
    watch = world.begin()
    world.say(stack(LOADER, 0), "epoch 3")
    world.follow(watch)
    world.follow(watch, after=100)

    assert "train.py" not in str(world.resume())


def test_a_job_is_idle_only_when_every_replica_with_gpus_says_so(make):
    world = make(idle_timeout=600, gpus=1, replicas=3, logs=None)
    watch = world.begin()
    world.has_replicas(*[State.RUNNING] * 3)
    world.report(has_gpus=True, idle=900, is_stuck=True)
    world.report("worker:2")  # a parameter server
    verdicts = [world.follow(watch)]  # the other is still installing
    for idle in (None, 0, 300, 400, 600):
        world.report("worker:1", has_gpus=True, idle=idle)
        verdicts.append(world.follow(watch))
    world.say(stack(ALL_REDUCE, 0, why="idle"))
    error = world.resume()

    assert verdicts == [None, None, None, None, None, Cause.IDLE]
    assert len(world.said("have done no work for 5 min. A GPU reads as busy")) == len(world.said("Warning")) == 1
    assert (error.cause, world.live()) == ("idle", [])
    assert "rank 0 (worker:0) is at train.py:40" in str(error)


def test_without_idle_timeout_the_log_only_warns(make):
    world = make(gpus=1)
    watch = world.begin()
    for idle in (599, 600, 6000, 0, 700):
        world.report(has_gpus=True, idle=idle)
        assert world.follow(watch) is None

    assert [line.partition(" for ")[2] for line in world.said("Warning")] == [
        "10 min. Set idle_timeout= to stop such a job.",
        "12 min. Set idle_timeout= to stop such a job.",
    ]


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"is_unused": True}, "Advice: The job's GPUs were never used."),
        ({"is_starved": True, "mean_gpu": 0.06}, "Advice: The job's GPUs were busy for 6% of the time, so they mostly"),
        (
            {"peak_memory": GIB},
            "Advice: The job's memory peaked at 1,024Mi of its 8Gi. A quarter would do: memory='2Gi'.",
        ),
        ({"peak_memory": 1.9 * GIB, "mean_gpu": 0.9}, "Job "),
        ({"peak_memory": GIB, "exit_code": None}, "Job "),  # its last word is missing
    ],
)
def test_the_log_ends_with_advice_where_the_evidence_is_plain(make, fields, advice):
    world = make(price={}, gpus=1, memory="8Gi")
    world.begin()
    world.report(**{"has_gpus": True, "exit_code": 0, **fields})
    world.run_for(HOUR)

    assert world.lines[-1].startswith(advice)


def test_replicas_whose_logs_were_not_followed_count_in_the_usage_by_which_experiments_are_compared(make):
    world = make(replicas=2, gpus=1, logs=None)
    world.begin()
    for index in range(2):
        figures = {"cpu_seconds": 10 + index, "peak_memory": (index + 1) * GIB, "peak_gpu_memory": 5, "exit_code": 0}
        world.report(f"worker:{index}", has_gpus=True, mean_gpu=0.5 + 0.2 * index, **figures)
    world.now += HOUR - 0.02
    world.end()
    world.has_replicas(State.SUCCEEDED, State.SUCCEEDED)
    usage = world.resume()["usage"]
    row = {"run": "r", "task_id": "t", "map_index": -1, "date": "", **world.row()}

    assert usage == {
        "cpu_seconds": 21,
        "peak_memory_bytes": 2 * GIB,
        "gpu_hours": 2,
        "gpu_utilization": 0.6,
        "peak_gpu_memory_bytes": 5,
    }
    assert (
        build_table([row], where="gpu_utilization>0.5 cost>1", sort="peak_memory").records()[0].items() >= usage.items()
    )
    assert build_table([row], where="gpu_utilization<0.5").rows == []


def test_a_failure_is_diagnosed_and_blamed_on_the_replica_that_failed_first(make):
    world = make(replicas=2)
    world.begin()
    world.say("step 1", LOST_PEER)
    world.say(*recorded_log("out-of-memory"), replica="worker:1")
    world.end(Cause.PROGRAM_ERROR)
    world.has_replicas(State.FAILED, State.MISSING)
    error = world.resume()

    assert (error.cause, error.diagnosis) == ("program_error", "gpu_out_of_memory")
    assert str(error).splitlines()[1] == "  worker:1 failed first. Its last lines:"
    assert "  A GPU ran out of memory: torch.OutOfMemoryError: CUDA out of memory." in str(error)
    assert "Lower the batch size" in str(error)
    assert "worker:0" not in str(error)
    assert world.store["trainjob_experiment"]["diagnosis"] == "gpu_out_of_memory"


@pytest.mark.parametrize("cause", [None, Cause.PROGRAM_ERROR])
def test_a_loss_that_became_nan_is_told_of_however_the_job_ends(make, cause):
    world = make()
    world.begin()
    world.say(
        *(json.dumps({"trainjob": 1, "step": step, "metrics": {"loss": loss}}) for step, loss in enumerate([9, None]))
    )
    outcome = world.run_for(10, cause)

    assert "The loss became NaN" in (str(outcome) if cause else world.lines[-1])
    assert not cause or outcome.diagnosis == "nan_loss"


def test_a_failure_says_what_has_changed_since_the_task_succeeded(make):
    def run(cause, deployed=b"first code", contents="old", **changes):
        arguments = {"args": {"rate": 0.1}, "image": "torch:2.5", "inputs": {"data": "/data"}, **changes}
        world = make(env={"HF_TOKEN": f"hunter-{cause}-{deployed}"}, **arguments)
        world.listeners, world.deployed, world.contents = (
            [ChangeFinder()],
            code.pack(None, {"a": deployed}),
            {"data": contents},
        )
        world.begin()
        return str(world.run_for(10, cause))

    assert "last succeeded" not in run(Cause.PROGRAM_ERROR)
    run(None)
    assert "Nothing that Airflow can see has changed since this task last succeeded, in run run." in run(Cause.STALLED)
    message = run(Cause.PROGRAM_ERROR, b"other", "new", args={"rate": 1}, image="torch:2.6", requirements=["timm"])
    assert (
        "  Changed since this task last succeeded, in run run: code, image (torch:2.5 -> torch:2.6), requirements, "
        "rate (0.1 -> 1), the contents of inputs.data.\n"
    ) in message
    assert "hunter" not in message
