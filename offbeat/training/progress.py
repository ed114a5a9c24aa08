"""How far a job has come. A checkpoint holds all of it."""

from dataclasses import dataclass, field

from offbeat.learners.report import Report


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
