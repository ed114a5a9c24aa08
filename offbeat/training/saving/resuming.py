"""Carrying on from a checkpoint, or starting from another run's weights."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from offbeat._moved import current_name
from offbeat.core.scalers import Scalers
from offbeat.core.settings import flattened
from offbeat.datasets.storage.places import Place
from offbeat.errors import InputError, listing
from offbeat.learners.feeding.feeds import Position
from offbeat.learners.state import LearnerState
from offbeat.policy.policy import Policy, load_policy
from offbeat.training.config.job import Job
from offbeat.training.saving.checkpoints import (
    STATE_FILE,
    Checkpoint,
    CheckpointFolder,
    read_checkpoint,
)
from offbeat.training.saving.run_folder import RunFolder

logger = logging.getLogger(__name__)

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
_ORDER = ("batch_size", "learners", "window_rows", "data_seed")
_NOTED = ("algo.", "seed", "precision", "kernels", "compile", *_ORDER)
# What a checkpoint that lacks one of these settings was trained with.
_IF_ABSENT: dict[str, Any] = {"kernels": False, "algo.actor_schedule": "constant"}


def refuse_anothers(checkpoint: Checkpoint, folder: RunFolder, where: str) -> None:
    """Checkpoints kept outside the run folder could be named by two jobs, which must not share."""
    owner = Path(checkpoint.state.job["out"])
    if owner.exists() and not owner.samefile(folder.path):
        raise InputError(f"{where}: it holds the checkpoints of another run, {owner}.")


def resumed_state(
    checkpoint: Checkpoint, job: Job, data_digest: str, scalers: Scalers
) -> LearnerState:
    """The learners' state for `job`, unless it is no longer the job that was checkpointed."""
    if data_digest != checkpoint.state.data_digest:
        raise InputError(
            f"Cannot resume {job.out}: the data has changed since its checkpoint. "
            "To go on training on new data, start a new run with --init-from."
        )
    before, now = _IF_ABSENT | flattened(checkpoint.state.job), flattened(job.to_dict())
    before = {key: _as_named_today(value) for key, value in before.items()}
    for settings in (before, now):
        settings["learners"] = max(settings["learners"], 1)
    changes = {
        key: f"{key} was {before[key]} and is now {value}"
        for key, value in now.items()
        if before.get(key, value) != value
    }
    if fixed := [change for key, change in changes.items() if key.startswith(_FIXED)]:
        raise InputError(f"Cannot resume {job.out} with other networks or data: {fixed[0]}.")
    if scalers != checkpoint.policy.scalers:
        raise InputError(
            f"Cannot resume {job.out}: the data is now scaled otherwise. Is --env the same?"
        )
    if noted := [change for key, change in changes.items() if key.startswith(_NOTED)]:
        logger.warning("Resuming with other settings: %s.", "; ".join(noted))
    state = checkpoint.learner
    if changes.keys() & set(_ORDER):
        # The rest of the pass was laid out for the old settings, so a new one begins.
        fresh = tuple(Position(each.passes) for each in state.counters.positions)
        return replace(state, counters=replace(state.counters, positions=fresh))
    return state


def _as_named_today(value: Any) -> Any:
    """A stored job names classes by the modules that held them then."""
    if isinstance(value, dict):
        return {key: _as_named_today(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_named_today, value))
    return current_name(value) if isinstance(value, str) else value


class Origin:
    """What --init-from names: a run, one of its checkpoints, or a policy."""

    def __init__(self, path: str) -> None:
        self.name, place = path, Place.parse(path)
        if (place / STATE_FILE).exists():
            checkpoint: Checkpoint | None = read_checkpoint(place)
        else:
            checkpoint = CheckpointFolder(place / "checkpoints").newest()
        self.policy: Policy = checkpoint.policy if checkpoint else load_policy(Path(path))
        self._tensors = checkpoint.learner.tensors if checkpoint else {}
        for name, network in self.policy.networks.items():
            weights = network.state_dict(prefix=f"networks/{name}/")
            self._tensors |= {key: tensor.numpy() for key, tensor in weights.items()}

    def seed_state(self, fresh: LearnerState, targets: dict[str, str]) -> LearnerState:
        """`fresh` with the weights of every network that the earlier run had too."""
        tensors, shared = dict(fresh.tensors), set()
        earlier_networks = {
            key.split("/")[1] for key in self._tensors if key.startswith("networks/")
        }
        for key, values in fresh.tensors.items():
            kind, name, *rest = key.split("/", 2)
            source = name if name in earlier_networks else targets.get(name)
            if kind != "networks" or source not in earlier_networks:
                continue
            earlier = self._tensors.get(f"networks/{source}/{rest[0]}")
            if earlier is None or earlier.shape != values.shape:
                raise InputError(
                    f"--init-from {self.name}: its {name} network has another shape. "
                    f"It was trained with algo.hidden {list(self.policy.algorithm.hidden)}."
                )
            tensors[key] = earlier
            shared.add(name)
        if not shared:
            raise InputError(f"--init-from {self.name}: it has none of this algorithm's networks.")
        logger.info("Starting from the weights of %s in %s.", listing(sorted(shared)), self.name)
        return replace(fresh, tensors=tensors)
