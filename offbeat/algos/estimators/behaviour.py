"""A cross-fitted model of the policy that made a log, for judging other policies against it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from offbeat.algos.base import Adam, Algorithm, Batch, Loss, Networks, Phase, Step, setting
from offbeat.algos.estimators.folds import CLOCK_SIZE, FOLDS, mean_over_other_folds, of_own_fold
from offbeat.algos.nets.candidates import Scorer, offered
from offbeat.algos.nets.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    MultiCategorical,
    PartlyCertain,
)
from offbeat.algos.nets.layers import MLP
from offbeat.algos.nets.mixed import ChoicesThenAmounts, MixedCoder
from offbeat.algos.nets.networks import make_encoder
from offbeat.algos.nets.observation import Observation
from offbeat.core.spaces import CandidateSet, Mixed, choices_of
from offbeat.core.spec import DataSpec

_COMPONENTS = 4  # one Gaussian would take the gap between two habits for the likeliest action
_SMALLEST_STD = 0.03


@dataclass(frozen=True, kw_only=True)
class Behaviour(Algorithm):
    name = "behaviour"
    handles = ("discrete", "multi-discrete", "continuous", "mixed", "candidates")

    hidden: tuple[int, ...] = setting((64, 64), low=1)
    lr: float = setting(3e-3)

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "clock", "fold")

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        kinds = {"mixed": TimedMixedActors, "candidates": TimedScorers}
        return {"actor": kinds.get(spec.actions.kind, TimedActors)(spec, self)}

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        return (Phase("actor", self.actor_loss, {"actor": Adam(self.lr, "cosine")}),)

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        policies = nets["actor"](batch["obs"], batch["clock"])
        log_prob = policies.log_prob(batch["action"].expand(FOLDS, *batch["action"].shape))
        return Loss(mean_over_other_folds(-log_prob, batch["fold"]))


@dataclass(frozen=True)
class Mixture:
    """Of Gaussians, whose parameters are (..., components, actions)."""

    logits: Tensor
    mean: Tensor
    log_std: Tensor
    vary: Tensor | None = None  # the other actions are certain

    @classmethod
    def of(cls, output: Tensor, vary: Tensor | None = None) -> "Mixture":
        parts = output.unflatten(-1, (_COMPONENTS, -1))
        mean, spread = parts[..., 1:].chunk(2, -1)
        return cls(parts[..., 0], mean, (spread.sigmoid() + _SMALLEST_STD).log(), vary)

    def mode(self) -> Tensor:
        return self._component(self.logits.argmax(-1)).mean

    def sample(self, generator: torch.Generator) -> Tensor:
        return self._component(Categorical(self.logits).sample(generator)).sample(generator)

    def log_prob(self, action: Tensor) -> Tensor:
        normals = Gaussian(self.mean, self.log_std)
        if self.vary is not None:
            normals = PartlyCertain(self.mean, self.log_std, self.vary.unsqueeze(-2))
        each = normals.log_prob(action.unsqueeze(-2))
        return (self.logits.log_softmax(-1) + each).logsumexp(-1)

    def _component(self, index: Tensor) -> Gaussian:
        rows = torch.arange(len(index))
        return Gaussian(self.mean[rows, index], self.log_std[rows, index])


class TimedActors(nn.Module):
    def __init__(self, spec: DataSpec, algorithm: Algorithm) -> None:
        super().__init__()
        self.features = make_encoder(spec, algorithm)
        self.choices = [choice.size for choice in choices_of(spec.actions)]
        outputs = sum(self.choices) or _COMPONENTS * (1 + 2 * spec.actions.size)
        self.body = MLP(self.features.size + CLOCK_SIZE, algorithm.hidden, outputs, FOLDS)

    def forward(self, obs: Observation, clock: Tensor, fold: Tensor | None = None) -> Distribution:
        """A distribution for each fold and row or, given each row's `fold`, for each row."""
        output = _own(self.body(torch.cat([self.features(obs), clock], -1)), fold)
        if len(self.choices) == 1:
            return Categorical(obs.allowed(output))
        if self.choices:
            return MultiCategorical(tuple(map(Categorical, output.split(self.choices, -1))))
        return Mixture.of(output)


class TimedMixedActors(nn.Module):
    def __init__(self, spec: DataSpec, algorithm: Algorithm) -> None:
        super().__init__()
        assert isinstance(spec.actions, Mixed)
        self.features, self.coder = make_encoder(spec, algorithm), MixedCoder(spec.actions)
        inputs, labels = self.features.size + CLOCK_SIZE, sum(self.coder.sizes)
        outputs = _COMPONENTS * (1 + 2 * self.coder.amounts)
        self.choices = MLP(inputs, algorithm.hidden, labels, FOLDS)
        self.amounts = MLP(inputs + labels, algorithm.hidden, outputs, FOLDS)

    def forward(self, obs: Observation, clock: Tensor, fold: Tensor | None = None) -> Distribution:
        seen = torch.cat([self.features(obs), clock], -1)

        def amounts(choices: Tensor, vary: Tensor) -> Mixture:
            given = torch.cat([seen.expand(*choices.shape[:-1], -1), choices], -1)
            return Mixture.of(_own(self.amounts(given), fold), vary)

        return ChoicesThenAmounts(self.coder, _own(self.choices(seen), fold), amounts, True)


class TimedScorers(nn.Module):
    def __init__(self, spec: DataSpec, algorithm: Algorithm) -> None:
        super().__init__()
        assert isinstance(spec.actions, CandidateSet)
        self.features = make_encoder(spec, algorithm)
        inputs = self.features.size + CLOCK_SIZE
        self.body = Scorer(inputs, spec.actions, algorithm.hidden, 1, FOLDS)

    def forward(self, obs: Observation, clock: Tensor, fold: Tensor | None = None) -> Distribution:
        logits = self.body(torch.cat([self.features(obs), clock], -1), offered(obs)).squeeze(-1)
        return Categorical(obs.allowed(_own(logits, fold)))


def _own(output: Tensor, fold: Tensor | None) -> Tensor:
    return output if fold is None else of_own_fold(output, fold)
