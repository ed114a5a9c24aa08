"""Setting rows aside, so that a policy can be judged on data it never saw."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from offbeat.core.documents import DocumentFormat
from offbeat.core.preprocessing import Fences
from offbeat.core.provenance import Holdout
from offbeat.core.spec import Statistics
from offbeat.datasets.cache import SPLITS_FOLDER, cache_root
from offbeat.datasets.columns.keeping import KEPT, ROW, group_entry
from offbeat.datasets.columns.rows import hashed, to_numpy
from offbeat.datasets.options import unix_time, unix_unit
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import PreparedStore, measure, read_shard, trained_rows
from offbeat.errors import InputError, MissingColumn, listing, printable
from offbeat.runtime.engines import AUTO, Placement
from offbeat.runtime.pipelines import map_items

TIME_BLOCKS = 50


@dataclass(frozen=True)
class Split:
    """Which rows are held out.

    A share goes by the hash of each episode or group, or by blocks of one continuing episode.
    """

    share: float
    seed: int
    continuing_steps: int | None = None  # the log's length, if it is a single episode
    units: tuple[str, ...] = ("group", "episode")  # the first that a shard has is hashed
    after: tuple[str, float] | None = None  # a time column, and its first value to be held out
    spans: tuple[tuple[int, int], ...] | None = None  # the log's rows outside them are held out
    others: tuple["Split", ...] = ()  # a row is held out only if all of these hold it out too

    @classmethod
    def of(cls, store: PreparedStore, share: float, seed: int) -> "Split":
        """By the store's declared group, if it has one."""
        return cls.by(store, Holdout(share, seed, store.manifest.columns.get("group", ())))

    @classmethod
    def by(cls, store: PreparedStore, holdout: Holdout) -> "Split":
        """Raises `MissingColumn` if the store lacks the group or the time that it goes by."""
        manifest, share, seed = store.manifest, holdout.share, holdout.seed
        if holdout.after is not None:
            return cls(0, 0, after=_first_held(store, holdout.after, holdout.time_column))
        declared = manifest.columns.get("group", ())
        if holdout.group and share and holdout.group != declared:
            if (entry := group_entry(holdout.group)) not in manifest.options.keep:
                raise MissingColumn(f"{manifest.name}: it has no group {listing(holdout.group)}.")
            return cls(share, seed, units=(KEPT + entry,))
        if holdout.group:
            return cls(share, seed, units=("group",))
        steps = manifest.accounting.transitions if manifest.accounting.episodes == 1 else None
        return cls(share, seed, steps, ("uncut" if declared else "group", "episode"))

    @classmethod
    def common_to(cls, splits: Sequence["Split"]) -> "Split":
        """It holds out what each of them does."""
        parts = [part for each in splits for part in (replace(each, others=()), *each.others)]
        first, *rest = dict.fromkeys(parts)
        return replace(first, others=tuple(rest))

    @property
    def may_hold_any(self) -> bool:
        return all(each.share or each.after or each.spans for each in (self, *self.others))

    @property
    def kept(self) -> set[str]:
        """The kept columns that it reads."""
        names = {name.removeprefix(KEPT) for name in self.units if name.startswith(KEPT)}
        names.update(self.after[:1] if self.after else (), [ROW] if self.spans else [])
        return names.union(*(each.kept for each in self.others))

    def held_out(self, shard: pa.Table) -> np.ndarray:
        held = self._by_share(shard)
        if self.after:
            held = _of_steps(shard, KEPT + self.after[0]) >= self.after[1]
        if self.spans:
            edges_passed = np.searchsorted(
                np.ravel(self.spans), _of_steps(shard, KEPT + ROW), "right"
            )
            held = held | (edges_passed % 2 == 0)
        for other in self.others:
            held = held & other.held_out(shard)
        return held

    def _by_share(self, shard: pa.Table) -> np.ndarray:
        if not self.share:
            return np.zeros(len(shard), bool)
        salt = hashed(np.array([self.seed + 1], np.uint64))
        if self.continuing_steps is None:
            unit = next(name for name in self.units if name in shard.column_names)
            return hashed(_of_steps(shard, unit) ^ salt) / 2.0**64 < self.share
        blocks = min(TIME_BLOCKS, self.continuing_steps)
        ranked = np.argsort(hashed(np.arange(blocks, dtype=np.uint64) ^ salt))
        # The final observation belongs to the last block.
        block = np.minimum(to_numpy(shard["step"]) * blocks // self.continuing_steps, blocks - 1)
        return np.isin(block, ranked[: max(1, round(self.share * blocks))])


def _of_steps(shard: pa.Table, name: str) -> np.ndarray:
    """A column's values, with the step before each final observation standing in for it."""
    values = to_numpy(shard[name])
    if not name.startswith(KEPT):
        return values
    is_own = to_numpy(shard["has_action"]) | (to_numpy(shard["step"]) == 0)
    return values[np.maximum.accumulate(is_own * np.arange(len(values)))]


def _first_held(store: PreparedStore, after: float | str, name: str | None) -> tuple[str, float]:
    """The time column, and `after` in the units that it is kept in."""
    manifest, flag = store.manifest, f"--holdout-after {printable(str(after))}"
    name = name or manifest.time_column
    if name is None or manifest.kept.get(name) not in ("time", "number"):
        is_old = manifest.options.keep == ()
        raise MissingColumn(
            f"{manifest.name}: {flag} needs a column that says when each row happened, "
            "as a number or in ISO 8601, such as 2024-01-31 09:30. "
            + "This store has none, so convert the original log again. " * is_old
            + "Name it with --column time=NAME."
        )
    if manifest.kept[name] == "time":
        if isinstance(after, str):
            return name, unix_time(after)
        raise InputError(
            f"{manifest.name}: {flag} is a number, but {printable(name)} holds dates. Give an "
            "ISO 8601 date or time, such as 2024-01-31 or 2024-01-31T09:30."
        )
    if not isinstance(after, str):
        return name, after
    if unit := unix_unit(to_numpy(read_shard(store.shards[0], [name])[KEPT + name])):
        return name, unix_time(after) / 1e6 * unit
    raise InputError(
        f"{manifest.name}: {flag} is a date, but {printable(name)} holds plain numbers. Give a "
        "number in its units, or name another column with --column time=NAME."
    )


@dataclass(frozen=True)
class Census:
    """What a split leaves for training."""

    transitions: tuple[int, ...]  # one count a shard
    statistics: Statistics
    weight_sum: float
    held_out_episodes: int
    untimed: int = 0  # transitions that lack the time which the split goes by
    times: tuple[float, ...] = ()  # the earliest and the latest of the others


@dataclass(frozen=True)
class _Counted:
    by_shard: dict[str, Census]


_CENSUS_FORMAT = DocumentFormat("offbeat split census", 3, _Counted)


def take_census(store: PreparedStore, split: Split, placement: Placement = AUTO) -> Census:
    """Read from the manifest when nothing is held out; else each shard is counted once."""
    manifest = store.manifest
    if not split.may_hold_any:
        counts = tuple(shard.transitions for shard in manifest.shards)
        return Census(counts, manifest.statistics, manifest.weight_sum or sum(counts), 0)
    # The digest does not cover side columns.
    sides = manifest.fingerprint if split.kept or "group" in manifest.columns else ""
    log: object = manifest.digest, sides
    if manifest.shards[0].batch:  # its shards keep their names as it grows
        log = manifest.file_rows[0].path, manifest.options
    key = hashlib.sha256(repr((log, split, manifest.fences)).encode())
    file, known = cache_root() / SPLITS_FOLDER / f"{key.hexdigest()[:32]}.json", {}
    with suppress(InputError, OSError):
        known = _CENSUS_FORMAT.loads(file.read(), file.name).by_shard
    if left := [shard for shard in manifest.shards if shard.file not in known]:
        on_ray = placement.prepares_on_ray(sum(shard.bytes for shard in left))
        places = [store.place / shard.file for shard in left]
        found = map_items(partial(_count, split, manifest.fences), places, on_ray=on_ray)
        known |= {shard.file: census for shard, census in zip(left, found, strict=True)}
        known = {shard.file: known[shard.file] for shard in manifest.shards}
        with suppress(OSError):  # a cache that cannot be written only costs time
            (cache_root() / SPLITS_FOLDER).make_folder()
            file.write(_CENSUS_FORMAT.dumps(_Counted(known)))
    parts = [known[shard.file] for shard in manifest.shards]
    return Census(
        tuple(part.statistics.transitions for part in parts),
        sum((part.statistics for part in parts), Statistics()),
        sum(part.weight_sum for part in parts),
        sum(part.held_out_episodes for part in parts),
        sum(part.untimed for part in parts),
        _extremes(np.array([time for part in parts for time in part.times])),
    )


def _count(split: Split, fences: dict[str, Fences], place: Place) -> Census:
    shard = read_shard(place, split.kept)
    held_out, steps = split.held_out(shard), trained_rows(shard)
    statistics, weight_sum = measure(shard, steps & ~held_out, fences)
    begins = (to_numpy(shard["step"]) == 0) & ~to_numpy(shard["overlap"])
    episodes = 0 if split.continuing_steps else int((begins & held_out).sum())
    times = to_numpy(shard[KEPT + split.after[0]])[steps] if split.after else np.zeros(0)
    untimed = np.isnan(times)
    counts = (statistics.transitions,), statistics, weight_sum, episodes
    return Census(*counts, int(untimed.sum()), _extremes(times[~untimed]))


def _extremes(values: np.ndarray) -> tuple[float, ...]:
    return (float(values.min()), float(values.max())) if len(values) else ()


def parts_groups(store: PreparedStore, split: Split) -> bool:
    """Whether no declared group has rows on both sides. It holds 8 bytes a group in memory."""
    if all(each.units == ("group",) and not each.spans for each in (split, *split.others)):
        return True
    sides = [np.zeros(0, np.uint64)] * 2
    for place in store.shards:
        shard = read_shard(place, split.kept)
        groups, held, steps = to_numpy(shard["group"]), split.held_out(shard), trained_rows(shard)
        sides = [np.union1d(sides[side], groups[steps & (held == side)]) for side in (0, 1)]
        if np.isin(sides[0], sides[1], assume_unique=True).any():
            return False
    return True
