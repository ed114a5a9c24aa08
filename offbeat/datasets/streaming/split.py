"""Setting episodes aside, so that a policy can be judged on data it never saw."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from offbeat.core.documents import DocumentFormat
from offbeat.core.preprocessing import Fences
from offbeat.core.spec import Statistics
from offbeat.datasets.cache import cache_root
from offbeat.datasets.columns.rows import hashed, to_numpy
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import PreparedStore, measure, read_shard, trained_rows
from offbeat.errors import InputError
from offbeat.runtime.engines import AUTO, Placement
from offbeat.runtime.pipelines import map_items

TIME_BLOCKS = 50


@dataclass(frozen=True)
class Split:
    """Which rows are held out: episodes by their hash, or time blocks of one continuing log."""

    share: float
    seed: int
    continuing_steps: int | None = None  # the log's length, if it is a single episode

    @classmethod
    def of(cls, store: PreparedStore, share: float, seed: int) -> "Split":
        counts = store.manifest.accounting
        is_continuing = counts.episodes == 1 and "group" not in store.manifest.columns
        return cls(share, seed, counts.transitions if is_continuing else None)

    def held_out(self, shard: pa.Table) -> np.ndarray:
        if not self.share:
            return np.zeros(len(shard), bool)
        salt = hashed(np.array([self.seed + 1], np.uint64))
        if self.continuing_steps is None:
            unit = shard["group" if "group" in shard.column_names else "episode"]
            return hashed(to_numpy(unit) ^ salt) / 2.0**64 < self.share
        blocks = min(TIME_BLOCKS, self.continuing_steps)
        ranked = np.argsort(hashed(np.arange(blocks, dtype=np.uint64) ^ salt))
        # The final observation belongs to the last block.
        block = np.minimum(to_numpy(shard["step"]) * blocks // self.continuing_steps, blocks - 1)
        return np.isin(block, ranked[: max(1, round(self.share * blocks))])


@dataclass(frozen=True)
class Census:
    """What a split leaves for training."""

    transitions: tuple[int, ...]  # one count a shard
    statistics: Statistics
    weight_sum: float
    held_out_episodes: int


_CENSUS_FORMAT = DocumentFormat("offbeat split census", 1, Census)


def take_census(store: PreparedStore, split: Split, placement: Placement = AUTO) -> Census:
    """Read from the manifest when nothing is held out; else counted once, and cached."""
    manifest = store.manifest
    if not split.share:
        counts = tuple(shard.transitions for shard in manifest.shards)
        return Census(counts, manifest.statistics, manifest.weight_sum or sum(counts), 0)
    key = hashlib.sha256(
        json.dumps([manifest.fingerprint, split.share, split.seed, manifest.fences]).encode()
    )
    folder = cache_root() / "splits"
    file = folder / f"{key.hexdigest()[:32]}.json"
    with suppress(InputError, OSError):
        return _CENSUS_FORMAT.loads(file.read(), file.name)

    on_ray = placement.prepares_on_ray(sum(shard.bytes for shard in manifest.shards))
    parts = list(map_items(partial(_count, split, manifest.fences), store.shards, on_ray=on_ray))
    census = Census(
        tuple(part.statistics.transitions for part in parts),
        sum((part.statistics for part in parts), Statistics()),
        sum(part.weight_sum for part in parts),
        sum(part.held_out_episodes for part in parts),
    )
    with suppress(OSError):  # a cache that cannot be written only costs time
        folder.make_folder()
        file.write(_CENSUS_FORMAT.dumps(census))
    return census


def _count(split: Split, fences: dict[str, Fences], place: Place) -> Census:
    shard = read_shard(place, kept=())
    held_out = split.held_out(shard)
    statistics, weight_sum = measure(shard, trained_rows(shard) & ~held_out, fences)
    begins = (to_numpy(shard["step"]) == 0) & ~to_numpy(shard["overlap"])
    episodes = 0 if split.continuing_steps else int((begins & held_out).sum())
    return Census((statistics.transitions,), statistics, weight_sum, episodes)
