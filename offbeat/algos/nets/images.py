"""From images to features."""

from torch import Tensor, nn

from offbeat.core.spaces import Field, image_axes

IMAGE_FEATURES = 128
_SMALLEST_MAP = 6  # pixels a side, at which halving stops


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
        head = nn.Linear(depth * height * width, IMAGE_FEATURES), nn.LayerNorm(IMAGE_FEATURES)
        self.layers = nn.Sequential(*layers, nn.Flatten(), *head, nn.Tanh())

    def forward(self, frames: Tensor) -> Tensor:
        """`frames` is (rows, history, *shape), in uint8."""
        stacked = (frames.movedim(-1, 2) if self.channels_last else frames).reshape(-1, *self.shape)
        # Convolutions run quickest with a pixel's channels side by side in memory.
        pixels = stacked.movedim(1, -1).contiguous().div(255).movedim(-1, 1)
        features: Tensor = self.layers(pixels)
        return features.float()
