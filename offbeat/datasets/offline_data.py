"""The Python face of a log: prepared, split and ready to stream."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain, repeat
from math import prod
from typing import Any, get_args

from offbeat.core import plugins
from offbeat.core.environments import EnvFacts
from offbeat.core.frames import FRAMES
from offbeat.core.provenance import Holdout
from offbeat.core.spaces import ActionSpace, CandidateSet, Continuous, Mixed, choices_of, parts_of
from offbeat.core.spec import DataSpec, Moments, Statistics
from offbeat.datasets.logs import Log, open_log
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.action_figures import within_bounds
from offbeat.datasets.prepare.checks import bounds_warnings
from offbeat.datasets.storage.store import Accounting, Manifest, PreparedStore
from offbeat.datasets.streaming import blocks
from offbeat.datasets.streaming.blocks import Block, Member, blocks_of, common_spaces
from offbeat.datasets.streaming.split import Split, parts_groups, take_census
from offbeat.datasets.streaming.stream import Stream
from offbeat.errors import InputError, OffbeatError, SettingError, printable, suggestion
from offbeat.prelearners.episodes import Tail
from offbeat.prelearners.prelearner import OfflinePreLearner
from offbeat.runtime.engines import DEFAULT_MEMORY_BUDGET, EngineName, Placement
from offbeat.runtime.pipelines import map_items

_USUAL_COLUMNS = ("obs", "next_obs", "action", "reward", "discount", "weight")
# What the log and offbeat's own transforms make, whose sizes follow from the spaces.
_STANDARD_COLUMNS = {
    *(*parts_of("obs"), *parts_of("next_obs"), *parts_of("final_obs")),
    *("action", "reward", "discount", "weight", "terminated", "log_propensity", "steps"),
    *("return_to_go", "tail_discount", "next_action", "has_next_action"),
}


class OfflineData:
    """A log, prepared once and cached.

    `source` is a file, folder or glob, a list of those, a prepared store, or a list of `Log`s to
    mix. `options` are those of `DataOptions`. `env`, a Gymnasium id, adds action bounds and a time
    limit. `holdout` is the share of episodes or groups that `split_seed` sets aside, and
    `holdout_after` a time from which on all rows are. With the `engine` "auto", a log that fits
    `memory_budget` is prepared and streamed to one learner without Ray; "ray" always streams
    through Ray Data, and "local" never does. `increments` bring back the order of rows that an
    earlier object's attribute of that name stands for.
    """

    def __init__(
        self,
        source: Any,
        *,
        env: str | None = None,
        holdout: float = 0.0,
        split_seed: int = 0,
        data_seed: int = 0,
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
        engine: EngineName = "auto",
        increments: Sequence[Sequence[int]] | None = None,
        **options: Any,
    ) -> None:
        if engine not in get_args(EngineName):
            raise SettingError(("engine",), suggestion(str(engine), get_args(EngineName)))
        if not 0 <= holdout < 1:
            raise InputError(f"holdout must be at least 0 and less than 1, not {holdout}.")
        for name, seed in (("data_seed", data_seed), ("split_seed", split_seed)):
            if not 0 <= seed < 2**63:
                raise InputError(f"{name} must be from 0 to 2**63 - 1, not {seed}.")
        self.data_seed, self.memory_budget, self.engine = data_seed, memory_budget, engine
        self.env = EnvFacts.read(env) if env else None
        self.warnings: list[str] = []
        self.members: list[Member] = []
        normalized = set()
        steps = repeat(None) if increments is None else chain(increments, repeat(()))
        for log, own_steps in zip(_logs(source), steps, strict=False):
            own = DataOptions(**options | log.options)
            if holdout and own.holdout_after is not None:
                raise InputError("Give --holdout or --holdout-after, and not both.")
            store = open_log(log.source, own, self.env, None, self.placement, own_steps)
            rule = Holdout(holdout, split_seed, store.manifest.columns.get("group", ()))
            if own.holdout_after is None:
                split = Split.by(store, rule)
            else:
                rule = Holdout(after=own.holdout_after, time_column=store.manifest.time_column)
                split = self.after(store, own.holdout_after)
            census = take_census(store, split, self.placement)
            self.members.append(Member(store, log.weight, split, census, rule))
            self.warnings += store.manifest.warnings
            applied = store.manifest.options
            is_normalized = own.normalized_actions or applied.normalized_actions
            normalized.add(is_normalized and not own.raw_actions)
            if not (is_normalized or own.raw_actions or applied.raw_actions):
                self.warnings += _rllib_unit_warnings(store.manifest, self.env)
        if len(normalized) > 1:
            raise InputError("Logs can be mixed only if all or none have normalized actions.")
        self._check_split()
        self._is_normalized = normalized.pop()
        self._rules = own.rules
        self._settle_spec()

    def _settle_spec(self) -> None:
        observations, actions = common_spaces(self.members)
        statistics = sum((member.census.statistics for member in self.members), Statistics())
        actions = self._bounded(actions, statistics.action, self._is_normalized)
        if self.env:
            self.env.check_fits(observations, actions, "the log")
        has_rewards = all(manifest.has_rewards for manifest in self.manifests)
        masks = self.manifests[0].mask_fields
        fields = self.manifests[0].action_fields
        is_named = isinstance(actions, Mixed) or any(field.keys for field in fields)
        named = fields if is_named and min(self._rules, self.manifests[0].options.rules) > 1 else ()
        self.spec = DataSpec(
            observations, actions, statistics, has_rewards, bool(masks), masks, named
        )

    @property
    def placement(self) -> Placement:
        return Placement(self.engine, self.memory_budget)

    @property
    def manifests(self) -> list[Manifest]:
        return [member.store.manifest for member in self.members]

    @property
    def increments(self) -> tuple[tuple[int, ...], ...]:
        """For each log, the numbers of files in which it reached the cache."""
        return tuple(member.store.increments for member in self.members)

    @property
    def accounting(self) -> Accounting:
        """Where every row of the whole log went, held out or not."""
        return sum((m.accounting for m in self.manifests[1:]), self.manifests[0].accounting)

    @property
    def return_mean(self) -> float | None:
        """The mean undiscounted return of the logged episodes; None without rewards."""
        returns = sum((manifest.profile.returns for manifest in self.manifests), Moments())
        return returns.mean[0] if self.spec.has_rewards else None

    @property
    def held_out_transitions(self) -> int:
        return self.accounting.transitions - self.spec.statistics.transitions

    @property
    def splits_by_group(self) -> bool:
        """Whether rows are held out, and none of their declared groups is on the training side."""
        return bool(self.held_out_transitions) and all(
            "group" in member.store.manifest.columns and parts_groups(member.store, member.split)
            for member in self.members
        )

    def holding_out(self, splits: Sequence[Split | None]) -> "OfflineData":
        """The same data with another split for each log. None leaves a log as it is.

        So does a split that would hold out all of a log, since statistics need a training side.
        """
        other = copy(self)
        other.members, other.warnings = list(self.members), []
        for index, (member, split) in enumerate(zip(self.members, splits, strict=True)):
            if split and (census := take_census(member.store, split, self.placement)).weight_sum:
                other.members[index] = replace(member, split=split, census=census)
        other._settle_spec()
        other.warnings = list(self.warnings)
        return other

    def after(self, store: PreparedStore, moment: float | str) -> Split:
        """The split at this time, unless some rows have no time or none comes that late."""
        split = Split.by(store, Holdout(after=moment))
        census, manifest = take_census(store, split, self.placement), store.manifest
        if census.untimed:
            raise InputError(
                f"{manifest.name}: {census.untimed:,} of its rows have no time in "
                f"{printable(str(manifest.time_column))}, so --holdout-after cannot place them. A "
                "time is a number or ISO 8601, such as 2024-01-31 09:30. Mend the rows, leave "
                "them out with --where, or name another column with --column time=NAME."
            )
        if census.statistics.transitions == manifest.accounting.transitions:
            raise _one_sided(manifest, census.times, "holds out nothing")
        return split

    @property
    def digest(self) -> str:
        """Changes when the rows or a mixture's weights do, and not when the files only move."""
        if len(self.members) == 1:
            return self.manifests[0].digest
        parts = [(member.store.manifest.digest, float(member.weight)) for member in self.members]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def sample(
        self,
        batch_size: int,
        num_shards: int = 1,
        *,
        prelearner: OfflinePreLearner | None = None,
        window_rows: int | None = None,
        held_out: bool = False,
    ) -> list[Stream]:
        """One re-iterable stream of batches for each of `num_shards` learners.

        The default pre-learner scales observations and actions, with gamma 0.99. `window_rows`
        defaults to what lets two windows fit the memory budget.
        """
        if batch_size < 1 or num_shards < 1:
            raise InputError("batch_size and num_shards must be at least 1.")
        prelearner = prelearner or OfflinePreLearner(self.spec)
        plugins.send_with_tasks(*prelearner.parts)
        row_bytes = self.row_bytes(prelearner)
        on_ray = self.placement.streams_on_ray(self.accounting.transitions * row_bytes, num_shards)
        chosen = blocks_of(self.members, self.spec, held_out)
        if prelearner.top_fraction < 1:
            chosen = blocks.best_episodes(chosen, prelearner.top_fraction, on_ray)
        linked = blocks.link_blocks(chosen, prelearner, on_ray)
        if (total := sum(block.transitions for block in linked)) < num_shards:
            side = "held-out" if held_out else "training"
            raise InputError(f"{total} {side} transitions are too few for {num_shards} learners.")
        window_rows = window_rows or self.memory_budget // (2 * row_bytes)
        sizes = {"batch_size": batch_size, "window_rows": max(window_rows, batch_size)}
        stream = partial(Stream, linked, prelearner, **sizes, seed=self.data_seed, on_ray=on_ray)
        return [stream(rank=rank, ranks=num_shards) for rank in range(num_shards)]

    def row_bytes(self, prelearner: OfflinePreLearner) -> int:
        """What a row of a window takes, with its place in the shuffled order.

        Shared frames, and columns other than the standard ones, are measured on one block.
        """
        own, names = 0, prelearner.columns
        if prelearner.shares_frames or not (names and _STANDARD_COLUMNS.issuperset(names)):
            filled = [b for b in blocks_of(self.members, self.spec, False) if b.transitions]
            measure = partial(_own_row_bytes, prelearner)
            with suppress(OffbeatError):  # a failing transform is for the stream to report
                [own] = map_items(measure, filled[:1], on_ray=self.engine == "ray")
        return self.standard_row_bytes(prelearner) + own

    def standard_row_bytes(self, prelearner: OfflinePreLearner) -> int:
        space, actions = prelearner.spec.observations, self.spec.actions
        pixels = 8 if getattr(prelearner, "shares_frames", False) else space.pixels
        frame = 4 * space.embedding if space.embedding else 4 * (space.size or 1) + pixels
        allowed = self.spec.has_masks * actions.size
        if isinstance(actions, CandidateSet):
            allowed = actions.size * (4 * actions.features.raw_size + 1)
        widths = {
            "obs": space.history * frame + allowed,
            "action": prelearner.spec.chunk * (8 * len(choices_of(actions)) or 4 * actions.size),
        }
        names = _STANDARD_COLUMNS.intersection(prelearner.columns or _USUAL_COLUMNS)
        return 8 + sum(widths.get(name.rpartition("_")[2], 4) for name in names)

    def _check_split(self) -> None:
        for member in self.members:
            counts, holdout = member.store.manifest.accounting, member.holdout.share
            left = member.census.statistics.transitions
            units = "groups" if member.holdout.group else f"{counts.episodes:,} episodes"
            cause = f"{member.name}: of its {units}, holdout {holdout:g}"
            if member.split.after and not member.census.weight_sum:
                problem = "leaves nothing to train on"
                raise _one_sided(member.store.manifest, member.census.times, problem)
            if not left or not member.census.weight_sum:
                raise InputError(
                    f"{cause} leaves none to train on. Lower it, or change split_seed."
                )
            if holdout and left == counts.transitions:
                self.warnings.append(f"{cause} sets none aside. Raise it, or change split_seed.")

    def _bounded(self, space: ActionSpace, logged: Moments, normalized: bool) -> ActionSpace:
        """Bounds come from the environment, else the file, else the training rows' range."""
        if normalized and space.kind != "continuous":
            way = " Pass --action-space continuous too." * isinstance(space, Mixed)
            raise InputError(
                f"--normalized-actions needs continuous actions; these are {space}.{way}"
            )
        if not isinstance(space, Continuous):
            return space
        owner = "--normalized-actions"
        if normalized:
            space = replace(space, logged_normalized=True)
        if not all(manifest.action_bounds_declared for manifest in self.manifests):
            bounds = Continuous.unit(space.size) if normalized else logged
            space = space.with_bounds(bounds.low, bounds.high)
        stated = self.env.actions if self.env else None
        if self.env and isinstance(stated, Continuous) and stated.size == space.size:
            space = replace(space.with_bounds(stated.low, stated.high), shape=stated.shape)
            owner = owner if normalized else f"--env {self.env.id}"
        elif not normalized:
            return within_bounds(space) if isinstance(space, Mixed) else space
        space = within_bounds(space) if isinstance(space, Mixed) else space
        self.warnings += bounds_warnings(logged, space, owner)
        return space


def _one_sided(manifest: Manifest, times: Sequence[float], problem: str) -> InputError:
    name = str(manifest.time_column)
    shown = [f"{time:.15g}" for time in times]
    with suppress(ValueError, OverflowError):
        if manifest.kept[name] == "time":
            shown = [f"{datetime.fromtimestamp(t / 1e6, UTC):%Y-%m-%dT%H:%M:%S}" for t in times]
    return InputError(
        f"{manifest.name}: --holdout-after {problem}, since {printable(name)} runs from "
        f"{' to '.join(shown)}. Give a time between those."
    )


def _rllib_unit_warnings(manifest: Manifest, env: EnvFacts | None) -> Iterator[str]:
    """RLlib logs actions before it maps them from [-1, 1] to the bounds, unless told otherwise."""
    space = env.actions if env else manifest.actions
    if not (manifest.layout.startswith("RLlib") and isinstance(space, Continuous)):
        return
    if not (env or manifest.action_bounds_declared) or {*space.low, *space.high} != {-1, 1}:
        yield (
            "RLlib logs continuous actions normalized to [-1, 1] by default, and the file cannot "
            "say whether these are. If so, pass --normalized-actions, with --env unless the file "
            "states the bounds. If they are in the environment's units, pass --raw-actions."
        )


def _own_row_bytes(prelearner: OfflinePreLearner, block: Block) -> int:
    make = prelearner.with_shared_frames if prelearner.shares_frames else prelearner
    columns = make(replace(block, tail=Tail()).load())
    shared = columns.pop(FRAMES).nbytes // block.transitions if FRAMES in columns else 0
    own = [values for name, values in columns.items() if name not in _STANDARD_COLUMNS]
    return shared + sum(values.itemsize * prod(values.shape[1:]) for values in own)


def _logs(source: Any) -> list[Log]:
    sources = source if isinstance(source, list | tuple) else [source]
    if not any(isinstance(each, Log) for each in sources):
        return [Log(source)]
    return [each if isinstance(each, Log) else Log(each) for each in sources]
