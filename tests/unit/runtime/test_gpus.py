"""What is made of a GPU's readings. They were recorded on a real one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_trainjobs.runtime.bootstrap import gpu_probe
from airflow_trainjobs.runtime.bootstrap.gpus import GpuMeter, GpuReading, verdict
from tests.labs.gpu import STATES, ReplayedGpus

VERDICTS = {"none": "idle", "asleep": "idle", "matmul": "busy", "starved": "starved", "spinning": "stuck"}


def reading(state):
    raw = STATES[state]["nvml"]
    return GpuReading(raw["gpu"] / 100, raw["mem_util"] / 100, raw["used"], raw["mw"] / 1000, raw["limit_mw"] / 1000)


class Replay:
    def __init__(self):
        self.meter, self.now = GpuMeter(long_idle=60), 0

    def run(self, seconds, *states, cores=0, written=0):
        """Returns the idle clock. A state of None is a reading that failed."""
        for _ in range(seconds // 5):
            self.now += 5
            self.meter.add([reading(state) for state in states if state], self.now)
            self.meter.advance(self.now, 5, cores, 5 * written)
        return self.meter.idle


@pytest.fixture
def replay():
    return Replay()


@pytest.mark.parametrize("state", STATES)
def test_each_recorded_state_gets_its_verdict_from_either_tool(state, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", ReplayedGpus(tmp_path / "tools", state).env["PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (row,) = gpu_probe.read_smi()

    assert verdict(GpuReading(*row)) == verdict(reading(state)) == VERDICTS[state]
    assert row[3] == pytest.approx(reading(state).watts, abs=0.01)


def test_full_utilisation_is_a_hang_only_with_no_traffic_and_little_power():
    assert verdict(GpuReading(1, 0, 2**30, 600, 700)) == "busy"
    assert verdict(GpuReading(1, 0.01, 2**30, 120, 700)) == "busy"
    assert verdict(GpuReading(1, 0, 2**30, None, None)) == "busy"
    assert verdict(GpuReading(None, None, 2**30, 80, 700)) is None


@pytest.mark.parametrize(
    ("visible", "names", "chosen"),
    [
        (None, "AA", ["0", "1"]),
        ("1", "AA", ["1"]),
        ("GPU-1, 0", "AA", ["1", "0"]),
        ("", "AA", []),
        ("2", "AA", []),
        ("MIG-1", "AA", []),
        ("0", "AB", []),  # CUDA may number unlike GPUs in another order
        ("GPU-0", "AB", ["0"]),
    ],
)
def test_only_a_replicas_own_gpus_are_read(monkeypatch, visible, names, chosen):
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices = [gpu_probe.Device(str(number), f"GPU-{number}abc", name, None) for number, name in enumerate(names)]

    assert [device.number for device in gpu_probe.choose(devices)] == chosen


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from(["0", "7", "-1", "nan", "inf", "1e99", "[N/A]", "", "é", "\n", "²"]), max_size=20))
def test_whatever_the_tool_prints_is_a_figure_or_unknown(words):
    for device in gpu_probe.parse_smi(", ".join(words)):
        assert all(figure is None or 0 <= figure < 1e15 for figure in GpuReading(*device.source))


@pytest.mark.parametrize(("state", "cores"), [("asleep", 0), ("spinning", 1)])
def test_a_hang_runs_the_clock_whatever_the_utilisation_says(replay, state, cores):
    assert replay.run(60, "matmul") == 0
    assert replay.run(600, state, cores=cores) == 600
    assert replay.meter.report()["all_idle"] == 600


def test_training_on_the_cpu_runs_the_clock(replay):
    assert replay.run(605, "none", cores=4) == 600
    assert replay.meter.report()["is_unused"]


def test_a_starved_gpu_and_one_busy_gpu_among_waiting_ones_are_at_work(replay):
    assert replay.run(600, "starved") == 0
    assert replay.run(600, "spinning", "matmul", "asleep") == 0


def test_a_download_holds_the_clock(replay):
    assert replay.run(3600, "none", written=200_000) == 0
    assert replay.run(30, "none") == 30


def test_a_pause_to_evaluate_on_the_cpu_may_last_four_times_as_long_and_work_starts_the_clock_again(replay):
    replay.run(60, "matmul")
    assert replay.run(200, "asleep", cores=1) == 50
    assert replay.run(5, "matmul") == 0
    assert replay.meter.report()["all_idle"] == 0


def test_a_failed_reading_is_never_idleness(replay):
    replay.run(100, "asleep")
    assert replay.run(600, None) is None
    replay.run(100, "asleep")
    replay.meter.advance(replay.now + 600, 600, 0, 0)  # the tool hangs
    assert replay.meter.idle is None


@pytest.mark.parametrize(
    ("states", "is_unused", "is_starved", "mean"),
    [
        (["none"] * 9, True, None, 0),
        (["none"] * 2, None, None, 0),  # too little to tell
        (["none", *["asleep"] * 8], None, None, 0),  # it took memory, so bursts may have been missed
        (["none", *["starved"] * 8], None, True, 0.06),
        ([*["none"] * 40, *["matmul"] * 5], None, None, 0.11),  # a long start is no starvation
        (["none", *["spinning"] * 8], None, None, 0),
    ],
)
def test_advice_needs_plain_evidence(replay, states, is_unused, is_starved, mean):
    for state in states:
        replay.run(5, state)
    report = replay.meter.report()

    assert (report.get("is_unused"), report["is_starved"]) == (is_unused, is_starved)
    assert report["mean_gpu"] == pytest.approx(mean, abs=0.005)
