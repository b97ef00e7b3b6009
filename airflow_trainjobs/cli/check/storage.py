"""Whether what several of Airflow's machines need is kept where they all reach it.

`spread` is the evidence that there are several, and is empty if there is none.
"""

from __future__ import annotations

import os
import secrets
from pathlib import Path

import psutil
from airflow.sdk import ObjectStoragePath, conf

from airflow_trainjobs import settings
from airflow_trainjobs.cli.check.result import Level, SetupResult
from airflow_trainjobs.compat.lookups import find_connection
from airflow_trainjobs.compat.time_limit import within
from airflow_trainjobs.core.errors import Unavailable
from airflow_trainjobs.core.uris import as_path, is_remote
from airflow_trainjobs.engine.target import Target
from airflow_trainjobs.pruning.places import open_place
from airflow_trainjobs.tracking.masking import mask_text

STORE_SECONDS = 30
_NETWORK_DISKS = ("nfs", "cifs", "smb", "lustre", "ceph", "gluster", "gpfs", "beegfs", "weka", "juicefs", "gcsfuse")
_SET_RECORDS = "Set [trainjobs] records to a URI such as s3://aws_default@BUCKET/trainjobs, or to a shared folder."


def is_shared(place: str) -> bool:
    """Whether it is in an object store or on a network file system. One machine can tell no more."""
    if is_remote(place):
        return True
    path = Path(as_path(place)).resolve()
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "")
    return kind.removeprefix("fuse.").startswith(_NETWORK_DISKS)


def check_records(spread: str, *, has_database: bool) -> SetupResult:
    place = settings.records_location()
    level, verdict = _try_store(place, has_database) if is_remote(place) else _try_folder(Path(as_path(place)), spread)
    return SetupResult("records", level, mask_text(f"{place} {verdict}"))


def _try_folder(folder: Path, spread: str) -> tuple[Level, str]:
    if not folder.is_absolute():
        return Level.WARNING, f"is a relative path, so it depends on where each process starts. {_SET_RECORDS}"
    if spread and not is_shared(str(folder)):
        loss = "Unless every worker mounts it, they miss each other's reusable results, code and notes for pruning."
        return Level.WARNING, f"is on this machine's own disk, and {spread}. {loss} {_SET_RECORDS}"
    # Nothing is created, since a folder of this user's could shut out the workers' user.
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Level.WARNING, f"cannot be written by this user. Fix its permissions, or move it. {_SET_RECORDS}"
    return Level.OK, "can be written."


def _try_store(uri: str, has_database: bool) -> tuple[Level, str]:
    def round_trip() -> None:
        place, name = open_place(uri), f"check-{secrets.token_hex(8)}"
        place.write(name, b"trainjobs check")
        try:
            place.read(name)
        finally:
            place.remove(name)

    try:
        conn_id = ObjectStoragePath(uri).conn_id
        # Airflow would go on without it, with whatever credentials this machine has.
        if conn_id and not has_database and within(STORE_SECONDS, lambda: _is_out_of_reach(conn_id)):
            return Level.SKIPPED, f"was not tried, since its connection {conn_id!r} cannot be looked up from here."
        within(STORE_SECONDS, round_trip)
    except Exception as error:  # each store has errors of its own
        fix = "Correct [trainjobs] records, or let its connection write, read, list and delete there."
        return Level.WARNING, f"cannot be used ({type(error).__name__}: {error}). {fix}"
    return Level.OK, "can be written, read and deleted from."


def _is_out_of_reach(conn_id: str) -> bool:
    try:
        return find_connection(conn_id) is None
    except Unavailable:
        return True


def check_airflows_folders(spread: str) -> list[SetupResult]:
    """Airflow's own, where they hold a job's lines and progress."""
    is_remote_logging = conf.getboolean("logging", "remote_logging", fallback=False)
    if is_remote_logging or is_shared(conf.get("logging", "base_log_folder") or ""):
        results = [SetupResult("logs", Level.OK, "Task logs outlast the machine that wrote them.")]
    else:
        message = (
            f"{spread}, and a task's log lasts only as long as the disk of the machine that wrote it. "
            "Set [logging] remote_logging, remote_base_log_folder and remote_log_conn_id."
        )
        results = [SetupResult("logs", Level.WARNING, message)]
    for subject, option in (("XComs", "xcom_objectstorage_path"), ("task state", "state_store_objectstorage_path")):
        place = conf.get("common.io", option, fallback="") or ""
        if place and not is_shared(place.replace("local://", "file://", 1)):
            message = f"{place} is on this machine's own disk, and {spread}. Set [common.io] {option} to a bucket."
            results.append(SetupResult(subject, Level.WARNING, mask_text(message)))
    return results


def check_local_target(target: Target, spread: str, whose: str) -> list[SetupResult]:
    if not spread or not target.declaration.is_local or is_shared(str(target.workspace)):
        return []
    message = (
        f"{whose} on {target.name} run on one worker and are tracked in {target.workspace}, on its own disk. {spread}, "
        "so the triggerer and other workers cannot see them. Use a cluster as target, or give a trainjobs_local "
        f'connection named {target.name} the extra {{"trainjobs": {{"workspace": "SHARED FOLDER"}}}}.'
    )
    return [SetupResult("shared disk", Level.WARNING, message)]


def check_reuse(target: Target, tasks: str) -> list[SetupResult]:
    """Reuse looks at a job's files from Airflow's side."""
    if not target.workspace:
        return []
    if is_remote(target.workspace):
        is_visible, fix = bool(target.storage_conn_id), "Set the target's workspace_conn_id."
    else:
        is_visible = os.access(as_path(target.workspace), os.R_OK)
        fix = "Mount it at that path on the workers, or set the target's workspace to a bucket, with workspace_conn_id."
    if is_visible:
        return []
    message = f"The workspace {target.workspace} cannot be seen from here, and reuse in {tasks} needs that. {fix}"
    return [SetupResult("reuse", Level.WARNING, mask_text(message))]
