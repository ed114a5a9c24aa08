"""Calling an algorithm's `act` with just the noise and the state that it declares."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offbeat.algos.base import Algorithm, Networks, State
from offbeat.algos.nets.distributions import Distribution
from offbeat.algos.nets.observation import Observation
from offbeat.core.spec import DataSpec

_CENTRES = {"normal": 0.0, "uniform": 0.5}


def decide(
    algorithm: Algorithm,
    spec: DataSpec,
    nets: Networks,
    obs: Observation,
    noise: Mapping[str, Tensor] | None = None,
    state: State | None = None,
) -> tuple[Distribution, State]:
    """By default the noise lies at its centre, and each row is the first step of an episode."""
    rows, device = obs.numbers.shape[0], obs.numbers.device
    given: dict[str, Any] = {}
    if wanted := algorithm.acting_noise(spec):
        given["noise"] = noise or {
            name: torch.full((rows, *each.shape), _CENTRES[each.kind], device=device)
            for name, each in wanted.items()
        }
    if initial := algorithm.initial_state(spec):
        given["state"] = state or {
            name: each.to(device).expand(rows, *each.shape) for name, each in initial.items()
        }
    result = algorithm.act(nets, obs, **given)
    return result if initial else (result, {})
