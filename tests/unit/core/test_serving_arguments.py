import dataclasses
import functools
import json
import re
from datetime import UTC, date, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_trainjobs import ServeModelOperator, WebAppOperator
from airflow_trainjobs.core import serving_arguments
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.spec import Owner
from airflow_trainjobs.engine.serving.backend import AppSpec
from airflow_trainjobs.engine.serving.watch import ServerWatch

MARCH = datetime(2026, 3, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": ""}, "model is empty"),
        ({"patch": functools.reduce(lambda inner, _: {"local": inner}, range(5000), {})}, "more than 64 deep"),
        ({"patch": "[" * 5000}, "patch must be a dict"),
        ({"model": {"job": "j", "output_uri": None}}, "no output_uri"),
        ({"model": "[{'output_uri': '/a'}, {'output_uri': '/b'}]"}, "PickBestOperator"),
        ({"model": {"output_uri": "/out", "metrics": 0.9}}, "model['metrics'] must be a dict"),
        ({"model_name": "../m"}, "model_name='../m' is not valid"),
        ({"model_version": 0}, "at least 1"),
        ({"model_version": "latest"}, "model_version='latest'"),
        ({"server_name": "My_Server"}, "such as 'my-server'"),
        ({"gate": {"metric": "f1", "minimum": 1}}, "Did you mean 'min'"),
        ({"gate": {"metric": "f1"}}, "a metric and a rule"),
        ({"gate": {"metric": "f1", "min": 2, "max": 1}}, "Swap them"),
        ({"gate": {"metric": "f1", "beat_current": True}}, "'higher' or 'lower'"),
        ({"gate": {"metric": "f1", "min": "90%"}}, "gate['min']='90%' is not valid. Give a plain number"),
        ({"data_time": "01/02/2026"}, "such as '2026-03-01'"),
        ({"patch": {"image": "x"}}, "must be a dict"),
        ({"patch": {"kubernets": {}}}, "Did you mean 'kubernetes'"),
        ({"patch": {"SageMaker": {}}}, "Did you mean 'sagemaker'"),
        ({"patch": {"deployment": {}}}, "Did you mean 'Deployment'"),
        ({"patch": {"ProductionVariant": {}}}, "unknown key 'ProductionVariant'"),
    ],
)
def test_a_bad_server_argument_fails_when_the_dag_is_parsed(given, message):
    with pytest.raises(BadConfig, match=re.escape(message)):
        ServeModelOperator(task_id="serve", **{"model": "/model", "model_name": "m", **given})


@pytest.mark.parametrize(
    "given",
    [
        {"server_url": "file:///models"},
        {"server_url": "http://me:hunter2@triton"},
        {"server_url": "http://triton:port"},
        {"prefix": "a/../b"},
        {"prefix": "my page"},
        {"port": 70000},
    ],
)
def test_a_bad_page_argument_is_named_without_showing_a_password(given):
    with pytest.raises(BadConfig, match=next(iter(given))) as error:
        WebAppOperator(task_id="page", **{"server_url": "http://triton:8000", "model_name": "m", **given})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "value", [MARCH, date(2026, 3, 1), " 2026-03-01\n", "20260301", "2026-03-01 01:00:00+01:00", "2026-03-01T00:00Z"]
)
def test_a_data_time_may_be_written_as_templates_write_it(value):
    assert serving_arguments.parse_time("data_time", value) == MARCH.timestamp()


def test_rendered_text_means_the_same_as_the_value():
    result = {"job": "j", "output_uri": "/out", "metrics": {"f1": 0.5, "loss": None}}
    assert serving_arguments.parse_model(str(result)) == ("/out", result["metrics"], "j", {}, {}, None)
    gate = {"metric": "f1", "min": " 0.9", "max": "None", "beat_current": "Higher"}
    assert serving_arguments.parse_gate(gate) == {"metric": "f1", "min": 0.9, "beat_current": "higher"}
    assert serving_arguments.parse_version("None") is None
    assert serving_arguments.parse_prefix("/demos//resnet/") == "demos/resnet"
    assert serving_arguments.parse_server_url("triton:8000/") == "http://triton:8000"


def test_a_result_typed_into_a_run_conf_keeps_its_metrics():
    typed = {"output_uri": " /out\r\n", "metrics": {"f1": " 0.9", "loss": "nan", "note": "good"}}
    for form in (typed, f"\ufeff{json.dumps(typed)}\r\n"):
        assert serving_arguments.parse_model(form) == (
            "/out",
            {"f1": 0.9, "loss": None, "note": None},
            None,
            {},
            {},
            None,
        )


def test_a_mapped_tasks_results_are_not_taken_for_a_path():
    with pytest.raises(BadConfig, match="Choose one result"):
        serving_arguments.parse_model([{"output_uri": "/a"}, {"output_uri": "/b"}])


def test_a_patch_that_default_args_also_gives_to_jobs_is_accepted():
    patch = {"PyTorchJob": {}, "Deployment": {}, "Service": {}, "ray": {}}
    assert serving_arguments.parse_patch(patch) == patch


def test_a_misspelt_gate_metric_is_an_error_and_not_a_skip():
    with pytest.raises(BadConfig, match="Did you mean 'accuracy'"):
        serving_arguments.check_gate_applies(
            {"metric": "acuracy"}, serving_arguments.CandidateModel("/out", {"accuracy": 1})
        )


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(st.tuples(st.text("aA1-_/", min_size=1, max_size=60), st.sampled_from([None, 1, 11]))))
def test_each_page_address_has_a_valid_name_of_its_own(addresses):
    addresses |= {("a-1", None), ("a", 1), ("a/1", None)}
    names = {serving_arguments.page_name(prefix, port, "m") for prefix, port in addresses}
    assert len(names) == len(addresses)
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,44}[a-z0-9]", name) for name in names)


def test_the_trigger_gets_all_of_a_page_but_its_patch():
    app = AppSpec(name="page", model_name="m", owner=Owner("airflow", "dag", "task", "run"), server_url="http://triton")
    stored = json.dumps(ServerWatch(dataclasses.replace(app, patch={"local": {"env": {"TOKEN": "hush"}}}), 5).to_json())
    assert "hush" not in stored
    assert ServerWatch.from_json(json.loads(stored)) == ServerWatch(app, 5)


def test_a_model_uri_reads_as_people_write_it():
    parse = serving_arguments.parse_model_uri
    assert parse("x", "trainjobs://my%20ray/inference/m/?version=3&optional=True") == (
        "my ray",
        "inference",
        "m",
        3,
        True,
    )
    assert parse("x", "TRAINJOBS://local/inference/m").asset == "trainjobs://local/inference/m"
    for text, words in (
        ("trainjobs://local/m", "TARGET/SERVER/MODEL"),
        ("trainjobs://local/inference/m?verison=2", "Did you mean 'version'"),
        ("trainjobs://local/inference/m?version=latest", "The version in x"),
        ("trainjobs://local/inference/..", "is not valid"),
    ):
        with pytest.raises(BadConfig, match=words):
            parse("x", text)


def test_an_evaluations_metrics_go_over_the_models_own_as_a_result_or_as_numbers():
    model = serving_arguments.parse_model({"output_uri": "/out", "metrics": {"f1": 0.9, "loss": 1}})
    result = {"version": 1, "metrics": {"f1": 0.5}, "details": {"models": {"trainjobs://a/b/c": 2}}}
    for form in (result, str(result), {"f1": "0.5"}):
        assert serving_arguments.with_metrics(model, form).metrics == {"f1": 0.5, "loss": 1}
    assert serving_arguments.with_metrics(model, result).scored == {"trainjobs://a/b/c": 2}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"gate": [{"metric": "f1", "min": 0.9}, {"metric": "f1", "mni": 1}]}, "Did you mean 'min'"),
        ({"gate": {"metric": "f1", "current_metric": "old_f1"}}, "needs beat_current"),
        ({"keep_versions": 0}, "keep_versions"),
        ({"requirements": "requirements.txt"}, "beside the model"),
        ({"requirements": ["--index-url https://me:hush@index.example/simple"]}, "stored with the model"),
    ],
)
def test_bad_management_arguments_are_refused_when_the_dag_is_parsed(arguments, words):
    with pytest.raises(BadConfig, match=words):
        ServeModelOperator(task_id="serve", model="/model", model_name="m", **arguments)
