"""The logged episodes that policies are judged on."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from offbeat.core.spaces import CandidateSet, choices_of
from offbeat.datasets.columns.keeping import FIRST_LISTED, ROW
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.streaming.blocks import Block, blocks_of
from offbeat.errors import InputError
from offbeat.evaluation.design import blocks as reading
from offbeat.evaluation.design.blocks import KEPT, Columns, KeyedBlock
from offbeat.evaluation.design.returns import ReturnDefinition, settle_horizon, share_lasting
from offbeat.evaluation.design.rewards import Rewards
from offbeat.evaluation.design.survey import Survey
from offbeat.evaluation.design.units import find_grouping
from offbeat.learners.backend import BackendName
from offbeat.prelearners.episodes import Episodes
from offbeat.runtime.pipelines import map_items

Yardstick = ReturnDefinition

_SAMPLE_BYTES, _FEWEST_SAMPLED = 200 << 20, 30  # episodes
_FEWEST_EPISODES, _FEW_EPISODES, _STRETCH_UNITS = 2, 100, 100


@dataclass(frozen=True)
class Shortfall:
    """The default horizon stops short of the `steps` that episodes can last."""

    steps: int
    is_time_limit: bool
    share_going_on: float


@dataclass(frozen=True)
class Evidence:
    """Estimates come from the `scored` blocks. Models may also learn from the `extra` ones."""

    data: OfflineData
    yardstick: ReturnDefinition
    scored: Sequence[KeyedBlock]
    extra: Sequence[KeyedBlock] = ()
    warnings: tuple[str, ...] = ()
    backend: BackendName = "auto"  # of the learners that fit the models
    device: str = "cpu"  # on which they train. The fitted models are used on the CPU.
    shortfall: Shortfall | None = None

    @classmethod
    def of(
        cls, data: OfflineData, gamma: float, horizon: int | None, no_units: Collection[str] = ()
    ) -> Self:
        """The held-out episodes of `data`, or all if it holds none out.

        The columns in `no_units` are not to be taken for the independent unit.
        """
        _refuse_unusable(data, horizon)
        first = cls(data, ReturnDefinition(gamma, horizon or 1), _keyed(data, _is_split(data)))
        evidence = first._from_true_starts()
        terminated, cut = Counter[int](), Counter[int]()
        for some in map_items(reading.lengths, evidence.scored, on_ray=evidence.on_ray):
            terminated, cut = terminated + some[0], cut + some[1]
        if horizon and _is_continuing(data, horizon, cut):
            evidence = first._in_stretches()
        else:
            evidence = evidence._with_horizon(horizon, terminated, cut)
        if len(data.members) > 1:
            evidence = evidence._warned(
                "A mixture's weights are not used: each episode counts once."
            )
        return evidence._grouped(no_units)

    def halves(self) -> tuple[Self, Self]:
        """One to pick a policy on, whose models also get the training episodes; one to confirm."""
        return replace(self._read(half=0), extra=self._training()), self._read(half=1)

    def measuring(self, column: str) -> Self:
        """With a kept column in place of the reward."""
        return self._read(reward=column)

    def keeping(self, names: Collection[str]) -> Self:
        """With those of these columns in its rows that the log has kept as numbers."""
        kept = self.data.manifests[0].kept
        return (
            self._read(kept=tuple(n for n in names if kept.get(n) == "number")) if names else self
        )

    @property
    def on_ray(self) -> bool:
        size = sum(shard.bytes for each in self.data.manifests for shard in each.shards)
        return self.data.placement.streams_on_ray(size)

    @property
    def is_one_step(self) -> bool:
        return all(each.profile.lengths.high[0] <= 1 for each in self.data.manifests)

    @property
    def group_column(self) -> str | None:
        """What makes a unit of several episodes, whether it was declared or found."""
        found = self.scored[0].grouping
        declared = self.data.manifests[0].columns.get("group", ())
        return found.column if found else ", ".join(declared) or None

    @cached_property
    def survey(self) -> Survey:
        horizon = self.yardstick.horizon
        has_units = self.group_column or self.scored[0].segment or self.data.manifests[0].cuts
        parts = self.episodes(partial(reading.plain_rows, horizon), with_cut=True)
        return Survey(parts, horizon, bool(has_units))

    @cached_property
    def rewards(self) -> Rewards:
        """Of the whole log, since a rare one may have fallen among the training episodes."""
        every = [*self._read(half=None).scored, *self._training()]
        return Rewards.joined(map_items(reading.rewards_in, every, on_ray=self.on_ray))

    @cached_property
    def side(self) -> Columns:
        """The `sample` without its observations, and with the columns that play no role."""
        names = (*self.data.manifests[0].kept, ROW, *[FIRST_LISTED] * self._lists_candidates)
        return self._read(kept=names).sample(partial(reading.plain_rows, self.yardstick.horizon))

    def sample(self, make_rows: Callable[[Episodes], Columns]) -> Columns:
        """The rows of as many episodes as the checks hold in memory. They are always the same."""
        space, counts = self.data.spec.observations, self.data.accounting
        row_bytes = 300 + 16 * space.size + 2 * space.pixels + 24 * len(self.data.manifests[0].kept)
        if isinstance(offered := self.data.spec.actions, CandidateSet):
            row_bytes += round(200 + 4 * (offered.features.size + 2) * (2 * offered.mean_count + 4))
        rows = sum(block.transitions for block in self.scored)
        length = self.scored[0].segment or counts.transitions / counts.episodes
        scored = rows * min(self.yardstick.horizon / length, 1)
        share = max(_SAMPLE_BYTES / (row_bytes * scored), _FEWEST_SAMPLED * length / rows)
        parts = list(self._read(share=share).episodes(make_rows, with_cut=True))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def episodes(
        self,
        make_rows: Callable[[Episodes], Columns],
        with_extra: bool = False,
        with_cut: bool = False,
    ) -> Iterator[Columns]:
        """Rows of whole episodes, a block at a time. `starts` marks the first of each.

        `with_cut` adds those that were cut off before the horizon, whose last row `is_cut`.
        """
        for blocks in (self.scored, self.extra if with_extra else ()):
            carried: Columns = {}
            for rows in map_items(partial(_rows, make_rows), blocks, on_ray=self.on_ray):
                if not len(rows["key"]):
                    continue
                if carried:
                    rows = {name: np.concatenate([carried[name], rows[name]]) for name in rows}
                whole, carried = self._split_off_whole(rows, with_cut, may_go_on=True)
                yield from filter(None, [whole])
            if carried:
                yield from filter(None, self._split_off_whole(carried, with_cut, False)[:1])

    def _split_off_whole(
        self, rows: Columns, with_cut: bool, may_go_on: bool
    ) -> tuple[Columns, Columns]:
        """The episodes from their starts, and the last one if it may go on in the next block."""
        step, key = rows["step"], rows["key"]
        starts = np.append(True, (key[1:] != key[:-1]) | (np.diff(step) != 1))
        first, is_last = np.flatnonzero(starts), np.append(starts[1:], True)
        is_cut = is_last & ~rows["terminated"] & (step < self.yardstick.horizon - 1)
        wanted = (step[first] == 0) & (with_cut | ~is_cut[is_last])
        is_open = may_go_on and is_cut[-1]
        wanted[-1] &= not is_open
        kept = wanted[np.cumsum(starts) - 1]
        marked = rows | {"starts": starts, "is_cut": is_cut}
        whole = {name: values[kept] for name, values in marked.items()} if kept.any() else {}
        return whole, {name: v[first[-1] :] for name, v in rows.items()} if is_open else {}

    @property
    def _lists_candidates(self) -> bool:
        return isinstance(space := self.data.spec.actions, CandidateSet) and bool(space.column)

    def _read(self, **how: Any) -> Self:
        return replace(self, scored=[replace(block, **how) for block in self.scored])

    def _warned(self, warning: str) -> Self:
        return replace(self, warnings=(*self.warnings, warning))

    def _training(self) -> list[KeyedBlock]:
        own = vars(self.scored[0]).keys() - Block.__dataclass_fields__.keys() - {"half"}
        how = {name: getattr(self.scored[0], name) for name in own}
        return _keyed(self.data, False, **how) if _is_split(self.data) else []

    def _from_true_starts(self) -> Self:
        """An export's window cuts off beginnings. What is left of those episodes is no start."""
        if not (late := sum(manifest.late_starts for manifest in self.data.manifests)):
            return self
        firsts, [column, *_] = Counter[float](), self.data.manifests[0].columns.get("step", [""])
        for some in map_items(
            partial(reading.first_steps, column), self.scored, on_ray=self.on_ray
        ):
            firsts += some
        start = min(firsts, default=None)
        if start in (0, 1) and firsts[start] >= firsts.total() / 10:
            return self._read(numbering=(column, int(start)))._warned(
                f"{firsts.total() - firsts[start]:,} episodes are not scored, since the log lacks "
                "their first steps."
            )
        return self._warned(
            f"{late:,} episodes begin at a step numbered above 1. If their beginnings were not "
            "logged, the estimates are from where the log begins and not from true starts."
        )

    def _in_stretches(self) -> Self:
        horizon = self.yardstick.horizon
        stretches = sum(block.transitions for block in self.scored) // horizon
        together = max(stretches // _STRETCH_UNITS, 1)
        return self._read(segment=horizon, segments_a_unit=together)._warned(
            f"The log's episodes have no natural ends, so their stretches of {horizon:,} steps "
            f"stand in for episodes. If a stretch depends on what was more than "
            f"{together * horizon:,} steps earlier, the intervals are too narrow."
        )

    def _with_horizon(self, given: int | None, terminated: Counter[int], cut: Counter[int]) -> Self:
        [manifest, *_], longest = self.data.manifests, max([*terminated, *cut], default=1)
        limit, cuts = manifest.options.time_limit, sum(each.cuts for each in self.data.manifests)
        horizon = settle_horizon(given, limit, terminated, cut)
        if cuts and not given and (horizon < longest or not (terminated or limit == horizon)):
            raise InputError(
                f"{manifest.name}: --where or --max-gap cut its episodes in {cuts:,} places, so "
                "their lengths do not show how far ahead a decision matters. Say how many steps "
                "count with --horizon H."
            )
        evidence = replace(self, yardstick=replace(self.yardstick, horizon=horizon))
        if not given and horizon < (limit or longest):
            going_on = share_lasting(horizon, terminated, cut)
            evidence = replace(
                evidence, shortfall=Shortfall(limit or longest, bool(limit), going_on)
            )
        if not cuts:
            return evidence
        return evidence._warned(
            f"{cuts:,} of the episodes are pieces that begin where --where or --max-gap cut "
            "another, so the estimates are not from true starts. If the pieces depend on one "
            "another, the intervals are too narrow."
        )

    def _grouped(self, no_units: Collection[str]) -> Self:
        manifest = self.data.manifests[0]
        if self.group_column or not manifest.kept or self.survey.episodes < 2:
            return self
        rows, space = self.side, self.data.spec.actions
        starts, episode = rows["starts"], np.cumsum(rows["starts"]) - 1
        of_roles = {
            n for role in ("action", "reward", "step") for n in manifest.columns.get(role, ())
        }
        names = {*manifest.ignored_columns, manifest.time_column} - of_roles - {*no_units}
        columns = {name: rows[KEPT + name][starts] for name in manifest.kept if name in names}
        choices = choices_of(space)[0].size if choices_of(space) else 0
        actions, returns = rows["action"][starts], np.bincount(episode, rows["reward"])
        found = find_grouping(columns, manifest.time_column, actions, choices, returns)
        return self._read(grouping=found) if found else self


def count_episodes(evidence: Evidence) -> tuple[int, int]:
    """The scored episodes, and their rows that lack a usable propensity."""
    if (episodes := evidence.survey.episodes) < _FEWEST_EPISODES:
        counted = "1 episode is" if episodes else "0 episodes are"
        if evidence.scored[0].half is not None:
            units = f"groups by {evidence.group_column}" if evidence.group_column else "episodes"
            counted = f"its {units} are halved, to pick a policy and to judge it, and {counted}"
        raise InputError(
            f"{evidence.data.manifests[0].name}: {counted} too few to judge a policy on. "
            "Give more data, hold more out, or lower --horizon."
        )
    return episodes, evidence.survey.lacking_propensities


def _refuse_unusable(data: OfflineData, horizon: int | None) -> None:
    name, counts = data.manifests[0].name, data.accounting
    if not data.spec.has_rewards:
        raise InputError(
            f"{name}: it has no rewards to judge a policy by. "
            "Name their column with --column reward=NAME."
        )
    if pieces := [each.name for each in data.manifests if each.is_fragmented]:
        raise InputError(
            f"{pieces[0]}: its rows are in no order and cannot be joined into whole episodes, "
            "so it shows no returns to compare a policy's with."
        )
    if counts.episodes == 1 and not (horizon and 2 * horizon <= counts.transitions):
        raise InputError(
            f"{name}: it is one episode, so it has only one start. Pass "
            "--horizon H to judge stretches of H steps, or --one-step for single decisions."
        )


def _is_continuing(data: OfflineData, horizon: int, cut: Counter[int]) -> bool:
    """Whether its episodes are only long pieces of a process that has no start or end."""
    counts, [manifest, *_] = data.accounting, data.manifests
    if counts.episodes == 1:
        return True
    is_long = counts.transitions >= 2 * horizon * counts.episodes
    if counts.terminated_episodes or manifest.options.time_limit or not is_long:
        return False
    are_trials = cut.total() >= 10 and 2 * max(cut.values()) > cut.total()
    return bool(manifest.cuts) or (counts.episodes < _FEW_EPISODES and not are_trials)


def _is_split(data: OfflineData) -> bool:
    return bool(data.held_out_transitions)


def _keyed(data: OfflineData, held_out: bool, **how: Any) -> list[KeyedBlock]:
    blocks = blocks_of(data.members, data.spec, held_out)
    return [KeyedBlock(**vars(block), **how) for block in blocks if block.transitions]


def _rows(make_rows: Callable[[Episodes], Columns], block: Block) -> Columns:
    episodes = block.load()
    return make_rows(episodes) if len(episodes) else {"key": np.zeros(0, np.int64)}
