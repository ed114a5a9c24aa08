"""Cross-fitting a smooth model. Every fold's copy, under every penalty, trains at once."""

import math
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor

from offbeat.algos.one_step.fitting.rows import Log, Rows
from offbeat.algos.one_step.models.inputs import Choices, in_pieces
from offbeat.algos.one_step.models.smooth import Linear, Smooth

_BATCH, _BATCH_PLACES = 256, 1024
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 10, 300, 2000
_LINEAR_RATE, _NETWORK_RATE = 0.03, 0.01
_DESIGN_PLACES, _SCORED_ROWS = 200_000, 30_000


class SmoothFit:
    """Keeps the copies of the penalty that does best on the rows that they did not see."""

    def __init__(
        self,
        model: Smooth,
        log: Log,
        rows: Rows,
        penalties: Sequence[float],
        hidden: tuple[int, ...] = (),
    ) -> None:
        self.model, self._folds, self._total = model, log.folds, log.source.rows
        self._random = torch.Generator().manual_seed(log.source.seed)
        self._rate = _LINEAR_RATE if isinstance(model, Linear) else _NETWORK_RATE
        _, items, mask = rows.within(_DESIGN_PLACES).choices
        model.context.fitted(rows.choices.context[:_SCORED_ROWS], set(log.layout.context_words))
        if items is not None:
            model.item.fitted(items[mask], set(log.layout.item_words))
        model.holding(start=model.link.start(rows.target))
        model.initialised(log.folds * len(penalties), log.layout.actions, hidden, self._random)
        self._penalty = torch.tensor(penalties).repeat_interleave(log.folds)
        steps = min(max(_EPOCHS * len(rows) // _BATCH, _FEWEST_STEPS), _MOST_STEPS)
        self._descend(rows, steps, len(rows), (0, 1))
        best = int(self._held_out_losses(rows.take(slice(_SCORED_ROWS))).argmin())
        kept = slice(best * log.folds, (best + 1) * log.folds)
        model.holding(**{name: each[kept].clone() for name, each in model.weights.items()})
        self._penalty = self._penalty[kept]

    def held_out(self, rows: Rows) -> Tensor:
        """(rows, places), each row by the copy that did not see it."""
        found = torch.zeros(rows.choices.mask.shape)
        for fold in rows.fold.unique().tolist():
            copy, own = deepcopy(self.model), rows.fold == fold
            copy.holding(**{name: each[fold : fold + 1] for name, each in copy.weights.items()})
            found[own] = in_pieces(copy, rows.choices.take(own))
        return found

    def absorb(self, rows: Rows, span: tuple[float, float]) -> None:
        """Go on learning from the rows that make up this `span` of the whole log."""
        steps = max(len(rows) / _BATCH, _MOST_STEPS * (span[1] - span[0]))
        self._descend(rows, math.ceil(steps), self._total, span, 0.5)

    def shipped(self) -> Smooth:
        return self.model

    def _losses(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Each copy's weighted loss on each row, and whether the row is in that copy's fold."""
        model, choices = self.model, rows.choices
        out = model.outputs(choices)
        losses = model.link.loss(out, choices.mask, model.start, rows.action, rows.target)
        return losses * rows.weight, rows.fold == torch.arange(len(out))[:, None] % self._folds

    def _held_out_losses(self, rows: Rows) -> Tensor:
        total, size = torch.zeros(len(self._penalty)), _batch_size(rows.choices)
        for first in range(0, len(rows), size):
            losses, is_own = self._losses(rows.take(slice(first, first + size)))
            total += (losses * is_own).sum(1)
        return total.view(-1, self._folds).sum(1).nan_to_num(math.inf)

    def _descend(
        self, rows: Rows, steps: int, total: int, span: tuple[float, float], pace: float = 1
    ) -> None:
        """The rate follows that `span` of a cosine."""
        weights = [each.requires_grad_() for each in self.model.weights.values()]
        optimiser = torch.optim.Adam(weights, betas=(0.9, 0.99), fused=True)
        size, order = _batch_size(rows.choices), torch.zeros(0, dtype=torch.int64)
        for step in range(steps):
            if len(order) < size:
                order = torch.randperm(len(rows), generator=self._random)
            batch, order = rows.take(order[:size]), order[size:]
            done = span[0] + (span[1] - span[0]) * step / steps
            rate = pace * self._rate * min(1, (step + 1) / 10) * (1 + math.cos(math.pi * done)) / 2
            optimiser.param_groups[0]["lr"] = rate
            with torch.enable_grad():
                losses, is_own = self._losses(batch)
                penalty = self._penalty * self.model.size() / (2 * total)
                ((losses * ~is_own).mean(1) + penalty).sum().backward()
            optimiser.step()
            optimiser.zero_grad()
            if step % 16 == 0:  # a penalised weight would dwindle to a denormal, which is slow
                for each in weights:
                    each.data.masked_fill_(each.abs() < 1e-8, 0)
        for each in weights:
            each.requires_grad_(False)


def _batch_size(choices: Choices) -> int:
    if choices.items is None:
        return _BATCH
    return min(max(_BATCH_PLACES // choices.mask.shape[1], 8), _BATCH)
