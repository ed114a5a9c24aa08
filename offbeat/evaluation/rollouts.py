"""Running a policy in a Gymnasium environment."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from offbeat.algos.base import RECEIVED_REWARD
from offbeat.core.environments import EnvFacts, make_env
from offbeat.core.spaces import MASK_KEY, Continuous, Discrete, ObservationSpace, choices_of
from offbeat.errors import InputError, listing
from offbeat.policy.lookup import ABSENT, inside
from offbeat.policy.observations import Rows, has_fields, joined, observation_rows
from offbeat.policy.policy import Policy, labels_at, load_policy
from offbeat.policy.written.actions import codes_for, numbers_for, shown
from offbeat.policy.written.columns import Columns, shortest_decimals
from offbeat.policy.written.kinds import Rule, WrittenPolicy, load_written
from offbeat.policy.written.names import UNIFORM, is_written, policy_name

if TYPE_CHECKING:  # importing it is slow, and sets a variable in the environment
    import gymnasium as gym

logger = logging.getLogger(__name__)

LONGEST_EPISODE = 10_000  # for an environment that has no time limit of its own
_AT_ONCE = 32


@dataclass
class Rollout:
    """One episode. There is one more observation than there are steps."""

    observations: list[Any] = field(default_factory=list)
    masks: list[np.ndarray] = field(default_factory=list)  # one an observation, if any are given
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False
    state: dict[str, np.ndarray] = field(default_factory=dict)  # the policy's, after the last step

    def observe(self, obs: Any, info: Mapping[str, Any], space: "gym.Space") -> Self:
        self.observations.append(_copy_in_order(obs, space))
        holder = obs if isinstance(obs, Mapping) and MASK_KEY in obs else info
        if MASK_KEY in holder:
            self.masks.append(np.array(holder[MASK_KEY], bool))
        return self


# From episodes under way to their next actions, and each action's log-probability if known.
Controller = Callable[[Sequence[Rollout]], tuple[np.ndarray, np.ndarray | None]]


def controller_for(
    policy: Policy | str | Callable[..., Any], env: EnvFacts, *, sample: bool, seed: int
) -> Controller:
    """For a policy, a function, or any POLICY by its name."""
    if isinstance(policy, Policy):
        return policy_controller(policy, env, sample=sample, seed=seed)
    if not is_written(name := policy_name(policy)):
        return policy_controller(load_policy(name), env, sample=sample, seed=seed)
    if name == UNIFORM:
        return random_controller(env, seed)
    return _written_controller(load_written(name, env.actions), env)


def policy_controller(policy: Policy, env: EnvFacts, *, sample: bool, seed: int) -> Controller:
    env.check_fits(policy.spec.observations, policy.spec.actions, "the policy")
    policy, random = policy.unnamed, np.random.default_rng(seed)

    space, choices = policy.spec.observations, policy.spec.actions

    is_changed = space.derivation or any(field.column[:1] == "-" for field in space.fields)

    def rows_of(obs: Any) -> Rows:
        if space.is_empty:
            return observation_rows(space, None)
        if is_changed:  # by position, raw numbers would pass for derived ones
            return observation_rows(space, _by_raw_name(space, obs, env.id))
        if isinstance(obs, Mapping | tuple) and has_fields(space, obs):
            return observation_rows(space, obs)
        return observation_rows(space, _by_position(space, obs, env.id))

    def seen(rollout: Rollout) -> Rows:
        window = list(map(rows_of, rollout.observations[-space.history :]))
        return joined(window) if space.history > 1 else window[0]

    def control(rollouts: Sequence[Rollout]) -> tuple[np.ndarray, np.ndarray | None]:
        obs, mask = joined(list(map(seen, rollouts))), None
        if rollouts[0].masks and isinstance(choices, Discrete):
            mask = np.array([each.masks[-1] for each in rollouts])[:, np.array(choices.labels, int)]
            mask |= ~mask.any(axis=1, keepdims=True)  # the log never took any that is allowed
        state = {
            name: np.array([each.state.get(name, initial.numpy()) for each in rollouts])
            for name, initial in policy.first_state.items()
        }
        if RECEIVED_REWARD in state:
            state[RECEIVED_REWARD] = np.array(
                [[np.nan, *each.rewards[-1:]][-1] for each in rollouts]
            )
        actions, later = policy.step(obs, mask, not sample, random, state=state)
        for index, each in enumerate(rollouts):
            each.state = {name: values[index] for name, values in later.items()}
        if not sample or not policy.has_density:
            return actions, None
        return actions, policy.log_propensity(obs, actions, mask, state=state)

    return control


def random_controller(env: EnvFacts, seed: int) -> Controller:
    """Uniformly random actions."""
    random, space = np.random.default_rng(seed), env.actions

    def choose(rollouts: Sequence[Rollout]) -> tuple[np.ndarray, np.ndarray]:
        actions, log_prob = [], np.zeros(len(rollouts))
        for choice in choices_of(space):
            allowed = np.ones((len(rollouts), choice.size), bool)
            if rollouts[0].masks and isinstance(space, Discrete):
                allowed = np.array([each.masks[-1] for each in rollouts])
            codes = (allowed + random.random(allowed.shape)).argmax(1)
            actions.append(np.take(choice.labels, codes))
            log_prob -= np.log(allowed.sum(axis=1))
        return actions[0] if len(actions) == 1 else np.stack(actions, axis=1), log_prob

    if not isinstance(space, Continuous):
        return choose
    low, high = np.array(space.low), np.array(space.high)
    if not np.isfinite(high - low).all():
        raise InputError(
            f"--env {env.id} has unbounded actions, which cannot be drawn uniformly. "
            "Name another policy; to record, with --policy."
        )
    log_prob = -np.log((high - low)[high > low]).sum()
    return lambda rollouts: (
        random.uniform(low, high, (len(rollouts), len(low))),
        np.full(len(rollouts), log_prob),
    )


def _written_controller(policy: WrittenPolicy, env: EnvFacts) -> Controller:
    space, has_warned, policy.advice = env.actions, False, ""

    def control(rollouts: Sequence[Rollout]) -> tuple[np.ndarray, None]:
        nonlocal has_warned
        observations = [each.observations[-1] for each in rollouts]
        columns = _columns(observations, "obs")
        if isinstance(observations[0], Mapping):
            keys = {name.removeprefix("obs."): values for name, values in columns.items()}
            # A log that was recorded here has them as obs.KEY, and one rule should suit both.
            columns = columns | keys if isinstance(policy, Rule) else keys
        policy.reads(list(columns))
        given = policy.act(columns, len(rollouts))
        if not isinstance(space, Continuous):
            if ((codes := codes_for(policy.name, given, space)) < 0).any():
                part = int((codes < 0).any(axis=0).argmax())
                raise InputError(
                    f"{policy.name}: it gives {shown(given[codes[:, part].argmin(), part])}, but "
                    f"--env {env.id} takes {listing(choices_of(space)[part].labels)}."
                )
            return labels_at(space, codes[:, 0] if isinstance(space, Discrete) else codes), None
        numbers = numbers_for(policy.name, given, space).astype(np.float32)
        is_outside = numbers != numbers.clip(*np.array([space.low, space.high], np.float32))
        if is_outside.any() and not has_warned:
            has_warned = True
            logger.warning(
                "%s: it gives actions such as %s, which are clipped to the bounds of %s (%s).",
                *(policy.name, shown(given[is_outside][0]), env.id, space),
            )
        return numbers, None

    return control


def _columns(observations: Sequence[Any], name: str) -> Columns:
    """The parts of a Dict or a Tuple are named as in a recorded log."""
    if isinstance(first := observations[0], Mapping | tuple):
        keys = first if isinstance(first, Mapping) else range(len(first))
        parts = (_columns([each[key] for each in observations], f"{name}.{key}") for key in keys)
        return {own: values for part in parts for own, values in part.items()}
    values = np.array(observations)
    if values.dtype == np.float32:
        return {name: shortest_decimals(values)}
    is_image = values.dtype == np.uint8 and values.ndim > 2
    return {name: values if is_image or values.dtype == bool else values.astype(np.float64)}


def roll_out(
    env: EnvFacts, controller: Controller, episodes: int, seed: int, horizon: int | None = None
) -> Iterator[Rollout]:
    """Episode i starts from `reset(seed=seed + i)`. Several run at once, to batch the acting."""
    limit, seeds = horizon or env.time_limit or LONGEST_EPISODE, range(seed, seed + episodes)
    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(env.id, limit)) for _ in seeds[:_AT_ONCE]]
        for first in range(0, episodes, _AT_ONCE):
            pairs = [
                (each, Rollout().observe(*each.reset(seed=start), each.observation_space))
                for each, start in zip(envs, seeds[first:], strict=False)
            ]
            while going := [(e, run) for e, run in pairs if not (run.terminated or run.truncated)]:
                actions, log_probs = controller([rollout for _, rollout in going])
                for index, (each, rollout) in enumerate(going):
                    _step(each, rollout, actions[index])
                    if log_probs is not None:
                        rollout.log_probs.append(float(log_probs[index]))
            yield from (rollout for _, rollout in pairs)


def evaluate_in_env(
    policy: Policy | str | Callable[..., Any],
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
    controller = controller_for(policy, env, sample=sample, seed=seed)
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


def _step(env: "gym.Env", rollout: Rollout, action: Any) -> None:
    import gymnasium as gym

    space = env.action_space
    if isinstance(space, gym.spaces.Box):
        action = np.reshape(action, space.shape).clip(space.low, space.high).astype(space.dtype)
    elif isinstance(space, gym.spaces.Discrete):
        action = int(action)
    else:
        action = np.reshape(action, space.shape or ()).astype(space.dtype)
    obs, reward, terminated, truncated, info = env.step(action)
    rollout.observe(obs, info, env.observation_space)
    rollout.actions.append(action)
    rollout.rewards.append(float(reward))
    rollout.terminated, rollout.truncated = bool(terminated), bool(truncated)


def _copy_in_order(obs: Any, space: "gym.Space") -> Any:
    """An environment may reuse its arrays, and give a Dict's keys in any order."""
    import gymnasium as gym

    if isinstance(space, gym.spaces.Dict):
        return {key: _copy_in_order(obs[key], part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_copy_in_order, obs, space))
    return deepcopy(obs)


def _by_raw_name(space: ObservationSpace, obs: Any, env_id: str) -> Any:
    """The observation as the log's columns: either its parts are, or it is the only one."""
    names = space.raw_names
    for named in (obs, {names[0].partition(".")[0]: obs}, {names[0]: obs}):
        if isinstance(named, Mapping) and all(inside(named, name) is not ABSENT for name in names):
            return named
    raise InputError(
        f"The policy derives its observation from the columns {listing(names)}, "
        f"which --env {env_id} does not give by those names."
    )


def _by_position(space: ObservationSpace, obs: Any, env_id: str) -> np.ndarray:
    """An observation whose parts the log names otherwise: numbers in order, and then images."""
    parts = list(_leaves(obs, keep_masks=False))
    if sum(part.size for part in parts) != space.raw_size + space.pixels:
        parts = list(_leaves(obs, keep_masks=True))
    images = []
    for image in space.images:
        shapes = [part.squeeze().shape for part in parts]
        wanted = tuple(side for side in image.shape if side > 1)
        if (form := wanted if wanted in shapes else (image.size,)) not in shapes:
            raise InputError(
                f"--env {env_id} gives no image of shape {image.shape}, as the log has."
            )
        images.append(parts.pop(shapes.index(form)))
    return np.concatenate([part.ravel() for part in parts + images])


def _leaves(obs: Any, keep_masks: bool) -> Iterator[np.ndarray]:
    if isinstance(obs, Mapping | tuple):
        for key, part in obs.items() if isinstance(obs, Mapping) else enumerate(obs):
            if keep_masks or key != MASK_KEY:
                yield from _leaves(part, keep_masks)
    else:
        yield np.asarray(obs)
