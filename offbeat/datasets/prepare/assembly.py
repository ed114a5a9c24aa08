"""Last step of preparing: sorted rows become episodes, by the rules in docs/data.md."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, fields

import numpy as np
import pyarrow as pa

from offbeat.core.spec import Moments
from offbeat.datasets.columns import ragged, rows
from offbeat.datasets.columns.keeping import KEPT, ROW
from offbeat.datasets.columns.rows import episode_starts, has, misplaced_gaps, to_arrow, to_numpy
from offbeat.datasets.options import KEEP_ALL, DataOptions
from offbeat.datasets.prepare.seams import Seam
from offbeat.datasets.prepare.signs import Signs, signs_of

_CROWD = 8  # this many rows of an episode at one step mean that episodes were mixed up


@dataclass(frozen=True)
class Sightings:
    """How often something was seen, and the first row of the log where it was."""

    count: int = 0
    first_row: int = 0

    @classmethod
    def of(cls, rows: np.ndarray) -> "Sightings":
        return cls(len(rows), int(rows.min())) if len(rows) else cls()

    def __add__(self, other: "Sightings") -> "Sightings":
        firsts = [seen.first_row for seen in (self, other) if seen.count]
        return Sightings(self.count + other.count, min(firsts, default=0))

    def __sub__(self, other: "Sightings") -> "Sightings":
        return (
            Sightings(left, self.first_row) if (left := self.count - other.count) else Sightings()
        )


@dataclass
class Tally:
    """Every field adds up over shards."""

    rows: int = 0
    transitions: int = 0
    final_observations: int = 0
    bad_rows: int = 0
    rows_beside_bad: int = 0  # sound rows of an episode that has a bad one
    terminated_episodes: int = 0
    returns: Moments = field(default_factory=Moments)
    lengths: Counter[int] = field(default_factory=Counter)
    unexplained_lengths: Counter[int] = field(default_factory=Counter)  # no truncation flag
    action_counts: Counter[tuple[int, int]] = field(default_factory=Counter)  # by choice and code
    no_action: Sightings = field(default_factory=Sightings)
    no_next_obs: Sightings = field(default_factory=Sightings)
    reused_ids: Sightings = field(default_factory=Sightings)
    duplicate_steps: Sightings = field(default_factory=Sightings)
    crowded_steps: int = 0  # rows whose step too many others share for a stray duplicate
    missing_steps: Sightings = field(default_factory=Sightings)
    late_starts: Sightings = field(default_factory=Sightings)  # a first step numbered above 1
    next_obs_differs: Sightings = field(default_factory=Sightings)
    unusable_propensities: Sightings = field(default_factory=Sightings)
    unfit: Sightings = field(default_factory=Sightings)
    group_changes: Sightings = field(default_factory=Sightings)  # within an episode
    dropped: Counter[str] = field(default_factory=Counter)  # by edits, which `rows` leaves out
    loose_ends: int = 0  # episodes that stop with no flag
    signs: Signs = field(default_factory=Signs)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def counts_without(self, other: "Tally") -> "Tally":
        """Without the returns and the actions, which cannot be taken back and are left empty."""
        names = {f.name for f in fields(self)} - {"returns", "action_counts"}
        return Tally(**{name: getattr(self, name) - getattr(other, name) for name in names})


@dataclass(frozen=True)
class Assembled:
    shard: pa.Table
    tally: Tally
    returns: np.ndarray
    source_rows: np.ndarray  # each shard row's number in the whole log


class Assembler:
    """One bucket's episodes. `before` and `after` count the overlap rows around its own."""

    def __init__(self, table: pa.Table, seam: Seam, before: int, after: int) -> None:
        self.table, self.seam, self.before, self.after = table, seam, before, after
        self.flags, self.keys, self.row = (
            to_numpy(table[name]) for name in ("flags", "key", "row")
        )
        self.own = np.zeros(len(table), bool)
        self.own[before : len(table) - after] = True
        self.starts = episode_starts(self.flags, self.keys)
        self.begins = np.flatnonzero(self.starts)
        self.lasts = np.append(self.begins[1:], len(table)) - 1
        self.episode = np.cumsum(self.starts) - 1
        self.step = np.arange(len(table)) - self.begins[self.episode]
        self.step[: self.lasts[0] + 1] += seam.before.rows - before
        self.acted = ~has(self.flags, rows.NO_ACTION)
        self.lengths = self.step[self.lasts] + self.acted[self.lasts]
        # A state-only row may carry the end flags, or leave them on the step before it.
        self.last_steps = np.maximum(self.lasts - ~self.acted[self.lasts], self.begins)
        self.end_flags = self.flags[self.lasts] | self.flags[self.last_steps]

    def assemble(
        self,
        options: DataOptions,
        has_steps: bool,
        roles: Collection[str] = (),
        groups_pieces: bool = False,
    ) -> Assembled:
        misplaced = misplaced_gaps(self.flags, self.starts) | (options.one_step & ~self.acted)
        bad = has(self.flags, rows.BAD) | misplaced
        spoiled = np.logical_or.reduceat(bad, self.begins)
        spoiled[0] |= self.seam.first.bad
        spoiled[-1] |= self.seam.last.bad
        kept = ~spoiled[self.episode]
        counted, finished = kept & self.own, ~spoiled & self.own[self.lasts]

        terminates = self._terminates(options, has_steps)
        terminated, truncated = np.zeros((2, len(self.table)), bool)
        terminated[self.last_steps] = terminates
        knows_next = np.append(~self.starts[1:], False)
        names = set(self.table.column_names)
        # Without its mask, a next observation would be bootstrapped through forbidden actions.
        if "next_obs" in names and ("mask" not in names or "next_mask" in names):
            knows_next |= ~has(self.flags, rows.NO_NEXT_OBS)
        masks = self._masks() if "mask" in names else {}
        if masks:
            knows_next &= masks.get("next_mask", np.roll(masks["mask"], -1, axis=0)).any(axis=1)
        if ragged.COLUMN in names:  # only the following row can say what is offered next
            knows_next &= np.append(
                ~self.starts[1:] & (ragged.counts_of(self.table)[1:] > 0), False
            )
        transition = self.acted & (knows_next | terminated)
        last_transitions = np.maximum(self.lasts - ~transition[self.lasts], self.begins)
        truncated[last_transitions] = ~terminates
        if self.after < self.seam.rows_after:  # the overlap ends here, the episode does not
            terminated[self.begins[-1] :] = truncated[self.begins[-1] :] = False

        reward = to_numpy(self.table["reward"]).copy()
        reward[: self.before] = 0
        returns = np.add.reduceat(reward, self.begins)
        returns[0] += self.seam.before.reward
        unexplained = finished & ~has(self.end_flags, rows.TRUNCATED)
        reuse = self._reuse_count()
        tally = Tally(
            rows=int(self.own.sum()),
            transitions=int((counted & transition).sum()),
            final_observations=int((counted & ~transition).sum()),
            bad_rows=int((self.own & bad).sum()),
            rows_beside_bad=int((self.own & ~kept & ~bad).sum()),
            terminated_episodes=int((finished & terminates).sum()),
            returns=Moments.of(returns[finished]),
            lengths=_counter(self.lengths[finished]),
            unexplained_lengths=_counter(self.lengths[unexplained]),
            no_action=self._seen(misplaced & ~self.acted),
            no_next_obs=self._seen(misplaced & self.acted),
            reused_ids=self._seen(self.starts & (reuse[self.episode] > 0)),
            unfit=self._seen(has(self.flags, rows.UNFIT)),
            loose_ends=int((finished & ~has(self.end_flags, rows.ENDED)).sum()),
        )
        breaks = rows.chain_breaks(self.table)
        self._check(tally, kept, breaks, has_steps)
        if options.rules > 1 and not options.one_step:
            tally.signs = signs_of(self.table, self.starts, counted, breaks, set(roles))

        columns = {
            "episode_id": self.table["episode_id"],
            "episode": (self.keys[self.begins] + rows.hashed(reuse))[self.episode],
            "step": self.step,
            "obs": self.table["obs"],
            "action": self.table["action"],
            "reward": self.table["reward"],
            "terminated": terminated & transition,
            "truncated": truncated & transition,
            "transition": transition,
            "has_action": self.acted,
            "overlap": ~self.own,
        }
        if groups_pieces:  # what `episode` would be, had it not been cut
            uncut = self.keys + rows.hashed(np.zeros(1, np.int64))
            columns["uncut" if "group" in names else "group"] = uncut
        for name in ("obs", "pixels"):
            if f"next_{name}" in names:
                columns[f"next_{name}"] = self._filled_next(name)
        for name in sorted({"log_propensity", "weight", "pixels", ragged.COLUMN} & names):
            columns[name] = self.table[name]
        for name, allowed in masks.items():  # an unused mask must still give a finite value
            columns[name] = to_arrow(allowed | ~allowed.any(axis=1, keepdims=True))
        if "group" in names:  # a final observation need not state its own
            stated = np.maximum.accumulate((self.acted | self.starts) * np.arange(len(kept)))
            columns["group"] = group = to_numpy(self.table["group"])[stated]
            tally.group_changes = self._seen(kept & ~self.starts & (group != np.roll(group, 1)))
        columns |= {name: self.table[name] for name in sorted(names) if name.startswith(KEPT)}
        if KEEP_ALL in options.keep:
            columns[KEPT + ROW] = self.row
        shard = pa.table(columns)
        shard = shard if kept.all() else shard.filter(kept)
        return Assembled(shard, tally, returns[finished], self.row[kept])

    def _masks(self) -> dict[str, np.ndarray]:
        """A blank next mask is that of the next row, if the episode has one."""
        masks = {"mask": to_numpy(self.table["mask"])}
        if "next_mask" in self.table.column_names:
            given = to_numpy(self.table["next_mask"])
            is_blank = ~given.any(axis=1) & np.append(~self.starts[1:], False)
            masks["next_mask"] = np.where(is_blank[:, None], np.roll(masks["mask"], -1, 0), given)
        return masks

    def _terminates(self, options: DataOptions, has_steps: bool) -> np.ndarray:
        if options.one_step:
            return np.ones(len(self.begins), bool)
        limit = options.time_limit or np.inf
        on_limit = self.lengths == limit
        if has_steps:
            # An episode whose first steps were not logged is shorter than its step numbers say.
            last_step = to_numpy(self.table["order"])[self.last_steps]
            on_limit |= (last_step + 1 == limit) & (self.lengths != last_step)
        bare_done = has(self.end_flags, rows.DONE) & ~has(self.end_flags, rows.TRUNCATED)
        unflagged = ~has(self.end_flags, rows.ENDED) & (self.lengths < limit)
        assumed = bare_done | (unflagged & (options.episode_end == "terminated"))
        return has(self.end_flags, rows.TERMINATED) | (assumed & ~on_limit)

    def _reuse_count(self) -> np.ndarray:
        """For each episode, how many earlier ones have its id."""
        keys, index = self.keys[self.begins], np.arange(len(self.begins))
        first_of_key = np.maximum.accumulate(np.append(True, keys[1:] != keys[:-1]) * index)
        return index - first_of_key + (keys == keys[0]) * self.seam.episodes_before

    def _filled_next(self, name: str) -> pa.Array:
        lacking = np.flatnonzero(has(self.flags, rows.NO_NEXT_OBS))
        if not len(lacking):
            return self.table[f"next_{name}"]
        filled = to_numpy(self.table[f"next_{name}"]).copy()
        following = np.minimum(lacking + 1, self.lasts[self.episode[lacking]])
        filled[lacking] = to_numpy(self.table[name])[following]
        return to_arrow(filled)

    def _check(self, tally: Tally, kept: np.ndarray, breaks: np.ndarray, has_steps: bool) -> None:
        """Note rows that do not follow from the one before them."""
        follows = kept & ~self.starts
        if has_steps:
            order = to_numpy(self.table["order"])
            with np.errstate(invalid="ignore"):
                gap = np.diff(order, prepend=order[0])
            whole = np.isfinite(order) & (order == np.floor(order))
            tally.duplicate_steps = self._seen(follows & (gap == 0))
            index = np.arange(len(order))
            repeats = index - np.maximum.accumulate(np.where(follows & (gap == 0), 0, index))
            tally.crowded_steps = int((self.own & (repeats + 1 >= _CROWD)).sum())
            tally.late_starts = self._seen(kept & (self.step == 0) & whole & (order > 1))
            tally.missing_steps = self._seen(follows & whole & (gap > 1) & (gap == np.floor(gap)))
        tally.next_obs_differs = self._seen(np.append((breaks & follows)[1:], False))
        if "log_propensity" in self.table.column_names:
            usable = np.isfinite(to_numpy(self.table["log_propensity"]))
            tally.unusable_propensities = self._seen(kept & self.acted & ~usable)

    def _seen(self, where: np.ndarray) -> Sightings:
        return Sightings.of(self.row[where & self.own])


def _counter(values: np.ndarray) -> Counter[int]:
    distinct, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
