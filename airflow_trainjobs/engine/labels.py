"""Reading what we stored with a job. It may be damaged, or come from a newer release."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from airflow_trainjobs.core.codec import VERSION, decode
from airflow_trainjobs.core.errors import BadConfig, Unreadable, check_version

T = TypeVar("T")


@dataclass(frozen=True)
class StoredResult:
    outputs: dict[str, Any]
    metrics: dict[str, Any]


def read_label(kind: type[T], text: str | bytes, what: str, *, versioned: bool = True) -> T:
    """Fields that `kind` lacks are ignored. `what` names the label in an error."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        raise Unreadable(f"This {what} is damaged: it is not JSON.") from None
    version = data.get("version") if isinstance(data, dict) else None
    if versioned and not isinstance(version, int):
        raise Unreadable(f"This {what} is damaged: it has no format version.")
    try:
        if versioned:
            check_version(what, version, VERSION)
        return decode(kind, data, what)
    except BadConfig as error:
        raise Unreadable(str(error), is_newer=isinstance(version, int) and version > VERSION) from None
