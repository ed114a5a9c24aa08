"""Keeping only a log's best episodes."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from offbeat.datasets.blocks import Block
from offbeat.runtime.pipelines import map_items

logger = logging.getLogger(__name__)


def best_episodes(blocks: Sequence[Block], fraction: float) -> list[Block]:
    """The blocks, cut down to the top `fraction` of their episodes by undiscounted return.

    Ties go by the stored order, which is a hash. It holds a few numbers an episode in memory.
    """
    pieces = list(map_items(_totals, blocks, on_ray=True))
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
