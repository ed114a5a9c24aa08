"""A shard as the pre-learner gets it: one side of the split, in the whole dataset's terms."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np

from offbeat.core.spaces import Label
from offbeat.datasets.columns.vocabulary import recode
from offbeat.datasets.prepare.seams import OVERLAP
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import read_shard, to_episodes
from offbeat.datasets.streaming.split import Split
from offbeat.errors import InputError
from offbeat.prelearners.episodes import Episodes, Tail
from offbeat.prelearners.prelearner import OfflinePreLearner
from offbeat.runtime.pipelines import map_items

logger = logging.getLogger(__name__)

Relabelling = tuple[Sequence[Label], Sequence[Label]]  # a log's labels, and the dataset's


@dataclass(frozen=True)
class Conformance:
    """How one log's codes and weights become those of the dataset that it is part of."""

    categories: Mapping[int, Relabelling]  # by position in the observation
    actions: Mapping[int, Relabelling]  # by choice
    weight: float | None  # a factor on its rows' weights; None when all rows count alike
    lacks_propensities: bool  # although another log of the dataset has them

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
        if self.weight is not None:
            own = episodes.columns.get("weight", np.ones(len(episodes), np.float32))
            changed["weight"] = own * np.float32(self.weight)
        if self.lacks_propensities:
            changed["log_propensity"] = np.full(len(episodes), np.nan)
        return episodes.with_columns(**changed)


@dataclass(frozen=True)
class Block:
    shard: Place
    transitions: int  # on this side of the split
    goes_on: bool
    split: Split
    held_out: bool
    conformance: Conformance
    tail: Tail | None = None
    chosen: np.ndarray | None = None  # a flag for each of its episodes, if only some are wanted

    def load(self) -> Episodes:
        table = read_shard(self.shard)
        episodes = to_episodes(table).cut(self.split.held_out(table) == self.held_out)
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
    if open_ended and prelearner.steps_ahead > OVERLAP:
        raise InputError(f"n_step can be at most {OVERLAP} for episodes as long as this log's.")
    if open_ended and prelearner.spec.observations.history > OVERLAP:
        raise InputError(f"history can be at most {OVERLAP} for episodes as long as this log's.")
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
