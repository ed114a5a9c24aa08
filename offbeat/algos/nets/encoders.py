"""From observations to the features that a network's dense layers take."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from offbeat.algos.nets.images import IMAGE_FEATURES
from offbeat.algos.nets.images import Convolutions as Convolutions
from offbeat.algos.nets.observation import Observation
from offbeat.core.spaces import ObservationSpace


class Encoder(nn.Module):
    """Each network has one of its own. A subclass sets `size`, the features that it gives a row."""

    size: int

    def __init__(self, space: ObservationSpace) -> None:
        super().__init__()
        self.space = space

    def forward(self, obs: Observation) -> Tensor:
        raise NotImplementedError


class Features(Encoder):
    """Numbers as they are, categories as one-hot columns, and images through convolutions.

    Spreading categories here keeps stored rows narrow. An unknown code lights no column.
    """

    source: Tensor
    code: Tensor

    def __init__(self, space: ObservationSpace) -> None:
        super().__init__(space)
        width, vocabularies = (
            space.embedding or space.size or int(space.is_empty),  # the placeholder, for a bias
            {} if space.embedding else space.vocabularies,
        )
        columns = [
            (frame * width + position, code)
            for frame in range(space.history)
            for position in range(width)
            for code in (range(len(vocabularies[position])) if position in vocabularies else [-1])
        ]
        self.has_numbers, self.has_categories = bool(columns), bool(vocabularies)
        for name, values in zip(
            ("source", "code"), torch.tensor(columns).view(-1, 2).T, strict=True
        ):
            self.register_buffer(name, values.contiguous(), persistent=False)
        images = () if space.embedding else space.images
        self.images = nn.ModuleList(Convolutions(image, space.history) for image in images)
        self.size = len(columns) + IMAGE_FEATURES * len(images)

    @property
    def names(self) -> list[Hashable]:
        """One for each feature, which holds when words are added to the end of a vocabulary."""
        own: list[Hashable] = list(zip(self.source.tolist(), self.code.tolist(), strict=True))
        return own + [("image", at) for at in range(IMAGE_FEATURES * len(self.images))]

    def forward(self, obs: Observation) -> Tensor:
        numbers = obs.numbers
        if self.has_categories:
            values = numbers.index_select(-1, self.source)
            numbers = torch.where(self.code < 0, values, (values == self.code).to(values.dtype))
        if obs.pixels is None:
            return numbers
        frames = self.space.split_images(obs.pixels.unflatten(-1, (self.space.history, -1)))
        seen = [network(each) for network, each in zip(self.images, frames, strict=True)]
        return torch.cat([numbers, *seen] if self.has_numbers else seen, -1)


class Waves(Features):
    """Each feature with its sines and cosines, from which sharp edges are sooner learned."""

    frequencies: Tensor

    def __init__(self, space: ObservationSpace) -> None:
        super().__init__(space)
        self.register_buffer("frequencies", torch.tensor([2.0, 4.0, 8.0]), persistent=False)
        self.size *= 1 + 2 * len(self.frequencies)

    @property
    def names(self) -> list[Hashable]:
        plain, each = super().names, range(len(self.frequencies))
        return plain + [
            (wave, name, at) for wave in ("sin", "cos") for name in plain for at in each
        ]

    def forward(self, obs: Observation) -> Tensor:
        plain = super().forward(obs)
        angles = (plain.unsqueeze(-1) * self.frequencies).flatten(-2)
        return torch.cat([plain, 0.5 * angles.sin(), 0.5 * angles.cos()], -1)
