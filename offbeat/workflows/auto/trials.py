"""The portfolio as one sweep, in two rounds: a short one for all, and as much again for two."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from offbeat.datasets.offline_data import OfflineData
from offbeat.evaluation.candidates import candidate_for
from offbeat.evaluation.contest import Contest, Worth
from offbeat.tracking.choice import Round, Score
from offbeat.tracking.run_files import RunFiles
from offbeat.training.config.job import Job
from offbeat.training.inputs import judging_device, make_prelearner
from offbeat.training.suiting import with_settings
from offbeat.workflows.auto.budget import Budget
from offbeat.workflows.plan import Member, Plan, Stages, SweepSettings
from offbeat.workflows.scheduling import run_here
from offbeat.workflows.sweep import Sweep

logger = logging.getLogger(__name__)

_UNSEEN_SHARE, _FEWEST_EPISODES = 0.2, 20
_MOST_DISCOUNT = 0.999
_CLEAR = 3  # standard errors, which rest in part on just three fits
_FITS_IF_CLOSE = 3  # times as many


class Trials(Sweep):
    """`rounds` are those that are done, and `keep` is told after each. The job's own holdout is
    neither trained on nor judged on here, so a later verdict on it is not flattered by the choice.
    """

    def __init__(
        self,
        members: Sequence[Member],
        data: OfflineData,
        budget: Budget,
        rounds: list[Round],
        keep: Callable[[], None],
    ) -> None:
        job, self._whole, self._budget = members[0].job, data, budget
        self._rounds, self._keep = rounds, keep
        can_split = data.accounting.episodes == 1 or data.accounting.episodes >= _FEWEST_EPISODES
        can_split &= not any(each.split.after for each in data.members)
        share = job.holdout + (1 - job.holdout) * _UNSEEN_SHARE * can_split
        self._splits = [
            replace(m.split, share=share) if can_split else m.split for m in data.members
        ]
        self._data = data.holding_out(self._splits)
        own = [replace(m, job=m.job.model_copy(update={"holdout": share})) for m in members]
        sweep = SweepSettings(grid=tuple({k: [v] for k, v in m.varied.items()} for m in members))
        given = {"updates": job.updates, "seed": job.seed, "mlflow": {"enabled": False}}
        self._adopt(Plan(Stages(sweep=sweep), own), given | {"resume": True})

    def _open_data(self, job: Job) -> OfflineData:
        return self._data

    def _announce(self, data: OfflineData) -> None:
        pass  # the job has done so

    @property
    def _is_side_by_side(self) -> bool:
        return False  # starting Ray would take longer than it saves

    def _train(self) -> None:
        names = [member.name for member in self.plan.members]
        self._round(0, names)
        if len(names := finalists(self._rounds[0])) > 1:
            self._round(1, names)

    def _round(self, number: int, names: Sequence[str]) -> None:
        if number < len(self._rounds):
            return
        members = [each for each in self.plan.members if each.name in names]
        updates = (members[0].job.updates or 0) << number
        longer = [replace(m, job=m.job.model_copy(update={"updates": updates})) for m in members]
        logger.info("Trying %s for %s updates.", ", ".join(names), f"{updates:,}")
        for member in (each for each in longer if not self._is_done(each)):
            run_here([[member.job]], self._signals, lambda: None, self._open_data)
        worths = self._worths(longer, 0)
        if number and is_close(scored(worths)):
            more = [self._worths(longer, repeat) for repeat in range(1, _FITS_IF_CLOSE)]
            worths = {name: pooled([each[name] for each in (worths, *more)]) for name in worths}
        self._rounds.append(Round(updates, scored(worths)))
        self._keep()

    def _worths(self, members: Sequence[Member], repeat: int) -> dict[str, Worth | None]:
        jobs, budget = [each.job for each in self.plan.members], self._budget
        gamma = min(max(each.algo.gamma for each in jobs), _MOST_DISCOUNT)
        steps = {"prelearner.chunk": 1, "prelearner.n_step": 1, "prelearner.scale_rewards": False}
        plain = with_settings(jobs[0].with_algo({"name": "iql", "gamma": gamma}), steps)
        prelearner = make_prelearner(plain, self._whole, None)
        stride = np.lcm.reduce([each.prelearner.chunk for each in jobs])
        contest = Contest(self._whole, self._splits, prelearner, budget.judged_rows, int(stride))
        worths: dict[str, Worth | None] = {}
        for member in members:
            files, job = RunFiles(Path(self.folder.path, member.name)), member.job
            worths[member.name] = None
            if files.result().get("status") == "finished":
                candidate = candidate_for(str(files.path), self._whole.spec, sample=False)
                worths[member.name] = contest.worth(
                    candidate, budget.judging, job.seed + repeat, job.backend, judging_device(job)
                )
        return worths


def scored(worths: Mapping[str, Worth | None]) -> tuple[Score, ...]:
    """Each is held against the best. One that failed, or whose values diverged, has no worth."""
    known = {name: worth for name, worth in worths.items() if worth}
    best = max(known.values(), key=lambda each: each.value, default=None)
    scores = []
    for name in worths:
        if best and name in known:
            behind, error = best.lead_over(known[name])
            margin = _CLEAR * error if np.isfinite(error) else None
            scores.append(Score(name, known[name].value, behind, margin))
        else:
            scores.append(Score(name))
    return tuple(scores)


def is_close(scores: Sequence[Score]) -> bool:
    """Whether the most cautious is over a standard error behind, and yet not clearly."""
    first = scores[0]
    return first.margin is not None and first.margin / _CLEAR < first.behind <= first.margin


def pooled(worths: Sequence[Worth | None]) -> Worth | None:
    """Each fold's mean over fits from other seeds, which errs less. Diverged fits are left out."""
    known = [each for each in worths if each]
    return replace(known[0], values=np.mean([w.values for w in known], 0)) if known else None


def finalists(first: Round) -> list[str]:
    """The most cautious that is not clearly behind, and the best of the others that are not."""
    if not (level := [each for each in first.scores if each.keeps_up]):
        return []
    cautious, *others = level
    rival = max(others, key=lambda each: each.worth or 0, default=None)
    return [each.name for each in (cautious, rival) if each]
