"""How the networks do on rows that they are not trained on."""

import torch

from offbeat.algos.base import Algorithm
from offbeat.algos.nets.observation import with_observations
from offbeat.core.spaces import Continuous
from offbeat.core.spec import DataSpec
from offbeat.learners.phase import Tensors, evaluate
from offbeat.learners.update import Update

_NEAR = 0.2  # a tenth of an action's range


@torch.no_grad()
def assess(
    algorithm: Algorithm, spec: DataSpec, update: Update, batch: Tensors
) -> dict[str, float]:
    """The noise is the same in every call, so that a change in a loss is the networks' doing."""
    noise = update.noise(range(len(update.runners)), len(batch["obs"]), count=-1)
    inputs, losses = {**batch, **noise, **update.step_inputs()}, {}
    for runner in update.runners:
        means, _, shares = evaluate(runner.phase, update.networks, update.total, inputs)
        name = f"{runner.phase.name}_loss"
        losses[name] = float(means[name])
        inputs |= shares
    if "action" not in batch:
        return losses
    chosen = algorithm.act(update.networks, with_observations(batch)["obs"]).mode()
    agrees = (chosen - batch["action"]).abs() <= _NEAR * isinstance(spec.actions, Continuous)
    return losses | {"action_agreement": float(agrees.float().mean())}
