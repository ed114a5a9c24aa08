"""What can be asked of a verdict, and its answers as `--json` prints them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator

from offbeat.core.settings import Settings
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.roles import matching
from offbeat.errors import InputError, printable, suggestion
from offbeat.evaluation.candidates import Candidate
from offbeat.evaluation.checks.base import NAMES, Check
from offbeat.evaluation.checks.ends import FEWEST_UNITS
from offbeat.evaluation.estimates import count_episodes, judge
from offbeat.evaluation.evidence import Evidence
from offbeat.evaluation.judging import wording
from offbeat.evaluation.judging.comparison import Question
from offbeat.evaluation.judging.guards import Guard
from offbeat.evaluation.judging.hidden_odds import STRONGEST
from offbeat.evaluation.judging.results import DIRECTIONS, Estimates, as_dict
from offbeat.evaluation.judging.study import Study, without_models
from offbeat.policy.written.names import policy_name

Several = Annotated[
    tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v or ())
]
_NEVER_ASSUMED = ("size", "support", "agreement")  # the user cannot know better than the log


class SelectSettings(Settings):
    gamma: Annotated[float, Field(ge=0, le=1)] = 1.0
    horizon: PositiveInt | None = None
    sample: bool = False
    explore: Annotated[float, Field(ge=0, le=1)] = 0.0
    checkpoints: bool = False  # rank each run's checkpoints too
    fqe_updates: PositiveInt | None = None
    seed: NonNegativeInt = 0
    against: Annotated[str | None, BeforeValidator(lambda v: v and policy_name(v))] = None
    by: Several = ()
    outcome: Several = ()
    guard: Several = ()
    hidden_odds: Annotated[float, Field(ge=1, le=STRONGEST)] = 1.0
    assume: Several = ()

    @field_validator("guard")
    @classmethod
    def _rules(cls, rules: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(Guard.parse(rule).rule for rule in rules)

    @field_validator("assume")
    @classmethod
    def _known_checks(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        known = [name for name in NAMES if name not in _NEVER_ASSUMED]
        names = tuple(name.strip().lower().replace("-", "_") for name in names)
        if odd := [name for name in names if name not in known]:
            problem = f"{printable(odd[0])} is no check that can be set aside."
            raise ValueError(f"{problem} {suggestion(odd[0], known)}")
        return names

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that the questions name, which the log has to keep."""
        return *self.by, *self.outcome, *(Guard.parse(rule).column for rule in self.guard)


class Questions:
    """The settings, with their columns as the log spells them."""

    def __init__(self, settings: SelectSettings, data: OfflineData) -> None:
        self._settings, self._data = settings, data
        self._by = self._found(settings.by, "--by")
        self._guards = [
            replace(guard, column=name)
            for guard in map(Guard.parse, settings.guard)
            for name in self._amounts([guard.column], "--guard")
        ]
        named = self._amounts(settings.outcome, "--outcome")
        self._outcomes = list(dict.fromkeys([*named, *(guard.column for guard in self._guards)]))

    @property
    def no_units(self) -> Collection[str]:
        """The columns that are not to be taken for the independent unit."""
        is_assumed = "independence" in self._settings.assume
        return self._data.manifests[0].kept if is_assumed else self._outcomes

    def answers(
        self, evidence: Evidence, policies: Sequence[Candidate], asked: Question, known: list[Check]
    ) -> dict[str, Any]:
        """`policies` are the one that is judged, and its rival if it has one."""
        settings = self._settings
        results = [name.removeprefix("-") for name in self._outcomes]
        asked = replace(asked, hidden_odds=settings.hidden_odds, assume=settings.assume)
        asked = replace(asked, results={*self._outcomes, *results})
        count_episodes(evidence)
        if evidence.survey.units < FEWEST_UNITS:
            found = without_models(evidence, len(policies) > 1)
            others = {
                n: without_models(evidence.measuring(n), found.has_rival) for n in self._outcomes
            }
        else:
            for name in self._outcomes:
                _ = evidence.measuring(name).rewards  # a gap in it is refused before any fitting
            study = Study(evidence, policies, settings.fqe_updates, settings.seed)
            found = study.estimate(replace(asked, by=self._by), known=known)
            leaks = [check for check in found.failed if check.name == "leak"]
            others = {name: study.estimate(asked, name, leaks) for name in self._outcomes}
        verdict, reasons = judge(found)
        guards = [guard.judged(others[guard.column]) for guard in self._guards]
        rival = {"policy": settings.against, "value": as_dict(found.rival)}
        return {
            "verdict": verdict,
            "accepted": verdict == "better" and all(each["status"] == "holds" for each in guards),
            "reasons": reasons,
            "notes": list(wording.notes(found)),
            "would_settle": list(dict.fromkeys(wording.would_settle(found))),
            "episodes_needed": wording.episodes_needed(found),
            "assumptions": list(wording.assumptions(found)),
            "measured": self._data.manifests[0].columns["reward"][0],
            "against": rival if settings.against else None,
            "sample": settings.sample,
            **({"explore": settings.explore} if settings.explore else {}),
            "guards": guards,
            "outcomes": [_outcome(*each) for each in others.items()],
            **found.to_dict(),
        }

    def _found(self, names: Sequence[str], flag: str) -> tuple[str, ...]:
        for manifest in reversed(self._data.manifests):
            found = matching(names, list(manifest.kept), flag, manifest.name)
        return found

    def _amounts(self, names: Sequence[str], flag: str) -> tuple[str, ...]:
        found, kinds = self._found(names, flag), self._data.manifests[0].kept
        if odd := [printable(name) for name in found if kinds[name] != "number"]:
            raise InputError(
                f"{flag} {odd[0]}: the column holds no numbers. Make one that does, as with "
                f"--derive \"flagged={odd[0]} = 'VALUE'\"."
            )
        return found


def _outcome(column: str, found: Estimates) -> dict[str, Any]:
    """Whether more of it is good is for the user to say, so it has a direction and no verdict."""
    return {
        "column": column,
        "baseline": as_dict(found.baseline),
        "value": as_dict(found.value),
        "change": as_dict(found.gain),
        "direction": DIRECTIONS[found.sign],
        "reasons": [check.message for check in found.failed],
    }
