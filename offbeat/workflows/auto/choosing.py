"""From a job whose algorithm is `auto` to the ordinary job that is then run in its place."""

import logging
import math
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from offbeat.algos.auto import Auto
from offbeat.algos.registry import to_settings
from offbeat.core.traits import Traits
from offbeat.datasets.inspection import labelled
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import SettingError, TrainingError, listing
from offbeat.tracking.choice import Choice, Round, Trial
from offbeat.tracking.run_files import RunFiles
from offbeat.training.config.job import CheckpointSettings, Job, PreLearnerSettings, StopSettings
from offbeat.training.inputs import make_prelearner
from offbeat.training.saving.origin import Origin
from offbeat.training.saving.run_folder import RunFolder
from offbeat.training.suiting import suited_job, with_settings
from offbeat.training.surveying import traits_of
from offbeat.workflows.auto.budget import Budget
from offbeat.workflows.auto.habits import Habits
from offbeat.workflows.auto.portfolio import Entry, in_words, portfolio
from offbeat.workflows.auto.trials import Trials
from offbeat.workflows.plan import Member

logger = logging.getLogger(__name__)

_IMAGES_A_BATCH = 64  # each row costs so much that more updates of fewer learn sooner
_SPARE_SECONDS = 30  # for starting, scoring and reporting


def choose(job: Job, data: OfflineData, folder: RunFolder) -> Job:
    started = time.monotonic()
    if job.init_from:
        return _as_its_origin(job)
    # A stored job spells out every setting, and has to resume as the one that was typed.
    own = {k: v for k, v in job.prelearner if v != PreLearnerSettings.model_fields[k].default}
    job = job.model_copy(update={"prelearner": PreLearnerSettings().model_copy(update=own)})
    spec, traits, habits = data.spec, traits_of(data), None
    if spec.observations.images and job.batch_size == Job.model_fields["batch_size"].default:
        job = job.model_copy(update={"batch_size": _IMAGES_A_BATCH})
    budget = Budget.of(job, spec)
    if spec.actions.kind == "continuous":
        habits = Habits.of(data, job.prelearner.history, budget.judging, job.backend)
    entries = portfolio(job, spec, traits, habits)
    if len(entries) > 1 and not budget.affords(entries):
        entries = [_untried(entries)]
    jobs = [_job_of(job, entry, data, traits) for entry in entries]
    for each in jobs:  # what cannot train is refused before the folder is written to
        make_prelearner(each, data, None)
    trials = [
        Trial(f"{number:03d}-{own.algo.name}", _settings_of(own), entry.why)
        for number, (entry, own) in enumerate(zip(entries, jobs, strict=True))
    ]
    choice = Choice(budget.minutes, tuple(in_words(spec, traits, habits)), tuple(trials))
    logger.info("%s", labelled("Auto", " ".join(choice.log)))

    earlier = folder.choice() if job.resume else None
    folder.begin(job.to_yaml())
    if len(entries) > 1:
        rounds = list(earlier.rounds) if earlier and earlier.trials == choice.trials else []
        updates = budget.trial(entries)
        if rounds and rounds[0].updates != updates:  # it has been given more time, or less
            rounds = []
        members = [_member(*pair, folder, updates) for pair in zip(trials, jobs, strict=True)]

        def keep() -> None:
            folder.write_choice(replace(choice, rounds=tuple(rounds)))

        Trials(members, data, budget, rounds, keep).run()
        choice = replace(choice, rounds=tuple(rounds))
    at, reason = _winner(choice, folder)
    final = jobs[at]
    has_own_end = job.updates or job.stop.rows or job.stop.passes or job.stop.seconds
    if entries[at].passes and not has_own_end:
        updates = budget.final(entries[at])
        left = 60 * budget.minutes - _SPARE_SECONDS * min(budget.minutes / 5, 1)
        most = _updates_within(left - (time.monotonic() - started), folder.trials / trials[at].name)
        if most < updates:
            reason += f" This machine is too slow for the {updates:,} updates that were planned."
        final = final.model_copy(update={"updates": int(min(updates, most))})
    folder.write_choice(choice := replace(choice, chosen=trials[at].name, reason=reason))
    for line in choice.lines():
        logger.info("%s", labelled("", line))
    return final


def _untried(entries: list[Entry]) -> Entry:
    """The most cautious of those that learn from the rewards."""
    entry = next(each for each in entries if each.algo["name"] not in ("bc", "flowbc"))
    short = "For trials on rows this large, raise algo.minutes."
    return replace(entry, why=f"{entry.why} {short}")


def _as_its_origin(job: Job) -> Job:
    assert job.init_from and isinstance(job.algo, Auto)
    policy = Origin(job.init_from, job.mlflow.tracking_uri).policy
    if policy.spec.chunk > 1 and not job.algo.chunks:
        raise SettingError(("algo", "chunks"), "the run that --init-from names plays chunks.")
    logger.info("Keeping to %s, as in the run that this one starts from.", policy.algorithm.name)
    job = job.with_algo(to_settings(policy.algorithm) | job.algo.shared)
    shapes = {"chunk": policy.spec.chunk, "history": policy.spec.observations.history}
    unsaid = {f"prelearner.{k}": v for k, v in shapes.items() if getattr(job.prelearner, k) == 1}
    return with_settings(job, unsaid)


def _job_of(job: Job, entry: Entry, data: OfflineData, traits: Traits) -> Job:
    assert isinstance(job.algo, Auto)
    own = job.with_algo(entry.algo | job.algo.shared)
    own = with_settings(own, {"prelearner.chunk": entry.chunk} if entry.chunk > 1 else {})
    own = suited_job(own, lambda: traits, data.spec)
    more = {f"algo.{name}": value for name, value in entry.unless_suited.items()}
    return with_settings(own, {k: v for k, v in more.items() if k not in (own.suited or ())})


def _settings_of(job: Job) -> dict[str, Any]:
    """Those that differ from the algorithm's own defaults."""
    own, usual = to_settings(job.algo), to_settings(type(job.algo)())
    found = {f"algo.{k}": v for k, v in own.items() if k == "name" or v != usual[k]}
    keys = ("chunk", "n_step", "reward_scale", "reward_shift")
    stream = job.prelearner.model_dump(include=set(keys), exclude_defaults=True)
    return found | {f"prelearner.{key}": value for key, value in stream.items()}


def _member(trial: Trial, job: Job, folder: RunFolder, updates: int) -> Member:
    """In this process, with no simulator and none of the user's records or callbacks."""
    plain = {
        "out": folder.trials.absolute() / trial.name,
        "updates": updates,
        "resume": True,
        "data_seed": job.seed if job.data_seed is None else job.data_seed,
        "learners": 0,
        "stop": StopSettings(),
        "checkpoint": CheckpointSettings(keep=1),
        "evaluation": job.evaluation.model_copy(update={"episodes": 0, "every": 0}),
        "mlflow": job.mlflow.model_copy(update={"enabled": False, "register_as": None}),
        "tensorboard": job.tensorboard.model_copy(update={"enabled": False}),
        "ui": None,
        "profile": False,
        "callbacks": (),
        "min_iteration_seconds": 0.0,
    }
    return Member(trial.name, trial.settings, job.model_copy(update=plain))


def _winner(choice: Choice, folder: RunFolder) -> tuple[int, str]:
    names = [trial.name for trial in choice.trials]
    if not choice.rounds:
        return 0, f"Chose {_algorithm(names[0])}, without trials. {choice.trials[0].why}"
    if not (last := next((each for each in choice.rounds[::-1] if _kept_up(each)), None)):
        is_whole = [RunFiles(folder.trials / name).policy.is_dir() for name in names]
        if not any(is_whole):
            raise TrainingError(
                "Every algorithm that was tried diverged. Check the data's warnings."
            )
        at = is_whole.index(True)
        return at, f"Chose {_algorithm(names[at])}, the most cautious, since none could be judged."
    chosen, *level = _kept_up(last)
    if level:
        others = listing(map(_algorithm, level))
        why = f"the log cannot tell it from {others}, and it is the more cautious"
    else:
        why = "its estimated worth is clearly the highest"
    return names.index(chosen), f"Chose {_algorithm(chosen)}: {why}."


def _kept_up(done: Round) -> list[str]:
    return [score.name for score in done.scores if score.keeps_up]


def _algorithm(trial: str) -> str:
    return trial.partition("-")[2]


def _updates_within(seconds: float, trial: Path) -> float:
    """At the rate of its trial, if it had one. It gets no fewer updates than it had there."""
    if not (rows := RunFiles(trial).progress()):
        return math.inf
    rate = statistics.median(row["updates_per_second"] for row in rows)
    return max(seconds * rate, rows[-1]["updates"])
