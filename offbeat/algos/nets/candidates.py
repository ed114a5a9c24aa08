"""One shared model of a context and a candidate, which never sees where the list has that one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offbeat.algos.nets.layers import MLP
from offbeat.algos.nets.observation import Observation, Offer
from offbeat.core.spaces import CandidateSet

_ONE_HOT = 16  # categories; more are embedded in this many numbers
_PAIR_WIDTH = 64  # these layers run once for every candidate
_FAR = 10.0  # standard deviations


class CandidateFeatures(nn.Module):
    """Numbers as standard scores with marks for gaps, and categories as one-hot or embedded.

    An unknown category gives zeros.
    """

    numeric: Tensor
    gaps: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, space: CandidateSet) -> None:
        super().__init__()
        words, width = space.features.vocabularies, space.features.size
        numeric = [at for at in range(width) if at not in words]
        shift, scale = space.shift or (0.0,) * width, space.scale or (1.0,) * width
        for name, values in {"numeric": numeric, "gaps": space.gaps}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.int64), persistent=False)
        for name, every in {"shift": shift, "scale": scale}.items():
            self.register_buffer(name, torch.tensor(every)[numeric], persistent=False)
        self.few = {at: len(each) for at, each in words.items() if len(each) <= _ONE_HOT}
        self.many = [at for at in words if at not in self.few]
        self.tables = nn.ParameterList(
            0.3 * torch.randn(len(words[at]), _ONE_HOT) for at in self.many
        )
        self.size = len(numeric) + len(space.gaps) + sum(self.few.values())
        self.size += _ONE_HOT * len(self.many)

    def forward(self, raw: Tensor) -> Tensor:
        """From (candidates, features) to (candidates, size)."""
        parts = []
        if len(self.numeric):
            scores = (raw.index_select(1, self.numeric) - self.shift) / self.scale
            parts.append(torch.where(scores.isnan(), 0, scores).clamp(-_FAR, _FAR))
        if len(self.gaps):
            parts.append(raw.index_select(1, self.gaps).isnan().float())
        for at, count in self.few.items():
            parts.append((raw[:, at : at + 1] == torch.arange(count, device=raw.device)).float())
        for at, table in zip(self.many, self.tables, strict=True):
            code = raw[:, at].long()
            parts.append(table.index_select(0, code.clamp(min=0)) * (code >= 0).unsqueeze(1))
        return torch.cat(parts, 1)


class Scorer(nn.Module):
    """`outputs` numbers for each candidate of each row, perhaps for several `copies`.

    The context goes through the wide layers once, and then meets each candidate in narrow ones.
    """

    def __init__(
        self,
        inputs: int,
        space: CandidateSet,
        hidden: Sequence[int],
        outputs: int = 1,
        copies: int | None = None,
    ) -> None:
        super().__init__()
        width = min(hidden[-1], _PAIR_WIDTH) if hidden else _PAIR_WIDTH
        self.features = CandidateFeatures(space)
        self.context = MLP(inputs, hidden[:-1], width, copies)
        self.candidate = MLP(self.features.size, (), width, copies)
        self.pair = MLP(width, (width,), outputs, copies)

    def forward(self, context: Tensor, candidates: Tensor, copy: int | None = None) -> Tensor:
        """From (rows, inputs) and (rows, places, features) to (..., rows, places, outputs)."""
        axes = candidates.shape[:2]
        each = self.candidate(self.features(candidates.flatten(0, 1)), copy).unflatten(-2, axes)
        pairs = (self.context(context, copy).unsqueeze(-2) + each).relu().flatten(-3, -2)
        scores: Tensor = self.pair(pairs, copy)
        return scores.unflatten(-2, axes)


def offered(obs: Observation) -> Tensor:
    assert isinstance(obs, Offer), "these rows list no candidates"
    return obs.candidates


def picked(obs: Observation, action: Tensor) -> Tensor:
    """(rows, 1, features): each row's candidate at that position."""
    candidates = offered(obs)
    return candidates.gather(1, action.view(-1, 1, 1).expand(-1, 1, candidates.shape[2]))
