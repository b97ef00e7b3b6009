"""What a check of Airflow's own setup gives."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    SKIPPED = "skipped"  # it cannot be told from here


class SetupResult(NamedTuple):
    subject: str
    level: Level
    message: str
