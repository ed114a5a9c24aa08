"""What `--algo auto` tried and why it chose as it did: the content of auto.json."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from offbeat.tracking.summary import number


@dataclass(frozen=True)
class Score:
    """A trial's worth, and how far it lies `behind` the best. Chance could explain a `margin`."""

    name: str
    worth: float | None = None  # None if it failed
    behind: float = 0.0
    margin: float | None = None  # None if the rows are too few to say

    @property
    def keeps_up(self) -> bool:
        return self.worth is not None and (self.margin is None or self.behind <= self.margin)


@dataclass(frozen=True)
class Round:
    updates: int
    scores: tuple[Score, ...]  # the most cautious first


@dataclass(frozen=True)
class Trial:
    name: str
    settings: dict[str, Any]
    why: str


@dataclass(frozen=True)
class Choice:
    minutes: float
    log: tuple[str, ...]  # what the rules went by, in sentences
    trials: tuple[Trial, ...]
    rounds: tuple[Round, ...] = ()
    chosen: str | None = None  # None until the trials are over
    reason: str = ""

    def rows(self) -> Iterator[dict[str, str]]:
        """For each trial, how it stood in the last round that it was in."""
        for trial in self.trials:
            row = {"name": trial.name, "why": trial.why, "updates": "", "worth": "", "outcome": ""}
            for each in self.rounds:
                for score in (own for own in each.scores if own.name == trial.name):
                    worth = "" if score.worth is None else number(score.worth)
                    row |= {
                        "updates": f"{each.updates:,}",
                        "worth": worth,
                        "outcome": _standing(score),
                    }
            if trial.name == self.chosen:
                row["outcome"] = "; ".join(filter(None, ["chosen", row["outcome"]]))
            yield row

    def lines(self) -> Iterator[str]:
        rows = list(self.rows())
        width = max(len(row["name"]) for row in rows)
        for row in rows if self.rounds else ():
            score = f"worth {row['worth']} after {row['updates']} updates: " * bool(row["worth"])
            yield f"{row['name']:<{width}}  {score}{row['outcome']}"
        yield self.reason


def _standing(score: Score) -> str:
    if score.worth is None:
        return "failed, or its values diverged"
    if not score.behind:
        return "the highest"
    chance = "" if score.margin is None else f", where chance explains {number(score.margin)}"
    return f"{'' if score.keeps_up else 'dropped, '}{number(score.behind)} behind{chance}"
