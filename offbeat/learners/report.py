"""What a call for updates reports."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple


class Stretch(NamedTuple):
    """One call's work."""

    asked: int
    updates: int
    rows: int
    passes: int
    waited: float
    started: float


class Report(dict[str, float]):
    """Counts are ints, and the rest are floats.

    `samples` says how many values a metric is the mean of, since a phase may skip updates. For a
    running statistic it is 0: the value is its latest.
    """

    def __init__(self, values: Mapping[str, float], samples: Mapping[str, int]) -> None:
        super().__init__(values)
        self.samples = dict(samples)

    def __reduce__(self) -> tuple[type, tuple[dict[str, float], dict[str, int]]]:
        return Report, (dict(self), self.samples)


def of_group(reports: Sequence[Report]) -> Report:
    """Counts are the group's already. The slowest reader holds everyone up."""
    values = {
        name: value if isinstance(value, int) else fmean(report[name] for report in reports)
        for name, value in reports[0].items()
    }
    values["data_wait_share"] = max(report["data_wait_share"] for report in reports)
    return Report(values, reports[0].samples)
