"""The little that we keep of each job, pod and event. The objects themselves are ten times the size."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from airflow_trainjobs.backends.kubernetes.client import Json
from airflow_trainjobs.backends.kubernetes.kinds import Kind
from airflow_trainjobs.core.errors import Cause, Unreadable
from airflow_trainjobs.core.status import State

_MESSAGE_CHARACTERS = 1000
_GENERATED_POD = re.compile(r'(?<=pods) "[^"]+"')


class ControllerStatus(NamedTuple):
    """What a job's controller says of it."""

    state: State = State.PENDING
    message: str = ""
    cause: Cause | None = None  # only where its reason settles that
    at: float | None = None


class Exit(NamedTuple):
    code: int
    reason: str
    at: float
    message: str  # the program's results, or after a crash its last lines


class Event(NamedTuple):
    about: str  # the object's name
    about_uid: str | None
    text: str
    at: float


@dataclass(slots=True)
class JobRecord:
    kind: Kind
    name: str
    uid: str
    version: int
    token: str | None
    created_at: float
    deleted_at: float | None
    verdict: ControllerStatus
    conditions: tuple[str, ...]
    replicas: tuple[str, ...]  # the lead first
    gang: int  # how many must have started for the job to count as running
    suspension: str  # why it is held, if it is
    completions: int  # how many of a Job's pods must succeed
    cluster: str | None  # a RayJob's own, and never one that it shares
    sidecar_seconds: float
    has_result: bool
    fails_at_first_fault: bool = False  # a TrainJob from arguments, whose runtime would restart a crashed node
    has_result_in_log: bool = False  # a RayJob from arguments, whose driver runs in no container of its own
    has_run: bool = False  # by a Kubeflow controller's word, which outlasts the pods
    needs_workers: bool = False  # its controller calls it a success without them
    has_unstarted_workers: bool = False  # by the controller's count, which stops at the job's end
    unreadable: Unreadable | None = None
    is_gone: bool = False


@dataclass(slots=True)
class PodRecord:
    name: str
    uid: str
    version: int
    label: str  # which label names its job, and that name
    group: str
    owner: tuple[str, str] | None  # kind and UID
    token: str | None
    role: str
    index: int
    created_at: float
    deleted_at: float | None
    container: str  # the main one, or an init container that failed
    memory_limit: str | None
    is_finished: bool
    restarts: int
    is_restartable: bool
    started_at: float | None
    is_running: bool
    exit: Exit | None  # of the container's latest run
    earlier_exit: Exit | None
    waiting: str
    disruption: tuple[str, float] | None
    sidecars: tuple[str, ...]  # still running, after the main container's end
    is_gone: bool = False

    @property
    def is_live(self) -> bool:
        return not (self.is_gone or self.is_finished)


def moment(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def in_words(item: Json) -> str:
    parts = dict.fromkeys(filter(None, (item.get("reason"), item.get("message"))))
    return ": ".join(parts).strip()[:_MESSAGE_CHARACTERS]


def deletion_time(metadata: Json) -> float | None:
    """When deletion was asked for. The timestamp itself is when the grace period ends."""
    ends = moment(metadata.get("deletionTimestamp"))
    return ends and ends - (metadata.get("deletionGracePeriodSeconds") or 0)


def read_event(event: Json) -> Event:
    about = event.get("involvedObject") or {}
    # A Job's controller makes up a new pod name for each refused attempt.
    text = _GENERATED_POD.sub("", in_words(event)) if about.get("kind") == "Job" else in_words(event)
    at = moment(event.get("lastTimestamp") or event.get("eventTime") or event["metadata"].get("creationTimestamp"))
    return Event(about.get("name", ""), about.get("uid"), text, at or 0)
