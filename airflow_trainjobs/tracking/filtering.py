"""The filter of the table of experiments: words to find, and conditions such as `loss<0.1`."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, tzinfo
from typing import Any

from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.values import parse_seconds, parse_size
from airflow_trainjobs.tracking.columns import Row, as_number, find_key, kind_of_run, shown

Test = Callable[[Row], bool]

_ORDERINGS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **_ORDERINGS,
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
}
_CONDITION = re.compile(r"([^<>=!]+)(<=|>=|!=|==|=|<|>)(.*)", re.DOTALL)
# As they are shown, a date and its time are one value, and so are a size and its unit.
_WORDS = re.compile(r'(?:"[^"]*"|(?<=[-/.]\d)\s+(?=\d\d?:\d)|(?<=[-/.]\d\d)\s+(?=\d\d?:\d)|(?<=\d)\s(?=[MG]iB\b)|\S)+')
_LOOSE_SIGN = re.compile(r'("[^"]*")|\s*(<=|>=|!=|==|[=<>])\s*')  # text in quotes is matched to leave it alone
_DATE = re.compile(
    r"(\d{4})(?:[-/.](\d\d?)(?:[-/.](\d\d?)(?:(?:T|\s+)(\d\d?)(?::(\d\d)(?::(\d\d))?)?(Z|[-+]\d\d:?\d\d)?)?)?)?"
)
_WHOLE_DATE = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?(\s.*)?")
_CLOCK = re.compile(r"(\d+):(\d\d):(\d\d)")
_MEASURES = ("metrics.", "duration", "gpu_", "cost", "peak_", "cpu_")


def parse_filter(where: str, keys: Sequence[str], searched: Sequence[str], zone: tzinfo) -> list[Test]:
    """A condition may name any of `keys`. A word is looked for in the columns that are `searched`."""
    tests = []
    for word in _WORDS.findall(_LOOSE_SIGN.sub(r"\1\2", where)):
        is_quoted = word.startswith('"') and not re.fullmatch(r'"[^"]+"[<>=!].*', word)
        if not is_quoted and (condition := _CONDITION.fullmatch(word)):
            key, sign, text = find_key(condition[1].strip('"'), keys), condition[2], condition[3].strip('"')
            tests.append(_on_date(sign, text, zone) if key == "date" else _on_value(key, sign, text, zone))
        elif _WHOLE_DATE.fullmatch(word):
            tests.append(_either(_on_date("=", word, zone), _has_word(word, set(searched) - {"date", "run"}, zone)))
        else:
            tests.append(_has_word(word.strip('"'), set(searched), zone))
    return tests


def _either(first: Test, second: Test) -> Test:
    return lambda row: first(row) or second(row)


def _has_word(word: str, keys: set[str], zone: tzinfo) -> Test:
    sought = word.casefold()

    def holds(row: Row) -> bool:
        texts = [shown(row, key, zone) for key in keys] + ([kind_of_run(row)] if "date" in keys else [])
        return any(sought in text.casefold() for text in texts)

    return holds


def _period(text: str, zone: tzinfo) -> tuple[datetime, datetime]:
    """From its start up to its end, so that a day stands for all its hours."""
    if found := _DATE.fullmatch(text):
        parts = [int(part) for part in found.groups()[:6] if part]
        with contextlib.suppress(ValueError, OverflowError):
            own_zone = datetime.fromisoformat(f"2000-01-01T00:00{found[7]}").tzinfo if found[7] else zone
            fields: Any = [*parts, 1, 1][: max(3, len(parts))]
            start = datetime(*fields).replace(tzinfo=own_zone)
            if len(parts) == 1:
                return start, start.replace(year=start.year + 1)
            if len(parts) == 2:
                return start, (start + timedelta(days=32)).replace(day=1)
            return start, start + timedelta(**{("days", "hours", "minutes", "seconds")[len(parts) - 3]: 1})
    raise BadConfig(f"{text!r} is not a date. Give the year first, as in 2026-12-03 or 2026-12-03 16:00.")


def _on_date(sign: str, text: str, zone: tzinfo) -> Test:
    start, end = _period(text, zone)

    def holds(row: Row) -> bool:
        date = datetime.fromisoformat(row["date"])
        place = -1 if date < start else int(date >= end)
        return _COMPARISONS[sign](place, 0)

    return holds


def _read_amount(key: str, text: str) -> float | None:
    """A number, or a measure as its column shows it."""
    if (number := as_number(text)) is not None:
        return number
    with contextlib.suppress(BadConfig):
        if key in ("duration_seconds", "cpu_seconds"):
            clock = _CLOCK.fullmatch(text)
            return 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3]) if clock else parse_seconds(key, text)
        if key in ("peak_memory_bytes", "peak_gpu_memory_bytes"):
            return parse_size(key, text)
    if key == "gpu_utilization" and (percent := as_number(text.removesuffix("%"))) is not None:
        return percent / 100
    if key == "cost" and re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?", text):
        return as_number(text.replace(",", ""))
    return None


def _on_value(key: str, sign: str, text: str, zone: tzinfo) -> Test:
    number, word = _read_amount(key, text), text.casefold()
    if sign in _ORDERINGS and number is None and key.startswith(_MEASURES):
        raise BadConfig(f"{key.removeprefix('metrics.')} is compared with {text!r}. Give a number, such as 0.5.")
    if key == "reused":
        word = {"yes": "true", "no": "false"}.get(word, word)

    def holds(row: Row) -> bool:
        if (value := row.get(key)) is None:
            is_nan = key in row and key.startswith("metrics.") and word == "nan"
            return is_nan != (sign == "!=")
        if key == "task" and "[" not in text:
            value = row["task_id"]  # so that a mapped task's name stands for all its indexes
        pair: tuple[Any, Any] = (as_number(value), number)
        if key == "commit":
            pair = (value[: len(text)], word)  # so that it can be shortened
        elif number is None:
            pair = (str(value).casefold(), word)
        elif pair[0] is None:
            return sign == "!="
        elif sign not in _ORDERINGS and key.startswith(_MEASURES) and pair[0] != number:
            pair = (_read_amount(key, shown(row, key, zone)), number)  # so that a number can be copied from its cell
        return _COMPARISONS[sign](*pair)

    return holds
