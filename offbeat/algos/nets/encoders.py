"""From observations to the features that a network's dense layers take."""

import torch
from torch import Tensor, nn

from offbeat.algos.nets.observation import Observation
from offbeat.core.spaces import Field, ObservationSpace, image_axes

_IMAGE_FEATURES = 128
_SMALLEST_MAP = 6  # pixels a side, at which halving stops


class Encoder(nn.Module):
    """Each network has one of its own. A subclass sets `size`, the features that it gives a row.

    Like a loss, it draws no random numbers and keeps no running statistics.
    """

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
            space.embedding or space.size,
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
        self.size = len(columns) + _IMAGE_FEATURES * len(images)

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


class Convolutions(nn.Module):
    """Halves an image of any size until it is small. The frames of a history count as channels."""

    def __init__(self, image: Field, history: int) -> None:
        super().__init__()
        channels, height, width = axes = image_axes(image) or (1, 1, image.size)
        self.channels_last = image.shape == (height, width, channels) != axes
        self.shape = (history * channels, height, width)
        layers: list[nn.Module] = []
        depth, wanted = history * channels, 16
        while max(height, width) > _SMALLEST_MAP:
            layers += [nn.Conv2d(depth, wanted, 3, stride=2, padding=1), nn.ReLU()]
            depth, wanted = wanted, min(2 * wanted, 64)
            height, width = (height + 1) // 2, (width + 1) // 2
        # Normalised, so that a mostly blank frame gives features as large as scaled numbers are.
        head = nn.Linear(depth * height * width, _IMAGE_FEATURES), nn.LayerNorm(_IMAGE_FEATURES)
        self.layers = nn.Sequential(*layers, nn.Flatten(), *head, nn.Tanh())

    def forward(self, frames: Tensor) -> Tensor:
        """`frames` is (rows, history, *shape), in uint8."""
        stacked = (frames.movedim(-1, 2) if self.channels_last else frames).reshape(-1, *self.shape)
        features: Tensor = self.layers(stacked / 255)
        return features.float()
