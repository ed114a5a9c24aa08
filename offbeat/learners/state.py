"""Everything that a learner needs in order to carry on, as plain arrays and numbers."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch

from offbeat.errors import InputError
from offbeat.learners.feeding.feeds import Position


@dataclass(frozen=True)
class Counters:
    updates: int = 0
    learner_updates: int = 0  # summed over the learners
    rows: int = 0
    positions: tuple[Position, ...] = ()  # one a learner

    def position_of(self, rank: int, size: int) -> Position:
        """With another number of learners, a new pass begins."""
        if len(self.positions) == size:
            return replace(self.positions[rank])
        return Position(max((each.passes for each in self.positions), default=0))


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

    def copy_into(self, live: dict[str, torch.Tensor]) -> None:
        for name in sorted(live.keys() | self.tensors.keys()):
            was, now = (
                tuple(s[name].shape) if name in s else "absent" for s in (self.tensors, live)
            )
            if was != now:
                raise InputError(f"The networks differ: {name} was {was}, and is now {now}.")
        for name, tensor in live.items():
            tensor.copy_(torch.tensor(self.tensors[name]))
