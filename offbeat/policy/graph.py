"""A greedy policy as a single torch module, from raw observations to raw actions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.acting import decide
from offbeat.algos.nets.observation import observation
from offbeat.core.preprocessing import Filling
from offbeat.core.scalers import Affine
from offbeat.core.spaces import CandidateSet
from offbeat.policy.chunks import PLAYED, in_turn, no_plan
from offbeat.policy.decision import played
from offbeat.policy.graph_actions import Actions
from offbeat.policy.limited_choices import LimitedLabels
from offbeat.policy.limiting import PREVIOUS
from offbeat.policy.policy import LAST_KNOWN, Policy, labels_at


class PolicyGraph(nn.Module):
    """Takes the numbers if there are any, each image, the mask if any, and any candidates.

    A missing number is NaN. With no context, the numbers are none a row, and give the rows.
    Each entry of the noise follows, and then each of the state. It gives the action, or a tuple of
    a named action's parts and the next state's entries.

    Categories are positions in their vocabulary. So are discrete actions, unless all their labels
    are integers. Among candidates the action is a position in the list.
    """

    items: Tensor
    answers: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.networks = policy, nn.ModuleDict(policy.networks)
        self.plan = list(no_plan(policy.spec))
        self.embedder = policy.embedder.module if policy.embedder else None
        self.obs, self.actions = _Scaler(policy.scalers.obs), Actions(policy)
        filling, space = policy.spec.observations.filling, policy.spec.actions
        self.filler = _Filler(filling) if filling else None
        self.limited_choices, self.gives_positions = (
            policy.limited_choices,
            bool(self.actions.positional),
        )
        if isinstance(space, CandidateSet):
            self.gives_positions = bool(space.column) or not space.has_whole_ids
        self.takes_lists = isinstance(space, CandidateSet) and bool(space.column)
        self.holds_items = isinstance(space, CandidateSet) and not space.column
        if self.holds_items:
            table = policy.offer_reader.whole_table
            order = table.order()
            answers = order if self.gives_positions else table.answers[order].astype(np.int64)
            self.register_buffer("items", torch.tensor(table.features[order]))
            self.register_buffer("answers", torch.tensor(answers))
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        policy, seen = self.policy, list(inputs)
        state = {name: seen.pop() for name in reversed([*policy.first_state])}
        noise = {name: seen.pop() for name in reversed([*policy.noise])}
        space, rows = policy.spec.observations, inputs[0].shape[0]
        candidates = seen.pop() if self.takes_lists else None
        mask = seen.pop() if policy.spec.has_masks or self.takes_lists else None
        known, previous = state.pop(LAST_KNOWN, None), state.pop(PREVIOUS, None)
        if self.holds_items:
            candidates = self.items.expand(rows, -1, -1)
            mask = torch.ones(candidates.shape[:2], dtype=torch.bool)
        if self.filler is not None:
            filled, known = self.filler(seen[0].reshape(rows, space.history, -1), known)
            seen[0] = filled if space.history > 1 else filled[:, 0]
        if self.embedder is not None:
            frames = [each.flatten(0, 1) if space.history > 1 else each for each in seen]
            numbers, images = self.embedder(*frames).float(), []
        elif space.size:
            numbers, images = self.obs(seen[0]), seen[1:]
        else:
            numbers, images = torch.zeros(rows, space.history), seen[space.is_empty :]
        pixels = [image.reshape(rows, space.history, -1) for image in images]
        flat_pixels = torch.cat(pixels, -1).flatten(1) if pixels else None
        obs = observation(numbers.reshape(rows, -1), flat_pixels, mask, candidates)
        nets = dict(self.networks.items())
        plan, wide = {name: state.pop(name) for name in self.plan}, policy.spec.for_networks
        distribution, later = decide(policy.algorithm, wide, nets, obs, noise, state)
        if plan:
            distribution = in_turn(policy.spec, distribution, plan[PLAYED])
        if self.limited_choices is not None:
            distribution, _ = self.limited_choices(distribution, mask, previous)
        chosen, later = played(policy.spec, distribution.mode(), {**later, **plan})
        chosen = self.answers[chosen] if self.holds_items else chosen
        outputs, numbers = self.actions(chosen, previous)
        if isinstance(self.limited_choices, LimitedLabels):
            numbers = self.limited_choices.labels[chosen].unsqueeze(1)
        previous = None if previous is None else numbers.clone()
        # Copies, since ONNX cannot give one tensor the names of both an input and an output.
        outputs += [later[name].clone() for name in (*policy.initial_state, *plan)]
        outputs += [each for each in (known, previous) if each is not None]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def labels_of(self, output: np.ndarray) -> np.ndarray:
        """The discrete actions that an output stands for."""
        if not self.gives_positions or self.takes_lists:
            return output
        if self.holds_items:
            return self.policy.offer_reader.whole_table.answers[output]
        return labels_at(self.policy.spec.actions, output.reshape(len(output), -1))


class _Scaler(nn.Module):
    shift: Tensor
    scale: Tensor
    limits: Tensor | None

    def __init__(self, scaler: Affine | None) -> None:
        super().__init__()
        self.register_buffer("shift", torch.tensor(scaler.shift if scaler else (0.0,)))
        self.register_buffer("scale", torch.tensor(scaler.scale if scaler else (1.0,)))
        limits = None
        if scaler and scaler.fences:
            limits = torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, len(scaler.shift))
            for position, *ends in scaler.fences:
                limits[:, position] = torch.tensor(ends)
        self.register_buffer("limits", limits)

    def forward(self, values: Tensor) -> Tensor:
        if self.limits is not None:
            values = values.maximum(self.limits[0]).minimum(self.limits[1])
        return (values - self.shift) / self.scale


class _Filler(nn.Module):
    """`Filling.over_windows`, in torch."""

    values: Tensor
    carried: Tensor
    source: Tensor
    marked: Tensor

    def __init__(self, filling: Filling) -> None:
        super().__init__()
        source = torch.arange(len(filling.values))  # among the numbers, and then the carried ones
        source[list(filling.carried)] = len(source) + torch.arange(len(filling.carried))
        self.register_buffer("source", source)
        self.register_buffer("values", torch.tensor(filling.values, dtype=torch.float32))
        for name in ("carried", "marked"):
            self.register_buffer(name, torch.tensor(getattr(filling, name), dtype=torch.int64))

    def forward(self, raw: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor | None]:
        missing = raw.isnan()
        if before is not None:
            known = [before]
            for seen in raw.index_select(2, self.carried).unbind(1):
                known.append(torch.where(seen.isnan(), known[-1], seen))
            raw = torch.cat([raw, torch.stack(known[1:], 1)], 2).index_select(2, self.source)
            before = known[1]
        filled = torch.where(raw.isnan(), self.values, raw)
        if len(self.marked):
            filled = torch.cat([filled, missing.float().index_select(2, self.marked)], 2)
        return filled, before
