"""Fitted Q evaluation (Le et al. 2019) over a finite horizon: the value of a given policy.

`next_action` is that policy's, and Q knows the time step. It improves no policy, and so is not in
the table of algorithms; `offbeat evaluate --data` runs it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, Target, setting
from offbeat.algos.estimators.folds import CLOCK_SIZE, FOLDS, mean_over_other_folds
from offbeat.algos.nets.candidates import CandidateFeatures, picked
from offbeat.algos.nets.layers import MLP
from offbeat.algos.nets.mixed import MixedCoder
from offbeat.algos.nets.networks import make_encoder, one_hot
from offbeat.algos.nets.observation import Observation
from offbeat.core.spaces import ActionSpace, CandidateSet, Mixed, choices_of
from offbeat.core.spec import DataSpec


@dataclass(frozen=True, kw_only=True)
class FQE(Algorithm):
    name = "fqe"
    handles = ("discrete", "multi-discrete", "continuous", "mixed", "candidates")

    hidden: tuple[int, ...] = setting((128, 64), low=1)
    lr: float = setting(2e-3)
    tau: float = setting(0.2, high=1)  # values have to travel back over the whole horizon
    plan_size: int = setting(0)  # numbers after the clock's, of what the policy has planned

    def columns(self) -> tuple[str, ...]:
        now = ("obs", "action", "clock", "reward", "discount", "fold")
        return (*now, "next_obs", "next_action", "next_clock")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"critics": TimedCritics(spec, self)}

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        return (Phase("critic", self.critic_loss, {"critics": Adam(self.lr, "cosine")}),)

    def targets(self) -> dict[str, Target]:
        return {"target_critics": Target("critics", self.tau)}

    def acts_with(self, spec: DataSpec) -> tuple[str, ...]:
        return ()

    def critic_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        with torch.no_grad():
            later = batch["next_obs"], batch["next_action"], batch["next_clock"]
            target = batch["reward"] + batch["discount"] * nets["target_critics"](*later)[0]
        q = nets["critics"](batch["obs"], batch["action"], batch["clock"])[0]
        return Loss(mean_over_other_folds((q - target).square(), batch["fold"]), {"q_mean": q})


class TimedCritics(nn.Module):
    """Q(s, a, t) for each fold, as a mean reward times the share of the horizon that is left."""

    def __init__(self, spec: DataSpec, algorithm: Algorithm) -> None:
        super().__init__()
        self.features = make_encoder(spec, algorithm)
        space, self.coder = spec.actions, _coder(spec.actions)
        self.choices = [choice.size for choice in choices_of(space)]
        size = sum(self.choices) or space.size if self.coder is None else self.coder.size
        inputs = self.features.size + size + CLOCK_SIZE + getattr(algorithm, "plan_size", 0)
        *earlier, last = algorithm.hidden
        self.body, self.head = MLP(inputs, earlier, last, FOLDS), MLP(last, (), 1, FOLDS)

    def forward(self, obs: Observation, action: Tensor, clock: Tensor) -> tuple[Tensor, Tensor]:
        """(folds, rows) values, and the last hidden layer."""
        if isinstance(self.coder, CandidateFeatures):
            action = picked(obs, action)[:, 0]
        if self.coder is not None:
            action = self.coder(action)
        elif self.choices:
            action = one_hot(action, self.choices)
        hidden = self.body(torch.cat([self.features(obs), action, clock], -1)).relu()
        return self.head(hidden).squeeze(-1) * clock[:, 0], hidden


def _coder(space: ActionSpace) -> CandidateFeatures | MixedCoder | None:
    if isinstance(space, CandidateSet):
        return CandidateFeatures(space)
    return MixedCoder(space) if isinstance(space, Mixed) else None
