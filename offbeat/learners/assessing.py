"""How the networks do on rows that they are not trained on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from offbeat.algos.acting import decide
from offbeat.algos.base import Algorithm
from offbeat.algos.nets.observation import with_observations
from offbeat.algos.sampling import Window
from offbeat.core.spaces import Continuous, Mixed
from offbeat.core.spec import DataSpec
from offbeat.learners.feeding.batches import sampled
from offbeat.learners.phase import Tensors, evaluate, requiring_gradients
from offbeat.learners.update import Update

_NEAR = 0.2  # a tenth of an action's range


def assess(
    algorithm: Algorithm, spec: DataSpec, update: Update, batch: Tensors
) -> dict[str, float]:
    """The noise is the same in every call, so that a change in a loss is the networks' doing."""
    rows = batch
    if algorithm.has_sampler:
        every_row = torch.arange(len(batch["obs"]), device=update.device)
        rows = sampled(algorithm, Window(batch), every_row, seed=(0,))
    with _in_eval_mode(nn.ModuleDict(update.networks)), update.random.seeding_dropout(-1):
        losses = _losses(update, rows)
        # The state at a logged row is not known, and so neither is the policy's action there.
        if "action" not in batch or algorithm.initial_state(spec):
            return losses
        with torch.no_grad():
            policy, _ = decide(algorithm, spec, update.networks, with_observations(batch)["obs"])
    chosen, logged = policy.mode(), batch["action"]
    if isinstance(spec.actions, Continuous):
        near = torch.full_like(logged, _NEAR)
        for choice in spec.actions.choices if isinstance(spec.actions, Mixed) else ():
            near[:, choice.entry] = 0.5 / len(choice.labels)
        agrees = (chosen - logged).abs() <= near
    else:
        agrees = chosen == logged
    return losses | {"action_agreement": float(agrees.float().mean())}


def _losses(update: Update, batch: Tensors) -> dict[str, float]:
    noise = update.noise(range(len(update.runners)), len(batch["obs"]), count=-1)
    inputs, losses = {**batch, **noise, **update.step_inputs()}, {}
    for phase in (runner.phase for runner in update.runners):
        # A loss may hold a gradient itself, as one with a gradient penalty does.
        with requiring_gradients([p for name in phase.trains for p in update.trainable[name]]):
            means, _, shares = evaluate(phase, update.networks, update.total, inputs)
        if not phase.start or update.count > phase.start:  # or it would pass for a plateau
            losses[f"{phase.name}_loss"] = float(means[f"{phase.name}_loss"].detach())
        inputs |= shares
    return losses


@contextmanager
def _in_eval_mode(networks: nn.Module) -> Iterator[None]:
    training = [module for module in networks.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
