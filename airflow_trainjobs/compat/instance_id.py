"""The id that tells this Airflow's jobs from another's. Variables have no compare-and-set, so making one takes care."""

from __future__ import annotations

import math
import re
import secrets
import time

from airflow.sdk import Variable

from airflow_trainjobs.compat.lookups import find_variable
from airflow_trainjobs.compat.outages import patiently
from airflow_trainjobs.core.errors import Unavailable
from airflow_trainjobs.core.keys import INSTANCE_VARIABLE
from airflow_trainjobs.settings import configured_instance_id

_MADE_ID = re.compile(r"airflow-[0-9a-f]{12}-(\d+)")
_LONGEST_RIVALRY = 30


def _usable_at(instance: str) -> int:
    return int(made[1]) if (made := _MADE_ID.fullmatch(instance)) else 0


def instance_id() -> str:
    """Call it inside a task."""
    return configured_instance_id() or patiently(_stored_instance_id)


def _stored_instance_id() -> str:
    """One is made only when Airflow answers that there is none. A new one would disown every job."""
    asked_at = time.time()
    found = find_variable(INSTANCE_VARIABLE, is_optional=True)
    if not found:  # asked again, since a process's first call is slow however idle Airflow is
        asked_at, found = time.time(), find_variable(INSTANCE_VARIABLE, is_optional=True)
    if not found:
        # Rival first tasks overwrite each other, and for longer when Airflow is slow. A new id therefore says when
        # that will be over, and nobody uses it before then.
        now = time.time()
        found = f"airflow-{secrets.token_hex(6)}-{math.ceil(now + min(2 + 10 * (now - asked_at), _LONGEST_RIVALRY))}"
        Variable.set(INSTANCE_VARIABLE, found, "Marks this Airflow's training jobs.")
    while asked_at < (usable_at := _usable_at(str(found))) < time.time() + 2 * _LONGEST_RIVALRY:
        time.sleep(max(0, usable_at - time.time()))
        asked_at = time.time()
        found = find_variable(INSTANCE_VARIABLE, is_optional=True)
        if not found:
            raise Unavailable(f"Airflow did not store the Variable {INSTANCE_VARIABLE}.")
    return str(found)
