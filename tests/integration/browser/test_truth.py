"""Retries, refusals, stops and serving, as the tabs and the Training page show them on a laptop in Los Angeles."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.harness.processes import wait_until
from tests.integration.browser.support import LAPTOP, column, photograph, points, signed_in
from tests.labs.local import LocalLab, end_processes_under

DAG, PRIVATE = "truths", "private_truths"
FLAKY = """
import os, sys, time, trainjob
number = int(os.environ["AIRFLOW_CTX_TRY_NUMBER"])
for step in range(1, 4 * number + 1):
    trainjob.log(step=step, total=12, loss=10.0**-step)
    time.sleep(0.1)
print("the end of try", number)
sys.exit(number < 3 and f"It broke in try {number}")
"""
MODEL = """
import sys, trainjob
source = f"def load(folder): return {sys.argv[-1]}\\ndef predict(_, rows): return rows"
(trainjob.output_dir() / "predict.py").write_text(source)
trainjob.log(step=1, loss=float(sys.argv[-1]))
"""
WAITS = "import time, trainjob; trainjob.log(step=3, total=4); time.sleep(900)"
LOSSES = ["123457.5", "0.99996", "7.002e+145"]
SOURCE = f"""
from airflow.sdk import DAG
from airflow_trainjobs import ServeModelOperator, TrainJobOperator, TrainJobSensor, WebAppOperator

def job(task_id, program, **more):
    return TrainJobOperator(task_id=task_id, command=["python", "-c", program], code="truths", **more)

with DAG({DAG!r}, default_args={{"target": "truthful"}}):
    job("flaky", {FLAKY!r}, retries=2, deferrable=False)
    job("refused", "", target="nowhere")
    job("detached", {WAITS!r}, wait=False)
    job("marked", {WAITS!r}, finish_within=1)
    job("pair", "import os, time; time.sleep(900 if os.environ['RANK'] == '0' else 1); 1 / 0", framework="pytorch",
        replicas=2, deferrable=False)
    losses = enumerate({LOSSES!r})
    trained = [job(f"fit{{at}}", {MODEL!r}, args={{"loss": loss}}, deferrable=False) for at, loss in losses]
    gate = {{"metric": "loss", "max": 1}}
    ServeModelOperator(task_id="turned_down", model=trained[0].output, model_name="truth", gate=gate)
    served = ServeModelOperator(task_id="serve", model=trained[1].output, model_name="truth")
    WebAppOperator(task_id="page", server_url=served.output["url"], model_name="truth")
with DAG({PRIVATE!r}, default_args={{"target": "secretive"}}):
    fit = job("fit", {MODEL!r}, args={{"loss": 1}}, deferrable=False)
    ServeModelOperator(task_id="serve", model=fit.output, model_name="hidden", target="truthful")
    TrainJobSensor(task_id="sense", job=job("left", {WAITS!r}, wait=False).output)
"""


@pytest.fixture(scope="module")
def runs(airflow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("truths")
    for target in ("truthful", "secretive"):
        connection = LocalLab(folder / target).connection()
        connection["extra"]["trainjobs"]["price"] = {"replica_hour": 3600}
        airflow.add_connection(target, connection)
    (airflow.dags_folder / "truths").mkdir()
    (airflow.dags_folder / "truths" / "notes.txt").write_text("so that the jobs get `trainjob`")
    airflow.add_dags(SOURCE)
    run, private = airflow.trigger(DAG, logical_date="2025-12-04T02:00:00Z"), airflow.trigger(PRIVATE)
    for task in (*run.tasks(), *private.tasks()):
        task.wait("deferred") if task.task_id in ("marked", "sense") else task.wait()
    yield run, private
    private.mark("failed")
    end_processes_under(folder)


@pytest.fixture(scope="module")
def page(airflow):
    with signed_in(airflow) as opened:
        yield opened


def open_tab(page, run, task_id):
    page.goto(f"/dags/{run.dag_id}/runs/{run.run_id}/tasks/{task_id}/plugin/training-job")
    return page.get_by_test_id("training-job")


def test_the_training_page_puts_trouble_first_and_the_home_page_leads_to_it(runs, page):
    run, _ = runs
    wait_until(lambda: run.task("marked").tab()["step"], "its step")
    page.goto("/")
    expect(page.get_by_test_id("training-widget")).to_contain_text("Need attention")
    photograph(page, "home")
    page.get_by_test_id("training-widget").get_by_role("link").press("Enter")

    first = page.get_by_test_id("jobs").locator("tbody tr").filter(has_text="truths").first
    expect(first).to_contain_text(re.compile(r"marked.*running.*truthful.*75%.*missed"))
    expect(page.get_by_role("row").filter(has_text="truths / detached")).to_contain_text("left running")
    expect(page.get_by_role("row").filter(has_text="truths / left")).to_contain_text(re.compile("running.*75%"))
    expect(page.get_by_test_id("spending").get_by_role("link", name=DAG, exact=True)).to_be_visible()
    expect(page.locator("[data-spending=cost] .bars")).to_have_count(4)
    model = page.get_by_test_id("models").locator("> div").filter(has_text="inference/truth")
    expect(model).to_contain_text(re.compile(f"Serving v1.*loss 0.99996.*{run.run_id}"))
    expect(model.get_by_role("link", name="Open its page")).to_have_attribute("href", run.task("page").xcom("url"))
    photograph(page, "training")


def test_a_user_sees_only_their_dags_on_every_route_totals_included(runs, get):
    def seen(user):
        return {part: get(f"/training/{part}", user=user).json() for part in ("jobs", "spending", "models")}

    wait_until(lambda: runs[1].task("left").tab()["state"] == "running", "the sensor to see its job")
    everything, allowed = seen("admin"), seen("viewer")

    for part, word in (("jobs", "secretive"), ("spending", "secretive"), ("models", "hidden")):
        assert word in json.dumps(everything[part]) and DAG in json.dumps(allowed[part])
    assert not re.search("private_|secretive|hidden", json.dumps(allowed))
    assert allowed["jobs"]["running"] == everything["jobs"]["running"] - 1
    assert allowed["jobs"]["cost_an_hour"] == everything["jobs"]["cost_an_hour"] - 3600
    spending = allowed["spending"]
    for group in ("days", "dags", "targets"):
        assert sum(line["cost"]["spent"] for line in spending[group]) == pytest.approx(
            spending["total"]["cost"]["spent"]
        )
    (line,) = [line["cost"] for line in spending["dags"] if line["name"] == DAG]
    totals = get(f"/dags/{DAG}/experiments").json()["totals"]["cost"]
    assert (line["useful"], line["failed"]) == pytest.approx((totals["useful"], totals["failed"])) and line["failed"]


def test_the_tab_shows_each_try_with_its_own_job_cause_advice_and_curve(runs, page):
    tab = open_tab(page, runs[0], "flaky")
    expect(tab.get_by_role("region", name="Timeline").locator("tbody tr")).to_have_text(
        [
            re.compile(f"Try {number}.*{outcome}")
            for number, outcome in enumerate(["program_error"] * 2 + ["succeeded"], 1)
        ]
    )
    expect(tab).to_contain_text("the end of try 3")
    wait_until(lambda: points(page, "loss") == [12], "the last try's curve")

    tab.get_by_role("link", name="Try 1").press("Enter")

    for text in ("It broke in try 1", "The task has a retry left", runs[0].task("flaky").tab()["timeline"][0]["job"]):
        expect(tab).to_contain_text(text)
    wait_until(lambda: points(page, "loss") == [4], "the first try's curve")
    photograph(page, "earlier-try")
    tab.get_by_label("Scale").select_option("log")
    tab.get_by_label("Axis").select_option("time")
    axes = "chart => [chart.layout.yaxis.type, chart.layout.xaxis.title.text, chart.data[0].x.at(-1) < 1]"
    wait_until(lambda: page.locator("[data-metric=loss]").evaluate(axes) == ["log", "minutes", True], "those axes")


def test_the_tab_tells_refusals_stops_and_jobs_that_nobody_follows(runs, page):
    run, _ = runs
    expect(open_tab(page, run, "refused")).to_contain_text(re.compile("No job was submitted.*Unknown target 'nowhere'"))
    assert [replica["state"] for replica in run.task("pair").tab()["replicas"]] == ["stopped", "failed"]
    detached = run.task("detached").tab()
    assert (detached["state"], detached["finished_at"]) == ("left running", None)

    tab = open_tab(page, run, "marked")
    expect(tab).to_contain_text("running")
    run.task("marked").mark("failed")

    expect(tab).to_contain_text("which was seen to stop")
    expect(tab).not_to_contain_text("running")


def test_serving_tasks_show_what_they_deployed_or_why_not_and_the_same_bytes_keep_the_mark(airflow, runs, page):
    run, _ = runs
    for task_id in ("serve", "page"):
        link = open_tab(page, run, task_id).get_by_role("link", name="Open the page")
        expect(link).to_have_attribute("href", run.task("page").xcom("url"))
    assert "above the gate's maximum" in run.task("fit0").tab()["not_promoted"]
    expect(open_tab(page, run, "turned_down")).to_contain_text(re.compile("not promoted.*above the gate's maximum"))

    job = run.task("fit1").xcom("job")
    for task_id in ("fit1", "serve"):
        run.task(task_id).clear()
        run.task(task_id).wait_for_try(2)
        run.task(task_id).wait("success")

    (row,) = airflow.plugin(f"/dags/{DAG}/experiments", filter="Serving")["rows"]
    assert (row["task"], row["serving"], row["job"] != job) == ("fit1", "truth v1", True)
    assert run.task("fit1").tab(try_number=1)["curves"] == {"loss": [[1, 0.99996]]}


def test_the_experiments_tab_on_a_laptop(runs, page):
    def filtered(where):
        with page.expect_response(lambda reply: "/experiments?" in reply.url and "filter=&" not in reply.url):
            page.get_by_label("Filter", exact=True).fill(where)

    page.goto(f"/dags/{DAG}/plugin/experiments")
    tab = page.get_by_test_id("experiments")
    expect(tab.get_by_role("row").filter(has_text="flaky")).to_contain_text("try 3, after program_error, program_error")
    expect(tab.get_by_role("row").filter(has_text="refused")).to_contain_text("bad_config")
    assert set(LOSSES) < set(column(page, "loss"))
    assert column(page, "Date")[0].startswith("2025-12-03 18:00:00")
    region = tab.get_by_role("region", name="Experiments")
    assert region.evaluate("box => box.scrollWidth <= box.clientWidth"), "nothing is off the edge"
    for where, count in (("date=2025-12-04", 0), ("2025/12/3 fit", 3), ("123457.5", 1), ("python", 0)):
        filtered(where)
        expect(region.locator("tbody tr")).to_have_count(count)
    page.get_by_label("Filter", exact=True).fill("")

    for task in ("fit0", "flaky"):
        page.get_by_label(f"Compare {task} of").press("Space")
    page.get_by_role("button", name="Columns").press("Enter")
    page.get_by_role("group", name="Columns").get_by_label("Job", exact=True).press("Space")
    page.get_by_role("button", name="Columns").press("Enter")
    tab.get_by_label("Scale").select_option("log")
    tab.get_by_role("link", name="refused").click()
    expect(page.get_by_test_id("training-job")).to_be_visible()
    page.go_back()
    page.reload()

    wait_until(lambda: points(page, "loss") == [1, 12], "the ticked curves")
    expect(tab.get_by_label("Scale")).to_have_value("log")
    assert len(column(page, "Job")) == 8
    expect(
        tab.get_by_role("region", name="What differs").get_by_role("row").filter(has_text="loss").last
    ).to_contain_text("123457.51e-12")
    bottoms = region.locator("tbody tr").evaluate_all("rows => rows.map(row => row.getBoundingClientRect().bottom)")
    assert sum(bottom <= LAPTOP["height"] for bottom in bottoms) >= 6
    photograph(page, "ticked")
    page.get_by_role("button", name="Compare 2").press("Enter")
    chart = page.locator("[data-metric=loss]")
    expect(chart).to_be_in_viewport(ratio=1)
    chart.locator(".nsewdrag").hover(force=True, position={"x": 3, "y": 3})
    expect(chart.locator(".hovertext")).to_be_in_viewport(ratio=1)


def test_changes_that_outrun_the_address_all_show_at_once_and_are_kept(runs, page):
    page.goto(f"/dags/{DAG}/plugin/experiments")
    tab = page.get_by_test_id("experiments")
    expect(tab.get_by_label("Compare fit0 of")).to_be_visible()

    tab.evaluate("""tab => {
        [...tab.querySelectorAll("th button")].find(button => button.textContent.startsWith("loss")).click();
        for (const task of ["fit0", "flaky"]) tab.querySelector(`[aria-label^='Compare ${task} of']`).click();
    }""")

    expect(page).to_have_url(re.compile("experiments_sort=-?metrics.loss&experiments_ticked=fit0.*ticked=flaky"))
    expect(tab.get_by_role("checkbox", checked=True)).to_have_count(2)


def test_the_local_connections_form_has_its_own_fields(page):
    page.goto("/connections")
    page.get_by_role("button", name="Add Connection").click()
    form = page.get_by_role("dialog")
    form.get_by_role("combobox").fill("local machine")
    page.get_by_role("option", name="Training jobs: local machine").click()

    expect(form).to_contain_text("Workspace")
    for unused in ("host", "login", "password", "port", "schema"):
        expect(form.locator(f"[name={unused}]")).to_have_count(0)
