"""Small stateless pieces that algorithms share."""

import torch
from torch import Tensor

from offbeat.algos.base import Batch, Loss, Networks, Noise, Step
from offbeat.core.spec import DataSpec

ADVANTAGE_SIZE = {"squared_advantage": 0.01}  # a value phase's running mean, and its rate


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """Squared error, weighted `expectile` where it is positive and `1 - expectile` elsewhere."""
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


def advantage_weights(scaled_advantage: Tensor, cap: float) -> Tensor:
    """`min(exp(x), cap)`, without overflow, and without weights so small that they are denormal."""
    return scaled_advantage.clamp(-30, 80).exp().clamp(max=cap)


def td_loss(q: Tensor, batch: Batch, next_value: Tensor) -> Tensor:
    """Each row's squared Bellman error, averaged over the stacked critics."""
    return (q - (batch["reward"] + batch["discount"] * next_value)).square().mean(0)


def smoothed(action: Tensor, noise: Tensor, std: float, clip: float) -> Tensor:
    """TD3's target action: moved by clipped noise, and kept within bounds."""
    return (action + (std * noise).clamp(-clip, clip)).clamp(-1, 1)


def relative_to_batch(q: Tensor) -> Tensor:
    """Q over the batch's mean |Q|. With several learners, each takes it over its own rows."""
    return q / q.detach().abs().mean().clamp(min=1e-6)


def implicit_critic_loss(nets: Networks, batch: Batch) -> Loss:
    """IQL's: Q is backed up from V, and so never asked about an action that was not logged."""
    with torch.no_grad():
        next_value = nets["value"](batch["next_obs"])
    q = nets["critics"](batch["obs"], batch["action"])
    return Loss(td_loss(q, batch, next_value), metrics={"q_mean": q})


def implicit_value_loss(nets: Networks, batch: Batch, expectile: float) -> Loss:
    """IQL's: V is an upper expectile of the logged actions' Q. It shares their advantage."""
    q = nets["target_critics"](batch["obs"], batch["action"]).amin(0)
    value = nets["value"](batch["obs"])
    advantage = q - value
    return Loss(
        expectile_loss(advantage, expectile),
        metrics={"value_mean": value},
        shares={"advantage": advantage},
        observed={"squared_advantage": advantage.square()},
    )


def relative_advantage(batch: Batch, step: Step) -> Tensor:
    """Over its running root mean square, and so the same whatever the rewards' units."""
    return batch["advantage"] / (step.running["squared_advantage"] + 1e-8).sqrt()


def penalised_td3_loss(
    nets: Networks, batch: Batch, smoothing: tuple[Tensor, float, float], penalty: float
) -> Loss:
    """ReBRAC's: the target is lowered by the distance from the next action, if the log has one."""
    with torch.no_grad():
        action = smoothed(nets["target_actor"](batch["next_obs"]).mode(), *smoothing)
        distance = batch["has_next_action"] * (action - batch["next_action"]).square().sum(-1)
        next_q = nets["target_critics"](batch["next_obs"], action).amin(0)
    q = nets["critics"](batch["obs"], batch["action"])
    return Loss(td_loss(q, batch, next_q - penalty * distance), metrics={"q_mean": q})


def flow_noise(spec: DataSpec) -> dict[str, Noise]:
    """What `Flow.loss` takes."""
    return {"start": Noise((spec.actions.size,)), "time": Noise((), "uniform")}
