"""How far a job has come, all of which a checkpoint holds, and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any, Protocol

from offbeat.errors import SettingError, suggestion
from offbeat.learners.state import Report
from offbeat.training.config.job import Job
from offbeat.training.fitted import is_fitted

DEFAULT_UPDATES = 10_000


@dataclass
class Iteration:
    """The iteration under way, put together from short stretches of updates."""

    updates: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    counts: dict[str, int] = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)

    def add(self, report: Report, updates: int, seconds: float) -> None:
        self.updates += updates
        self.seconds += seconds
        self.waited += report["data_wait_share"] * seconds
        for name, value in report.items():
            if isinstance(value, int):
                earlier = 0 if name.endswith("_lifetime") else self.counts.get(name, 0)
                self.counts[name] = earlier + value
            elif samples := report.samples.get(name, updates):
                self.sums[name] = self.sums.get(name, 0.0) + value * samples
                self.weights[name] = self.weights.get(name, 0) + samples
            else:
                self.sums[name], self.weights[name] = value, 1

    def report(self) -> dict[str, float]:
        means = {name: total / self.weights[name] for name, total in self.sums.items()}
        rates = {
            "data_wait_share": self.waited / self.seconds,
            "updates_per_second": self.updates / self.seconds,
        }
        return means | self.counts | rates


@dataclass
class Best:
    """The best value that a metric has had."""

    value: float
    iteration: int
    updates: int


@dataclass
class Progress:
    updates: int = 0
    rows: int = 0
    passes: float = 0.0
    seconds: float = 0.0  # since the job first started, less the time that it lay stopped
    iteration: int = 0  # finished ones
    current: Iteration = field(default_factory=Iteration)
    last_result: dict[str, int | float] = field(default_factory=dict)
    plateau: Best | None = None
    readings_since_gain: int = 0
    best: Best | None = None  # of the metric that picks the best checkpoint


class Recoverable(Protocol):
    """The part of a callback that checkpoints concern."""

    def get_state(self) -> Any: ...
    def set_state(self, state: Any) -> None: ...
    def after_recovery(self, progress: Progress) -> None: ...


class StopRules:
    """The driver alone decides, so all ranks stop at the same update."""

    def __init__(
        self, job: Job, progress: Progress, updates_per_pass: int, phases: Sequence[str] = ()
    ) -> None:
        self.phases = phases
        self._stop = stop = job.stop
        rows_an_update = job.batch_size * max(job.learners, 1)
        limits = {}
        if job.updates or not (stop.rows or stop.passes or stop.seconds):
            limits["updates"] = job.updates or DEFAULT_UPDATES
        if stop.rows:
            limits["rows"] = progress.updates + ceil((stop.rows - progress.rows) / rows_an_update)
        if stop.passes:
            left = round((stop.passes - progress.passes) * updates_per_pass, 3)
            limits["passes"] = progress.updates + ceil(left)
        if is_fitted(job):
            limits = {"fitted": 1}
        self._first_limit = min(limits, key=limits.__getitem__, default="")
        self.last_update = limits.get(self._first_limit)  # None if only the clock limits the job

    def note(self, progress: Progress, result: Mapping[str, float]) -> None:
        """Follow the watched metric through a finished iteration."""
        stop = self._stop
        progress.last_result = {name: _plain(value) for name, value in result.items()}
        value = reading(result, stop.metric, "stop.metric", self.phases) if stop.metric else None
        if not stop.metric or value is None:
            return
        progress.readings_since_gain += 1
        if improves(stop.metric, stop.mode, value, progress.plateau, stop.min_delta):
            progress.plateau = Best(value, progress.iteration, progress.updates)
            progress.readings_since_gain = 0

    def ends_on(self, progress: Progress, result: Mapping[str, float]) -> bool:
        """Whether `result` is going to end the job, which then deserves a final score."""
        if self._stop.metric not in result:
            return False
        trial = replace(progress)
        self.note(trial, result)
        return self.reason(trial) is not None

    def reason(self, progress: Progress) -> str | None:
        """Why the job is over, or None if it is not."""
        stop = self._stop
        if self.last_update is not None and progress.updates >= self.last_update:
            return self._first_limit
        if stop.seconds and progress.seconds >= stop.seconds and progress.updates:
            return "seconds"
        if stop.metric and (value := progress.last_result.get(stop.metric)) is not None:
            if stop.at_least is not None and value >= stop.at_least:
                return "threshold"
            if stop.at_most is not None and value <= stop.at_most:
                return "threshold"
        if stop.patience and progress.readings_since_gain >= stop.patience:
            return "plateau"
        return None


def _plain(value: float) -> float:
    """A callback may add NumPy or torch scalars, which JSON cannot hold."""
    return value if isinstance(value, int) else float(value)


def reading(
    result: Mapping[str, float], metric: str, setting: str, phases: Sequence[str] = ()
) -> float | None:
    """A metric's value. It may be absent if the iteration was not scored, or skipped a phase."""
    evaluated = any(name.startswith("evaluation/") for name in result)
    skipped = any(f"{phase}_loss" not in result for phase in phases)
    may_be_absent = not evaluated if metric.startswith("evaluation/") else skipped
    if metric not in result and not may_be_absent:
        raise SettingError(
            (setting,), f"there is no metric {metric!r}. {suggestion(metric, result)}"
        )
    return float(result[metric]) if metric in result else None


def improves(
    metric: str, mode: str | None, value: float, best: Best | None, margin: float = 0
) -> bool:
    """Without a `mode`, a loss should fall and anything else rise."""
    sign = -1 if mode == "min" or (mode is None and metric.endswith("loss")) else 1
    return best is None or sign * (value - best.value) > margin
