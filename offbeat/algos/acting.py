"""Calling an algorithm's `act` with just the noise and the state that it declares."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offbeat.algos.base import Algorithm, Networks, Noise, State
from offbeat.algos.nets.distributions import Distribution
from offbeat.algos.nets.observation import Observation
from offbeat.core.spec import DataSpec

CENTRES = {"normal": 0.0, "uniform": 0.5}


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
    if centres := centred(algorithm.acting_noise(spec)):
        given["noise"] = noise or _for_rows(centres, rows, device)
    if initial := algorithm.initial_state(spec):
        given["state"] = state or _for_rows(initial, rows, device)
    result = algorithm.act(nets, obs, **given)
    return result if initial else (result, {})


def centred(noise: Mapping[str, Noise]) -> dict[str, Tensor]:
    """One row's noise for the greedy action."""
    return {name: torch.full(each.shape, CENTRES[each.kind]) for name, each in noise.items()}


def drawn(noise: Mapping[str, Noise], rows: int, generator: torch.Generator) -> dict[str, Tensor]:
    draws: dict[str, Any] = {"normal": torch.randn, "uniform": torch.rand}
    return {
        name: draws[each.kind]((rows, *each.shape), generator=generator)
        for name, each in noise.items()
    }


def _for_rows(entries: State, rows: int, device: torch.device) -> State:
    return {name: each.to(device).expand(rows, *each.shape) for name, each in entries.items()}
