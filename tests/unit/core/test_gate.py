"""Whatever a job says, on its way from the real launcher to the trigger's event, the XComs and the tabs."""

import asyncio
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest
from airflow.sdk import serde
from airflow.sdk.api.client import XComOperations
from airflow.sdk.execution_time.comms import SetXCom, _RequestFrame
from airflow.triggers.base import TriggerEvent
from hypothesis import example, given, settings
from hypothesis import strategies as st
from starlette.responses import JSONResponse

from airflow_trainjobs.compat import xcoms as publishing
from airflow_trainjobs.core import reports
from airflow_trainjobs.core.errors import TrainJobError
from airflow_trainjobs.core.logs import LogLine, LogPage, split_lines
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.redaction import Masker
from airflow_trainjobs.core.reports import MAX_DEPTH, MAX_RESULT_BYTES, Report, ResultReader
from airflow_trainjobs.core.result import check_result
from airflow_trainjobs.core.spec import JobRef, Owner
from airflow_trainjobs.core.status import JobStatus, Replica, State
from airflow_trainjobs.core.watch import Sla, Watch
from airflow_trainjobs.engine import bootstrap, outcomes
from airflow_trainjobs.engine.backend import JobOutputs
from airflow_trainjobs.engine.log_pump import LogPump
from airflow_trainjobs.runtime import trainjob
from airflow_trainjobs.runtime.bootstrap import console, relay
from airflow_trainjobs.runtime.bootstrap import report as reporting
from airflow_trainjobs.tracking.record import Experiment
from airflow_trainjobs.tracking.rows import _row
from airflow_trainjobs.tracking.situation import JobObservation
from airflow_trainjobs.tracking.table import build_table
from airflow_trainjobs.ui.curves import curves_of
from airflow_trainjobs.ui.experiments_view import page_of
from tests.unit.runtime.replicas import without_samples

JOB = JobRef("local", "vision-train-abc")
WATCH = Watch(JOB, Owner("i", "d", "t", "r"), logs="lead")


def line(**fields):
    return json.dumps({"trainjob": 1, **fields}).encode() + b"\n"


def nested(depth):
    return json.loads("[" * depth + '"end"' + "]" * depth)


def through_launcher(printed, secret=""):
    """Its log, and what it kept."""
    log = []
    with (
        tempfile.TemporaryFile() as pipe,
        mock.patch.object(console, "write", log.append),
        mock.patch.object(relay, "write", log.append),
        mock.patch.dict(os.environ, TRAINJOB_SECRET_NAMES="KEY", KEY=secret),
    ):
        pipe.write(printed)
        pipe.seek(0)
        kept = reporting.Reports()
        relay.relay(pipe, kept, True)
    return b"".join(log), kept


def follow(log, stored, secret="", words=""):
    """The progress as it is stored, the task's result, and the task's log."""

    async def logs(*_, **__):
        return LogPage([LogLine("worker:0", text) for text in split_lines(log, final=True)[0]], {"worker:0": len(log)})

    async def collect(_):
        return JobOutputs(**json.loads(json.dumps(stored)), details={"pod": JOB.name})

    async def run():
        await LogPump(WATCH, progress, masker, said.append).read(backend)
        return await outcomes.collect(None, backend, JOB, None, progress, masker)

    backend, masker, said = SimpleNamespace(logs=logs, collect=collect), Masker([secret]), []
    status = JobStatus(State.RUNNING, None, words, [Replica("worker:0", State.RUNNING, None, words)], [words])
    progress = Progress(JOB.name, status, tails={"worker:0": [words]})
    result = asyncio.run(run())
    return masker.progress(progress), result, said


def run_job(printed, secret=""):
    log, kept = through_launcher(printed, secret)
    return follow(log, kept.result, secret)


def send(body):
    """As a task or a triggerer talks to its supervisor."""
    _RequestFrame(id=1, body=body).as_bytes()


def through_postgres(value):
    """JSONB refuses NUL, lone surrogates and NaN, and gives 1e+20 back as an integer."""
    text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode().decode()
    assert "\\u0000" not in text.replace("\\\\", "")
    return json.loads(text, parse_float=lambda digits: int(Decimal(digits)) if "e+" in digits else float(digits))


class Xcoms:
    """Airflow's own serde, messages and client, with the key read back from the URL."""

    task_id, map_index = "task", -1

    def __init__(self):
        self.rows = {}
        self._operations = XComOperations(
            httpx.Client(base_url="http://127.0.0.1", transport=httpx.MockTransport(self._store))
        )

    def _store(self, request):
        self.rows[request.url.path.removeprefix("/xcoms/dag/run/task/")] = through_postgres(
            json.loads(request.content or "null")
        )
        return httpx.Response(201, json={})

    def xcom_push(self, key, value):
        message = SetXCom(key=key, value=serde.serialize(value), dag_id="dag", run_id="run", task_id="task")
        send(message.model_dump())
        self._operations.set("dag", "run", "task", key, message.value)

    def xcom_pull(self, _task_id=None, *, key, map_indexes=None):
        send({"value": self.rows[key]})
        return serde.deserialize(self.rows[key])


pieces = ["a", "/", ".", "..", "?", "#", "%", "41", "\0", "\n", " ", "é", "\ud800", "\\", "hunter22", "=", "slice"]
reserved = ["__classname__", "__id__", "__type", "__var", "__version__", "__data__", "__classname___", "__ty\0pe"]
names = st.sampled_from(reserved) | st.lists(st.sampled_from(pieces), max_size=4).map("".join) | st.text(max_size=5)
numbers = st.integers() | st.floats() | st.sampled_from([84 * 10**18, -(2**63), 2**64 - 1, 2**64, 10**299, 10**400])
values = st.recursive(
    st.none() | st.booleans() | numbers | names | st.sampled_from([99, 100, 101, 600]).map(nested),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=5,
)
fields = {
    **dict.fromkeys(("time", "step", "total"), numbers | st.booleans() | st.integers(0, 9)),
    "metrics": st.dictionaries(names, numbers | values, max_size=4),
    "outputs": st.dictionaries(names, values, max_size=4),
}
well_formed = st.fixed_dictionaries({}, optional=fields)
ill_formed = st.dictionaries(st.sampled_from([*fields, "omitted", "piece", "of", "data"]), values, max_size=4)
lines = (well_formed | ill_formed).map(lambda report: line(**report))
noise = st.binary(max_size=30) | st.binary(max_size=9).map(reporting.MARKER.__add__)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(lines | noise, max_size=6).map(b"".join), names, st.booleans())
@example(b"".join(line(time=10**n, step=10 ** (9 * n), total=10**299) for n in range(1, 14)), "", False)
@example(line(metrics={"__type": 1}) + line(metrics={"__var": 2.0**64}, outputs={"a/../b": 1, "b": 2}), "", True)
def test_whatever_a_job_prints_reaches_the_event_the_xcoms_and_the_tabs(printed, words, has_launcher):
    if has_launcher:
        log, kept = through_launcher(printed, "hunter22")
        stored = kept.result
    else:
        log, reader = printed, ResultReader()
        for text in split_lines(log, final=True)[0]:
            reader.read(text)
        stored = {"outputs": reader.outputs, "metrics": reader.metrics}
    progress, result, said = follow(log, stored, "hunter22", words)
    assert "hunter22" not in "".join(said).encode().decode()

    event = TriggerEvent(progress.to_json())
    send(event.model_dump())
    next_kwargs = through_postgres(serde.serialize({"event": event.payload}))
    send(next_kwargs)
    resumed = Progress.from_json(serde.deserialize(next_kwargs)["event"])
    assert (resumed.status, resumed.metrics.keys()) == (progress.status, progress.metrics.keys())
    Sla(0, 100).due(resumed, 1)
    datetime.fromtimestamp(resumed.estimate() or 0, UTC)

    send(serde.serialize({"state": {"result": result}}))
    xcoms, pushed = Xcoms(), {}
    fitted = publishing.fit_for_xcom(result, xcoms)
    publishing.publish(fitted, pushed.__setitem__)
    for key, value in {**pushed, "return_value": fitted}.items():
        xcoms.xcom_push(key, value)
    assert xcoms.rows.keys() == {*pushed, "return_value"}
    pulled = check_result(xcoms.xcom_pull(key="return_value"))
    assert pulled["metrics"] == pytest.approx(result["metrics"])
    assert pulled["outputs"] == through_postgres(fitted["outputs"])
    assert len(pulled["outputs"]) == len(stored["outputs"])

    record = Experiment.from_json(Experiment(0, JOB.name, "local", metrics=result["metrics"]).to_json())
    seen = JobObservation(Progress.from_json(next_kwargs["event"]))
    names = {"run_id": "r", "task_id": "t", "map_index": -1, "state": "deferred", "max_tries": 0, "end_date": None}
    task = SimpleNamespace(partition_date=datetime.now(UTC), **names)
    for metrics, observation in ((record.metrics, None), (seen.progress.metrics, seen)):
        table = build_table([_row(task, record, observation)])
        JSONResponse(page_of(table.rows, table, slice(1), [], UTC))
        assert not any(isinstance(table.rows[0][f"metrics.{name}"], str) for name in metrics)
        JSONResponse([table.rows, table.to_csv(), curves_of(resumed), dataclasses.asdict(resumed.status)])


def test_a_huge_integer_is_a_metric_and_one_past_any_float_is_none(capsys):
    trainjob.log(step=10**30, total=10**305, flops=84 * 10**18, beyond=10**305, exact=2**64 - 1)
    progress, result, _ = run_job(capsys.readouterr().out.encode())
    assert result["metrics"] == progress.metrics == {"flops": 8.4e19, "beyond": None, "exact": 2**64 - 1}
    assert (progress.step, progress.total, progress.curves["flops"].points) == (1e30, None, [[1e30, 8.4e19]])


def test_huge_numbers_in_progress_that_the_first_release_saved_can_be_sent():
    huge = {"step": 10**30, "total": 10**299, "pace": [1, 1, 10**200, 3], "metrics": {"flops": 84 * 10**18}}
    progress = Progress.from_json(Progress("job").to_json() | huge)
    send(progress.to_json())
    assert progress.metrics == {"flops": 8.4e19}
    assert datetime.fromtimestamp(progress.estimate(), UTC)


def test_outputs_take_the_closest_form_that_can_be_stored():
    harmless = {
        "__version__": "1",
        "__data__": 2,
        "__type": "Error",
        "largest": 2**64 - 1,
        "deep": nested(MAX_DEPTH - 1),
    }
    given = {"seed": 2**100, "model": {"__classname__": "Net"}, "old": {"__type": "dict", "__var": 1}, "same": harmless}
    outputs = run_job(line(outputs={**given, "deep": nested(600)}))[1]["outputs"]
    deep = outputs.pop("deep")
    for _ in range(MAX_DEPTH):
        (deep,) = deep
    assert json.loads(deep) == nested(600 - MAX_DEPTH)
    assert outputs == {
        "seed": str(2**100),
        "model": {"__classname___": "Net"},
        "old": {"__type": "dict", "__var_": 1},
        "same": harmless,
    }


def test_only_names_that_arrive_unchanged_get_an_xcom_and_only_so_many(caplog):
    kept = ["val/loss", "top 1 %", "größe", "a..b", "a//b", "f1@0.5"]
    names = [*kept, "ok?", "a/../b", "a#b", "%41", *(f"class{number}" for number in range(1000))]
    xcoms = Xcoms()
    publishing.publish_parts({"metrics": dict.fromkeys(names, 1)}, xcoms.xcom_push)
    assert list(xcoms.rows) == [f"metrics.{name}" for name in [*kept, *names[10:]][: publishing.MAX_KEYS]]
    assert "810 metrics, such as 'ok?', have no XCom of their own" in caplog.text


@pytest.mark.parametrize("has_launcher", [True, False])
@pytest.mark.parametrize(
    "secret", ["vision", "running", "metrics", "trainjob", "12345", "false", "worker:0", 'a"é\\bc']
)
def test_a_secret_is_masked_in_free_text_and_nowhere_else(secret, has_launcher):
    outputs = {"done": False, "note": [f"key={secret}"]}
    log, stored = line(step=12345, metrics={"vision_loss": 0.5}, outputs=outputs), {"outputs": outputs}
    if has_launcher:
        log, kept = through_launcher(log, secret)
        stored = kept.result
        assert stored["outputs"]["note"] == reports.parse_report(log.decode()).outputs["note"] == ["key=***"]

    progress, result, said = follow(log, stored, secret, words=f"saw {secret}")

    replicas = [Replica("worker:0", State.RUNNING, None, "saw ***")]
    assert progress.status == JobStatus(State.RUNNING, None, "saw ***", replicas, ["saw ***"])
    assert (progress.job, progress.step, progress.cursor) == (JOB.name, 12345, {"worker:0": len(log)})
    assert progress.tails == {"worker:0": ["saw ***"]}
    assert (result["outputs"], result["details"]) == ({"done": False, "note": ["key=***"]}, {"pod": JOB.name})
    assert result["metrics"] == progress.metrics == {"vision_loss": 0.5}
    assert "['key=***']" in said[0]


def test_a_long_secret_is_masked_in_a_name_too():
    secret = "hf_0123456789abcdef"
    printed = line(metrics={secret: 1}, outputs={secret: 1})
    assert secret.encode() not in through_launcher(printed, secret)[0]
    assert secret not in repr(follow(printed, {"outputs": {secret: 1}}, secret))


def test_a_status_of_any_length_is_stored_short_with_both_its_ends():
    progress = follow(b"", {}, words="start" + "x" * 10**6 + "end")[0]
    assert len(json.dumps(progress.to_json())) < 12_000
    assert (progress.status.message[:5], progress.status.message[-3:]) == ("start", "end")


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("for n in range(50): report(json.dumps({n: 'x' * 50_000}))", "too large: the limit is 2 MiB"),
        ("report(json.dumps({'a': 'x' * 20_000_000}))", "too large: the limit is 2 MiB"),
        ("report('{\"a\":' + '[' * 5000 + ']' * 5000 + '}')", "nested too deeply"),
        ("report('{\"a\":\"' + 'x' * 100_000)", "not valid JSON"),
    ],
)
def test_a_report_that_cannot_be_kept_fails_the_job_in_its_last_line(program, words, tmp_path):
    for name, data in bootstrap.files().items():
        (tmp_path / name).write_bytes(data)
    start = "import json\ndef report(text): print('{\"trainjob\":1,\"outputs\":' + text + '}')\n"
    config = {"command": [sys.executable, "-c", f"{start}{program}\nprint('went on')"], "scratch": str(tmp_path)}
    ran = subprocess.run([sys.executable, tmp_path / "launch.py", json.dumps(config)], capture_output=True, text=True)
    *_, before, last = without_samples(ran.stdout).splitlines()
    assert (ran.returncode, before) == (1, "went on")
    assert words in last


def test_an_output_that_is_replaced_counts_once_and_a_long_report_still_gives_its_step():
    printed = b"".join(line(step=step, outputs={"table": str(step) * 10**6}) for step in range(5))
    log, kept = through_launcher(printed)
    progress, result, said = follow(log, kept.result)
    assert (kept.problem, progress.step, result["outputs"]) == ("", 4, {"table": "4" * 10**6})
    assert said[0] == "[worker:0] step 0 output table='(too long to show)'"


@pytest.mark.parametrize("outputs", [{"a": "x" * MAX_RESULT_BYTES}, ["no dict"]])
def test_a_collected_result_that_cannot_be_kept_is_the_programs_error(outputs):
    assert (reporting.MAX_RESULT_BYTES, reporting.MAX_DEPTH) == (MAX_RESULT_BYTES, MAX_DEPTH)
    with pytest.raises(TrainJobError, match=r"too large|damaged") as caught:
        follow(b"", {"outputs": outputs})
    assert caught.value.cause == "program_error"


def six_steps_of(total, gap=10):
    progress = Progress("job", JobStatus(State.RUNNING), started_at=1000)
    for step in range(1, 7):
        progress.read_at = 1000 + step * gap
        progress.note(Report(progress.read_at, step, total), progress.read_at)
    return progress


@pytest.mark.parametrize("gap", [10, 0.001])
def test_silence_moves_the_estimate_until_the_sla_is_at_risk(gap):
    progress, sla = six_steps_of(20, gap), Sla(1000, 1000)
    assert (progress.estimate(), sla.due(progress, 1060)) == (pytest.approx(1000 + 20 * gap), None)
    progress.read_at = 1400
    assert progress.estimate() > sla.deadline
    assert sla.due(progress, 1400) == "at_risk"


def test_a_usual_gap_an_unread_log_and_the_time_after_the_last_step_are_not_silence():
    progress, finished = six_steps_of(20), six_steps_of(6)
    progress.read_at, finished.read_at = 1069, 1900
    assert (progress.estimate(), Sla(1000, 1000).due(progress, 1900)) == (1200, None)
    assert (finished.estimate(), Sla(1000, 1000).due(finished, 1900)) == (1060, None)


def test_a_time_that_counts_from_the_jobs_start_is_not_silence():
    progress = Progress("job", started_at=1e9, read_at=1e9 + 3)
    for step in (1, 2, 3):
        progress.note(Report(step, step, 10), 1e9 + step)
    assert progress.estimate() == 1e9 + 10
