"""A greedy policy as a single torch module, from raw observations to raw actions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.acting import decide
from offbeat.algos.nets.observation import Observation
from offbeat.core.scalers import Affine
from offbeat.core.spaces import Continuous, choices_of
from offbeat.policy.policy import Policy, labels_at


class PolicyGraph(nn.Module):
    """Takes the numbers if there are any, each image, and the mask if the log had masks.

    Each entry of the noise follows, and then each of the state. With a state, it gives a tuple of
    the action and the next state's entries.

    Categories are positions in their vocabulary. So are discrete actions, unless all their labels
    are integers.
    """

    low: Tensor
    high: Tensor
    labels: Tensor
    first_labels: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.networks = policy, nn.ModuleDict(policy.networks)
        self.embedder = policy.embedder.module if policy.embedder else None
        self.obs, self.action = _Scaler(policy.scalers.obs), _Scaler(policy.scalers.action)
        space = policy.spec.actions
        labels = [label for choice in choices_of(space) for label in choice.labels]
        self.gives_positions = any(type(label) is not int for label in labels)
        if isinstance(space, Continuous):
            self.register_buffer("low", torch.tensor(space.low))
            self.register_buffer("high", torch.tensor(space.high))
        elif not self.gives_positions:
            sizes = torch.tensor([choice.size for choice in choices_of(space)])
            self.register_buffer("labels", torch.tensor(labels))
            self.register_buffer("first_labels", sizes.cumsum(0) - sizes)
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        policy, seen = self.policy, list(inputs)
        state = {name: seen.pop() for name in reversed([*policy.initial_state])}
        noise = {name: seen.pop() for name in reversed([*policy.noise])}
        space, rows = policy.spec.observations, inputs[0].shape[0]
        mask = seen.pop() if policy.spec.has_masks else None
        if self.embedder is not None:
            frames = [each.flatten(0, 1) if space.history > 1 else each for each in seen]
            numbers, images = self.embedder(*frames).float(), []
        elif space.size:
            numbers, images = (seen[0] - self.obs.shift) / self.obs.scale, seen[1:]
        else:
            numbers, images = torch.zeros(rows, space.history), seen
        pixels = [image.reshape(rows, space.history, -1) for image in images]
        flat_pixels = torch.cat(pixels, -1).flatten(1) if pixels else None
        observation = Observation(numbers.reshape(rows, -1), flat_pixels, mask)
        nets = dict(self.networks.items())
        distribution, later = decide(policy.algorithm, policy.spec, nets, observation, noise, state)
        action = self._raw(distribution.mode())
        # Copies, since ONNX cannot give one tensor the names of both an input and an output.
        return (
            (action, *(later[name].clone() for name in policy.initial_state)) if state else action
        )

    def _raw(self, chosen: Tensor) -> Tensor:
        actions = self.policy.spec.actions
        if isinstance(actions, Continuous):
            raw = chosen * self.action.scale + self.action.shift
            return raw.maximum(self.low).minimum(self.high).reshape(chosen.shape[0], *actions.shape)
        return chosen if self.gives_positions else self.labels[chosen + self.first_labels]

    def labels_of(self, output: np.ndarray) -> np.ndarray:
        """The discrete actions that an output stands for."""
        if not self.gives_positions:
            return output
        return labels_at(self.policy.spec.actions, output.reshape(len(output), -1))


class _Scaler(nn.Module):
    shift: Tensor
    scale: Tensor

    def __init__(self, scaler: Affine | None) -> None:
        super().__init__()
        self.register_buffer("shift", torch.tensor(scaler.shift if scaler else (0.0,)))
        self.register_buffer("scale", torch.tensor(scaler.scale if scaler else (1.0,)))
