"""Which versions a model has, and whether a new one may take over. Pure, so that any storage can keep it.

A version is `pending` from its publication until the server has answered with it; then it is `promoted`, or else
`withdrawn`. Only one is pending at a time, so a gate always compares with a model that really serves. A promoted one
may later be marked `rolled_back`, or `removed` once its files are gone.

`promotions` lists the last few, oldest first, so that a task can announce one whose own task died.
"""

from __future__ import annotations

import json
from datetime import datetime, timezone
from typing import Any

from . import gate
from .errors import RepositoryError as RepositoryError

FORMAT = 1
_KEPT_PROMOTIONS = 5
_FROM_REQUEST = ("data_time", "source", "publisher", "origin", "hold_seconds", "weights", "format", "inputs")


def load(stored: dict[str, Any] | None) -> dict[str, Any]:
    if stored is None:
        return {"format": FORMAT, "current": None, "previous": None, "pending": None, "versions": {}}
    if stored.get("format") != FORMAT:
        raise RepositoryError(
            f"This model repository has format version {stored.get('format')!r}, and this release of "
            f"airflow-trainjobs reads up to {FORMAT}. Upgrade airflow-trainjobs on every Airflow component."
        )
    return stored


def dump(ledger: dict[str, Any]) -> bytes:
    return json.dumps(ledger, indent=1).encode()


def entry(ledger: dict[str, Any], version: int | None) -> dict[str, Any]:
    return ledger["versions"].get(str(version), {})


def has_files(item: dict[str, Any]) -> bool:
    return item.get("state") in ("pending", "promoted") and not item.get("removed")


def publish(ledger: dict[str, Any], request: dict[str, Any], digest: str, now: float) -> dict[str, Any]:
    """Change `ledger` in place, and reply. Store the model's files first if the outcome is "pending".

    The request has `version` (None for the next), `gate`, `metrics`, `data_time` (seconds since the epoch), `source`,
    `publisher` (who asks), `origin` (for its event), and `hold_seconds`, after which others may give up on this
    version. It may have the rest of what `staging.stage` returns. The outcomes:

        pending     `version` is to be loaded, and then finalized; `is_repeat` if an earlier request published it;
                    `replaces` a higher version, which gets the traffic until it is unloaded
        unchanged   `version` has these bytes and is the current one; `publisher` published it
        skipped     the model is not to serve, and `message` says why; with `promotions`
        busy        `version`, another task's, has been pending for `age` seconds and may be `overdue`
    """
    wanted, current, pending = request.get("version"), ledger["current"], ledger["pending"]
    kept = {int(number): item for number, item in ledger["versions"].items() if item["state"] != "withdrawn"}
    if wanted in kept and kept[wanted]["digest"] != digest:
        raise RepositoryError(
            f"Version {wanted} of {request['model_name']} exists with other contents, and a version never changes. "
            "Leave model_version out to get the next one."
        )
    same = [number for number, item in kept.items() if item["digest"] == digest and wanted in (None, number)]
    if pending in same:
        return _pending(ledger, is_repeat=True)
    if pending is not None:
        return _busy(ledger, now)
    if current in same:
        return _unchanged(ledger)
    serving = entry(ledger, current)
    for number, item in kept.items():
        is_same_files = item["digest"] == digest
        # The same weights with a corrected card need a number of their own.
        is_same_model = is_same_files or (wanted is None and item.get("weights", "") == request.get("weights"))
        if item.get("rolled_back") and is_same_model and wanted not in kept:
            message = f"it is the model of version {number}, which was rolled back"
            way_in = number if is_same_files else _next_version(ledger)
            return _skipped(ledger, f"{message}. To serve it all the same, set model_version={way_in}")
    # A later run that happens to give an earlier model's bytes is not a repeat.
    if same and wanted is None and (request.get("data_time") or 0) <= (serving.get("data_time") or 0):
        message = f"it was published before as version {same[-1]}, and version {current} has replaced it"
        return _skipped(ledger, f"{message}. To go back to it, set model_version={same[-1]}")
    objection = _older_data(request, serving, current) or gate.objection(request, serving, current)
    if objection:
        return _skipped(ledger, objection)
    version = wanted or _next_version(ledger)
    item = {
        **{key: request.get(key) for key in _FROM_REQUEST},
        # Going back by a bare URI brings no metrics, and later gates still need some to beat.
        "metrics": request.get("metrics") or (kept[same[-1]].get("metrics") if same else None) or {},
        "digest": digest,
        "published_at": now,
        "state": "pending",
    }
    if version in same:  # going back makes its data no newer
        item.update({key: kept[version][key] for key in ("state", "data_time", "rolled_back") if key in kept[version]})
    ledger["pending"], ledger["versions"][str(version)] = version, item
    return _pending(ledger)


def _next_version(ledger: dict[str, Any]) -> int:
    """A withdrawn number is not given out again, since a server remembers that it failed."""
    return max(map(int, ledger["versions"]), default=0) + 1


def roll_back(ledger: dict[str, Any], request: dict[str, Any], now: float) -> dict[str, Any]:
    """As `publish`, for the stored `version`, or else for the last good one. No gate or date stands in its way.

    `leaving` is the version that served when the asker was first told to wait.
    """
    wanted, current, pending = request.get("version"), ledger["current"], ledger["pending"]
    if pending is not None:
        is_same_wish = entry(ledger, pending)["state"] == "promoted" and wanted in (None, pending)
        return _pending(ledger, is_repeat=True) if is_same_wish else {**_busy(ledger, now), "current": current}
    if current is None:
        raise RepositoryError(f"No version of {request['model_name']} has served, so there is nothing to roll back.")
    # Or else a request whose reply was lost would go back twice.
    if wanted == current or (wanted is None and entry(ledger, current).get("restorer") == request["publisher"]):
        return _unchanged(ledger)
    if wanted is None and request.get("leaving", current) != current:
        raise RepositoryError(
            f"Version {current} of {request['model_name']} took over while the rollback waited for its turn, so "
            "nothing was changed. To go back all the same, name a version."
        )
    version = wanted or _last_good(ledger, request["model_name"])
    item = stored_version(ledger, version, request["model_name"])
    asker = request["publisher"]
    item.update(publisher=asker, restorer=asker, hold_seconds=request["hold_seconds"], published_at=now)
    ledger["pending"] = version
    return _pending(ledger)


def stored_version(ledger: dict[str, Any], version: int, model_name: str) -> dict[str, Any]:
    """The entry of one that has served, and whose files are still there."""
    stored = _stored(ledger)
    if version not in stored:
        why = "was removed by keep_versions" if entry(ledger, version).get("removed") else "has never served"
        others = f" These are kept: {', '.join(map(str, sorted(stored)))}." if stored else ""
        raise RepositoryError(f"Version {version} of {model_name} {why}.{others}")
    return stored[version]


def finalize(ledger: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    """Record whether the pending `version` `answered`. Whoever is first decides, and the reply tells how.

    With `keep_versions`, older versions than that many are marked as removed.
    """
    version, item = request["version"], entry(ledger, request["version"])
    promoted = item.get("state") == "promoted"
    if ledger["pending"] == version:
        ledger["pending"], promoted = None, request["answered"]
        if promoted:
            _promote(ledger, version)
        elif item["state"] == "pending":
            item["state"] = "withdrawn"
    reply = {"version": version, "current": ledger["current"]}
    if not promoted:
        return {"outcome": "withdrawn", **reply}
    if request.get("keep_versions"):
        _remove_old(ledger, request["keep_versions"])
    return {"outcome": "promoted", **reply, "promotions": ledger.get("promotions", [])}


def _promote(ledger: dict[str, Any], version: int) -> None:
    item, before = entry(ledger, version), ledger["current"]
    if item["state"] == "promoted" and before is not None:
        for number, passed in ledger["versions"].items():
            if version < int(number) <= before and passed["state"] == "promoted":
                passed["rolled_back"] = True
    item.pop("rolled_back", None)
    item["state"], ledger["previous"], ledger["current"] = "promoted", before, version
    record = {key: item.get(key) for key in ("published_at", "publisher", "metrics", "origin")}
    ledger["promotions"] = [*ledger.get("promotions", []), {**record, "version": version}][-_KEPT_PROMOTIONS:]


def _stored(ledger: dict[str, Any]) -> dict[int, dict[str, Any]]:
    versions = ledger["versions"].items()
    return {int(number): item for number, item in versions if item["state"] == "promoted" and has_files(item)}


def _last_good(ledger: dict[str, Any], model_name: str) -> int:
    current = ledger["current"]
    bad = [entry(ledger, current), *(item for item in ledger["versions"].values() if item.get("rolled_back"))]
    digests = {item.get("digest") for item in bad} - {None}
    weights = {item.get("weights") for item in bad} - {None}
    good = [number for number, item in _stored(ledger).items() if number < current and item["digest"] not in digests]
    # Failing other weights, what was wrong may be the card or the configuration.
    good = [number for number in good if entry(ledger, number).get("weights") not in weights] or good
    if not good:
        raise RepositoryError(
            f"No version of {model_name} before {current} is left to go back to: none has served, or each was removed "
            "or rolled back. To serve one that was rolled back, name it."
        )
    return ledger["previous"] if ledger["previous"] in good else max(good)


def _remove_old(ledger: dict[str, Any], keep: int) -> None:
    stored = _stored(ledger)
    needed = {ledger["current"], ledger["previous"], ledger["pending"]} & stored.keys()
    others = sorted(stored.keys() - needed, key=lambda number: stored[number]["published_at"], reverse=True)
    for number in others[max(keep - len(needed), 0) :]:
        stored[number]["removed"] = True


def _pending(ledger: dict[str, Any], **more: bool) -> dict[str, Any]:
    version, current = ledger["pending"], ledger["current"]
    reply = {"outcome": "pending", "version": version, **more}
    return {**reply, "replaces": current} if current is not None and current > version else reply


def _busy(ledger: dict[str, Any], now: float) -> dict[str, Any]:
    item = entry(ledger, ledger["pending"])
    age = now - item["published_at"]
    return {"outcome": "busy", "version": ledger["pending"], "age": age, "overdue": age > item["hold_seconds"]}


def _unchanged(ledger: dict[str, Any]) -> dict[str, Any]:
    current = ledger["current"]
    return {"outcome": "unchanged", "version": current, "publisher": entry(ledger, current).get("publisher")}


def _skipped(ledger: dict[str, Any], message: str) -> dict[str, Any]:
    return {"outcome": "skipped", "message": message, "promotions": ledger.get("promotions", [])}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")


def _older_data(request: dict[str, Any], serving: dict[str, Any], current: int | None) -> str | None:
    ours, theirs = request.get("data_time"), serving.get("data_time")
    if ours is None or theirs is None or ours >= theirs:
        return None
    return (
        f"its data is of {_date(ours)}, and version {current}, now serving, has newer data ({_date(theirs)}). "
        "To replace it all the same, give a later data_time"
    )
