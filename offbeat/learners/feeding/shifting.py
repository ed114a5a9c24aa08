"""Random shifts of a batch's images, as in DrQ (Kostrikov et al. 2020)."""

import torch
from torch import Tensor

from offbeat.core.frames import PIXEL_COLUMNS
from offbeat.core.spaces import Field, ObservationSpace, image_axes


def with_shifts(
    batch: dict[str, Tensor], space: ObservationSpace, most: int, rng: torch.Generator
) -> dict[str, Tensor]:
    """Each image of an observation moves by its own draw, and all its history's frames alike."""
    shifted = {}
    for name in filter(batch.__contains__, PIXEL_COLUMNS):
        images = space.split_images(batch[name].reshape(len(batch[name]), -1, space.pixels))
        moved = [_shifted(*pair, most, rng) for pair in zip(images, space.images, strict=True)]
        joined = moved[0] if len(moved) == 1 else torch.cat([each.flatten(2) for each in moved], -1)
        shifted[name] = joined.reshape(batch[name].shape)
    return batch | shifted


def _shifted(frames: Tensor, image: Field, most: int, rng: torch.Generator) -> Tensor:
    """`frames` is (rows, history, *shape). The pixels at an edge fill the gap."""
    channels, height, width = axes = image_axes(image) or (1, 1, image.size)
    is_last = image.shape == (height, width, channels) != axes
    # A line's channels, if they come last, move as one piece.
    depth, rows = channels if is_last else 1, len(frames)
    planes = frames.reshape(rows, -1, height, width * depth)
    left, right = (
        each.repeat(1, 1, 1, most) for each in (planes[..., :depth], planes[..., -depth:])
    )
    padded = torch.cat([left, planes, right], -1)
    down, across = torch.randint(2 * most + 1, (2, rows, 1), generator=rng, device=frames.device)
    lines = (torch.arange(height, device=frames.device) + down - most).clamp(0, height - 1)
    plane = torch.arange(rows * planes.shape[1], device=frames.device).view(rows, -1, 1)
    starts = (plane * height + lines[:, None]) * padded.shape[-1] + across[:, None] * depth
    every_line = padded.flatten().unfold(0, width * depth, 1)
    return every_line.index_select(0, starts.flatten()).view(frames.shape)
