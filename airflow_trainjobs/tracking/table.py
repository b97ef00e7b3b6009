"""The table of experiments that the DAG tab, its CSV and `trainjobs compare` all show."""

from __future__ import annotations

import csv
import io
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from typing import Any

from airflow_trainjobs.core.errors import BadConfig, suggest
from airflow_trainjobs.tracking.columns import (
    ADDED,
    AFTER,
    BADGES,
    BEFORE,
    LAST,
    NUMBER,
    Column,
    Row,
    as_number,
    find_key,
)
from airflow_trainjobs.tracking.filtering import parse_filter

MAX_COLUMNS = 60  # of arguments, and of metrics
FIRST_SHOWN = 3  # of each, in the tab, until someone chooses
MAX_POINTS, MAX_PLOTS = 2000, 12  # of a metric against the arguments


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    rows: list[Row]
    visible: list[str] = field(default_factory=list)  # the keys of the tab's columns, in its order

    def records(self) -> list[dict[str, Any]]:
        return [{column.key: row.get(column.key) for column in self.columns} for row in self.rows]

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(_inert(column.key) for column in self.columns)
        writer.writerows([_cell(row, column) for column in self.columns] for row in self.rows)
        return text.getvalue()


def _cell(row: Row, column: Column) -> object:
    is_nan = column.kind == "metric" and row.get(column.key, 0) is None
    return "NaN" if is_nan else _inert(row.get(column.key))


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip()[:1] in ("=", "+", "-", "@") and not NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def build_table(
    rows: Sequence[Row],
    *,
    task: str | None = None,
    where: str = "",
    sort: str | None = None,
    zone: tzinfo = UTC,
    chosen: Sequence[str] | None = None,
) -> Table:
    """`sort` is a column, after a minus to descend.

    The tab gives `chosen`, which is empty for its usual columns. A word in `where` is then found only in what it shows.
    """
    if task:
        if rows and task not in (tasks := {row["task_id"] for row in rows}):
            raise BadConfig(f"Task {task!r} has no experiments. {suggest(task, tasks)}")
        rows = [row for row in rows if row["task_id"] == task]
    if not rows:
        return Table([*BEFORE, *AFTER, *LAST], [])
    keys = [key for key in dict.fromkeys(itertools.chain.from_iterable(rows)) if key not in ("spending", "page")]
    # Before filtering, so that the columns stay put while someone types.
    columns = _columns(rows, keys)
    visible = _visible(columns, rows, chosen)
    searched = [column.key for column in columns] if chosen is None else [*visible, *BADGES]
    for test in parse_filter(where, keys, searched, zone):
        rows = list(filter(test, rows))
    rows = sorted(rows, key=operator.itemgetter("run", "task_id", "map_index"))
    rows.sort(key=operator.itemgetter("date"), reverse=True)
    if sort := (sort or "").strip():
        rows = _sorted(rows, find_key(sort.removeprefix("-"), keys), descending=sort.startswith("-"))
    return Table(columns, rows, visible)


def _columns(rows: Sequence[Row], keys: list[str]) -> list[Column]:
    differing = _differing(rows, [key for key in keys if key.startswith("args.")])
    arguments = [Column(key, key.removeprefix("args."), "argument") for key in keys if key in differing][:MAX_COLUMNS]
    metrics = [Column(key, key.removeprefix("metrics."), "metric") for key in keys if key.startswith("metrics.")]
    inputs = [column for column in arguments if column.title.startswith("inputs.")]
    arguments = [column for column in arguments if column not in inputs]
    commit = [Column("commit", "Commit")] if "commit" in keys else []
    # After the columns that there have always been, since a script may read a CSV by position.
    added = [column for column in ADDED if column.key in keys]
    return [*BEFORE, *arguments, *metrics[:MAX_COLUMNS], *AFTER, *commit, *inputs, *LAST, *added]


def _visible(columns: list[Column], rows: Sequence[Row], chosen: Sequence[str] | None) -> list[str]:
    """The metrics come first, led by the one that picked a winner, and then by losses."""
    deciding = {f"metrics.{row['winner']}" for row in rows if "winner" in row}
    metrics = [column.key for column in columns if column.kind == "metric"]
    metrics.sort(key=lambda key: (key not in deciding, "loss" not in key.lower()))
    arguments = [column.key for column in columns if column.kind == "argument"]
    rest = [column.key for column in columns if column.kind == "fact" and column.key not in BADGES]
    order = list(dict.fromkeys(["date", "task", "state", *metrics, *arguments, *rest]))
    if not chosen:
        telling = [key for key in arguments if not key.startswith("args.inputs.")]
        chosen = ["date", *metrics[:FIRST_SHOWN], *telling[:FIRST_SHOWN], "duration_seconds", "cost"]
        chosen += ["gpu_hours"] if any(row.get("gpu_hours") for row in rows) else []
    return [key for key in order if key in (*chosen, "task", "state")]


def _differing(rows: Iterable[Row], keys: list[str]) -> set[str]:
    """Within a task, since one task's arguments differ from another's in everything."""
    first: dict[str, Row] = {}
    same = set(keys)
    for row in rows:
        if row.get("job", "") is None:  # it was refused a job, and so has no arguments
            continue
        other = first.setdefault(row["task_id"], row)
        same -= {key for key in same if row.get(key) != other.get(key)}
    return set(keys) - same


def _sorted(rows: list[Row], key: str, *, descending: bool) -> list[Row]:
    """Numbers by size, even as text. Rows with no value come last either way."""

    def order(row: Row) -> tuple[Any, ...]:
        if key == "task":
            return row["task_id"], row["map_index"]
        number = as_number(row[key])
        return (1, str(row[key])) if number is None else (0, number)

    filled = sorted((row for row in rows if row.get(key) is not None), key=order, reverse=descending)
    return filled + [row for row in rows if row.get(key) is None]


def _default_metric(table: Table, names: list[str]) -> str:
    """The one that picked a winner, or else the tab's first."""
    for row in table.rows:
        if row.get("winner") in names:
            return row["winner"]
    for key in table.visible:
        if key.startswith("metrics."):
            return key.removeprefix("metrics.")
    return names[0] if names else ""


def scatter(table: Table, metric: str) -> dict[str, Any]:
    """One metric against dates, and against each argument that differs."""
    names = [column.title for column in table.columns if column.kind == "metric"]
    if metric not in names:
        metric = _default_metric(table, names)
    rows = [row for row in table.rows if as_number(row.get(f"metrics.{metric}")) is not None][:MAX_POINTS]
    arguments = {}
    for column in table.columns:
        values = [row.get(column.key) for row in rows]
        if column.kind == "argument" and not column.title.startswith("inputs.") and len(set(values)) > 1:
            numbers = [None if value is None else as_number(value) for value in values]
            arguments[column.title] = numbers if numbers.count(None) == values.count(None) else values
    points = [
        {
            "label": row["task"],
            "value": row[f"metrics.{metric}"],
            "outcome": "winner" if row.get("winner") else row["cause"],
            "date": row["date"],
            "task_id": row["task_id"],
            "promoted": row.get("promoted") or row.get("serving"),
        }
        for row in rows
    ]
    return {
        "metric": metric,
        "metrics": names,
        "points": points,
        "arguments": dict(list(arguments.items())[:MAX_PLOTS]),
    }
