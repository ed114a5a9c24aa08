"""Everything that a learner needs in order to carry on, as plain arrays and numbers."""

import hashlib
from dataclasses import dataclass

import numpy as np

from offbeat.learners.feeding.feeds import Position


@dataclass(frozen=True)
class Counters:
    updates: int = 0
    learner_updates: int = 0  # summed over the learners
    rows: int = 0
    positions: tuple[Position, ...] = ()  # one a learner


@dataclass(frozen=True)
class LearnerState:
    tensors: dict[str, np.ndarray]  # under networks/, optimisers/ and running/
    counters: Counters = Counters()

    def weights_sha256(self) -> str:
        """A hash of every network's weights, targets included."""
        digest = hashlib.sha256()
        for name, values in sorted(self.tensors.items()):
            if name.startswith("networks/"):
                digest.update(name.encode() + values.tobytes())
        return digest.hexdigest()
