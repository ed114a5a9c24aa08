"""How many updates fit in the time allowed.

They follow from the size of the networks and never from a timing, so a seed fixes the result. The
plan fills about half of the time on a recent processor, and so holds on one that is half as fast.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from offbeat.algos.auto import Auto
from offbeat.core.spaces import CandidateSet
from offbeat.core.spec import DataSpec
from offbeat.training.config.job import Job
from offbeat.workflows.auto.portfolio import Entry

_MINUTES, _SMALL_LOG, _MOST_MINUTES, _GROWTH = 5, 100_000, 30, 0.3
_WORK_A_MINUTE = 34  # seconds of one core
_TRIAL_SHARE, _FINAL_SHARE, _JUDGING_SHARE = 0.2, 0.5, 0.025  # the last for each fit
# The seconds of one core that a pass takes: in itself, and for each row's weights and pixels.
_OF_A_PASS, _OF_A_WEIGHT, _OF_A_PIXEL = 8e-5, 2.5e-11, 8e-9
_FEWEST, _ENOUGH_FOR_ANY_LOG, _MOST_EPOCHS = 20, 2000, 200
_JUDGE, _JUDGE_PASSES, _MOST_JUDGING = (128, 64), 12, 4000
_LEAST_TRIAL = 400
_JUDGED_ROWS, _JUDGED_BYTES = 40_000, 64 << 20


@dataclass(frozen=True)
class Budget:
    minutes: float
    job: Job
    spec: DataSpec

    @classmethod
    def of(cls, job: Job, spec: DataSpec) -> Self:
        assert isinstance(job.algo, Auto)
        larger = max(spec.statistics.transitions / _SMALL_LOG, 1)
        return cls(
            job.algo.minutes or min(round(_MINUTES * larger**_GROWTH), _MOST_MINUTES), job, spec
        )

    def final(self, entry: Entry) -> int:
        planned = self._updates(_FINAL_SHARE, self._seconds_of(entry), 1)
        return self.job.updates or int(min(planned, entry.enough))

    def trial(self, entries: list[Entry]) -> int:
        """For each alike, in the first round."""
        planned = self._updates(_TRIAL_SHARE, sum(map(self._seconds_of, entries)), 0.25)
        return min(planned, max((self.job.updates or 4 * planned) // 4, 1))

    def affords(self, entries: list[Entry]) -> bool:
        """Whether trials could tell anything. Whoever sets `updates` has asked for short ones."""
        return bool(self.job.updates) or min(self.trial(entries), 2 * self.judging) >= _LEAST_TRIAL

    @property
    def judging(self) -> int:
        """For a model of the logging policy, or of a policy's values."""
        planned = self._updates(_JUDGING_SHARE, self._seconds(_JUDGE, _JUDGE_PASSES, 256), 1)
        return min(planned, _MOST_JUDGING, self.job.updates or planned)

    @property
    def judged_rows(self) -> int:
        space = self.spec.observations
        row = self.job.prelearner.history * (8 * space.size + 2 * space.pixels) + 1
        return max(min(_JUDGED_ROWS, _JUDGED_BYTES // (row * self._candidates)), 256)

    @property
    def _candidates(self) -> int:
        return self.spec.actions.size if isinstance(self.spec.actions, CandidateSet) else 1

    def _updates(self, share: float, seconds: float, of_the_epochs: float) -> int:
        """A small log is soon learned by heart, unless the user asks for more."""
        epochs = _MOST_EPOCHS * self.spec.statistics.transitions / self.job.batch_size
        enough = of_the_epochs * max(epochs, _ENOUGH_FOR_ANY_LOG) * max(self.minutes / _MINUTES, 1)
        updates = max(min(share * self.minutes * _WORK_A_MINUTE / seconds, enough), _FEWEST)
        return int(float(f"{updates:.2g}"))

    def _seconds_of(self, entry: Entry) -> float:
        hidden = self.job.algo.hidden or entry.algo["hidden"]
        return self._seconds(hidden, entry.passes, self.job.batch_size * self._candidates)

    def _seconds(self, hidden: tuple[int, ...], passes: int, rows: int) -> float:
        space, history = self.spec.observations, self.job.prelearner.history
        inputs = history * (space.size + sum(map(len, space.vocabularies.values())))
        weights = sum(a * b for a, b in pairwise([inputs, *hidden, self.spec.actions.size]))
        of_a_row = _OF_A_WEIGHT * weights + _OF_A_PIXEL * history * space.pixels
        return passes * (_OF_A_PASS + rows * of_a_row)
