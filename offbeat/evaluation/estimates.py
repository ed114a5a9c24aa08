"""One policy's off-policy estimates, each with its interval or withheld, and their verdict."""

from offbeat.evaluation.candidates import Candidate
from offbeat.evaluation.evidence import Evidence, count_episodes
from offbeat.evaluation.judging.results import VERDICTS, Estimates, Verdict
from offbeat.evaluation.judging.study import MOST_UNSUPPORTED as MOST_UNSUPPORTED
from offbeat.evaluation.judging.study import Study
from offbeat.evaluation.judging.wording import reasons
from offbeat.evaluation.ranking import score as score  # released here


def estimate(
    evidence: Evidence, candidate: Candidate, updates: int | None = None, seed: int = 0
) -> Estimates:
    """Against the logged policy. `updates` are FQE's. A `Study` answers further questions."""
    count_episodes(evidence)
    return Study(evidence, [candidate], updates, seed).estimate()


def judge(found: Estimates) -> tuple[Verdict, list[str]]:
    return VERDICTS[found.sign], reasons(found)
