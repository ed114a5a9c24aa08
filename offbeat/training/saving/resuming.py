"""Carrying on from a checkpoint."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offbeat._moved import current_name, formerly_here
from offbeat.algos.auto import Auto
from offbeat.algos.fitted import FittedAlgorithm
from offbeat.core.scalers import Scalers
from offbeat.core.settings import flattened
from offbeat.datasets.storage.places import Place
from offbeat.errors import InputError, listing
from offbeat.learners.feeding.feeds import Position
from offbeat.learners.state import LearnerState
from offbeat.policy.policy import Policy
from offbeat.training.config.job import Job
from offbeat.training.config.secrets import is_marker
from offbeat.training.saving.checkpoints import Checkpoint, CheckpointFolder
from offbeat.training.saving.run_folder import RunFolder
from offbeat.training.suiting import with_settings

logger = logging.getLogger(__name__)

__getattr__ = formerly_here("offbeat.training.saving.origin")

# Changing one of these would change what the saved weights mean, or what they were trained on.
_FIXED = (
    "algo.name",
    "algo.hidden",
    "algo.encoder",
    "algo.top_fraction",
    "holdout",
    "split_seed",
    "data.normalized_actions",
    "prelearner.",
)
_CHOSEN = (
    *("updates", "batch_size"),
    *(
        f"prelearner.{name}"
        for name in ("chunk", "history", "n_step", "reward_scale", "reward_shift")
    ),
)
_ORDER = ("batch_size", "learners", "window_rows", "data_seed")
_NOTED = ("algo.", "seed", "precision", "kernels", "compile", *_ORDER)
# What a checkpoint that lacks one of these settings was trained with.
_IF_ABSENT: dict[str, Any] = {
    "kernels": False,
    "algo.actor_schedule": "constant",
    "algo.relative_advantage": False,
    "algo.critic_norm": False,
    "prelearner.chunk": 1,
    "prelearner.random_shift": 0,
    "prelearner.reward_scale": None,
    "prelearner.reward_shift": 0.0,
}
_DROPPED_BY_0_1 = re.compile(r"(?i)(key|secret|token|passw(or)?d|credential)s?($|[^a-z])")


def refuse_anothers(checkpoint: Checkpoint, folder: RunFolder, where: str) -> None:
    """Checkpoints kept outside the run folder could be named by two jobs, which must not share."""
    owner = Path(checkpoint.state.job["out"])
    if owner.exists() and not owner.samefile(folder.path):
        raise InputError(f"{where}: it holds the checkpoints of another run, {owner}.")


def stored_settings(job: Job, folder: RunFolder) -> dict[str, Any]:
    """Those of the run that the job resumes, whose checkpoints may have outlived its folder."""
    stored = folder.settings() if folder.job_file.is_file() else {}
    if not stored and job.checkpoint.folder:
        last = CheckpointFolder(Place.parse(job.checkpoint.folder)).newest()
        stored = last.state.job if last else {}
    return stored


def refuse_changed_data(job: Job, before: str, now: str) -> None:
    """By the data's digests."""
    if before != now:
        raise InputError(
            f"Cannot resume {job.out}: the data has changed since its checkpoint. "
            "To go on training on new data, start a new run with --init-from."
        )


def as_chosen_before(job: Job, folder: RunFolder) -> Job:
    """A job that names no algorithm resumes with its run's, and with what was chosen beside it."""
    assert isinstance(job.algo, Auto)
    stored = stored_settings(job, folder)
    if not isinstance(algo := stored.get("algo"), dict) or algo.get("name") == Auto.name:
        return job
    before = flattened(stored)
    chosen = {key: before[key] for key in _CHOSEN if key in before and not job.gives(key)}
    job = with_settings(job.with_algo(algo | job.algo.shared), chosen)
    return job.model_copy(update={"suited": stored.get("suited") or {}})


def resumed_state(
    checkpoint: Checkpoint, job: Job, data_digest: str, scalers: Scalers
) -> LearnerState:
    """The learners' state for `job`, unless it is no longer the job that was checkpointed."""
    before = Trained(checkpoint.state.job, checkpoint.state.data_digest, checkpoint.policy)
    changes = before.accepted_changes(job, data_digest, scalers)
    if noted := [change for key, change in changes.items() if key.startswith(_NOTED)]:
        logger.warning("Resuming with other settings: %s.", "; ".join(noted))
    state = checkpoint.learner
    if changes.keys() & set(_ORDER):
        # The rest of the pass was laid out for the old settings, so a new one begins.
        fresh = tuple(Position(each.passes) for each in state.counters.positions)
        return replace(state, counters=replace(state.counters, positions=fresh))
    return state


@dataclass(frozen=True)
class Trained:
    """What a run has been trained with so far."""

    settings: dict[str, Any]
    data_digest: str
    policy: Policy

    def accepted_changes(self, job: Job, data_digest: str, scalers: Scalers) -> dict[str, str]:
        """A sentence for each setting that `job` changes. It raises if the run cannot go on so."""
        refuse_changed_data(job, self.data_digest, data_digest)
        before, now = (flattened(each) | _holdout(each) for each in (self.settings, job.to_dict()))
        before = _IF_ABSENT | before
        for settings in (before, now):
            settings["learners"] = max(settings["learners"], 1)
        changes = {
            key: f"{key} was {before[key]} and is now {value}"
            for key, value in now.items()
            if key in before and not self._is_same(before[key], value)
        }
        own = {f"algo.{name}" for name in job.algo.fixed_settings}
        if fixed := [said for key, said in changes.items() if key.startswith(_FIXED) or key in own]:
            raise InputError(f"Cannot resume {job.out} with other networks or data: {fixed[0]}.")
        refits = [change for key, change in changes.items() if key.startswith(("algo.", "seed"))]
        if refits and isinstance(job.algo, FittedAlgorithm):
            raise InputError(f"Cannot resume {job.out}: its fit is done, but {refits[0]}.")
        if scalers != self.policy.scalers:
            raise InputError(
                f"Cannot resume {job.out}: the data is now scaled otherwise. Is --env the same?"
            )
        return changes

    def _is_same(self, before: Any, now: Any) -> bool:
        """As far as the stored value can tell. It names classes by the modules of its day."""
        if isinstance(before, dict) and isinstance(now, dict):
            names = before.keys() | now.keys()
            if "engine" not in self.settings:  # only release 0.1.0 stored none
                names -= {name for name in names - before.keys() if _DROPPED_BY_0_1.search(name)}
            return all(self._is_same(before.get(name, ...), now.get(name, ...)) for name in names)
        if isinstance(before, list) and isinstance(now, list):
            return len(before) == len(now) and all(map(self._is_same, before, now))
        before = current_name(before) if isinstance(before, str) else before
        return before == now or is_marker(before) or is_marker(now)


def _holdout(job: dict[str, Any]) -> dict[str, Any]:
    """The data options that decide what is held out, which the data's digest does not cover."""
    found, logs = {}, [job["data"], *job["data"].get("mix", ())]
    for index, own in enumerate(logs):
        log, of = job["data"] | own, f" of mixed log {index}" * bool(index)
        columns, after = log.get("columns") or {}, log.get("holdout_after")
        group = columns.get("group")
        if group is None and log.get("one_step") and log.get("rules", 1) > 1:
            group = columns.get("episode")
        time = columns.get("time") if after is not None else None
        found[f"holdout_after{of}"] = after
        found[f"holdout's group{of}"] = listing(group) if group and job["holdout"] else None
        found[f"holdout's time column{of}"] = listing(time) if time else None
    return found
