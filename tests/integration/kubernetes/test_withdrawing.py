"""Real Triton goes on polling after a model's only version is withdrawn."""

import pytest

from airflow_trainjobs.core.errors import TrainJobError
from tests.contract.serving import running_server
from tests.unit.runtime.models import custom_model, with_samples


@pytest.mark.parametrize("lab", ["kubernetes"], indirect=True)
async def test_a_good_model_is_served_after_a_broken_first_one(lab, tmp_path):
    async with running_server(lab, lab.target, tmp_path) as server:
        with pytest.raises(TrainJobError, match="ZeroDivision"):
            await server.serve("m", server.store(lambda at: with_samples(custom_model(at, "[1 / 0]"), [1])))

        await server.serve("m", server.store(custom_model, factor=2))

        assert server.ask("m", [1]) == [2]
