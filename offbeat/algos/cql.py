"""Conservative Q-learning, CQL(H) (Kumar et al. 2020): lower the Q of actions that were not logged.

For continuous actions it follows CORL's form: SAC with a tuned temperature and no entropy in the
backup, and a penalty from importance-weighted samples. For discrete actions it is double
Q-learning with the exact penalty and three-step targets, and its learning rate falls over the run.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from offbeat.algos.base import (
    Adam,
    Algorithm,
    Batch,
    Loss,
    Networks,
    Noise,
    Phase,
    Step,
    Target,
    setting,
)
from offbeat.algos.losses import td_loss
from offbeat.algos.nets.actors import LogWeight, SquashedActor
from offbeat.algos.nets.distributions import Categorical, Distribution
from offbeat.algos.nets.networks import Critics, taken
from offbeat.algos.nets.observation import Observation
from offbeat.algos.suiting import Suited, for_values
from offbeat.core.spaces import choices_of
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits

_LARGEST_LOG_MULTIPLIER = math.log(1e6)


@dataclass(frozen=True, kw_only=True)
class CQL(Algorithm):
    name = "cql"
    handles = ("discrete", "continuous", "candidates")
    presets = {
        "d4rl": {"penalty": 10.0, "actor_lr": 3e-5, "warm_up": 0, "hidden": (256, 256, 256)},
        "atari": {"penalty": 4.0, "critic_lr": 5e-5, "tau": 1.0, "target_period": 2000},
    }

    penalty: float = setting(1.0)
    tau: float = setting(0.005, high=1)
    target_period: int = setting(1, low=1)
    critic_lr: float = setting(3e-4)
    # The rest are for continuous actions.
    actor_lr: float = setting(3e-4)  # also that of the temperature
    samples: int = setting(10, low=1)  # from each of three sources, for each row
    warm_up: int | None = setting(None)  # updates of cloning; by default a tenth of the run
    target_gap: float | None = setting(None)  # if set, the penalty is tuned to reach it (Lagrange)

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        return for_values(traits)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward", "next_obs", "discount")

    def n_step(self, spec: DataSpec) -> int:
        return 3 if choices_of(spec.actions) else 1

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        if choices_of(spec.actions):
            return {"critics": Critics(spec, self, copies=1)}
        scalars = ("temperature",) if self.target_gap is None else ("temperature", "multiplier")
        networks = {"actor": SquashedActor(spec, self), "critics": Critics(spec, self)}
        return networks | {name: LogWeight() for name in scalars}

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        if choices_of(spec.actions):
            adam = Adam(self.critic_lr, "cosine")
            return (Phase("critic", self.discrete_loss, {"critics": adam}),)
        one, many = Noise((spec.actions.size,)), (self.samples, spec.actions.size)
        draws = {"now": Noise(many), "next": Noise(many), "uniform": Noise(many, "uniform")}
        actor, critic = Adam(self.actor_lr), Adam(self.critic_lr)
        phases = (
            Phase("critic", self.critic_loss, {"critics": critic}, noise={"backup": one, **draws}),
            Phase("actor", self.actor_loss, {"actor": actor}, noise={"action": one}),
            Phase("temperature", self.temperature_loss, {"temperature": actor}),
            Phase("multiplier", self.multiplier_loss, {"multiplier": critic}),
        )
        return phases[:-1] if self.target_gap is None else phases

    def targets(self) -> dict[str, Target]:
        return {"target_critics": Target("critics", self.tau, self.target_period)}

    def acts_with(self, spec: DataSpec) -> tuple[str, ...]:
        return ("critics",) if choices_of(spec.actions) else ("actor",)

    def act(self, nets: Networks, obs: Observation) -> Distribution:
        if "actor" in nets:
            return super().act(nets, obs)
        return Categorical(obs.allowed(nets["critics"].of_every_action(obs)[0]))

    def discrete_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            action = self.act(nets, batch["next_obs"]).mode()
            next_value = nets["target_critics"](batch["next_obs"], action)[0]
        values = nets["critics"].of_every_action(batch["obs"])
        q = taken(values, batch["action"])
        gap = (batch["obs"].allowed(values).logsumexp(-1) - q)[0]
        return Loss(td_loss(q, batch, next_value) + self.penalty * gap, {"q_mean": q, "gap": gap})

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            now, following = nets["actor"](batch["obs"]), nets["actor"](batch["next_obs"])
            action = following.draw(step.noise["backup"])[0]
            next_value = nets["target_critics"](batch["next_obs"], action).amin(0)
            noise = {name: step.noise[name].movedim(1, 0) for name in ("now", "next", "uniform")}
            flat = torch.full_like(noise["uniform"][..., 0], -action.shape[-1] * math.log(2))
            sources = now.draw(noise["now"]), following.draw(noise["next"])
            actions, log_density = zip(*sources, (2 * noise["uniform"] - 1, flat), strict=True)
        values = nets["critics"](batch["obs"], torch.cat([batch["action"][None], *actions]))
        q = values[:, 0]
        gap = ((values[:, 1:] - torch.cat(log_density)).logsumexp(1) - q).mean(0)
        loss = td_loss(q, batch, next_value) + self._multiplier(nets) * self.penalty * gap
        return Loss(loss, {"q_mean": q, "gap": gap}, shares={"gap": gap})

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        policy, temperature = nets["actor"](batch["obs"]), nets["temperature"]().exp()
        action, log_prob = policy.draw(step.noise["action"])
        warm_up = (step.total or 0) // 10 if self.warm_up is None else self.warm_up
        q = nets["critics"](batch["obs"], action).amin(0)
        gain = torch.where(step.count < warm_up, policy.log_prob(batch["action"]), q)
        metrics = {"entropy": -log_prob, "temperature": temperature}
        return Loss(temperature * log_prob - gain, metrics, shares={"log_prob": log_prob})

    def temperature_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        target_entropy = -batch["action"].shape[-1]
        return Loss(-nets["temperature"]() * (batch["log_prob"] + target_entropy))

    def multiplier_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        multiplier = self._multiplier(nets)
        excess = self.penalty * (batch["gap"] - self.target_gap)
        return Loss(-multiplier * excess, {"multiplier": torch.as_tensor(multiplier)})

    def _multiplier(self, nets: Networks) -> Tensor | float:
        if self.target_gap is None:
            return 1.0
        return nets["multiplier"]().clamp(max=_LARGEST_LOG_MULTIPLIER).exp()
