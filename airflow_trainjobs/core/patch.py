"""Merging a user's `patch` into what a backend renders."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from airflow_trainjobs.core.values import check_shape

_NAME_KEYS = ("name", "Name", "ChannelName", "Key")


def apply_patches(rendered: Any, patches: Mapping[str, Any], names: Iterable[str]) -> Any:
    for name in names:
        if name in patches:
            rendered = merge(rendered, patches[name])
    return rendered


def merge(base: Any, patch: Any, *, keep_none: bool = False) -> Any:
    """Dicts merge by key and None deletes; lists of named items merge by name; anything else replaces.

    `keep_none` is for combining two patches, where a None must survive to delete from the rendered job later.
    """
    check_shape("patch", patch)  # a connection's comes here with no other check
    return _merge(base, patch, keep_none=keep_none)


def _merge(base: Any, patch: Any, *, keep_none: bool) -> Any:
    inner = partial(_merge, keep_none=keep_none)
    if isinstance(patch, Mapping):
        merged = dict(base) if isinstance(base, Mapping) else {}
        for key, value in patch.items():
            if value is None and not keep_none:
                merged.pop(key, None)
            else:
                merged[key] = inner(merged.get(key), value)
        return merged
    if isinstance(base, list) and isinstance(patch, list) and patch:
        for key in _NAME_KEYS:
            if all(isinstance(item, Mapping) and key in item for item in [*base, *patch]):
                changes = {item[key]: item for item in patch}
                known = {item[key] for item in base}
                kept = [inner(item, changes.get(item[key], {})) for item in base]
                return kept + [inner({}, item) for item in patch if item[key] not in known]
    return patch
