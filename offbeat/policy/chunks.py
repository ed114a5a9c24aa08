"""Playing a chunk of actions: the plan is part of the state, and a new one is made when it ends."""

from dataclasses import dataclass

import torch
from torch import Tensor

from offbeat.algos.base import State
from offbeat.algos.nets.distributions import Distribution
from offbeat.algos.nets.flows import Drawn
from offbeat.core.spaces import Discrete, choices_of
from offbeat.core.spec import DataSpec

PLAN = "plan"  # the actions still to be played, as the networks gave them, and then zeros
PLAYED = "played_steps"  # in the whole episode


def no_plan(spec: DataSpec) -> dict[str, Tensor]:
    if spec.chunk == 1:
        return {}
    size = spec.for_networks.actions.size // spec.chunk
    return {PLAN: torch.zeros(spec.chunk - 1, size), PLAYED: torch.tensor(0)}


def in_turn(spec: DataSpec, chunks: Distribution, played: Tensor) -> Distribution:
    """Each chunk starts from other noise, or a policy that paused would never go on."""
    return chunks.at_turn(played // spec.chunk) if isinstance(chunks, Drawn) else chunks


def next_in_plan(spec: DataSpec, fresh: Tensor, state: State) -> tuple[Tensor, dict[str, Tensor]]:
    """Each row's action and its later plan. The `fresh` chunk counts where the plan has run out."""
    is_due = (state[PLAYED] % spec.chunk == 0)[:, None, None]
    kept = torch.cat([state[PLAN], torch.zeros_like(state[PLAN][:, :1])], 1)
    plan = torch.where(is_due, fresh.float().unflatten(1, (spec.chunk, -1)), kept)
    action, later = plan[:, 0], {PLAN: plan[:, 1:], PLAYED: state[PLAYED] + 1}
    if choices := choices_of(spec.actions):  # a caller's state may hold any number
        action = action.long().clamp(min=0).minimum(torch.tensor([c.size - 1 for c in choices]))
    return action[:, 0] if isinstance(spec.actions, Discrete) else action, later


@dataclass(frozen=True)
class Replanned:
    """Over fresh chunks. The networks have only seen the rows that are `due` for one."""

    fresh: Distribution | None
    due: Tensor
    size: int

    def mode(self) -> Tensor:
        return self._placed(self.fresh.mode() if self.fresh else None)

    def sample(self, generator: torch.Generator) -> Tensor:
        return self._placed(self.fresh.sample(generator) if self.fresh else None)

    def log_prob(self, action: Tensor) -> Tensor:
        raise NotImplementedError("One action of a chunk has no density of its own.")

    def is_close_call(self, tolerance: float) -> Tensor:
        found = torch.zeros_like(self.due)
        if isinstance(self.fresh, Drawn):
            found[self.due] = self.fresh.is_close_call(tolerance)
        return found

    def _placed(self, chunks: Tensor | None) -> Tensor:
        every = torch.zeros(len(self.due), self.size)
        if chunks is not None:
            every[self.due] = chunks.float()
        return every
