"""A polling Triton must have stopped trying a broken version before its files go."""

import pytest

from airflow_trainjobs.runtime.serving import disk, layout, repository
from tests.unit.runtime.models import custom_model


@pytest.mark.parametrize(("broken", "named"), [(1, [0]), (2, [1])])
@pytest.mark.parametrize("is_polled", [True, False])
def test_the_configuration_drops_a_version_well_before_its_folder_goes(tmp_path, monkeypatch, broken, named, is_polled):
    root, pauses = tmp_path / "server", []
    model = root / "models" / "m"

    def sleep(_seconds):
        has_entry = (model / str(broken) / layout.PYTHON_ENTRY).exists()
        pauses.append((layout.served_versions((model / layout.CONFIG).read_text()), has_entry))

    monkeypatch.setattr(disk.time, "sleep", sleep)
    for version in range(1, broken + 1):
        source = custom_model(tmp_path / str(version), factor=version)
        repository.handle(root, {"action": "publish", "model_name": "m", "publisher": str(version)}, source)
        verdict = {"version": version, "answered": version != broken, "is_polled": is_polled}
        repository.handle(root, {"action": "finalize", "model_name": "m", **verdict})

    assert pauses == ([(named, True)] if is_polled else [])
    assert not (model / str(broken)).exists()
