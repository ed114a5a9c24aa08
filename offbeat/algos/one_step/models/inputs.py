"""A decision's context and candidates, as trees and as smooth models take them."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from offbeat.algos.nets.candidates import offered
from offbeat.algos.nets.observation import Observation
from offbeat.algos.one_step.models.stored import Stored
from offbeat.core.spaces import CandidateSet, entry_names
from offbeat.core.spec import DataSpec

MISSING = -1e30  # what a tree sees of a missing number
_MOST_LEVELS = 128  # of all categories together, the commonest of which get a column each
_MOST_MATCHES = 16
_FAR = 5.0  # standard deviations
_PLACES_AT_ONCE = 16_384


class Choices(NamedTuple):
    context: Tensor  # (rows, numbers)
    items: Tensor | None  # (rows, places, features); None for a fixed set of actions
    mask: Tensor  # (rows, places)

    def take(self, rows: Tensor | slice) -> "Choices":
        items = None if self.items is None else self.items[rows]
        return Choices(self.context[rows], items, self.mask[rows])


class Layout(nn.Module):
    """Names the columns of a context and of an item, and makes `Choices` of observations.

    An item gains a column for each of its categories that shares words with one of the context,
    which says whether the two agree. A shallow tree could not work that out.
    """

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        space, actions = spec.observations, spec.actions
        names = entry_names(space.fields)
        marks = [f"{names[at]} is missing" for at in space.filling.marked] if space.filling else []
        self.context_names, self.context_words = names + marks or ["nothing"], space.vocabularies
        if space.embedding:
            self.context_names = [f"embedding[{at}]" for at in range(space.embedding)]
            self.context_words = {}
        self.actions = 0 if isinstance(actions, CandidateSet) else actions.size
        self.item_names, self.item_words = ["action"], {0: ("",) * self.actions}
        self.matches: list[tuple[int, int]] = []
        if isinstance(actions, CandidateSet):
            self.item_names = entry_names(actions.fields)
            self.item_words = actions.features.vocabularies
            self._find_matches()

    @property
    def levels(self) -> dict[int, int]:
        """The number of words in each category of a context and an item laid end to end."""
        items = {len(self.context_names) + at: words for at, words in self.item_words.items()}
        return {at: len(words) for at, words in (self.context_words | items).items()}

    def forward(self, obs: Observation) -> Choices:
        context, mask = obs.numbers, obs.mask
        if self.actions:
            every = torch.ones(context.shape[0], self.actions, dtype=torch.bool)
            return Choices(context, None, every if mask is None else every & mask)
        items = offered(obs)
        columns = [items]
        for number, (own, other) in enumerate(self.matches):
            meant = looked_up(self.get_buffer(f"match{number}"), context[:, other].long() + 1)
            columns.append((items[:, :, own] == meant.unsqueeze(1)).float().unsqueeze(2))
        assert mask is not None
        return Choices(context, torch.cat(columns, 2) if self.matches else items, mask)

    def _find_matches(self) -> None:
        for own, words in self.item_words.items():
            codes = {word: code for code, word in enumerate(words)}
            for other, others in self.context_words.items():
                shared = len(codes.keys() & set(others))
                is_alike = shared > 1 and 2 * shared >= min(len(words), len(others))
                if is_alike and len(self.matches) < _MOST_MATCHES:
                    meant = torch.tensor([-2.0, *(codes.get(word, -2) for word in others)])
                    self.register_buffer(f"match{len(self.matches)}", meant, persistent=False)
                    self.matches.append((own, other))
                    self.item_names.append(f"{self.item_names[own]} = {self.context_names[other]}")


def looked_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, several times as fast."""
    if torch.compiler.is_exporting():
        return torch.embedding(table.unsqueeze(1), index).squeeze(-1)  # with no sizes to work out
    return table.index_select(0, index.flatten()).view(index.shape)


def pairs(choices: Choices) -> Tensor:
    """(rows, places, columns): the context beside each item, or beside each action's code."""
    context, items, mask = choices
    if items is None:
        items = torch.arange(mask.shape[1]).float().expand(mask.shape[0], -1).unsqueeze(2)
    known = torch.where(items.isnan(), MISSING, items)
    return torch.cat([context.unsqueeze(1).expand(-1, items.shape[1], -1), known], 2)


def in_pieces(score: Callable[[Choices], Tensor], choices: Choices) -> Tensor:
    """A few rows at a time, which bounds memory. An exported graph takes its batch whole."""
    if torch.compiler.is_exporting():
        return score(choices)
    rows, places = choices.mask.shape
    step = max(_PLACES_AT_ONCE // places, 1)
    return torch.cat([score(choices.take(slice(at, at + step))) for at in range(0, rows, step)])


class Design(Stored):
    """A constant, standard scores, marks for gaps, and a column for each common category."""

    source: Tensor
    kind: Tensor  # -1 for a number, -2 for a mark, or else a category's code
    shift: Tensor
    scale: Tensor

    def fitted(self, values: Tensor, categories: set[int]) -> Self:
        gaps = values.isnan().any(0).nonzero().flatten().tolist()
        numbers = [(at, -1) for at in range(values.shape[1]) if at not in categories]
        counted = [
            (-count, at, int(code))
            for at in categories
            for code, count in torch.stack(values[:, at].unique(return_counts=True), 1).tolist()
            if code >= 0
        ]
        levels = [(at, code) for _, at, code in sorted(counted)[:_MOST_LEVELS]]
        columns = torch.tensor(numbers + [(at, -2) for at in gaps] + levels, dtype=torch.int64)
        source, kind = columns.view(-1, 2).T.contiguous()
        shift = values.nanmean(0).nan_to_num()
        spread = (values - shift).square().nanmean(0).sqrt().nan_to_num()
        # A column that never varied says nothing, whatever it holds later.
        scale = torch.where(spread > 1e-6 * shift.abs(), 1 / spread, 0)
        return self.holding(source=source, kind=kind, shift=shift[source], scale=scale[source])

    def forward(self, values: Tensor) -> Tensor:
        constant = torch.ones_like(values[..., :1])
        if not len(self.source):
            return constant
        values = values.index_select(-1, self.source)
        scores = ((values - self.shift) * self.scale).clamp(-_FAR, _FAR)
        known = torch.where(
            self.kind == -1, scores, ((values == self.kind) & (values >= 0)).float()
        )
        marks = (self.kind == -2).float()
        return torch.cat([constant, torch.where(values.isnan(), marks, known)], -1)
