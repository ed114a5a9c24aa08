"""The commonest request, one plain observation, without the steps that only others need.

For one row a call into NumPy or torch costs more than its arithmetic, and the general way makes
hundreds.
"""

from math import isfinite
from typing import Any, Self

import numpy as np

from offbeat.algos.base import Algorithm
from offbeat.algos.cql import CQL
from offbeat.algos.nets.actors import DeterministicActor, SquashedActor
from offbeat.algos.nets.encoders import Features
from offbeat.algos.nets.networks import Actor, Critics
from offbeat.core.preprocessing import fenced
from offbeat.core.spaces import Continuous
from offbeat.policy.policy import Policy

_NUMBERS = {int, float, bool}
_ZERO = np.float32(0)
_LARGEST = 1e12  # beyond which the general way judges whether the policy can act


class QuickReader:
    def __init__(self, policy: Policy) -> None:
        space = policy.spec.observations
        self._size = space.raw_size if not space.vocabularies and len(space.shape) == 1 else None
        self._codes = {
            field.name: field.categories and {w: at for at, w in enumerate(field.categories)}
            for field in space.fields
            if not (field.shape or field.keys or field.column.startswith("-"))
        }
        self._takes_names = len(self._codes) == len(space.fields)

    @classmethod
    def of(cls, policy: Policy) -> Self | None:
        """For a policy that takes nothing but the observation's own numbers."""
        spec, space = policy.spec, policy.spec.observations
        more = (
            *(policy.first_state, policy.noise, spec.has_masks, spec.has_rich_actions),
            *(space.images, space.filling, space.derivation, space.is_empty, space.history > 1),
        )
        return None if any(more) else cls(policy)

    def numbers(self, obs: Any) -> np.ndarray | None:
        """(1, 1, numbers), if `obs` is one observation with nothing odd about it."""
        if type(obs) is dict and self._takes_names:
            try:
                obs = [words[obs[n]] if words else obs[n] for n, words in self._codes.items()]
            except (KeyError, TypeError):
                return None
        elif type(obs) is not list or len(obs) != self._size:
            return None
        # NaN passes no comparison.
        is_plain = _NUMBERS.issuperset(map(type, obs)) and sum(map(abs, obs)) < _LARGEST
        return np.array([[obs]], np.float32) if is_plain else None


class QuickActor:
    """One network of dense layers, whose greedy action is its largest output or their tanh."""

    def __init__(self, policy: Policy, network: Any) -> None:
        self._space, scalers = policy.spec.actions, policy.scalers
        self._fences = scalers.obs.fences if scalers.obs else ()
        own = (scalers.obs.shift, scalers.obs.scale) if scalers.obs else ((0,), (1,))
        self._shift, self._scale = np.array(own, np.float32)
        features = network.features
        self._source, self._code = features.source.numpy(), features.code.numpy()
        self._is_number = self._code < 0 if features.has_categories else None
        first = 0 if isinstance(network, Critics) else ...
        self._layers = [(e.weight[first].numpy(), e.bias[first].numpy()) for e in network.body]
        if isinstance(space := self._space, Continuous):
            own = (scalers.action.shift, scalers.action.scale) if scalers.action else ((0,), (1,))
            self._centre, self._reach = np.array(own, np.float64)
            self._low, self._high = np.array([space.low, space.high], np.float32)

    @classmethod
    def of(cls, policy: Policy) -> Self | None:
        [network, *others] = policy.networks.values()
        is_usual = (
            type(policy.algorithm).act in (Algorithm.act, CQL.act)
            and type(network) in (Actor, DeterministicActor, SquashedActor, Critics)
            and type(network.features) is Features
            and policy.spec.actions.kind in ("discrete", "continuous")
        )
        is_alone = not (others or policy.embedder or (is_usual and network.body.norm))
        return cls(policy, network) if is_usual and is_alone and QuickReader.of(policy) else None

    def greedy(self, numbers: np.ndarray) -> Any:
        """For one row. None if it is not finite."""
        x = (fenced(numbers, self._fences) - self._shift) / self._scale
        if self._is_number is not None:
            x = np.where(self._is_number, (x := x[self._source]), x == self._code)
        *hidden, (weight, bias) = self._layers
        for inner, offset in hidden:
            x = x.dot(inner)
            x += offset
            np.maximum(x, _ZERO, out=x)
        x = x.dot(weight) + bias
        if not isfinite(sum(x.tolist())):
            return None
        if not isinstance(space := self._space, Continuous):
            return space.labels[x.argmax()]  # type: ignore[union-attr]
        raw = (np.tanh(x[: space.size]) * self._reach + self._centre).astype(np.float32)
        return np.minimum(np.maximum(raw, self._low), self._high).reshape(space.shape).tolist()
