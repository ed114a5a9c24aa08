"""One or several prepared logs as the blocks of a single dataset, with common spaces."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np

from offbeat.core import spaces
from offbeat.core.offers import Offers
from offbeat.core.provenance import Holdout
from offbeat.core.spaces import (
    ActionSpace,
    CandidateSet,
    Continuous,
    Field,
    Label,
    Mixed,
    ObservationSpace,
)
from offbeat.core.spec import DataSpec, floats
from offbeat.datasets.columns.vocabulary import in_natural_order, recode
from offbeat.datasets.prepare.seams import OVERLAP
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import PreparedStore, read_shard, to_episodes
from offbeat.datasets.streaming.joining import (
    conformed,
    joined_candidates,
    joined_choice,
    joined_mixed,
)
from offbeat.datasets.streaming.split import Census, Split
from offbeat.errors import InputError, listing
from offbeat.prelearners.episodes import Episodes, Tail
from offbeat.prelearners.prelearner import OfflinePreLearner
from offbeat.prelearners.refilling import Refilling
from offbeat.runtime.pipelines import map_items

logger = logging.getLogger(__name__)

_NO_HOLDOUT = Holdout()
Relabelling = tuple[Sequence[Label], Sequence[Label]]  # a log's labels, and the dataset's
Fields = tuple[Field, ...]


@dataclass(frozen=True)
class Conformance:
    """How one log's codes and weights become those of the dataset that it is part of."""

    categories: Mapping[int, Relabelling]  # by position in the observation
    actions: Mapping[int, Relabelling]  # by entry
    weight: float | None  # a factor on its rows' weights; None when all rows count alike
    lacks_propensities: bool  # although another log of the dataset has them
    refilling: Refilling | None = None
    candidates: tuple[Fields, Fields] | None = None  # the log's, and the dataset's

    def apply(self, episodes: Episodes) -> Episodes:
        changed = {}
        for name in ("obs", "next_obs") if self.categories else ():
            changed[name] = episodes[name].copy()
            for position, labels in self.categories.items():
                changed[name][:, position] = recode(episodes[name][:, position], *labels)
        if self.actions:
            changed["action"] = episodes["action"].copy()
            choices = np.atleast_2d(changed["action"].T)
            for position, labels in self.actions.items():
                choices[position] = recode(choices[position], *labels)
        if self.candidates and len(episodes):
            for name in ("candidates", "next_candidates"):
                offers = Offers.of(episodes[name])
                values = conformed(offers.values, *self.candidates)
                changed[name] = Offers(values, offers.counts).cells()
        if self.weight is not None:
            own = episodes.columns.get("weight", np.ones(len(episodes), np.float32))
            changed["weight"] = own * np.float32(self.weight)
        if self.lacks_propensities:
            changed["log_propensity"] = np.full(len(episodes), np.nan)
        return episodes.with_columns(**changed)


@dataclass(frozen=True)
class Block:
    """A shard as the pre-learner gets it: one side of the split, in the whole dataset's terms."""

    shard: Place
    transitions: int  # on this side of the split
    goes_on: bool
    split: Split
    held_out: bool
    conformance: Conformance
    tail: Tail | None = None
    chosen: np.ndarray | None = None  # a flag for each of its episodes, if only some are wanted

    def load(self) -> Episodes:
        table = read_shard(self.shard, self.split.kept)
        episodes, refilling = to_episodes(table), self.conformance.refilling
        # Before any rows are cut, since a value is carried on from earlier ones.
        episodes = refilling.apply(episodes) if refilling else episodes
        episodes = episodes.cut(self.split.held_out(table) == self.held_out)
        if self.chosen is not None:
            episodes = episodes.cut(self.chosen[episodes.episode])
        return replace(self.conformance.apply(episodes), tail=self.tail)


def link_blocks(
    blocks: Sequence[Block], prelearner: OfflinePreLearner, on_ray: bool = True
) -> list[Block]:
    """Give each block that ends mid-episode the rest of that episode's return.

    That depends on gamma and the reward transforms, so it cannot be stored with the shards.
    """
    linked = list(blocks)
    open_ended = [index for index, block in enumerate(blocks) if block.goes_on]
    ahead = "n_step" if prelearner.spec.chunk == 1 else "Twice the chunk"
    reaches = {ahead: prelearner.steps_ahead, "history": prelearner.spec.observations.history}
    for name, steps in reaches.items():
        if open_ended and steps > OVERLAP:
            raise InputError(f"{name} can be at most {OVERLAP} for episodes as long as this log's.")
    if not prelearner.needs_whole_episodes:
        return linked
    successors = [replace(blocks[index + 1], tail=Tail()) for index in open_ended]
    heads = list(map_items(partial(_head, prelearner), successors, on_ray=on_ray))
    for index, head in reversed(list(zip(open_ended, heads, strict=True))):
        linked[index] = replace(blocks[index], tail=head.then(linked[index + 1].tail or Tail()))
    return linked


def _head(prelearner: OfflinePreLearner, block: Block) -> Tail:
    return (block.transitions and prelearner.process(block.load()).head) or Tail()


def best_episodes(blocks: Sequence[Block], fraction: float, on_ray: bool = True) -> list[Block]:
    """The blocks, cut down to the top `fraction` of their episodes by undiscounted return.

    Ties go by the stored order, which is a hash. It holds a few numbers an episode in memory.
    """
    pieces = list(map_items(_totals, blocks, on_ray=on_ray))
    returns, transitions, continues = map(np.concatenate, zip(*pieces, strict=True))
    episode = np.cumsum(~continues) - 1
    candidates = np.flatnonzero(np.bincount(episode, transitions))
    ranked = candidates[np.argsort(-np.bincount(episode, returns)[candidates], kind="stable")]
    chosen = np.isin(episode, ranked[: ceil(round(fraction * len(ranked), 6))])
    kept = len(np.unique(episode[chosen]))
    logger.info("Training on the best %s of %s episodes.", f"{kept:,}", f"{len(ranked):,}")
    edges = np.cumsum([len(piece[0]) for piece in pieces])[:-1]
    return [
        replace(block, chosen=flags, transitions=int(counts[flags].sum()))
        for block, flags, counts in zip(
            blocks, np.split(chosen, edges), np.split(transitions, edges), strict=True
        )
    ]


def _totals(block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of the block's episodes: rewards, transitions, and whether it began earlier."""
    episodes = block.load()
    return (
        np.bincount(episodes.episode, episodes["reward"] * ~episodes.overlap),
        np.bincount(episodes.episode, episodes.keep),
        episodes.overlap[episodes.starts] & (np.arange(episodes.starts.sum()) == 0),
    )


@dataclass(frozen=True)
class Member:
    store: PreparedStore
    weight: float
    split: Split
    census: Census
    holdout: Holdout = _NO_HOLDOUT  # the settings that `split` was made from

    @property
    def name(self) -> str:
        return self.store.manifest.name

    @property
    def has_propensities(self) -> bool:
        return bool({"propensity", "log_propensity"} & self.store.manifest.columns.keys())


def common_spaces(members: Sequence[Member]) -> tuple[ObservationSpace, ActionSpace]:
    """The first log's spaces, widened to hold the categories and actions of all."""
    first = members[0].store.manifest
    observations, actions = first.observations, first.actions
    seen = first.accounting.transitions
    for member in members[1:]:
        manifest, rows = member.store.manifest, member.store.manifest.accounting.transitions
        try:
            masks = first.mask_fields, manifest.mask_fields
            if any(masks) and not (all(masks) and manifest.actions == actions):
                raise ValueError("their action masks differ")
            observations = _joined_observations(observations, manifest.observations)
            actions = _joined_actions(actions, manifest.actions, seen / (seen + rows))
            seen += rows
        except ValueError as error:
            raise InputError(f"{first.name} and {member.name} cannot be mixed: {error}.") from None
    return observations, actions


def blocks_of(members: Sequence[Member], spec: DataSpec, held_out: bool) -> list[Block]:
    blocks, any_propensities = [], any(member.has_propensities for member in members)
    vocabularies, choices = spec.observations.vocabularies, _labels(spec.actions)
    for member in members:
        manifest = member.store.manifest
        categories = {
            position: (own, vocabularies[position])
            for position, own in manifest.observations.vocabularies.items()
            if own != vocabularies[position]
        }
        own_labels = _labels(manifest.actions).items()
        labels = {at: (own, choices[at]) for at, own in own_labels if own != choices.get(at, own)}
        weight = None
        if len(members) > 1 or manifest.weight_sum is not None:
            # Weights average 1 over the training rows, and each log's add up to its share.
            share = member.weight / sum(other.weight for other in members)
            weight = share * spec.statistics.transitions / member.census.weight_sum
        lacks_propensities = any_propensities and not member.has_propensities
        refilling = _refilling(manifest.observations, spec.observations)
        fields = _candidate_fields(manifest.actions, spec.actions)
        conformance = Conformance(categories, labels, weight, lacks_propensities, refilling, fields)
        shards = zip(member.store.shards, manifest.shards, member.census.transitions, strict=True)
        for place, info, training in shards:
            count = info.transitions - training if held_out else training
            blocks.append(Block(place, count, info.goes_on, member.split, held_out, conformance))
    return blocks


def _labels(space: ActionSpace) -> dict[int, tuple[Label, ...]]:
    if isinstance(space, Mixed):
        return {choice.entry: choice.labels for choice in space.choices}
    choices = () if isinstance(space, CandidateSet) else spaces.choices_of(space)
    return {entry: choice.labels for entry, choice in enumerate(choices)}


def _candidate_fields(own: ActionSpace, wanted: ActionSpace) -> tuple[Fields, Fields] | None:
    if not (isinstance(own, CandidateSet) and isinstance(wanted, CandidateSet)):
        return None
    return None if own.fields == wanted.fields else (own.fields, wanted.fields)


def _refilling(own: ObservationSpace, wanted: ObservationSpace) -> Refilling | None:
    if own.filling == wanted.filling:
        return None
    return Refilling(own.filling, wanted.filling, tuple(range(own.raw_size)))


def _joined_observations(first: ObservationSpace, other: ObservationSpace) -> ObservationSpace:
    if not first.is_laid_out_like(other):
        raise ValueError(f"their observations differ ({first}, against {other})")
    names, other_names = ([field.name for field in space.fields] for space in (first, other))
    if names != other_names and sorted(names) == sorted(other_names):
        raise ValueError("their observation columns differ in order; fix one with --column obs=A,B")
    marks, other_marks = (s.filling.marked if s.filling else () for s in (first, other))
    if odd := set(marks) ^ set(other_marks):
        offsets = zip(spaces.field_offsets(first.fields), first.fields, strict=True)
        columns = [f.name for at, f in offsets if any(at <= each < at + f.size for each in odd)]
        raise ValueError(
            f"only one of them has a mark for missing values in {listing(columns)}. A column that "
            "the job key data.on_missing names always gets one, so name it there with its rule, "
            f"as in {{{listing(columns[:1])}: median}}"
        )
    extra = iter(other.vocabularies.values())

    def widened(field: Field) -> Field:
        if field.categories is None:
            return field
        return replace(field, categories=in_natural_order({*field.categories, *next(extra)}))

    fields = tuple(map(widened, first.fields))
    return replace(first, fields=fields, filling=first.filling or other.filling)


def _joined_actions(first: ActionSpace, other: ActionSpace, share: float) -> ActionSpace:
    """`share` is the first's, of their rows."""
    if isinstance(first, CandidateSet) and isinstance(other, CandidateSet):
        return joined_candidates(first, other, share)
    own, others = spaces.choices_of(first), spaces.choices_of(other)
    if own and len(own) == len(others) and first.kind == other.kind:
        return spaces.space_of_choices(list(map(joined_choice, own, others)))
    if isinstance(first, Continuous) and isinstance(other, Continuous) and first.size == other.size:
        if _labels(first).keys() != _labels(other).keys():
            raise ValueError(
                f"their actions differ ({first}, against {other}). Name the choices with "
                "--categorical NAME, or pass --action-space continuous"
            )
        low, high = np.minimum(first.low, other.low), np.maximum(first.high, other.high)
        if isinstance(first, Mixed) and isinstance(other, Mixed):
            return joined_mixed(replace(first, low=floats(low), high=floats(high)), other)
        return replace(first, low=floats(low), high=floats(high))
    raise ValueError(f"their actions differ ({first}, against {other})")
