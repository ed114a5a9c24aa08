"""What a job cannot ask of an algorithm that fits itself."""

from offbeat.algos.fitted import FittedAlgorithm
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import InputError
from offbeat.training.config.job import Job


def is_fitted(job: Job) -> bool:
    return isinstance(job.algo, FittedAlgorithm)


def check_options(job: Job) -> None:
    unusable = {
        "--learners": job.learners,
        "--gpus-per-learner": job.gpus_per_learner,
        "--init-from": job.init_from,
        "--profile": job.profile,
        "prelearner.history": job.prelearner.history > 1,
    }
    if is_fitted(job) and (given := [name for name, value in unusable.items() if value]):
        raise InputError(
            f"{job.algo.name} is fitted afresh to single decisions, in one go and on this "
            f"process's CPUs, so it cannot take {given[0]}. Leave that out, or use --algo iql."
        )


def check_log(job: Job, data: OfflineData) -> None:
    if not is_fitted(job):
        return
    counts, name = data.accounting, job.algo.name
    if counts.transitions > counts.episodes:
        raise InputError(
            f"{name} learns from one-step logs, and this one has {counts.transitions:,} steps in "
            f"{counts.episodes:,} episode{'s' * (counts.episodes != 1)}. If no decision bears on "
            "the next, pass --one-step. Otherwise use --algo iql."
        )
    if data.spec.observations.images and job.prelearner.module_use != "embed":
        raise InputError(f"{name} learns from tables, and this log has images. Use --algo iql.")
