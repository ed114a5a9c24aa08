"""Decision Transformer (Chen et al. 2021): clone the log, given the return that is still to come.

A step is one token, of its return to go, its observation, its number and the action before. The
paper has the user choose a return to aim for. Here that is by default a high expectile of those
that the log shows from such a step. The policy takes each reward off it or, if it is told none,
aims afresh.
"""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn

from offbeat.algos.base import (
    RECEIVED_REWARD,
    TAKEN_ACTION,
    Adam,
    Algorithm,
    Batch,
    Column,
    Loss,
    Networks,
    Phase,
    State,
    Step,
    WholeLog,
    Window,
    setting,
)
from offbeat.algos.losses import expectile_loss
from offbeat.algos.nets.distributions import Distribution
from offbeat.algos.nets.observation import Observation
from offbeat.algos.nets.sequences import Aim, Transformer
from offbeat.algos.suiting import Suited
from offbeat.core.columns import STEP_NUMBER
from offbeat.core.spaces import choices_of
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class DecisionTransformer(Algorithm):
    name = "dt"
    handles = ("discrete", "multi-discrete", "continuous")
    fixed_settings = ("context", "width")
    presets = {
        "d4rl": {"context": 20, "width": 128, "hidden": (512,) * 3, "lr": 1e-4, "dropout": 0.1}
    }

    gamma: float = setting(1.0, high=1)
    hidden: tuple[int, ...] = setting((128, 128), low=1)  # of each block's dense layer
    width: int = setting(64, low=1)  # of a token
    context: int = setting(8, low=2, high=256)  # steps
    target_return: float | None = setting(None, low=-math.inf)  # in the log's units
    expectile: float = setting(0.99, high=1)  # of the logged returns, if none is given
    dropout: float = setting(0.0, high=0.9)
    lr: float = setting(1e-3)
    weight_decay: float = setting(1e-4)
    warm_up: int = setting(100)

    def suited_to(self, traits: Traits, spec: DataSpec) -> Suited:
        return {"batch_size": 64}  # a row is a whole context

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "return_to_go")

    def extra_columns(self, spec: DataSpec) -> dict[str, Column]:
        return {STEP_NUMBER: Column(dtype="int64", source="step")}

    def sample(self, window: Window, index: Tensor, rng: Generator) -> dict[str, Tensor]:
        """Each row with the steps that follow it. Those past its episode's end are not `real`."""
        ahead = index[:, None] + torch.arange(self.context, device=index.device)
        rows = ahead.minimum(window.last[index, None])
        batch = {name: each for name, each in window.rows(rows).items() if name != "weight"}
        before = (rows - 1).maximum(window.first[index, None])
        return batch | {"previous_action": window["action"][before], "real": rows == ahead}

    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        return {"actor": Transformer(spec, self), "aim": Aim(spec, self)}

    def prepare_networks(self, nets: Networks, log: WholeLog) -> None:
        nets["aim"].fit(log)

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        adam = Adam(self.lr, "cosine", self.weight_decay, warmup=self.warm_up)
        return (
            Phase("actor", self.actor_loss, {"actor": adam}, clip_norm=0.25),
            Phase("aim", self.aim_loss, {"aim": adam}),
        )

    def actor_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        obs = batch["obs"].mapped(lambda part: part.flatten(0, 1))
        steps, real = batch[STEP_NUMBER].flatten(), batch["real"]
        aim = nets["aim"].features_of(batch["return_to_go"].flatten(), steps)
        tokens = nets["actor"].tokens(obs, aim, batch["previous_action"].flatten(0, 1), steps)
        outputs = nets["actor"](tokens.unflatten(0, real.shape), real).flatten(0, 1)
        policy = nets["actor"].distribution(outputs, obs)
        log_prob = policy.log_prob(batch["action"].flatten(0, 1)).view_as(real)
        return Loss(-(log_prob * real).sum(-1) / real.sum(-1))

    def aim_loss(self, nets: Networks, batch: Batch, step: Step) -> Loss:
        first = batch["obs"].mapped(lambda part: part[:, 0])
        error = batch["return_to_go"][:, 0] - nets["aim"](first, batch[STEP_NUMBER][:, 0])
        return Loss(expectile_loss(error / nets["aim"].spread, self.expectile))

    def acts_with(self, spec: DataSpec) -> tuple[str, ...]:
        return ("actor", "aim")

    def initial_state(self, spec: DataSpec) -> State:
        target = math.nan if self.target_return is None else float(self.target_return)
        return {
            "return_to_go": torch.tensor(target),  # in the log's units
            "tokens": torch.zeros(self.context - 1, self.width),
            "steps": torch.tensor(0),
            TAKEN_ACTION: torch.zeros(len(choices_of(spec.actions)) or spec.actions.size),
            RECEIVED_REWARD: torch.tensor(math.nan),
        }

    def act(  # type: ignore[override]
        self, nets: Networks, obs: Observation, state: State
    ) -> tuple[Distribution, State]:
        steps, aim, actor = state["steps"], nets["aim"], nets["actor"]
        later = (state["return_to_go"] - state[RECEIVED_REWARD]) / max(self.gamma, 1e-6)
        wanted = torch.where(steps > 0, later, state["return_to_go"]) / aim.reward_unit
        wanted = torch.where(wanted.isnan(), aim(obs, steps), wanted)
        token = actor.tokens(obs, aim.features_of(wanted, steps), state[TAKEN_ACTION], steps)
        tokens = torch.cat([state["tokens"], token.unsqueeze(1)], 1)
        real = torch.arange(self.context - 1, -1, -1) <= steps.unsqueeze(1)
        return actor.distribution(actor(tokens, real)[:, -1], obs), {
            **state,
            "return_to_go": wanted * aim.reward_unit,
            "tokens": tokens[:, 1:],
            "steps": steps + 1,
            RECEIVED_REWARD: torch.full_like(wanted, math.nan),
        }
