"""A polling Triton must have stopped trying a broken version before its files go."""

import pytest

from airflow_trainjobs.runtime.serving import disk, layout
from tests.unit.runtime.models import custom_model
from tests.unit.runtime.test_managing_versions import Managed


@pytest.mark.parametrize(("broken", "named"), [(1, [0]), (2, [1])])
@pytest.mark.parametrize("is_polled", [True, False])
def test_the_configuration_drops_a_version_well_before_its_folder_goes(tmp_path, monkeypatch, broken, named, is_polled):
    repo, pauses = Managed(tmp_path), []

    def sleep(_seconds):
        has_entry = (repo.model / str(broken) / layout.PYTHON_ENTRY).exists()
        pauses.append((repo.served, has_entry))

    monkeypatch.setattr(disk.time, "sleep", sleep)
    for version in range(1, broken + 1):
        repo.publish(custom_model(tmp_path / str(version), factor=version), publisher=str(version))
        repo.ask("finalize", version=version, answered=version != broken, is_polled=is_polled)

    assert pauses == ([(named, True)] if is_polled else [])
    assert not (repo.model / str(broken)).exists()


def test_a_rollback_that_does_not_load_gets_the_same_pause_and_a_promotion_none(tmp_path, monkeypatch):
    repo, pauses = Managed(tmp_path), []
    monkeypatch.setattr(disk.time, "sleep", lambda _: pauses.append(repo.served))
    for version in (1, 2, 3):
        repo.publish(custom_model(tmp_path / str(version), factor=version), is_polled=True)
        repo.ask("finalize", version=version, answered=True, is_polled=True)

    repo.ask("roll_back", version=1, publisher="person", is_polled=True)
    repo.ask("finalize", version=1, answered=False, is_polled=True)

    assert pauses == [[2, 3]]


def test_a_folder_made_for_triton_gets_the_pause_and_onnx_none(tmp_path, monkeypatch):
    repo, pauses = Managed(tmp_path), []
    monkeypatch.setattr(disk.time, "sleep", lambda _: pauses.append(repo.served))
    ready = tmp_path / "ready"
    (ready / "1").mkdir(parents=True)
    (ready / "1" / "model.py").write_text("broken")
    (ready / layout.CONFIG).write_text('backend: "python"')

    for source, expected in ((1, []), (ready, [[0]])):
        repo.ask("finalize", version=repo.publish(source)["version"], answered=False, is_polled=True)

        assert pauses == expected
