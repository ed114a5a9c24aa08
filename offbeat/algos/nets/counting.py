"""A log's observations as states, a model that is counted over them, and a table to act from."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.nets.observation import Observation
from offbeat.algos.sampling import WholeLog
from offbeat.core.spec import DataSpec

_SAMPLED_ROWS, _ROWS_AT_ONCE = 500_000, 1024
_ROUNDING = 1e-3  # of an observation's standard deviation


@dataclass(frozen=True)
class CountedModel:
    """A move is a state, an action and a next state, as one number. Each has its sums."""

    shape: tuple[int, int]  # states and actions
    moves: np.ndarray
    sums: np.ndarray  # of 1, of the rewards and of the discounts

    @classmethod
    def of(cls, shape: tuple[int, int], moves: np.ndarray, terms: np.ndarray) -> "CountedModel":
        distinct, which = np.unique(moves, return_inverse=True)
        return cls(shape, distinct, np.stack([np.bincount(which, each) for each in terms]))

    def __add__(self, other: "CountedModel") -> "CountedModel":
        return self.of(self.shape, np.r_[self.moves, other.moves], np.c_[self.sums, other.sums])

    @cached_property
    def counts(self) -> np.ndarray:
        return self._totals(self.sums[0])

    def backup(self, values: np.ndarray) -> np.ndarray:
        """For each state and action, the mean of `reward + discount * values[next state]`."""
        _, rewards, discounts = self.sums
        later = values[self.moves % self.shape[0]]
        return np.asarray(self._totals(rewards + discounts * later) / self.counts.clip(1))

    def _totals(self, terms: np.ndarray) -> np.ndarray:
        states, actions = self.shape
        return np.bincount(self.moves // states, terms, states * actions).reshape(self.shape)


class StateTable(nn.Module):
    """An observation is in the state of the nearest centre, unless it lies beyond those logged."""

    centres: Tensor
    reach: Tensor  # below 0 for a state that is not in use
    logits: Tensor
    is_planned: Tensor

    def __init__(self, spec: DataSpec, states: int) -> None:
        super().__init__()
        space, self.has_masks = spec.observations, spec.has_masks
        width = space.history * (space.embedding or space.size or 1)
        self.register_buffer(
            "centres", torch.zeros(states, width + spec.has_masks * spec.actions.size)
        )
        self.register_buffer("reach", torch.full((states,), -1.0))
        self.register_buffer("logits", torch.zeros(states, spec.actions.size))
        self.register_buffer("is_planned", torch.zeros(states))

    def forward(self, obs: Observation) -> tuple[Tensor, Tensor]:
        """Each row's logits, and whether it has any."""
        state, distance = self._nearest(
            self._place(obs.numbers, obs.mask), self.centres, self.reach
        )
        counts = (distance <= self.reach[state] + _ROUNDING) & (self.is_planned[state] > 0)
        return self.logits[state], counts.unsqueeze(-1)

    def count(self, log: WholeLog, rows_a_state: int) -> CountedModel:
        """Settle the states, and count the moves. Merged states get so many rows an action."""
        used, actions = self._choose_centres(log, rows_a_state), self.logits.shape[1]
        model, reach = None, np.zeros(used, np.float32)
        for block in log.blocks():
            (state, distance), (later, _) = (self._states(block, at, used) for at in ("", "next_"))
            np.maximum.at(reach, state, distance)
            moves = (state * actions + block["action"].ravel()) * used + later
            terms = np.stack([np.ones(len(moves)), block["reward"], block["discount"]])
            own = CountedModel.of((used, actions), moves, terms)
            model = model + own if model else own
        self.reach.fill_(-1)[:used] = torch.tensor(reach)
        assert model is not None
        return model

    def fill(self, logits: Tensor, is_planned: Tensor) -> None:
        self.logits.zero_()[: len(logits)] = logits
        self.is_planned.zero_()[: len(logits)] = is_planned

    def _choose_centres(self, log: WholeLog, rows_a_state: int) -> int:
        """The commonest observations. Among those seen once, that is a random choice."""
        places = self._places(log.first(_SAMPLED_ROWS), "")
        distinct, counts = distinct_rows(places)[::2]
        used = len(distinct)
        if used > len(self.centres):
            enough = len(places) // (rows_a_state * self.logits.shape[1])
            repeated = int((counts >= rows_a_state // 4).sum())
            used = min(max(enough, repeated, 1), len(self.centres))
        shuffled = np.random.default_rng(0).permutation(len(distinct))
        commonest = shuffled[np.argsort(-counts[shuffled], kind="stable")[:used]]
        self.centres.zero_()[:used] = torch.tensor(distinct[commonest])
        return used

    def _states(self, block: Mapping[str, np.ndarray], at: str, used: int) -> list[np.ndarray]:
        distinct, which, _ = distinct_rows(self._places(block, at))
        centres, parts = self.centres[:used].cpu(), torch.tensor(distinct).split(_ROWS_AT_ONCE)
        found = [self._nearest(part, centres, torch.zeros(used)) for part in parts]
        return [torch.cat(each).numpy()[which] for each in zip(*found, strict=True)]

    def _places(self, rows: Mapping[str, np.ndarray], at: str) -> np.ndarray:
        mask = torch.tensor(rows[f"{at}mask"]) if self.has_masks else None
        return self._place(torch.tensor(rows[f"{at}obs"]), mask).numpy()

    def _place(self, numbers: Tensor, mask: Tensor | None) -> Tensor:
        """What is on offer is a part of the state."""
        if not self.has_masks:
            return numbers
        allowed = torch.ones_like(self.logits[:1]) if mask is None else mask.float()
        return torch.cat([numbers, allowed.expand(numbers.shape[0], -1)], -1)

    @staticmethod
    def _nearest(places: Tensor, centres: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
        # In double precision, since this sum cancels to nearly 0 for the states that matter.
        wide = centres.double()
        lengths = torch.where(reach < 0, 1e30, wide.square().sum(-1))
        state = (lengths - 2 * places.double() @ wide.T).argmin(-1)
        return state, (places - centres[state]).square().sum(-1).sqrt()


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `np.unique` along the rows, with the inverse and the counts, but far faster."""
    whole = np.ascontiguousarray(rows + 0.0).view(f"V{rows[0].nbytes}").ravel()  # -0.0 becomes 0.0
    _, first, which, counts = np.unique(whole, True, True, True)
    return rows[first], which, counts
