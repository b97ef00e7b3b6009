"""The serving operators' arguments, as people and templates write them."""

from __future__ import annotations

import contextlib
import hashlib
import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from airflow_trainjobs.core.errors import BadConfig, suggest
from airflow_trainjobs.core.keys import ASSET_SCHEME
from airflow_trainjobs.core.names import MAX_NAME, slug
from airflow_trainjobs.core.registry import job_patch_keys, serving_patch_keys
from airflow_trainjobs.core.requirements import parse_requirements
from airflow_trainjobs.core.result import check_result
from airflow_trainjobs.core.uris import has_scheme
from airflow_trainjobs.core.values import (
    is_list,
    is_unset,
    parse_count,
    parse_flag,
    parse_mapping,
    parse_text,
    read_structure,
)
from airflow_trainjobs.runtime.serving.layout import MAX_DEPTH, is_deeper

_WORD = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"
_GATE_KEYS = ("metric", "min", "max", "beat_current", "current_metric")
DEFAULT_SERVER = "inference"


class CandidateModel(NamedTuple):
    uri: str
    metrics: dict[str, float | None]
    job: str | None = None
    # Of each served model that was an input to the job that gave the metrics: its asset's URI -> the version.
    scored: Mapping[str, int | None] = {}
    mlflow: Mapping[str, Any] = {}  # the `conn_id` and `run_id` of the run that made it
    target: str | None = None  # where its job ran


class ModelUri(NamedTuple):
    target: str
    server_name: str
    model_name: str
    version: int | None = None
    optional: bool = False

    @property
    def asset(self) -> str:
        return asset_uri(self.target, self.server_name, self.model_name)


def asset_uri(target: str, server_name: str, model_name: str) -> str:
    return f"{ASSET_SCHEME}://{quote(target, safe='')}/{server_name}/{model_name}"


def is_model_uri(text: str) -> bool:
    return text.lower().startswith(f"{ASSET_SCHEME}://")


def parse_model_uri(name: str, text: str) -> ModelUri:
    path, _, query = text.partition("://")[2].partition("?")
    parts = [unquote(part) for part in path.rstrip("/").split("/")]
    pairs = parse_qsl(query, keep_blank_values=True)
    if len(parts) != 3 or not all(parts):
        example = asset_uri("local", DEFAULT_SERVER, "resnet")
        raise BadConfig(f"{name} is {text!r:.200}. Give {ASSET_SCHEME}://TARGET/SERVER/MODEL, such as {example}.")
    for key, _ in pairs:
        if key not in ("version", "optional"):
            raise BadConfig(f"{name} has an unknown option {key!r}. {suggest(key, ['version', 'optional'])}")
    options = dict(pairs)
    optional = "optional" in options and parse_flag(f"The option 'optional' of {name}", options["optional"] or True)
    version = parse_version(options.get("version"), f"The version in {name}")
    return ModelUri(parts[0], parse_server_name(parts[1]), parse_model_name(parts[2]), version, optional)


def check_depth(name: str, value: object) -> None:
    if is_deeper(value, MAX_DEPTH):
        raise BadConfig(f"{name} is nested more than {MAX_DEPTH} deep. Flatten it.")


def parse_model(value: object) -> CandidateModel:
    if is_unset(value):
        raise BadConfig(
            "model is empty. Give the result of a task that has succeeded, such as train.output, "
            "or the URI of a model's folder."
        )
    if is_list(value) or (isinstance(value, str) and value.lstrip().startswith("[")):
        raise BadConfig(
            "model is a list, as a mapped task gives. Choose one result, with PickBestOperator for example."
        )
    if not isinstance(value, Mapping):
        text = str(value).lstrip("\ufeff").strip()
        if not text.startswith("{"):
            return CandidateModel(text, {})
    result = check_result(parse_mapping("model", value))
    if not (uri := parse_text(result.get("output_uri"))):
        raise BadConfig(
            "model is a result with no output_uri. Give that of a finished job whose target has a workspace."
        )
    metrics = parse_mapping("model['metrics']", result.get("metrics"))
    return CandidateModel(
        uri,
        {name: _number(item) for name, item in metrics.items()},
        result.get("job"),
        _detail(result, "models"),
        _detail(result, "mlflow"),
        parse_text(result.get("target")),
    )


def with_metrics(model: CandidateModel, value: object) -> CandidateModel:
    """`value` is an evaluation's result, or its metrics alone. They go over the model's own."""
    if is_list(value):
        raise BadConfig(
            "metrics is a list, as a mapped task gives. Give one evaluation's result, or a dict of numbers."
        )
    given, scored = parse_mapping("metrics", value), model.scored
    if isinstance(given.get("metrics"), Mapping):
        given, scored = check_result(given)["metrics"], _detail(given, "models") or scored
    return model._replace(metrics=model.metrics | {name: _number(item) for name, item in given.items()}, scored=scored)


def _detail(result: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    details = result.get("details")
    return details.get(name, {}) if isinstance(details, Mapping) else {}


def parse_server_requirements(value: object) -> list[str]:
    lines = [] if is_unset(value) else parse_requirements("requirements", read_structure(value))
    for line in lines:
        if line.endswith((".txt", ".toml", ".lock")):
            raise BadConfig(
                f"requirements names the file {line!r:.80}, and a server has no code= to read it from. "
                "List the packages, or have the job write requirements.txt beside the model."
            )
        if re.search(r"://(?!\$\{)[^/\s]*@", line):
            raise BadConfig(
                "requirements holds a URL with credentials, which would be stored with the model. "
                "Write ${NAME} in their place, and give the server that variable with patch=."
            )
    return lines


def parse_keep_versions(value: object) -> int | None:
    return None if is_unset(value) else parse_count("keep_versions", value, 1)


def _number(value: Any) -> float | None:
    """None for anything but a finite number, or its text."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return None


def parse_gate(value: object) -> dict[str, Any] | list[dict[str, Any]] | None:
    value = read_structure(value)
    if not is_list(value):
        return _parse_condition(value)
    return list(filter(None, map(_parse_condition, cast("list[object]", value)))) or None


def _parse_condition(value: object) -> dict[str, Any] | None:
    given = parse_mapping("gate", value)
    for key in given:
        if key not in _GATE_KEYS:
            raise BadConfig(f"gate has an unknown key {key!r}. {suggest(key, _GATE_KEYS)}")
    if not given:
        return None
    gate: dict[str, Any] = {key: parse_text(item) for key, item in given.items() if not is_unset(item)}
    if "current_metric" in gate and "beat_current" not in gate:
        raise BadConfig("gate['current_metric'] needs beat_current, 'higher' or 'lower', to say which score is better.")
    if "metric" in gate and gate.get("current_metric") == gate["metric"]:
        raise BadConfig("gate['current_metric'] must name another metric: the one with the serving model's score.")
    if "metric" not in gate or len(gate) < 2:
        raise BadConfig(
            'gate needs a metric and a rule (min, max or beat_current), as in {"metric": "f1", "min": 0.9}.'
        )
    for key in gate.keys() & {"min", "max"}:
        if (bound := _number(gate[key])) is None:
            raise BadConfig(f"gate[{key!r}]={given[key]!r} is not valid. Give a plain number, such as 0.9.")
        gate[key] = bound
    if gate.get("min", -math.inf) > gate.get("max", math.inf):
        raise BadConfig("gate has a min above its max, so no model could pass. Swap them.")
    if "beat_current" in gate:
        gate["beat_current"] = gate["beat_current"].lower()
        if gate["beat_current"] not in ("higher", "lower"):
            raise BadConfig("gate['beat_current'] must be 'higher' or 'lower', whichever is better for this metric.")
    return gate


def check_gate_applies(gate: dict[str, Any] | list[dict[str, Any]] | None, model: CandidateModel) -> None:
    for condition in gate if isinstance(gate, list) else [gate]:
        if condition and (name := condition["metric"]) not in model.metrics:
            fix = suggest(name, model.metrics) or "Give model= or metrics= the result of a job that reports it."
            raise BadConfig(f"The gate needs the metric {name!r}, which the model does not have. {fix}")


def parse_time(name: str, value: object) -> float | None:
    """Seconds since the epoch. A time with no zone is in UTC, as in Airflow."""
    if is_unset(value):
        return None
    try:
        moment = datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise BadConfig(f"{name}={value!r} is not a time. Give a datetime, or text such as '2026-03-01'.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def parse_version(value: object, name: str = "model_version") -> int | None:
    if is_unset(value):
        return None
    version = parse_count(name, value, 1)
    if version >= 2**53:
        raise BadConfig(f"{name}={value!r} is too large. Give a whole number of up to 15 digits.")
    return version


def parse_model_name(value: object) -> str:
    name = parse_text(value) or ""
    if not re.fullmatch(_WORD, name):
        raise BadConfig(f"model_name={value!r} is not valid. Use letters and digits, with '.', '_' or '-' between.")
    return name


def parse_server_name(value: object) -> str:
    name = parse_text(value) or ""
    if name != slug(name, MAX_NAME):
        raise BadConfig(
            f"server_name={value!r} is not valid. Use up to {MAX_NAME} lower-case letters, digits and hyphens, "
            f"such as {slug(name, MAX_NAME)!r}."
        )
    return name


def parse_server_url(value: object) -> str:
    url = (parse_text(value) or "").rstrip("/")
    url = url if has_scheme(url) else f"http://{url}"  # Triton's own client takes host:port
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"\s", url)
    except ValueError:
        valid = False
    if not valid or "@" in parts.netloc or parts.query or parts.fragment:
        # Not quoted, since it may hold a password.
        raise BadConfig(
            "server_url is not valid. Give a ServeModelOperator's output['url'], or a URL such as "
            "http://triton:8000, with no password or query."
        )
    return url


def parse_prefix(value: object) -> str:
    parts = [part for part in (parse_text(value) or "").split("/") if part]
    if not all(re.fullmatch(_WORD, part) for part in parts):
        raise BadConfig(f"prefix={value!r} is not valid. Give a plain URL path, such as 'webapp' or 'demos/resnet'.")
    return "/".join(parts)


def parse_port(value: object) -> int | None:
    port = 0 if is_unset(value) else parse_count("port", value)
    if port > 65535:
        raise BadConfig(f"port={value!r} is not valid. Give a number up to 65535, or leave it out.")
    return port or None


def page_name(prefix: str, port: int | None, model_name: str) -> str:
    """A page is known by its address, so deploying to the same one replaces it."""
    wanted = f"page-{prefix or model_name}" + (f":{port}" if port else "")
    if slug(wanted, MAX_NAME) == wanted:
        return wanted
    return f"{slug(wanted, MAX_NAME - 7)}-{hashlib.sha256(wanted.encode()).hexdigest()[:6]}"


def parse_patch(value: object) -> dict[str, Any]:
    patch = {key: read_structure(change) for key, change in parse_mapping("patch", value).items()}
    check_depth("patch", patch)
    for key, change in patch.items():
        if not isinstance(change, Mapping):
            raise BadConfig(f"patch[{key!r}] must be a dict. File each change under a backend's or a kind's name.")
        # A job's kinds pass, since default_args may give one patch to every task.
        if key not in serving_patch_keys() | job_patch_keys():
            raise BadConfig(f"patch has an unknown key {key!r}. {suggest(key, serving_patch_keys())}")
    return patch
