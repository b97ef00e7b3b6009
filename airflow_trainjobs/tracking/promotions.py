"""Which job's model serves, was promoted or was turned down, for the API server and the command line."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy.orm import Session

from airflow_trainjobs.compat import listings
from airflow_trainjobs.core.notes import DeploymentNote

MayRead = Callable[[str], bool]  # given a DAG's id


def anyone(_dag_id: str) -> bool:
    return True


def web_address(url: object) -> str | None:
    """For a link. Any other scheme could run a script."""
    return url if isinstance(url, str) and url.startswith(("https://", "http://")) else None


@dataclass
class ServedModel:
    asset: str
    history: list[dict[str, Any]]  # the promotions that the user may see, the newest first
    current: dict[str, Any] | None  # None if the one that serves is from a DAG that they may not read
    page: str | None = None


@dataclass
class ServingRemarks:
    """By job."""

    serving: dict[str, str] = field(default_factory=dict)
    pages: dict[str, str] = field(default_factory=dict)
    promoted: dict[str, str] = field(default_factory=dict)
    turned_down: dict[str, str] = field(default_factory=dict)  # why


def _promotion(event: Any) -> dict[str, Any]:
    extra = event.extra
    source = {"dag_id": event.source_dag_id, "run_id": event.source_run_id, "task_id": event.source_task_id}
    return {
        **{name: extra.get(name) for name in ("model_name", "model_version", "job", "url")},
        "metrics": extra.get("metrics") or {},
        "promoted_at": extra.get("promoted_at") or event.timestamp.timestamp(),
        "source": {**source, "map_index": event.source_map_index} if event.source_dag_id else None,
    }


def _models(session: Session, notes: list[DeploymentNote], may_read: MayRead) -> list[ServedModel]:
    pages = {(note.server_url, note.model_name): note.url for note in reversed(notes) if note.kind == "page"}
    models = []
    for asset, events in listings.load_promotion_events(session).items():
        # An event is stored when its task ends, and tasks need not end in the order that they promoted.
        found = [_promotion(event) for event in events if (event.extra or {}).get("model_name")]
        found.sort(key=lambda promotion: promotion["promoted_at"])
        makers: dict[object, Any] = {}
        for promotion in found:  # a rollback is shown with the task that first served that version
            promotion["source"] = makers.get(promotion["model_version"]) or promotion["source"]
            makers[promotion["model_version"]] = promotion["source"]
        history = [one for one in reversed(found) if may_read(one["source"]["dag_id"] if one["source"] else "")]
        if history:
            current = history[0] if history[0] is found[-1] else None
            page = pages.get((history[0]["url"], history[0]["model_name"]))
            models.append(ServedModel(asset, history, current, web_address(page)))
    return models


def _notes(session: Session, may_read: MayRead) -> list[DeploymentNote]:
    return [note for dag_id, note in listings.load_deployments(session) if may_read(dag_id)]


def load_models(session: Session, may_read: MayRead) -> list[ServedModel]:
    return _models(session, _notes(session, may_read), may_read)


def load_serving_remarks(session: Session, may_read: MayRead = anyone) -> ServingRemarks:
    notes, remarks = _notes(session, may_read), ServingRemarks()
    serving: dict[str, set[str]] = {}
    for model in _models(session, notes, may_read):
        for promotion in reversed(model.history):
            remarks.promoted[promotion["job"]] = _label(promotion)
        if model.current is None:
            continue
        # A job that gave the very same bytes made no new version, and so no event.
        version = (model.asset, model.current["model_version"])
        twins = [note.job for note in notes if (note.asset, note.model_version) == version]
        for job in filter(None, [model.current["job"], *twins]):
            serving.setdefault(job, set()).add(_label(model.current))
            if model.page:
                remarks.pages[job] = model.page
    remarks.serving = {job: ", ".join(sorted(labels)) for job, labels in serving.items()}
    remarks.turned_down = {note.job: note.reason for note in reversed(notes) if note.job and note.outcome != "deployed"}
    return remarks


def _label(promotion: dict[str, Any]) -> str:
    return f"{promotion['model_name']} v{promotion['model_version']}"
