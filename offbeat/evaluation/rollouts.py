"""Running a policy in a Gymnasium environment."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from offbeat.environments import EnvFacts, make_env
from offbeat.policy.policy import Policy

LONGEST_EPISODE = 10_000  # for an environment that has no time limit of its own
_AT_ONCE = 32

# From a batch of flat observations to their actions, and each action's log-probability if known.
Controller = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]


@dataclass
class Rollout:
    """One episode. There is one more observation than there are steps."""

    observations: list[np.ndarray]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False


def policy_controller(policy: Policy, env: EnvFacts, *, sample: bool, seed: int) -> Controller:
    env.check_fits(policy.spec.observations, policy.spec.actions, "the policy")
    random = np.random.default_rng(seed)

    def control(obs: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        actions = policy.act(obs, deterministic=not sample, seed=random)
        return actions, policy.log_prob(obs, actions) if sample else None

    return control


def roll_out(
    env: EnvFacts, controller: Controller, episodes: int, seed: int, horizon: int | None = None
) -> Iterator[Rollout]:
    """Episode i starts from `reset(seed=seed + i)`. Several run at once, to batch the acting."""
    limit = horizon or env.time_limit or LONGEST_EPISODE
    with ExitStack() as stack:
        envs = [
            stack.enter_context(make_env(env.id, limit)) for _ in range(min(episodes, _AT_ONCE))
        ]
        for first in range(0, episodes, _AT_ONCE):
            numbers = range(first, min(first + _AT_ONCE, episodes))
            pairs = [
                (each, Rollout([_flat(each.reset(seed=seed + number)[0])]))
                for each, number in zip(envs, numbers, strict=False)
            ]
            while going := [
                pair for pair in pairs if not (pair[1].terminated or pair[1].truncated)
            ]:
                actions, log_probs = controller(np.stack([r.observations[-1] for _, r in going]))
                for index, (each, rollout) in enumerate(going):
                    _step(each, rollout, actions[index])
                    if log_probs is not None:
                        rollout.log_probs.append(float(log_probs[index]))
            yield from (rollout for _, rollout in pairs)


def evaluate_in_env(
    policy: Policy,
    env_id: str,
    *,
    episodes: int = 10,
    seed: int = 0,
    gamma: float = 1.0,
    horizon: int | None = None,
    sample: bool = False,
) -> dict[str, Any]:
    """The policy's return, discounted by `gamma`, over at most `horizon` steps an episode."""
    env = EnvFacts.read(env_id)
    controller = policy_controller(policy, env, sample=sample, seed=seed)
    returns, lengths = [], []
    for rollout in roll_out(env, controller, episodes, seed, horizon):
        lengths.append(len(rollout.rewards))
        returns.append(float(np.dot(rollout.rewards, gamma ** np.arange(lengths[-1]))))
    return {
        "env": env_id,
        "episodes": episodes,
        "gamma": gamma,
        "return_mean": float(np.mean(returns)),
        "return_std": float(np.std(returns)),
        "return_min": min(returns),
        "return_max": max(returns),
        "length_mean": float(np.mean(lengths)),
        "returns": returns,
    }


def _step(env: gym.Env, rollout: Rollout, action: Any) -> None:
    space = env.action_space
    if isinstance(space, gym.spaces.Box):
        action = np.reshape(action, space.shape).clip(space.low, space.high).astype(space.dtype)
    else:
        action = int(action)
    obs, reward, terminated, truncated, _ = env.step(action)
    rollout.observations.append(_flat(obs))
    rollout.actions.append(action)
    rollout.rewards.append(float(reward))
    rollout.terminated, rollout.truncated = bool(terminated), bool(truncated)


def _flat(obs: Any) -> np.ndarray:
    if isinstance(obs, Mapping | tuple):
        return np.concatenate(
            [_flat(part) for part in (obs if isinstance(obs, tuple) else obs.values())]
        )
    return np.array(obs, np.float32).ravel()
