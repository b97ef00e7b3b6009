"""The ResNet examples, as someone meets them in Airflow's UI."""

import json

import pytest
from playwright.sync_api import expect

from tests.harness.processes import wait_until
from tests.harness.runs import Run
from tests.integration.browser.support import column, photograph, points

EPOCHS, TRIALS = 50, 7


def test_a_run_from_the_form_shows_its_curve_growing_and_is_then_served(airflow, own_lab, page):
    dag = "resnet_pipeline"
    page.goto(f"/dags/{dag}")
    page.get_by_test_id("trigger-dag-button").click()
    form = page.get_by_role("dialog")
    form.locator("#element_target").fill(own_lab.target)
    form.locator("input[name=element_epochs]").fill(str(EPOCHS))
    form.get_by_test_id("trigger-dag-submit").click()
    query = "SELECT run_id FROM dag_run WHERE dag_id = %s AND conf->>'epochs' = %s"
    run = Run(airflow, dag, wait_until(lambda: airflow.sql(query, dag, str(EPOCHS)), "the form's run")[0].run_id)
    train = run.task("train")

    page.goto(f"/dags/{dag}/runs/{run.run_id}/tasks/train")
    page.get_by_role("link", name="Training Job").click()
    tab, seen = page.get_by_test_id("training-job"), set()

    def has_grown():
        drawn, state = points(page, "loss"), train.state
        assert state not in ("success", "failed"), f"The curve was seen with only {seen} points while deferred."
        seen.update(drawn if state == "deferred" else [])
        return len(seen) > 1 and "Estimated finish" in tab.inner_text()

    wait_until(has_grown, "the loss curve to grow")
    assert all(text in tab.inner_text() for text in (f"of {EPOCHS}", "on track", "master:0", "train.py"))
    photograph(page, "training-job")
    train.wait("success")
    expect(tab).to_contain_text("succeeded")
    wait_until(lambda: points(page, "loss") == [EPOCHS], "the whole curve")
    run.wait("success")

    page.goto(f"/dags/{dag}")
    page.get_by_role("link", name="Experiments").click()
    page.get_by_label("Task", exact=True).select_option("train")
    page.get_by_label("Filter", exact=True).fill(f"target={own_lab.target}")
    wait_until(lambda: len(column(page, "accuracy")) == 1, "the run's row")
    assert float(column(page, "accuracy")[0]) == pytest.approx(train.xcom("metrics.accuracy"), abs=1e-3)
    address = run.task("deploy_webapp").xcom("url")
    expect(page.get_by_role("link", name="Serving resnet v1")).to_have_attribute("href", address)


def test_the_sweep_prunes_through_a_triggerers_restart_and_serves_its_winner(airflow, own_lab, page):
    space = {"learning_rate": {"low": 0.00001, "high": 0.1, "log": True}, "batch_size": [32, 64]}
    run = airflow.trigger("resnet_sweep", target=own_lab.target, space=space, trials=TRIALS, epochs=25)
    trials = [run.task("tune.trial", index) for index in range(TRIALS)]
    wait_until(lambda: trials[TRIALS // 2].state == "deferred" or run.state == "failed", "half of the trials")
    airflow.restart_triggerer()
    run.wait("success")

    pruned = [trial for trial in trials if trial.state == "skipped"]
    results = [trial.xcom() for trial in trials if trial not in pruned]
    assert {trial.xcom("cause") for trial in pruned} == {"pruned"}
    assert all("was pruned" in trial.log() and trial.xcom("output_uri") is None for trial in pruned)
    assert list(own_lab.jobs("resnet-sweep-trial").values()) == [False] * TRIALS
    assert [trial.row.try_number for trial in trials] == [1] * TRIALS
    winner = run.task("tune.best").xcom()
    assert winner == max(results, key=lambda result: result["metrics"]["accuracy"])
    assert winner["arguments"].keys() == {"input_dir", "epochs", *space}
    words = ["trainjobs", "compare", "resnet_sweep", "--task", "tune.trial", "--filter", run.run_id, "--json"]
    rows = json.loads(airflow.command(*words).stdout)
    assert [row["job"] for row in rows if row["winner"] and row["serving"]] == [winner["job"]]
    assert sum(row["cause"] == "pruned" for row in rows) == len(pruned)

    page.goto("/dags/resnet_sweep/plugin/experiments?experiments_task=tune.trial&experiments_sort=-metrics.accuracy")
    expect(page.get_by_text("Winner", exact=True)).to_have_count(1)
    assert column(page, "epochs") == []
    expect(page.locator("[data-argument=learning_rate] .scatterlayer .point")).to_have_count(TRIALS)
    for trial in trials:
        page.get_by_label(f"Compare tune.trial[{trial.map_index}]").check()
    wait_until(lambda: len(points(page, "accuracy")) == TRIALS, "every trial's curve")
    assert min(points(page, "accuracy")) < 25 == max(points(page, "accuracy"))
    photograph(page, "experiments")
    tick = page.locator("[data-metric=loss] .xtick text").first
    light = tick.evaluate("text => text.style.fill")
    page.emulate_media(color_scheme="dark")
    expect(tick).not_to_have_css("fill", light)

    page.get_by_test_id("experiments").get_by_role("link", name="tune.trial[2]").click()
    expect(page.get_by_test_id("training-job")).to_contain_text(trials[2].xcom("job"))
