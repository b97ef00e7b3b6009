"""What has been seen of a running job: its status, how far its log was read, and what it reported."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from airflow_trainjobs.core import usage
from airflow_trainjobs.core.codec import VERSION, Stored
from airflow_trainjobs.core.diagnosis import ReplicaEvidence
from airflow_trainjobs.core.reports import LATEST_TIME, AutomaticReport, Report, read_number, spell_large
from airflow_trainjobs.core.reports import finite as finite
from airflow_trainjobs.core.reports import parse_report as parse_report
from airflow_trainjobs.core.status import JobStatus
from airflow_trainjobs.core.transcript import Transcript

# Together these keep a job's history under about 130 kB, however much it reports.
MAX_CURVES = 20
MAX_POINTS = 200
MAX_METRICS = 100
MAX_METRIC_NAME = 100
MAX_CLOCK_POINTS = 100
_REPORTED = ("step", "total", "pace", "metrics", "curves", "matched", "clock")
PROGRESS_NAMES = ("step", "total")  # in `metrics`, these give progress and are no metrics
# A job is clearly too late, or too dear, if it would be so even with the rest done in this share of the estimate.
BEST_CASE = 0.8
_CLOCK_SLACK = 300  # seconds by which a job's clock may lag ours

Number = int | float | bool  # each is read back as the job wrote it
Values = dict[str, Number | None]


def _read_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _read_numbers(item) for key, item in value.items()}
    return [_read_numbers(item) for item in value] if isinstance(value, list) else read_number(value)


@dataclass
class Curve:
    """One metric's history, thinned evenly as it grows. The last point is always the newest."""

    points: list[list[Number]] = field(default_factory=list)
    stride: int = 1
    count: int = 0
    extremes: list[Number] = field(default_factory=list)  # the lowest and highest value, once points are left out

    def range(self) -> list[Number]:
        values = [value for _, value in self.points]
        return self.extremes or [min(values), max(values)]

    def add(self, step: float | None, value: float) -> None:
        position = step
        if position is None:  # it goes last, even where the points before it had steps
            position = max(self.count, self.points[-1][0] + 1) if self.points else self.count
        if self.stride > 1 or len(self.points) == MAX_POINTS:
            low, high = self.range()
            self.extremes = [min(low, value), max(high, value)]
        if self.count % self.stride != 1 % self.stride:
            del self.points[-1:]  # it was only kept for being the newest
        while self.points and self.points[-1][0] >= position:
            self.points.pop()  # the job went back to a checkpoint
        self.points.append([position, float(f"{value:.6g}")])
        self.count += 1
        if len(self.points) > MAX_POINTS:
            self.points, self.stride = self.points[:-1:2] + self.points[-1:], self.stride * 2


@dataclass
class Progress(Stored):
    title = "job's progress"
    added_fields = (
        *("matched", "unsure", "unsure_from", "automatic", "transcript", "suspended_at"),
        *("suspended_seconds", "samples", "usage_curves", "stacks", "findings", "warned", "pruned"),
        *("interrupted_at", "clock", "last_lines"),
    )

    job: str
    status: JobStatus | None = None
    started_at: float | None = None
    cursor: dict[str, Any] = field(default_factory=dict)
    shown_bytes: int = 0
    output_at: float | None = None  # when the last output was noticed
    read_at: float | None = None  # when the log was last read without error
    tails: dict[str, list[str]] = field(default_factory=dict)  # a failed replica's last lines
    step: Number | None = None
    total: Number | None = None
    pace: list[Number] = field(default_factory=list)  # first time, first step, last time, number of steps seen
    metrics: dict[str, Number | None] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    matched: dict[str, Number | None] = field(default_factory=dict)  # the last that each pattern of `metrics` found
    unsure: list[str] = field(default_factory=list)  # the patterns that have missed lines since
    unsure_from: dict[str, Any] = field(default_factory=dict)  # the cursor before the first of those lines
    automatic: dict[str, bool] = field(default_factory=dict)  # autolog's metric -> whether it began that curve
    transcript: Transcript | None = None  # what triggers have logged since a worker last ran
    suspended_at: float | None = None  # when it was seen to be taken back into its queue, until it runs again
    interrupted_at: float | None = None  # the same, for one that its platform restarts by itself, as on a spot machine
    suspended_seconds: float = 0  # spent in either way before
    samples: dict[str, usage.Sample] = field(default_factory=dict)  # each replica's latest
    usage_curves: dict[str, list[usage.Point]] = field(default_factory=dict)
    stacks: list[str] = field(default_factory=list)  # where its ranks were as it reached a limit
    findings: dict[str, ReplicaEvidence] = field(default_factory=dict)  # from more of the lines than `tails` keeps
    warned: list[str] = field(default_factory=list)
    pruned: str | None = None  # why its search no longer wants it
    clock: list[list[Number]] = field(default_factory=list)  # some steps, each with when it was reached
    last_lines: list[str] = field(default_factory=list)  # of those that the task's log shows
    version: int = VERSION

    def to_json(self) -> dict[str, Any]:
        data = {name: spell_large(value) if name in _REPORTED else value for name, value in super().to_json().items()}
        for curve in data["curves"].values():
            if not curve["extremes"]:
                del curve["extremes"]
        if status := data["status"]:
            status["lingering"] = status.pop("has_live_resources")  # its name in this format
            status.pop("is_suspended", None)  # each look finds it anew
        return data

    @classmethod
    def from_json(cls, data: object) -> Self:
        if isinstance(data, dict):
            data = {name: _read_numbers(value) if name in _REPORTED else value for name, value in data.items()}
            if isinstance(status := data.get("status"), dict):
                data["status"] = {**status, "has_live_resources": status.get("lingering", False)}
        return super().from_json(data)

    @property
    def paused_at(self) -> float | None:
        """Since when it holds no machine, and so costs nothing."""
        return self.interrupted_at or self.suspended_at

    def has_seen_end_of(self, job: str) -> bool:
        return self.job == job and self.status is not None and self.status.has_stopped

    def following(self, job: str) -> Progress:
        """The curves carry on through a restart; the rest belongs to one job."""
        return self if job == self.job else Progress(job, curves=self.curves, clock=self.clock)

    def note(self, report: Report, now: float) -> None:
        at = report.time or now
        if at < (self.started_at or 0) - _CLOCK_SLACK:
            at = now  # it is no time of day, and would read as a long silence
        is_automatic = isinstance(report, AutomaticReport)
        if self.automatic and report.is_measurement and not is_automatic:
            self._drop_automatic()
        # What the task's author asked for by a pattern outranks a report of the same name.
        self.total = self.matched.get("total") or report.total or self.total
        if "step" not in self.matched:
            self._note_step(report.step, at)
        metrics = {name: value for name, value in report.metrics.items() if name not in self.matched}
        is_new = {name: name not in self.curves for name in metrics if is_automatic}
        self._note_metrics(metrics, report.step)
        self.automatic = {name: is_new[name] for name in is_new if name in self.metrics} | self.automatic

    def note_sample(self, replica: str, line: str) -> None:
        """A line may be read twice."""
        parsed, earlier = usage.parse_sample(line), self.samples.get(replica)
        if parsed and (earlier is None or parsed[0].time > earlier.time):
            self.samples[replica] = usage.following(earlier, parsed[0])
            usage.add_point(self.usage_curves, replica, parsed[1])

    def idle_seconds(self) -> float | None:
        return usage.idle_seconds(self.samples, self.status.replicas) if self.status and self.samples else None

    def _drop_automatic(self) -> None:
        for name, began_curve in self.automatic.items():
            if name not in self.matched:
                self.metrics.pop(name, None)
                if began_curve:
                    self.curves.pop(name, None)
        self.automatic, self.total = {}, None
        if "step" not in self.matched:
            self.step, self.pace, self.clock = None, [], []

    def note_matches(self, values: Values, step: float | None = None) -> None:
        """What patterns found in one line. A metric belongs to the last step seen, unless `step` says otherwise."""
        values = {name: value for name, value in values.items() if value is not None or name not in PROGRESS_NAMES}
        self.matched |= values
        self.unsure = [name for name in self.unsure if name not in values]
        if not self.unsure:
            self.unsure_from = {}
        self.total = values.get("total") or self.total
        metrics = {name: value for name, value in values.items() if name not in PROGRESS_NAMES}
        self._note_metrics(metrics, self.matched.get("step", self.step) if step is None else step)

    def note_matched_step(self, now: float) -> None:
        """Once the log is read to its end. Lines carry no time, and a backlog would read as a very fast job."""
        self._note_step(self.matched.get("step"), now)

    def note_unsearched(self, names: Iterable[str]) -> None:
        """These patterns missed lines that come after `cursor`."""
        for name in names:
            is_settled = name in PROGRESS_NAMES and name in self.matched  # the result does not depend on it
            if name not in self.unsure and not is_settled:
                self.unsure_from = self.unsure_from if self.unsure else self.cursor
                self.unsure.append(name)

    def _note_step(self, step: float | None, at: float) -> None:
        if step is None or step == self.step:
            return
        if self.pace and self.step is not None and step > self.step:
            self.pace[2:] = [at, self.pace[3] + 1]
        else:
            self.pace = [at, step, at, 1]
        self.step = step
        self._note_time(step, at)

    def _note_time(self, step: float, at: float) -> None:
        clock = self.clock
        while clock and clock[-1][0] >= step:
            clock.pop()  # the job went back to a checkpoint
        # The newest point moves on until it is as far from the one before as the others are from theirs.
        if len(clock) > MAX_CLOCK_POINTS // 2:
            usual_gap = (clock[-2][0] - clock[0][0]) / len(clock)
            if clock[-1][0] - clock[-2][0] < usual_gap:
                clock.pop()
        clock.append([step, round(at, 2)])
        if len(clock) > MAX_CLOCK_POINTS:
            self.clock = clock[:-1:2] + clock[-1:]

    def _note_metrics(self, metrics: Values, step: float | None) -> None:
        for name, value in metrics.items():
            if name not in self.metrics and (len(self.metrics) >= MAX_METRICS or len(name) > MAX_METRIC_NAME):
                continue
            self.metrics[name] = value
            if value is not None and (name in self.curves or len(self.curves) < MAX_CURVES):
                self.curves.setdefault(name, Curve()).add(step, value)

    def silence(self) -> float:
        """How long the next step is overdue. It counts to the last good read, so an unread log is not silent."""
        if not self.pace or self.step is None or not self.total or self.pace[3] < 3 or self.step >= self.total:
            return 0
        first_time, _, last_time, count = self.pace
        usual_gap = max(0, last_time - first_time) / (count - 1)
        return max(0, (self.read_at or 0) - last_time - usual_gap)

    def estimate(self) -> float | None:
        """When the job will finish at its pace so far, silence included. The first report marks the start."""
        if not self.pace or self.step is None or not self.total or self.pace[3] < 3 or self.step <= self.pace[1]:
            return None
        first_time, first_step, last_time, _ = self.pace
        known_until = last_time + self.silence()
        remaining = max(0, self.total - self.step) * max(0, known_until - first_time) / (self.step - first_step)
        estimate = known_until + min(remaining, 1e9)
        if self.silence():
            estimate = max(estimate, self.read_at or 0)
        return min(max(0, estimate), LATEST_TIME)  # the first release kept any time that a job gave
