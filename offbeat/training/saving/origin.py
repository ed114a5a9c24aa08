"""Starting from another run's weights."""

import logging
from dataclasses import replace

import numpy as np

from offbeat.algos.base import Algorithm
from offbeat.algos.fitted import FittedAlgorithm
from offbeat.algos.nets.growing import Growth
from offbeat.core.spec import DataSpec
from offbeat.core.uris import is_registered
from offbeat.datasets.storage.places import Place
from offbeat.errors import InputError, listing
from offbeat.learners.state import LearnerState
from offbeat.policy.policy import Policy, load_policy
from offbeat.tracking.registry import folder_of, pinned
from offbeat.training.config.job import Job
from offbeat.training.saving import checkpoints
from offbeat.training.saving.checkpoints import Checkpoint, CheckpointFolder

logger = logging.getLogger(__name__)


def with_origin_pinned(job: Job) -> Job:
    """An alias may move while the job runs, and the job has to record what it stood for."""
    if not (job.init_from and is_registered(job.init_from)):
        return job
    return job.model_copy(update={"init_from": pinned(job.init_from, job.mlflow.tracking_uri)})


class Origin:
    """What --init-from names: a run, one of its checkpoints, a policy or a model in `store`."""

    def __init__(self, path: str, store: str | None = None) -> None:
        self.name, path = path, str(folder_of(path, store)) if is_registered(path) else path
        place = Place.parse(path)
        if (place / checkpoints.STATE_FILE).exists():
            checkpoint: Checkpoint | None = checkpoints.read_checkpoint(place)
        else:
            checkpoint = CheckpointFolder(place / "checkpoints").newest()
        self.policy: Policy = checkpoint.policy if checkpoint else load_policy(path)
        if isinstance(self.policy.algorithm, FittedAlgorithm):
            name = self.policy.algorithm.name
            raise InputError(
                f"--init-from {self.name}: {name} has no weights that can be trained on."
            )
        self._tensors = checkpoint.learner.tensors if checkpoint else {}
        for name, network in self.policy.networks.items():
            weights = network.state_dict(prefix=f"networks/{name}/")
            self._tensors |= {key: tensor.numpy() for key, tensor in weights.items()}
        self._growth: Growth | None = None

    def grow_to(self, algorithm: Algorithm, spec: DataSpec) -> None:
        """Make room in the weights for the categories and the actions that are new."""
        self._growth = Growth(algorithm, self.policy.spec, spec)
        if self._growth.added:
            logger.info("New since %s: %s.", self.name, listing(self._growth.added, 10, 200))

    def seed_state(self, fresh: LearnerState, targets: dict[str, str]) -> LearnerState:
        """`fresh` with the weights of every network that the earlier run had too."""
        tensors, shared = dict(fresh.tensors), set()
        earlier_networks: dict[str, dict[str, np.ndarray]] = {}
        for key, values in self._tensors.items():
            if key.startswith("networks/"):
                _, name, own = key.split("/", 2)
                earlier_networks.setdefault(name, {})[own] = values
        for key, values in fresh.tensors.items():
            kind, name, *rest = key.split("/", 2)
            source = name if name in earlier_networks else targets.get(name)
            if kind != "networks" or source not in earlier_networks:
                continue
            earlier = (weights := earlier_networks[source]).get(rest[0])
            if self._growth and self._growth.added:
                earlier = self._growth.grown(targets.get(name, name), rest[0], weights, values)
            if earlier is None or earlier.shape != values.shape:
                raise InputError(
                    f"--init-from {self.name}: its {name} network has another shape. "
                    f"It was trained with algo.hidden {list(self.policy.algorithm.hidden)}."
                    + " Weights that lie outside offbeat's own layers get no room for new "
                    "categories or actions." * bool(self._growth and self._growth.added)
                )
            tensors[key] = earlier
            shared.add(name)
        if not shared:
            raise InputError(f"--init-from {self.name}: it has none of this algorithm's networks.")
        logger.info("Starting from the weights of %s in %s.", listing(sorted(shared)), self.name)
        return replace(fresh, tensors=tensors)
