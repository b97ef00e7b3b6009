"""`ApproveModelOperator`: a person compares a candidate with the model that serves."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.standard.operators.hitl import ApprovalOperator

from airflow_trainjobs.core import serving_arguments
from airflow_trainjobs.core.errors import BadConfig, TrainJobError
from airflow_trainjobs.core.serving_arguments import DEFAULT_SERVER, CandidateModel
from airflow_trainjobs.exceptions import for_airflow
from airflow_trainjobs.operators.serving_base import TakesResults, parse_target

if TYPE_CHECKING:
    from airflow.sdk import Context

_STALE = (
    "The comparison has changed since this task first asked, and Airflow would show the first one again. "
    "To ask about this model, start a new run. With reuse=True, it trains nothing again."
)


class ApproveModelOperator(TakesResults, ApprovalOperator):
    """Wait, with no worker, for a person to approve or reject a model. A rejection skips the tasks that follow.

    It also takes the arguments of Airflow's `ApprovalOperator`, such as `assigned_users` and `response_timeout`.

    :param model: The candidate: a job's result, or a URI.
    :param model_name: The model that it would replace.
    :param target: Where that one is served.
    :param server_name: Its server.
    :param metrics: An evaluation's result, or a dict of numbers. `current_NAME` is shown as the serving model's `NAME`.
    :param subject: The request's title.
    :param body: Markdown to show above the comparison.
    """

    ui_color = "#d9f2e6"
    template_fields: Sequence[str] = ("model", "model_name", "target", "server_name", "metrics", "subject", "body")

    def __init__(
        self,
        *,
        model: Any,
        model_name: str,
        target: str = "local",
        server_name: str = DEFAULT_SERVER,
        metrics: Any = None,
        subject: str = "",
        body: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(subject=subject, body=body, **kwargs)
        self.model = model
        self.model_name = model_name
        self.target = target
        self.server_name = server_name
        self.metrics = metrics

    def execute(self, context: Context) -> Any:
        from airflow_trainjobs.compat.approvals import shows_an_earlier_request
        from airflow_trainjobs.hooks.models import ModelHook

        try:
            name, target = serving_arguments.parse_model_name(self.model_name), parse_target(self.target)
            candidate = self.read_candidate()
            serving = ModelHook(target).current(name, self.server_name)
        except TrainJobError as error:
            raise for_airflow(error) from None
        self.subject = self.subject or f"Serve the new model of {name} on {target}?"
        asset = serving_arguments.asset_uri(target, self.server_name, name)
        self.body = "\n\n".join(filter(None, [self.body, comparison(candidate, serving, asset)]))
        if shows_an_earlier_request(self, context["ti"]):
            raise for_airflow(BadConfig(_STALE))
        return super().execute(context)


def comparison(candidate: CandidateModel, serving: dict[str, Any] | None, asset: str) -> str:
    """Markdown. An evaluation's score for the serving model goes before the one stored with it."""
    from airflow_trainjobs.hooks.asset_events import shown_uri

    ours, stored = dict(candidate.metrics), serving["metrics"] if serving else {}
    fair = {name: ours.pop(f"current_{name}") for name in list(ours) if f"current_{name}" in ours}
    if serving and candidate.scored.get(asset, serving["version"]) != serving["version"]:
        fair = {}  # those were another version's
    rows = [["", "Candidate", f"Serving: version {serving['version']}" if serving else "Nothing serves yet"]]
    rows.append(["---"] * 3)
    for name in dict.fromkeys([*ours, *stored]):
        if name in fair or name in ours or not name.startswith("current_"):
            theirs = f"{_number(fair, name)} (same data)" if name in fair else _number(stored, name)
            rows.append([_text(name), _number(ours, name), theirs])
    rows.append(["Job", _text(candidate.job), _text(serving and serving["job"])])
    rows.append(["Files", _text(shown_uri(candidate.uri)), _text(serving and serving["uri"])])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if serving and stored.keys() & ours.keys() - fair.keys():
        return f"{table}\n\nUnless marked, the serving model's scores are from its own data, of {serving['data_time']}."
    return table


def _number(metrics: dict[str, Any], name: str) -> str:
    if name not in metrics:
        return ""
    return "NaN" if metrics[name] is None else f"{metrics[name]:.6g}"


def _text(value: object) -> str:
    """A job names its own metrics, and must not write links or rows into the page. In code, only a bar is special."""
    plain = re.sub(r"[`\\\s]+", " ", str(value or "")).strip()[:200].replace("|", "\\|")
    return f"`{plain}`" if plain else ""
