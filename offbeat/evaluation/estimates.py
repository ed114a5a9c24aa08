"""One policy's off-policy estimates, each with its interval or withheld, and their verdict."""

import numpy as np

from offbeat.errors import InputError
from offbeat.evaluation.candidates import Candidate
from offbeat.evaluation.evidence import Evidence
from offbeat.evaluation.findings import Findings
from offbeat.evaluation.fitting import ModelRows
from offbeat.evaluation.importance import Interval
from offbeat.evaluation.judging.results import VERDICTS, Estimates, Verdict
from offbeat.evaluation.judging.study import MOST_UNSUPPORTED as MOST_UNSUPPORTED
from offbeat.evaluation.judging.study import Study
from offbeat.evaluation.judging.wording import reasons

_FEWEST_EPISODES = 2


def score(
    evidence: Evidence, candidate: Candidate, updates: int | None, seed: int
) -> Interval | None:
    """FQE's estimate with only its fitting error, which differs by policy. None if it diverged."""
    count_episodes(evidence)
    rows = ModelRows(evidence, candidate, candidate.history)
    found = Findings(evidence, rows, updates=updates, seed=seed)
    if not (found.values and np.isfinite(value := float(found.fqe[0]))):
        return None
    reach = float(np.hypot(found.errors_left.half_width, 2 * found.variance_between_copies**0.5))
    return Interval(value, value - reach, value + reach)


def estimate(
    evidence: Evidence, candidate: Candidate, updates: int | None = None, seed: int = 0
) -> Estimates:
    """Against the logged policy. `updates` are FQE's. A `Study` answers further questions."""
    count_episodes(evidence)
    return Study(evidence, [candidate], updates, seed).estimate()


def count_episodes(evidence: Evidence) -> tuple[int, int]:
    """The scored episodes, and their rows that lack a usable propensity."""
    if (episodes := evidence.survey.episodes) < _FEWEST_EPISODES:
        counted = "1 episode is" if episodes else "0 episodes are"
        if evidence.scored[0].half is not None:
            units = f"groups by {evidence.group_column}" if evidence.group_column else "episodes"
            counted = f"its {units} are halved, to pick a policy and to judge it, and {counted}"
        raise InputError(
            f"{evidence.data.manifests[0].name}: {counted} too few to judge a policy on. "
            "Give more data, hold more out, or lower --horizon."
        )
    return episodes, evidence.survey.lacking_propensities


def judge(found: Estimates) -> tuple[Verdict, list[str]]:
    return VERDICTS[found.sign], reasons(found)
