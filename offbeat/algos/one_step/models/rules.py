"""One shallow tree: how it acts, and how it reads."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.nets.distributions import Categorical
from offbeat.algos.nets.observation import Observation
from offbeat.algos.one_step.models.inputs import (
    MISSING,
    Choices,
    Layout,
    in_pieces,
    looked_up,
    pairs,
)
from offbeat.algos.one_step.models.stored import Stored
from offbeat.core.spaces import CandidateSet, Discrete, Field
from offbeat.core.spec import DataSpec
from offbeat.errors import printable

_FALLBACKS = 4  # that are named, where an action may be forbidden


class Rules(Stored):
    """A complete tree: node n, counted from 1, has the children 2n and 2n + 1.

    A row goes left if its value is above `low` and at most `high`. Where the fitted tree ends
    early, every row does. A leaf scores each action, or else the one candidate that reaches it.
    """

    column: Tensor
    low: Tensor
    high: Tensor
    shown: Tensor  # `high` in the log's units
    leaves: Tensor  # (leaves, actions or 1)
    shares: Tensor  # of the training rows, in each leaf

    def __init__(self, spec: DataSpec, depth: int) -> None:
        super().__init__()
        self.layout, width = Layout(spec), 2**depth
        self.holding(
            column=torch.zeros(width, dtype=torch.int64),
            low=torch.full((width,), -torch.inf),
            high=torch.full((width,), torch.inf),
            shown=torch.zeros(width, dtype=torch.float64),
            leaves=torch.zeros(width, self.layout.actions or 1),
            shares=torch.zeros(width),
        )

    def forward(self, obs: Observation) -> Categorical:
        return Categorical(in_pieces(self.logits, self.layout(obs)))

    def logits(self, choices: Choices) -> Tensor:
        table = choices.context if choices.items is None else pairs(choices).flatten(0, 1)
        scores = self.leaves.index_select(0, self.leaf_of(table)).view(choices.mask.shape)
        return scores.masked_fill(~choices.mask, -torch.inf)

    def leaf_of(self, table: Tensor) -> Tensor:
        node = torch.ones(table.shape[0], dtype=torch.int64)
        for _ in range(len(self.column).bit_length() - 1):
            value = table.gather(1, looked_up(self.column, node).unsqueeze(1)).squeeze(1)
            goes_right = (value <= looked_up(self.low, node)) | (value > looked_up(self.high, node))
            node = 2 * node + goes_right.long()
        return node - len(self.column)

    def text(self, spec: DataSpec) -> str:
        lines = list(self._lines(spec, 1, ""))
        if not self.layout.actions:
            lines.insert(0, "Score each candidate, and take the highest:")
        if (filling := spec.observations.filling) and not spec.observations.embedding:
            tested = set(self.column[self.high.isfinite()].tolist()) & set(filling.marked)
            for at in sorted(tested - self.layout.context_words.keys()):
                name = printable(self.layout.context_names[at])
                lines.append(f"A missing {name} counts as {filling.values[at]:.6g}.")
        if spec.limits:
            lines.append("The limits apply on top: the nearest allowed action is taken.")
        return "\n".join(lines)

    def _lines(self, spec: DataSpec, node: int, indent: str) -> Iterator[str]:
        width = len(self.column)
        if node >= width:
            yield indent + self._outcome(spec, node - width)
        elif self.high[node].isinf():
            yield from self._lines(spec, 2 * node, indent)
        else:
            test, sides = self._test(spec, node)
            for heading, side in zip((f"if {test}:", "else:"), sides, strict=True):
                yield indent + heading
                yield from self._lines(spec, 2 * node + side, indent + "    ")

    def _test(self, spec: DataSpec, node: int) -> tuple[str, tuple[int, int]]:
        """The condition, and the child where it holds before the other."""
        layout, at, edge = self.layout, int(self.column[node]), float(self.shown[node])
        own = at - len(layout.context_names)
        if own < 0:
            name, words = layout.context_names[at], layout.context_words.get(at)
            space, has_gaps = spec.observations, False
            is_boolean = not space.embedding and _is_boolean(space.fields, at)
            is_flag = at >= space.raw_size and not space.embedding
        else:
            name, words = f"its {layout.item_names[own]}", layout.item_words.get(own)
            assert isinstance(spec.actions, CandidateSet)
            is_flag, has_gaps = own >= spec.actions.features.size, own in spec.actions.gaps
            is_boolean = _is_boolean(spec.actions.fields, own)
        name = printable(name)
        if words is not None:
            return f"{name} is {printable(repr(words[int(edge)])) if edge >= 0 else 'unknown'}", (
                0,
                1,
            )
        if is_flag:
            return name, (1, 0)
        if edge <= MISSING / 2:
            return f"{name} is missing", (0, 1)
        test = "is false" if is_boolean and 0 <= edge < 1 else f"<= {edge:.12g}"
        return f"{name} {test}" + " or is missing" * has_gaps, (0, 1)

    def _outcome(self, spec: DataSpec, leaf: int) -> str:
        scores, share = self.leaves[leaf].numpy(), float(self.shares[leaf])
        if not isinstance(spec.actions, Discrete):
            return f"score {scores[0]:+.4g}  ({share:.0%} of candidates)"
        ranked = np.argsort(-scores, kind="stable")[: _FALLBACKS if spec.has_masks else 1]
        labels = ", or else ".join(printable(str(spec.actions.labels[at])) for at in ranked)
        return f"choose {labels}  ({share:.0%} of rows)"


def _is_boolean(fields: tuple[Field, ...], at: int) -> bool:
    return any([field.boolean for field in fields for _ in range(field.size)][at : at + 1])
