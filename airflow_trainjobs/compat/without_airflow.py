"""Whether Airflow may hold a connection or a Variable, told without the seconds that importing it takes.

There is no public way, so this reads Airflow's settings, and the names in two of its tables. It reads no value, and
writes nothing. Whatever it cannot rule out is left to Airflow.
"""

from __future__ import annotations

import configparser
import contextlib
import os
import sqlite3
from pathlib import Path
from typing import Literal

from airflow_trainjobs.compat.time_limit import within
from airflow_trainjobs.core.errors import Unavailable
from airflow_trainjobs.settings import airflow_home

Kind = Literal["connection", "variable"]
DATABASE_SECONDS = 3
_NAME_COLUMNS = {"connection": "conn_id", "variable": "key"}
_SQLITE = "sqlite:///"


def has_secrets_backend() -> bool:
    """A site's own, which Airflow asks before the environment and the database."""
    return bool(_setting("secrets", "backend"))


def database_may_hold(kind: Kind, name: str) -> bool:
    """Raises `Unavailable` if there is a database, and it gives no answer."""
    if _setting("database", "sql_alchemy_conn_cmd") or _setting("database", "sql_alchemy_conn_secret"):
        return True
    url = _setting("database", "sql_alchemy_conn") or f"{_SQLITE}{airflow_home() / 'airflow.db'}"
    if url.startswith(_SQLITE):
        return _sqlite_holds(Path(url.removeprefix(_SQLITE).partition("?")[0]), kind, name)
    return _server_holds(url, kind, name)


def _setting(section: str, key: str) -> str:
    value = os.environ.get(f"AIRFLOW__{section.upper()}__{key.upper()}")
    if value is None:
        file = configparser.ConfigParser(interpolation=None, strict=False)
        with contextlib.suppress(configparser.Error, UnicodeDecodeError):  # Airflow cannot start with it either
            file.read(Path(os.environ.get("AIRFLOW_CONFIG") or airflow_home() / "airflow.cfg").expanduser(), "utf-8")
        value = file.get(section, key, fallback="").replace("%%", "%")
    return os.path.expandvars(value).strip()


def _sqlite_holds(path: Path, kind: Kind, name: str) -> bool:
    try:
        if not path.exists():
            return False
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as database:
            rows = database.execute(f'SELECT 1 FROM {kind} WHERE "{_NAME_COLUMNS[kind]}" = ?', [name])
            return rows.fetchone() is not None
    except (OSError, sqlite3.Error) as error:
        if "no such table" in str(error):
            return False
        raise Unavailable(f"Airflow's database, {path}, cannot be read ({error}).") from None


def _server_holds(url: str, kind: Kind, name: str) -> bool:
    import sqlalchemy as sql

    def ask() -> bool:
        column: sql.ColumnClause[str] = sql.column(_NAME_COLUMNS[kind])
        query = sql.select(column).select_from(sql.table(kind)).where(column == name)
        try:
            with sql.create_engine(url, poolclass=sql.NullPool).connect() as database:
                return database.execute(query).first() is not None
        except (ImportError, sql.exc.ArgumentError):
            return True  # Airflow corrects some addresses, and chooses some drivers

    try:
        return within(DATABASE_SECONDS, ask)
    except Exception as error:
        # Only the error's type, since its text may quote the password.
        raise Unavailable(f"Airflow's database gave no answer ({type(error).__name__}).") from None
