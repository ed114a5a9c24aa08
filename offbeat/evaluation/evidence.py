"""The logged episodes that policies are judged on, and the return that they are judged by."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from offbeat.algos.estimators.folds import FOLDS
from offbeat.datasets.columns.rows import hashed, to_numpy
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.storage.store import read_shard, to_episodes
from offbeat.datasets.streaming.blocks import Block, blocks_of
from offbeat.errors import InputError
from offbeat.learners.backend import BackendName
from offbeat.prelearners.episodes import Episodes
from offbeat.runtime.pipelines import map_blocks, map_items

Columns = dict[str, np.ndarray]

_FEW_CUT, _MOST_CUT = 0.1, 0.25  # shares of the episodes


@dataclass(frozen=True)
class ReturnDefinition:
    """The return over an episode's first `horizon` steps, discounted by `gamma`.

    Every estimate, the logged baseline and a checking rollout all measure this.
    """

    gamma: float
    horizon: int

    def __post_init__(self) -> None:
        if not 0 <= self.gamma <= 1 or self.horizon < 1:
            raise InputError("gamma must be from 0 to 1, and horizon at least 1.")

    @property
    def span(self) -> float:
        """The return of a reward of 1 at every step."""
        return float(self.remaining(np.zeros(1))[0])

    def remaining(self, step: np.ndarray) -> np.ndarray:
        left = np.maximum(self.horizon - step, 0).astype(np.float64)
        return left if self.gamma == 1 else (1 - self.gamma**left) / (1 - self.gamma)

    def clock(self, step: np.ndarray) -> np.ndarray:
        """The share of the return still to come, the time, and the nearness of the end."""
        left = np.maximum(self.horizon - step, 1)
        parts = self.remaining(step) / self.span, 2 * step / self.horizon - 1, 1 / left
        return np.stack(parts, axis=1, dtype=np.float32)

    def __str__(self) -> str:
        discount = "" if self.gamma == 1 else f", discounted by {self.gamma:g}"
        return "reward" if self.horizon == 1 else f"return over {self.horizon:,} steps{discount}"


Yardstick = ReturnDefinition


@dataclass(frozen=True)
class KeyedBlock(Block):
    """Its rows also have their episode's `key` and `fold`."""

    half: int | None = None  # 0 or 1, to take only that half of the episodes
    segment: int | None = None  # a continuing log is cut into episodes of this length

    def load(self) -> Episodes:
        table = read_shard(self.shard)
        episodes, key = to_episodes(table), to_numpy(table["episode"])
        if self.segment:
            key = key + hashed((episodes.step // self.segment).astype(np.uint64))
            episodes = replace(episodes, step=episodes.step % self.segment)
        draw = (hashed(key) >> np.uint64(8)).astype(np.int64)
        wanted = self.split.held_out(table) == self.held_out
        if self.half is not None:
            wanted &= draw // FOLDS % 2 == self.half
        keyed = episodes.with_columns(key=key.view(np.int64), fold=draw % FOLDS)
        return self.conformance.apply(keyed.cut(wanted))


@dataclass(frozen=True)
class Evidence:
    """Estimates come from the `scored` blocks. Models may also learn from the `extra` ones."""

    data: OfflineData
    yardstick: ReturnDefinition
    scored: Sequence[KeyedBlock]
    extra: Sequence[KeyedBlock] = ()
    warnings: tuple[str, ...] = ()
    backend: BackendName = "auto"  # of the learners that fit the models

    @classmethod
    def of(cls, data: OfflineData, gamma: float, horizon: int | None) -> Self:
        """The held-out episodes of `data`, or all if it holds none out."""
        if not data.spec.has_rewards:
            raise InputError(
                f"{data.manifests[0].name}: it has no rewards to judge a policy by. "
                "Name their column with --column reward=NAME."
            )
        warnings, counts = [], data.accounting
        segment = horizon if counts.episodes == 1 else None
        if pieces := [each.name for each in data.manifests if each.is_fragmented]:
            raise InputError(
                f"{pieces[0]}: its rows are in no order and cannot be joined into whole episodes, "
                "so it shows no returns to compare a policy's with."
            )
        if counts.episodes == 1 and not (horizon and 2 * horizon <= counts.transitions):
            raise InputError(
                f"{data.manifests[0].name}: it is one episode, so it has only one start. Pass "
                "--horizon H to judge stretches of H steps, or --one-step for single decisions."
            )
        blocks = _keyed(data, held_out=bool(data.held_out_transitions), segment=segment)
        if segment:
            warnings.append(
                f"The log is one episode, and its stretches of {segment:,} steps stand in for "
                "episodes. If they depend on one another, the intervals are too narrow."
            )
            horizon = segment
        else:
            found = list(map_items(_lengths, blocks, on_ray=_on_ray(data)))
            terminated, cut = (sum(side, Counter[int]()) for side in zip(*found, strict=True))
            is_given, cuts = horizon is not None, sum(each.cuts for each in data.manifests)
            horizon = settle_horizon(horizon, data.manifests[0].options.time_limit, terminated, cut)
            if cuts and not is_given and horizon < max(terminated + cut):
                raise InputError(
                    f"{data.manifests[0].name}: --where or --max-gap cut its episodes in {cuts:,} "
                    "places, so their lengths do not show how far ahead a decision matters. Say "
                    "how many steps count with --horizon H."
                )
            if cuts:
                warnings.append(
                    f"{cuts:,} of the episodes are pieces that begin where --where or --max-gap "
                    "cut another, so the estimates are not from true starts. If the pieces depend "
                    "on one another, the intervals are too narrow."
                )
            if short := sum(count for length, count in cut.items() if length < horizon):
                warnings.append(
                    f"{short:,} episodes were cut off before step {horizon:,}, and are not scored."
                )
        if late := sum(manifest.late_starts for manifest in data.manifests):
            warnings.append(
                f"{late:,} episodes begin at a step numbered above 1. If their beginnings were not "
                "logged, the estimates are from where the log begins and not from true starts."
            )
        if any(block.conformance.weight is not None for block in blocks):
            warnings.append("Weights are not used here: every episode counts once.")
        return cls(data, ReturnDefinition(gamma, horizon), blocks, (), tuple(warnings))

    def halves(self) -> tuple[Self, Self]:
        """One to pick a policy on, whose models also get the training episodes; one to confirm."""
        picking, confirming = ([replace(block, half=n) for block in self.scored] for n in (0, 1))
        training = []
        if self.data.held_out_transitions:
            training = _keyed(self.data, held_out=False, segment=self.scored[0].segment)
        return replace(self, scored=picking, extra=training), replace(self, scored=confirming)

    @property
    def on_ray(self) -> bool:
        return _on_ray(self.data)

    def episodes(
        self, make_rows: Callable[[Episodes], Columns], with_extra: bool = False
    ) -> Iterator[Columns]:
        """Rows of whole episodes, a block at a time. `starts` marks the first of each."""
        for blocks in (self.scored, self.extra if with_extra else ()):
            carried: Columns = {}
            for rows in map_blocks(partial(_rows, make_rows), blocks, on_ray=self.on_ray):
                if carried:
                    rows = {name: np.concatenate([carried[name], rows[name]]) for name in rows}
                whole, carried = self._split_off_whole(rows)
                if whole:
                    yield whole

    def _split_off_whole(self, rows: Columns) -> tuple[Columns, Columns]:
        """The whole episodes, and the last one if it may go on in the next block."""
        if not len(rows["key"]):
            return {}, {}
        step, key = rows["step"], rows["key"]
        starts = np.append(True, (key[1:] != key[:-1]) | (np.diff(step) != 1))
        first = np.flatnonzero(starts)
        last = np.append(first[1:], len(starts)) - 1
        has_ended = rows["terminated"][last] | (step[last] == self.yardstick.horizon - 1)
        kept = (has_ended & (step[first] == 0))[np.cumsum(starts) - 1]
        whole = {name: values[kept] for name, values in (rows | {"starts": starts}).items()}
        carried = {} if has_ended[-1] else {name: v[first[-1] :] for name, v in rows.items()}
        return whole if kept.any() else {}, carried


def settle_horizon(
    wanted: int | None, limit: int | None, terminated: Counter[int], cut: Counter[int]
) -> int:
    """By default, as many steps as the log shows of nearly all its episodes. Keys are lengths."""
    total, longest = terminated.total() + cut.total(), max([*terminated, *cut], default=1)

    def reached_by_all_but(share: float) -> float:
        allowed = max(int(share * total), total > 2)
        for length in sorted(cut):
            if (allowed := allowed - cut[length]) < 0:
                return length
        return np.inf

    if wanted is None:
        return max(int(min(longest, limit or longest, reached_by_all_but(_FEW_CUT))), 1)
    if wanted > (most := reached_by_all_but(_MOST_CUT)):
        short = sum(count for length, count in cut.items() if length < wanted)
        raise InputError(
            f"--horizon {wanted}: {short:,} of the {total:,} episodes were cut off sooner, so the "
            f"log does not show that return. Use {most:.0f} or less."
        )
    return wanted


def _keyed(data: OfflineData, held_out: bool, segment: int | None) -> list[KeyedBlock]:
    blocks = blocks_of(data.members, data.spec, held_out)
    return [KeyedBlock(**vars(block), segment=segment) for block in blocks if block.transitions]


def _on_ray(data: OfflineData) -> bool:
    size = sum(shard.bytes for each in data.manifests for shard in each.shards)
    return data.placement.streams_on_ray(size)


def _rows(make_rows: Callable[[Episodes], Columns], block: Block) -> Columns:
    episodes = block.load()
    return make_rows(episodes) if len(episodes) else {"key": np.zeros(0, np.int64)}


def _lengths(block: Block) -> tuple[Counter[int], Counter[int]]:
    """Of the episodes that end in this block: those that terminate, and those that are cut off."""
    episodes = block.load()
    last = np.unique(episodes.last_of(episodes.has_action)[episodes.starts])
    last = last[episodes.has_action[last] & ~episodes.overlap[last]]
    lengths, terminated = episodes.step[last] + 1, episodes["terminated"][last]
    return Counter(lengths[terminated].tolist()), Counter(lengths[~terminated].tolist())
