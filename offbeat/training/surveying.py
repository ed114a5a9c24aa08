"""Measuring a log's traits."""

from collections.abc import Iterator

import numpy as np

from offbeat.algos.nets.counting import distinct_rows
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.prelearners.episodes import Episodes
from offbeat.prelearners.transforms import ScaleActions

SAMPLED_ROWS, _SAMPLED_BYTES = 200_000, 64 << 20
_MANY_TIMES = 40
_COMPARED_NUMBERS = 64  # of an observation, to tell whether it repeats


def sampled_blocks(data: OfflineData) -> Iterator[Episodes]:
    """Of the training rows. They depend on no seed, so that every run on a log sees the same."""
    blocks = [each for each in blocks_of(data.members, data.spec, False) if each.transitions]
    space = data.spec.observations
    left = min(SAMPLED_ROWS, _SAMPLED_BYTES // (8 * space.size + 2 * space.pixels + 1))
    for index in np.random.default_rng(0).permutation(len(blocks)):
        yield blocks[index].load()
        if (left := left - blocks[index].transitions) <= 0:
            return


def traits_of(data: OfflineData) -> Traits:
    columns = [_columns(episodes, data.spec) for episodes in sampled_blocks(data)]
    reward, terminated, starts, obs, changes = (
        np.concatenate(each) for each in zip(*columns, strict=True)
    )
    values, counts = np.unique(reward, return_counts=True)
    is_eventful = terminated | (reward != values[counts.argmax()])
    spec, accounting = data.spec, data.accounting
    sightings = distinct_rows(obs)[2] * (not spec.observations.images)
    moments = spec.statistics.reward
    return Traits(
        rows=spec.statistics.transitions,
        length=(length := _typical_length(data)),
        numbers=spec.observations.size + spec.observations.pixels,
        terminates=bool(accounting.terminated_episodes),
        ending_share=_ending_share(is_eventful, terminated, starts),
        reward_mean=moments.mean[0] if moments.count else 0.0,
        reward_spread=float(moments.std[0]) if moments.count else 0.0,
        wait=_wait(is_eventful, length),
        jitter=float(np.sqrt(changes.mean() / 2)) if len(changes) else 0.0,
        repeated_share=float(sightings[sightings >= _MANY_TIMES].sum() / len(obs)),
    )


def _columns(episodes: Episodes, spec: DataSpec) -> tuple[np.ndarray, ...]:
    own, obs = episodes.transition & ~episodes.overlap, episodes["obs"]
    compared = obs[own, :: -(-obs.shape[1] // _COMPARED_NUMBERS)]
    changes = np.zeros(0)
    if spec.actions.kind == "continuous":
        shares = ScaleActions()(episodes, spec)["action"] / 2
        follows = episodes.has_action[1:] & ~episodes.starts[1:]
        changes = np.square(np.diff(shares, axis=0)[follows]).mean(1)
    return (
        episodes["reward"][own],
        episodes["terminated"][own],
        episodes.starts[own],
        compared,
        changes,
    )


def _typical_length(data: OfflineData) -> float:
    """Of the episode that a row is in. Long episodes have more rows, and so count for more."""
    lengths = [manifest.profile.lengths for manifest in data.manifests]
    return max(each.mean[0] + each.variance[0] / each.mean[0] for each in lengths)


def _wait(is_eventful: np.ndarray, length: float) -> float:
    """No reward is further off than its episode is long, however few episodes have one."""
    if not is_eventful.any():
        return 0.0
    gaps = np.diff(np.flatnonzero(is_eventful), prepend=-1).astype(float)
    return min(float(gaps @ (gaps - 1) / 2 / gaps.sum()), length)


def _ending_share(is_eventful: np.ndarray, terminated: np.ndarray, starts: np.ndarray) -> float:
    stops = np.flatnonzero(is_eventful | np.append(starts[1:], True))
    return float(np.diff(stops, prepend=-1) @ terminated[stops] / len(starts))
