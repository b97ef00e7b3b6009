"""The plugin's routes and pages, with jobs that fail, diverge, and say awkward things."""

import csv
import json
import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.harness.processes import wait_until
from tests.integration.browser.support import column, points

DAG = "private_trials"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
FORMULA = "=1+1"
SECRET = "a-made-up-secret-value"
POINTS, METRICS = 1_000_000, 25
PROGRAM = """
import json, os, sys
note, score = sys.argv[sys.argv.index("--note") + 1], sys.argv[sys.argv.index("--score") + 1]
for step in range(3):
    print(json.dumps({"trainjob": 1, "step": step, "metrics": {note: step, "score": 0.1}}))
if score == "crash":
    sys.exit("It broke: " + note + " " + os.environ["LOGIN"])
print(json.dumps({"trainjob": 1, "step": 3, "metrics": {"score": None if score == "nan" else float(score)}}))
"""
CHATTY = f"""
import json, random, time
for step in range({POINTS // METRICS}):
    metrics = {{f"layer_{{index}}_gradient_norm": random.random() / 1e5 for index in range({METRICS})}}
    print(json.dumps({{"trainjob": 1, "step": 10**9 + step, "metrics": metrics}}), flush=True)
time.sleep(4)  # or these would be skipped with the flood
started = time.time()
for minute in range(1, 300):
    figures = {{name: random.random() * 2**30 for name in ("memory", "peak_memory", "gpu_memory")}}
    figures |= {{"gpu": random.random(), "gpu_watts": 700 * random.random(), "cpu": random.random()}}
    times = {{"time": started + 60 * minute, "started": started}}
    print(json.dumps({{"trainjob": 1, "replica_usage": {{**times, **figures}}}}, separators=(",", ":")))
"""


@pytest.fixture(scope="module")
def run(airflow, local_lab):
    airflow.add_lab(local_lab)
    priced = local_lab.connection()
    priced["extra"]["trainjobs"]["price"] = {"replica_hour": 3600}
    airflow.add_connection("dear", priced)
    airflow.add_variable("trials_api_key", SECRET)
    trials = [(MARKUP, "crash"), (FORMULA, "0.5"), ("diverged", "nan"), ("best", "0.25")]
    airflow.add_dags(f"""
        from airflow.sdk import DAG
        from airflow_trainjobs import PickBestOperator, TrainJobOperator

        with DAG({DAG!r}, default_args={{"target": {local_lab.target!r}}}):
            env = {{"LOGIN": "{{{{ var.value.trials_api_key }}}}"}}
            trials = TrainJobOperator.partial(task_id="trial", command=["python", "-c", {PROGRAM!r}], env=env).expand(
                args={[{"note": note, "score": score} for note, score in trials]!r}
            )
            PickBestOperator(task_id="pick", trials=trials.output, metric="score", better="lower")
            doomed = TrainJobOperator.partial(task_id="doomed", command="false").expand(args=[[]])
            PickBestOperator(task_id="pick_none", trials=doomed.output, metric="score", better="lower")
            TrainJobOperator(task_id="chatty", target="dear", max_cost=900, command=["python", "-c", {CHATTY!r}])
    """)
    started = airflow.trigger(DAG)
    started.wait()
    return started


def test_the_best_trial_is_picked_past_failures_and_nan(run):
    assert [run.task("trial", index).state for index in range(4)] == ["failed", "success", "success", "success"]
    assert run.task("pick").xcom() == run.task("trial", 3).xcom()
    assert run.task("pick").xcom("metrics.score") == 0.25
    assert run.task("pick_none").state == "failed"
    assert "No trial succeeded" in run.task("pick_none").log()


def test_every_route_wants_a_user_who_may_read_that_dag(run, get):
    from airflow_trainjobs.ui.routes import app

    paths = list(app.openapi()["paths"])
    assert len(paths) == 9
    query = {"run_id": run.run_id, "task_id": "chatty"}
    for path in paths:
        private = path.format(dag_id=DAG, name="plotly.js")
        assert get(private, user=None, **query).status_code == 401, path
        assert get(private, **query).status_code == 200, path
        assert get(path.format(dag_id="resnet_sweep", name="common.js"), user="viewer", **query).status_code == 200
        if "{dag_id}" in path:
            assert get(private, user="viewer", **query).status_code == 403, path
            assert get(private, user="viewer", dag_id="resnet_sweep", **query).status_code == 403, path
    assert get("/dags/~/experiments", user="viewer").json()["rows"] == []
    for path in ("/docs", "/openapi.json", "/static/routes.py"):
        assert get(path).status_code == 404


def test_a_million_metric_points_take_under_200_kb(airflow, run, get):
    def size(table, value):
        query = f"SELECT sum(octet_length({value}::text)) FROM {table} WHERE run_id = %s AND task_id = 'chatty'"
        return airflow.sql(query, run.run_id)[0].sum

    curves = get(f"/dags/{DAG}/curves", run_id=run.run_id, task_id="chatty").json()
    assert len(curves) == 20
    assert {curve[-1][0] for curve in curves.values()} == {10**9 + POINTS // METRICS - 1}
    stored = size("xcom", "value") + size("task_state_store", "value")
    stored += size("rendered_task_instance_fields", "rendered_fields") + size("task_instance", "task_instance")
    print(f"{stored} bytes")
    assert stored < 200_000


def test_the_tabs_show_what_a_job_used_and_cost(run, page):
    exact = run.task("chatty").xcom("cost")
    cost = f"(?:{exact - 1e-5:.2f}|{exact + 1e-5:.2f})"  # Python and a browser round half a cent differently
    page.goto(f"/dags/{DAG}/plugin/experiments")
    expect(page.get_by_test_id("totals")).to_contain_text(
        re.compile(f"{cost} useful. That leaves out 5 with no price.")
    )
    *unpriced, priced = sorted(column(page, "Cost"))
    assert unpriced == [""] * 5 and re.fullmatch(cost, priced)

    page.goto("/plugin/training")
    for name, spent in (("dear", cost), ("local_lab", "no price")):
        row = page.get_by_role("region", name="By target").get_by_role("row", name=name)
        expect(row).to_contain_text(re.compile(spent))
    page.go_back()

    page.get_by_test_id("experiments").get_by_role("link", name="chatty").click()
    for text in (f"{cost} of 900.00", "Peak memory"):
        expect(page.get_by_test_id("training-job")).to_contain_text(re.compile(text))
    for figure in ("gpu", "gpu_memory", "gpu_watts", "cpu", "memory"):
        expect(page.locator(f"[data-usage={figure}] .scatterlayer .trace")).to_have_count(1)
    page.locator("[data-usage=memory]").scroll_into_view_if_needed()


def test_text_from_jobs_stays_text_and_secrets_stay_out(run, page):
    page.on("dialog", lambda dialog: pytest.fail(f"A job's text ran as a script: {dialog.message}"))
    view = {"experiments_task": "trial", "experiments_column": [f"metrics.{MARKUP}", "args.note"]}
    page.goto(f"/dags/{DAG}/plugin/experiments?{urlencode(view, doseq=True)}")
    tab = page.get_by_test_id("experiments")
    expect(tab).to_contain_text("program_error")
    assert column(page, MARKUP) == ["2", "", "", ""]
    assert "program_error" in column(page, "State")[0]
    for index in (0, 1):
        page.get_by_label(f"Compare trial[{index}]").check()
    wait_until(lambda: points(page, MARKUP) == [3], "the curve with markup for a name")
    plot, label = (page.locator(f"[data-metric^='<img'] {part}") for part in (".nsewdrag", ".hoverlayer"))
    assert "<b>bold</b>" in wait_until(lambda: plot.hover(force=True) or label.text_content(), "a label", timeout=60)
    assert tab.locator("img, b").count() == 0

    with page.expect_download() as download:
        page.get_by_label("Filter", exact=True).fill("note!=best")
        page.get_by_role("button", name="Export CSV").click()
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        exported = [(row["args.note"], row["metrics.score"]) for row in csv.DictReader(file)]
    assert exported == [(MARKUP, "0.1"), (f"'{FORMULA}", "0.5"), ("diverged", "NaN")]

    page.get_by_label("Filter", exact=True).fill("scor<1")
    page.get_by_role("button", name="Export CSV").click()
    expect(tab).to_contain_text("Nothing was exported. There is no column 'scor'. Did you mean 'score'?")

    tab.get_by_role("link", name="trial[0]").click()
    job = page.get_by_test_id("training-job")
    for text in (f"It broke: {MARKUP} ***", "program_error", '"LOGIN": "***"'):
        expect(job).to_contain_text(text)
    assert job.locator("img, b").count() == 0
    assert SECRET not in page.content()


def test_a_task_with_no_job_and_a_bad_question_get_plain_answers(airflow, run, get):
    assert get(f"/dags/{DAG}/job", run_id=run.run_id, task_id="pick").json()["job"] is None
    assert get(f"/dags/{DAG}/job", run_id="no such run", task_id="trial").json()["live"] is False
    assert get(f"/dags/{DAG}/experiments", offset=-1).status_code == 422
    unknown = airflow.command("trainjobs", "compare", "private_trails", check=False)
    assert (unknown.returncode, unknown.stdout) == (1, "")
    assert f"Did you mean {DAG!r}?" in unknown.stderr
    assert "Traceback" not in unknown.stderr


def test_compare_prints_the_tabs_table(airflow, run, get):
    options = ["trainjobs", "compare", DAG, "--task", "trial", "--sort", "score", "--descending"]
    page = get(f"/dags/{DAG}/experiments", task="trial", sort="-score").json()
    shown = [{item["key"]: row.get(item["key"]) for item in page["columns"]} for row in page["rows"]]
    assert json.loads(airflow.command(*options, "--json").stdout) == shown
    lines = airflow.command(*options).stdout.splitlines()
    assert [line.split()[2] for line in lines] == ["TASK", "trial[1]", "trial[3]", "trial[0]", "trial[2]"]
    assert "NaN" in lines[-1]


def test_reuse_after_a_clear_stops_the_job_that_still_lives(airflow, own_lab, tmp_path):
    (data := tmp_path / "data.txt").write_text("0")
    program = "import sys, time; time.sleep(int(open(sys.argv[1]).read()))"
    airflow.add_dags(f"""
        from airflow.sdk import DAG
        from airflow_trainjobs import TrainJobOperator

        with DAG("reuse_after_clear"):
            TrainJobOperator(
                task_id="nap", target={own_lab.target!r}, reuse=True, inputs={{"data": {str(data)!r}}},
                command=["python", "-c", {program!r}, "${{inputs.data}}"],
            )
    """)
    task = airflow.trigger("reuse_after_clear").task("nap")
    task.wait("success")
    result = task.xcom()

    data.write_text("900")
    task.clear()
    task.wait_for_log(f"differs from job {result['job']} in the contents of inputs.data")
    wait_until(lambda: any(own_lab.jobs("").values()), "the second job")
    task.wait("deferred")
    data.write_text("0")
    task.clear()
    task.wait_for_try(3)
    task.wait("success")
    assert task.xcom() == result
    assert task.xcom("job") == result["job"]
    assert list(own_lab.jobs("").values()) == [False, False]
