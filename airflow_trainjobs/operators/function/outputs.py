"""A function's outputs as XComs under their own names, with the types that they had in the job."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import logging
from collections.abc import Callable, Mapping
from typing import Any

from airflow_trainjobs.compat.xcoms import MAX_KEYS, arrives_unchanged
from airflow_trainjobs.operators.function.siblings import is_airflows
from airflow_trainjobs.runtime.inside.function_values import Joiner

RETURNED = "returned"  # the key for a value that is no dict, since Airflow's `return_value` holds the result
MAX_EXPONENT = 300
# The task's own keys, Airflow's, and those that the result is to gain.
_TAKEN = (
    *("job", "target", "output_uri", "outputs", "metrics", "duration_seconds", "details", "cause"),
    *("arguments", "usage", "cost", "skipmixin_key", ""),
)
_TAKEN_STARTS = ("outputs.", "metrics.", "trainjob_", "_link_")

log = logging.getLogger(__name__)


class _ForXCom(Joiner):
    """Builds only what XCom carries, and only classes that the function itself can name: a job is not trusted."""

    def join(self, plain: Any, shape: Any) -> Any:
        if not shape or shape["type"] in ("path", "time", "bytes", "name", "pairs"):
            return plain
        value = super().join(plain, shape)
        if isinstance(value, decimal.Decimal) and abs(value.adjusted()) > MAX_EXPONENT:
            raise OverflowError  # Airflow would write out every digit
        if isinstance(value, datetime.datetime) and isinstance(value.tzinfo, datetime.timezone):
            import pendulum

            # Airflow cannot read the standard library's fixed offsets back.
            offset = value.utcoffset() or datetime.timedelta()
            return value.replace(tzinfo=pendulum.FixedTimezone(int(offset.total_seconds())))
        return value

    def find(self, name: str) -> Any:
        return self.names[name]

    def build(self, kind: str, name: str, contents: Any) -> Any:
        if kind == "namedtuple":
            return tuple(contents.values())
        if kind == "enum" or name not in self.names or not _is_kind(self.names[name], kind):
            return contents
        return super().build(kind, name, contents)


def _is_kind(made: type, kind: str) -> bool:
    attributes = {"dataclass": "__dataclass_fields__", "attrs": "__attrs_attrs__", "pydantic": "model_validate"}
    return hasattr(made, attributes.get(kind, "deserialize"))


def publish_outputs(
    outputs: Mapping[str, Any], typed: Mapping[str, Any], classes: dict[str, type], push: Callable[[str, Any], None]
) -> None:
    left_out, pushed = [], 0
    for name, value in outputs.items():
        key = RETURNED if name == "return_value" and RETURNED not in outputs else name
        is_taken = key in (*_TAKEN, "return_value") or key.startswith(_TAKEN_STARTS)
        if is_taken or pushed == MAX_KEYS or not arrives_unchanged(f"/{key}") or key.startswith("/"):
            left_out.append(name)
            continue
        pushed += 1
        if typed.get(name):
            try:
                push(key, _ForXCom(classes).join(*typed[name]))
                continue
            except Exception as error:
                log.warning("%s", f"The XCom {key!r} holds plain JSON, since its type failed: {type(error).__name__}.")
        push(key, value)
    if left_out:
        names = ", ".join(f"{name!r:.80}" for name in left_out[:5])
        log.warning(
            "%s",
            f"The function returned {names}, which got no XCom of that name: the task uses the name itself, it does "
            f"not fit in a URL, or it is past the first {MAX_KEYS}. Read it from the XCom 'outputs', or rename it.",
        )


def known_classes(function: Callable[..., Any], arguments: list[Any]) -> dict[str, type]:
    """Those in the function's module and closure, and its arguments' own, by name."""
    values = [*map(type, arguments), *getattr(function, "__globals__", {}).values()]
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not filled yet
            values.append(cell.cell_contents)
    return {value.__name__: value for value in values if isinstance(value, type) and not is_airflows(value.__module__)}
