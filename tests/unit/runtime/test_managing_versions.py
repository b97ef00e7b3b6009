"""Rollbacks, fair gates and the removal of old versions, on a disk and in an object store."""

import contextlib
import json
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_trainjobs.runtime.serving import ledger, mirror, repository
from airflow_trainjobs.runtime.serving.store import ObjectStorage
from tests.unit.runtime.models import custom_model, with_samples
from tests.unit.runtime.test_repository import Repository

FAIR = {"metric": "f1", "beat_current": "higher", "current_metric": "current_f1"}
RELEASED_LEDGER = Path(__file__).parents[2] / "promises" / "formats" / "model_ledger.v1.json"


class Managed(Repository):
    def ask(self, action, **request):
        return repository.handle(self.root, {"action": action, "model_name": "m", "hold_seconds": 60, **request})

    def roll_back(self, version=None, publisher=None):
        self.count = getattr(self, "count", 0) + 1
        reply = self.ask("roll_back", version=version, publisher=publisher or f"person {self.count}")
        return self.finalize(reply["version"]) if reply["outcome"] == "pending" else reply

    def keep(self, version, count):
        return self.ask("finalize", version=version, answered=True, keep_versions=count)

    @property
    def stored(self):
        return sorted(int(path.name) for path in self.model.iterdir() if path.is_dir())


@pytest.fixture
def repo(tmp_path):
    return Managed(tmp_path)


@pytest.fixture
def store(tmp_path):
    """fsspec's local file system, changed to write an object as a bucket does: whole, and if asked, exclusively."""

    def pipe_file(_, path, value, mode="overwrite"):
        part = tmp_path / uuid.uuid4().hex
        part.write_bytes(value)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        (os.link if mode == "create" else os.replace)(part, path)

    managed = Managed(tmp_path)
    managed.root = f"local://{tmp_path}/bucket/serving/inference"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "file", {"auto_mkdir": True})
        patch.setattr(LocalFileSystem, "pipe_file", pipe_file)
        yield managed


@pytest.mark.parametrize("way", ["roll_back", "model_version"])
def test_going_back_sticks_and_blocks_no_newer_model(repo, way):
    repo.promote(1, data_time=10, metrics={"f1": 0.7})
    repo.promote(2, data_time=20)
    back = repo.roll_back() if way == "roll_back" else repo.promote(1, version=1, data_time=99)

    assert (back["current"], back["promotions"][-1]["metrics"], repo.served) == (1, {"f1": 0.7}, [1])
    assert "version 2, which was rolled back" in repo.promote(2, data_time=30)["message"]
    assert repo.promote(3, data_time=20)["current"] == 3, "that day's better model"
    assert repo.promote(2, version=2, data_time=30)["current"] == 2, "someone names it"


def test_other_samples_do_not_make_a_rolled_back_model_new_but_a_person_may_number_it(repo, tmp_path):
    repo.promote(1)
    repo.promote(with_samples(custom_model(tmp_path / "monday"), [1]))
    repo.roll_back()
    again = with_samples(custom_model(tmp_path / "tuesday"), [2])
    (again / "train.log").write_text("a new log")

    assert repo.promote(tmp_path / "monday", version=20260301)["outcome"] == "skipped"
    assert "set model_version=3" in repo.promote(again)["message"]
    assert repo.promote(again, version=3)["current"] == 3


def test_going_far_back_sticks_for_every_version_that_it_passes(repo):
    for factor in (1, 2, 3):
        repo.promote(factor, data_time=factor)
    repo.roll_back(1)

    assert [repo.promote(factor, data_time=9)["outcome"] for factor in (2, 3)] == ["skipped"] * 2


def test_a_rollback_passes_over_an_earlier_number_of_the_same_model(repo):
    for factor, version in ((1, 1), (2, 2), (2, 3)):
        repo.promote(factor, version=version)

    assert repo.roll_back()["current"] == 1


def test_a_rollback_that_waited_for_a_new_version_does_not_undo_it(repo):
    for factor in (1, 2):
        repo.promote(factor)
    repo.publish(3)
    leaving = repo.ask("roll_back", publisher="person")["current"]
    repo.finalize(3)

    assert (
        "took over while the rollback waited" in repo.ask("roll_back", publisher="person", leaving=leaving)["message"]
    )
    assert max(repo.served) == 3


def test_each_rollback_goes_further_back_and_a_repeated_request_does_not(repo):
    for factor in (1, 2, 3):
        repo.promote(factor)
    assert repo.roll_back(publisher="a task")["current"] == 2
    assert repo.roll_back(publisher="a task")["outcome"] == "unchanged"
    assert repo.roll_back()["current"] == 1
    assert "No version of m before 1" in repo.roll_back()["message"]
    assert "Version 9 of m has never served. These are kept: 1, 2, 3." in repo.roll_back(9)["message"]


def test_a_rollback_that_does_not_load_changes_nothing_and_one_left_halfway_is_finished(repo):
    for factor in (1, 2, 3):
        repo.promote(factor)
    assert repo.ask("roll_back", version=1, publisher="a") == {"outcome": "pending", "version": 1, "replaces": 3}
    repo.finalize(1, answered=False)
    assert (repo.served, repo.promote(3)["outcome"]) == ([2, 3], "unchanged")
    repo.ask("roll_back", publisher="killed")
    assert repo.roll_back()["current"] == 2


def test_a_ledger_of_the_release_can_be_rolled_back():
    book = ledger.load(json.loads(RELEASED_LEDGER.read_text()))
    (first,) = book["versions"]
    request = {"model_name": "m", "hold_seconds": 1, "publisher": "a", "data_time": 2e9}
    ledger.finalize(book, {**ledger.publish(book, request, "other bytes", 0), "answered": True})

    assert ledger.roll_back(book, request, 1)["version"] == int(first)


@pytest.mark.parametrize(
    ("metrics", "compared_with", "words"),
    [
        ({"f1": 0.876, "current_f1": 0.266}, {"version": 1}, None),
        ({"f1": 0.876, "current_f1": 0.9}, None, "not higher than the 0.9 of version 1, now serving, on the same data"),
        ({"f1": 0.876, "current_f1": None}, None, "not a finite number"),
        ({"f1": 0.876}, None, "needs the metric 'current_f1'"),
        ({"f1": 0.876}, {"version": None}, "scored before any version served"),
        ({"f1": 0.876, "current_f1": 0.1}, {"version": 7}, "scored beside version 7, and version 1 now serves"),
    ],
)
def test_a_fair_gate_compares_on_the_same_data_and_with_the_version_that_serves(repo, metrics, compared_with, words):
    assert repo.promote(1, metrics={"f1": 0.964}, gate=FAIR)["current"] == 1

    reply = repo.promote(2, metrics=metrics, gate=FAIR, compared_with=compared_with)

    assert repo.served[-1] == (1 if words else 2)
    assert words is None or words in reply["message"]


def test_every_condition_must_pass_and_each_that_fails_is_named(repo):
    gate = [{"metric": "f1", "min": 0.9}, {"metric": "latency", "max": 5}, {"metric": "size", "max": 9}]
    message = repo.promote(1, metrics={"f1": 0.5, "latency": 6, "size": 1}, gate=gate)["message"]
    assert "f1 of 0.5" in message and "latency of 6" in message and "size" not in message


def test_old_versions_go_but_never_the_one_serving_or_the_one_before(repo):
    for factor in range(1, 6):
        repo.promote(factor)
    repo.keep(5, 4)
    assert repo.stored == [2, 3, 4, 5]
    repo.roll_back(2)
    repo.keep(repo.promote(6)["version"], 1)
    assert (repo.stored, repo.served) == ([2, 6], [2, 6])
    assert "was removed by keep_versions" in repo.roll_back(4)["message"]
    assert "was removed by keep_versions" in repo.ask("locate", version=4)["message"]
    assert repo.promote(4, version=4)["current"] == 4 and repo.stored == [2, 4, 6]


def test_a_model_that_has_never_served_is_an_error_unless_it_is_optional(repo):
    assert "?optional=true" in repo.ask("locate")["message"]
    assert repo.ask("list") == {"outcome": "listed", "models": []} and not repo.root.exists()
    repo.publish(1)
    assert list(Path(repo.ask("locate", optional=True)["uri"]).iterdir()) == []


def test_of_many_publishers_to_a_store_one_goes_ahead_and_a_mirror_follows_it(store, tmp_path):
    all_have_read, save = threading.Barrier(6), ObjectStorage.save

    def save_together(*arguments):
        all_have_read.wait(60)
        save(*arguments)

    with ThreadPoolExecutor(6) as pool, mock.patch.object(ObjectStorage, "save", save_together):
        replies = list(pool.map(store.publish, range(6)))
    assert sorted(reply["outcome"] for reply in replies) == ["busy"] * 5 + ["pending"]
    copy = Managed(tmp_path / "pod")
    follower = mirror.RepositoryMirror(store.root, copy.root)
    follower.refresh()

    store.finalize(1, answered=False)
    store.promote(10, version=1)
    follower.refresh()
    assert (copy.model / "1/model.onnx").read_bytes() == (tmp_path / "model-10/model.onnx").read_bytes()

    for factor in (11, 12):
        store.keep(store.promote(factor)["version"], 2)
    follower.refresh()
    assert copy.served == copy.stored == [2, 3]
    assert {path.parent.name[0] for path in tmp_path.glob("bucket/**/versions/m/*/model.onnx")} - {"1"} == {"2", "3"}
    assert [model["current"] for model in store.ask("list", model_name="")["models"]] == [3]


STEPS = st.one_of(
    st.tuples(st.just("publish"), st.integers(0, 4)),
    st.tuples(st.just("roll_back"), st.none() | st.integers(1, 5)),
    st.tuples(st.just("finalize"), st.booleans()),
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(steps=st.lists(STEPS, max_size=30), keep=st.integers(1, 3))
def test_in_any_history_what_serves_is_stored_and_rolled_back_bytes_return_only_by_name(steps, keep):
    book, banned = ledger.load(None), set()
    for now, (action, value) in enumerate(steps):
        request = {"model_name": "m", "hold_seconds": 1, "publisher": str(now), "data_time": now}
        before = book["current"]
        if action == "publish":
            reply = ledger.publish(book, request, str(value), now)
            assert str(value) not in banned or reply["outcome"] != "pending" or reply.get("is_repeat")
        elif action == "roll_back":
            with contextlib.suppress(ledger.RepositoryError):
                ledger.roll_back(book, {**request, "version": value}, now)
        elif book["pending"]:
            ledger.finalize(book, {"version": book["pending"], "answered": value, "keep_versions": keep})
        if before and book["current"] != before:
            banned.discard(ledger.entry(book, book["current"])["digest"])
            if book["current"] < before:
                banned.add(ledger.entry(book, before)["digest"])
        for role in ("current", "previous", "pending"):
            assert book[role] is None or ledger.has_files(ledger.entry(book, book[role]))
