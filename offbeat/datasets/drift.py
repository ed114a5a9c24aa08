"""A sample of each of a log's columns, to be set beside another log's."""

from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import groupby
from math import ceil
from typing import Any

import numpy as np

from offbeat.core.distributions import Distribution, Distributions
from offbeat.core.offers import Offers
from offbeat.core.spaces import CandidateSet, Mixed, ObservationSpace, choices_of, entry_names
from offbeat.datasets.columns.rows import hashed
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.streaming.blocks import Block, blocks_of

_ROWS, _NUMBERS, _MOST_ENTRIES, _BLOCKS = 20_000, 1_000_000, 1000, 8
_KNOWN_ROWS, _HASHED_NUMBERS = 256, 32
_MISSING = " (missing)"
_Sample = tuple[str, np.ndarray, tuple[str, ...]]  # a name, the values, and any words


def distributions_of(data: OfflineData) -> Distributions:
    """Of the training rows."""
    sample, manifest = _sample(data, False), data.manifests[0]
    columns = tuple(Distribution.of(*each) for each in _columns(data, sample))
    hashes, counts = np.unique(_hashes(data.spec.observations, sample), return_counts=True)
    rows = int(counts.sum())
    coincidence = float(counts @ (counts - 1) + 2) / max(rows * (rows - 1), 2)
    known = tuple(hashes[counts == 1][:_KNOWN_ROWS].tolist())
    return Distributions(columns, manifest.columns, manifest.action_fields, known, coincidence)


def holds_rows_of(data: OfflineData, held_out: bool, earlier: Distributions) -> bool:
    """Whether far more of a run's training rows are here than chance would bring.

    It cannot tell in a log whose rows often recur.
    """
    blocks = [each for each in blocks_of(data.members, data.spec, held_out) if each.transitions]
    known, found = np.array(earlier.trained_rows, np.uint64), set[int]()
    by_chance = len(known) * earlier.coincidence * sum(block.transitions for block in blocks)
    for episodes in (block.load() for block in blocks if 3 * by_chance < len(known)):
        own = {name: episodes[name][episodes.keep] for name in ("obs", "reward")}
        found.update(known[np.isin(known, _hashes(data.spec.observations, own))].tolist())
    return len(found) > 3 * by_chance + 5


def _hashes(space: ObservationSpace, rows: Mapping[str, np.ndarray]) -> np.ndarray:
    """Without categories, whose codes differ from log to log."""
    places = [at for at in range(space.raw_size) if at not in space.vocabularies]
    values = np.c_[rows["obs"][:, places[:_HASHED_NUMBERS]], rows["reward"]].astype(np.float32)
    start = np.zeros(len(values), np.uint64)
    return reduce(lambda sums, each: hashed(sums + each), values.view(np.uint32).T, start)


def moves(data: OfflineData, held_out: bool, earlier: Distributions) -> list[dict[str, Any]]:
    """For each column that both have. Those that have moved come first, and the furthest first."""
    now = {name: rest for name, *rest in _columns(data, _sample(data, held_out))}
    then, zeros = {each.name: each for each in earlier.columns}, np.zeros(_ROWS)
    for name in (each for each in now.keys() ^ then.keys() if each.endswith(_MISSING)):
        now.setdefault(name, [zeros, ()])
        then.setdefault(name, Distribution.of(name, zeros))
    found = [each.move(*now[name], len(then)) for name, each in then.items() if name in now]  # type: ignore[arg-type,call-arg]
    return sorted(found, key=lambda each: (not each["moved"], -each["distance"]))


def _sample(data: OfflineData, held_out: bool) -> dict[str, np.ndarray]:
    spec, space = data.spec, data.spec.actions
    lists = ["candidates"] * isinstance(space, CandidateSet)
    parts: dict[str, list[np.ndarray]] = {name: [] for name in ("obs", "action", "reward", *lists)}
    most = min(_ROWS, 1000 + _NUMBERS // max(spec.observations.size, 1))
    for block, share in _blocks(data, held_out):
        episodes = block.load()
        rows = np.flatnonzero(episodes.keep)
        count = min(ceil(most * share), len(rows))
        picked = np.sort(np.random.default_rng(0).choice(rows, count, replace=False))
        for name, found in parts.items():
            found.append(episodes[name][picked])
    return {name: np.concatenate(found) for name, found in parts.items()}


def _columns(data: OfflineData, columns: Mapping[str, np.ndarray]) -> Iterator[_Sample]:
    spec, space = data.spec, data.spec.actions
    yield from _entries(spec.observations, columns["obs"])
    if isinstance(space, CandidateSet):
        features = Offers.of(columns["candidates"][:: 1 + int(space.mean_count) // 4]).features
        for name, *rest in _entries(space.features, features):
            yield f"{space.column or 'candidates'}.{name}", *rest  # type: ignore[misc]
    else:
        action = columns["action"].reshape(len(columns["action"]), -1)
        choices: dict[int, Any] = dict(enumerate(choices_of(space)))
        choices |= {each.entry: each for each in space.choices} if isinstance(space, Mixed) else {}
        for at, name in enumerate(entry_names(data.manifests[0].action_fields)[:_MOST_ENTRIES]):
            yield name, action[:, at], tuple(map(str, choices[at].labels)) if at in choices else ()
    if spec.has_rewards:
        yield data.manifests[0].columns["reward"][0], columns["reward"], ()


def _entries(space: ObservationSpace, values: np.ndarray) -> Iterator[_Sample]:
    marks = space.filling.marked if space.filling else ()
    for at, name in enumerate(entry_names(space.fields)[:_MOST_ENTRIES]):
        words = space.vocabularies.get(at, ())
        is_known = values[:, at] >= 0 if words else ~np.isnan(values[:, at])
        if at in marks:  # what a log is filled with is its own
            is_known = values[:, space.raw_size + marks.index(at)] == 0
            yield name + _MISSING, 1.0 - is_known, ()
        if is_known.any():
            yield name, values[is_known, at], words


def _blocks(data: OfflineData, held_out: bool) -> Iterator[tuple[Block, float]]:
    """With the shares of the rows that they stand for.

    Shards that were written together hold episodes in the order of a hash, so one speaks for all,
    unless they hold pieces of longer episodes.
    """
    infos = [(at, info) for at, each in enumerate(data.manifests) for info in each.shards]
    pairs = zip(infos, blocks_of(data.members, data.spec, held_out), strict=True)
    filled = [((at, info.batch), block) for (at, info), block in pairs if block.transitions]
    total = sum(block.transitions for _, block in filled)
    for _, some in groupby(sorted(filled, key=lambda pair: pair[0]), lambda pair: pair[0]):
        blocks = [block for _, block in some]
        share = sum(block.transitions for block in blocks) / total
        is_cut = any(block.goes_on for block in blocks)
        chosen = blocks[:: ceil(len(blocks) / _BLOCKS)] if is_cut else blocks[:1]
        rows = sum(block.transitions for block in chosen)
        yield from ((block, share * block.transitions / rows) for block in chosen)
