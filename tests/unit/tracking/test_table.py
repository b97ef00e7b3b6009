"""Records, the table and picking the best, which are all pure."""

import csv
import io
import json
import math
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_trainjobs.core.command import build_command
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.progress import Progress
from airflow_trainjobs.core.spec import JobSpec, Owner
from airflow_trainjobs.tracking.best import parse_direction, rank, results_in
from airflow_trainjobs.tracking.record import Experiment, describe_arguments, identity_fields
from airflow_trainjobs.tracking.situation import JobObservation, situation_of
from airflow_trainjobs.tracking.table import build_table

SAMPLE = json.loads((Path(__file__).parent / "samples" / "experiment-1.json").read_text())
quick = settings(max_examples=150, derandomize=True, deadline=None)


def spec(command=(), **fields):
    return JobSpec("job", Owner("airflow", "dag", "task", "run"), list(command), **fields)


def row(day, rate, loss, task="train", **more):
    facts = {"date": f"2026-03-{day:02}T06:00:00+00:00", "run": f"run{day}", "state": "success", "gpu_hours": 0}
    values = {"args.rate": rate, "args.epochs": "3", "metrics.loss": loss}
    return {**facts, "task": task, "task_id": task, "map_index": -1, **values, **more}


ROWS = [row(1, "10", 0.3), row(2, "9", None, state="failed"), row(3, "1e-3", 0.1), row(4, "auto tuned", 0.2)]


def days(**view):
    return [int(item["date"][8:10]) for item in build_table(ROWS, **view).rows]


def test_a_record_of_the_first_format_opens_and_a_newer_one_says_to_upgrade():
    assert Experiment.from_json(SAMPLE).to_json() == SAMPLE
    with pytest.raises(BadConfig, match="Upgrade"):
        Experiment.from_json({**SAMPLE, "version": 2})


def test_duration_and_gpu_hours_count_every_job_since_the_clear():
    from airflow_trainjobs.tracking.rows import figures

    def usage():
        task = SimpleNamespace(state="failed", max_tries=record.max_tries, end_date=datetime.fromtimestamp(1900, UTC))
        found = figures(record, situation_of(record, task, JobObservation(Progress(record.job, started_at=1000)), 5000))
        return found["duration_seconds"], found["gpu_hours"]

    record = Experiment.from_json(json.loads(json.dumps(SAMPLE)))
    assert usage() == (2700, 3)
    record.job = "marked-failed-while-deferred"
    assert usage() == (3600, 4)
    record.gpus = None
    assert usage() == (3600, None)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (["python", "t.py", "--lr", "0.1", "--fast", "--shift=-1"], {"lr": "0.1", "fast": "true", "shift": "-1"}),
        (["python", "t.py", "--sizes", "1", "2", "--low", "-3"], {"sizes": "1 2", "low": "-3"}),
        (["python", "t.py", "model.depth=50", "--tag", "a=b"], {"model.depth": "50", "tag": "a=b"}),
        (["/bin/sh", "-c", 'python t.py --lr 0.1 "$@"', "sh", "--seed", "2"], {"lr": "0.1", "seed": "2"}),
        (["python", "t.py", '[[7], {"lr": 0.1}]'], {"arg0": "7", "lr": "0.1"}),
    ],
)
def test_arguments_are_named_as_the_program_knows_them(command, named):
    assert describe_arguments(spec(command)) == {**named, "command": "python t.py", "replicas": "1"}


@quick
@given(st.dictionaries(st.from_regex(r"x[a-z_]{0,5}", fullmatch=True), st.text().filter(lambda text: "\0" not in text)))
def test_any_dict_of_args_comes_back_from_the_command(args):
    found = describe_arguments(spec(build_command("train", args)))
    assert {name: found[name] for name in args} == args


def test_a_manifest_is_compared_by_its_settings_and_not_its_name_or_layout():
    text = "kind: Job\r\nmetadata: {name: monday}\r\nspec: {env: [{name: LR, value: '0.1'}]}\r\n"
    same = {"spec": {"env": [{"name": "LR", "value": "0.1"}]}, "kind": "Job", "metadata": {"name": "tuesday"}}
    assert identity_fields(spec(manifest=text)) == identity_fields(spec(manifest=same))
    assert describe_arguments(spec(manifest=text))["manifest.spec.env.LR.value"] == "0.1"


def test_only_arguments_that_differ_within_a_task_get_a_column():
    other = row(1, "10", 0.3, task="prepare", **{"args.epochs": "99"})
    assert [column.title for column in build_table([*ROWS, other]).columns if column.kind == "argument"] == ["rate"]


def test_sorting_is_by_number_and_leaves_gaps_last():
    assert days() == [4, 3, 2, 1]
    assert days(sort="rate") == [3, 2, 1, 4]
    assert days(sort="loss") == [3, 4, 1, 2]
    assert days(sort=" -metrics.loss ") == [1, 4, 3, 2]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("loss<0.25", [4, 3]),
        (" loss  <= .2   state = SUCCESS ", [4, 3]),
        ("rate=0.001", [3]),
        ("rate>9", [1]),
        ("state!=success", [2]),
        ("date>=2026-03-02 date<=2026-03-03", [3, 2]),
        ('rate="auto tuned"', [4]),
        ("FAILED", [2]),
        ("nothing-like-it", []),
        ("loss=NaN", [2]),
        ("loss!=nan", [4, 3, 1]),
        ("LOSS<0.25 GPU-HOURS=0", [4, 3]),
    ],
)
def test_filters_as_people_type_them(where, expected):
    assert days(where=where) == expected


def test_a_filter_keeps_quoted_text_as_it_is_and_takes_a_mapped_task_by_name():
    rows = [{**row(1, rate, 0.1), "task": f"train[{at}]", "map_index": at} for at, rate in enumerate(["a = b", "a=b"])]
    for where, expected in {'rate = "a = b"': [0], '"a = b"': [0], "task=train": [0, 1], "task=train[1]": [1]}.items():
        assert [item["map_index"] for item in build_table(rows, where=where).rows] == expected


@pytest.mark.parametrize(
    ("view", "fix"),
    [
        ({"where": "los<1"}, "Did you mean 'loss'"),
        ({"where": "loss<low"}, "Give a number"),
        ({"sort": "rte"}, "Did you mean 'rate'"),
        ({"task": "trian"}, "Did you mean 'train'"),
    ],
)
def test_a_mistyped_view_names_the_fix(view, fix):
    with pytest.raises(BadConfig, match=fix):
        days(**view)


@quick
@given(st.lists(st.sampled_from(["loss", "rate", "date", "gpu_hours", *'<>=!" -1e.', "nan"])).map("".join))
def test_any_filter_gives_rows_or_a_message(where):
    try:
        assert set(days(where=where)) <= {1, 2, 3, 4}
    except BadConfig as error:
        assert str(error).endswith((".", "?"))


def test_csv_cells_never_run_as_formulas_and_numbers_stay_numbers():
    risky, plain = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1"], ["-0.5", 'a,"b"\nc', "é"]
    text = build_table([row(1, value, -1.5) for value in risky + plain]).to_csv()
    cells = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [cell["args.rate"] for cell in cells] == [f"'{value}" for value in risky] + plain
    assert {cell["metrics.loss"] for cell in cells} == {"-1.5"}


def test_the_best_is_never_a_failed_or_diverged_trial():
    scores = {"diverged": math.nan, "stored": None, "low": 0, "high": 2, "tied": 2, "overflowed": math.inf}
    trials = [None, [{"job": job, "metrics": {"score": score}} for job, score in scores.items()], {"metrics": {}}]
    results = list(results_in(trials))
    assert [result["job"] for result in rank(results, "score", "higher")] == ["high", "tied", "low"]
    assert rank(results, "score", parse_direction(" Lower "))[0]["job"] == "low"
    for chosen, metric, problem in [([], "score", "No trial succ"), (results[:2], "score", "finite")]:
        with pytest.raises(BadConfig, match=problem):
            rank(chosen, metric, "higher")
    with pytest.raises(BadConfig, match="Did you mean 'score'"):
        rank(results, "scores", "higher")
    with pytest.raises(BadConfig, match="no job's result"):
        list(results_in("{{ forgot_to_render }}"))


def test_workers_load_the_plugin_without_the_routes_or_the_charting_library():
    check = "import sys, airflow_trainjobs.ui.plugin; print({'airflow_trainjobs.ui.routes', 'plotly'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).endswith("set()\n")
