"""A bounded sample of a log's rows, on which a policy can be asked what it would do."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from offbeat.core.spaces import CandidateSet
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.errors import InputError
from offbeat.evaluation.candidates import Candidate
from offbeat.prelearners.episodes import Episodes

MOST_ROWS, FEWEST_ROWS = 30_000, 10
_MOST_BYTES, _MOST_PAIRS, _MOST_BLOCKS = 100 << 20, 400_000, 16
_STRETCH = 50  # rows that follow one another, and so stay on one side of the test
_TESTED = 1 / 3


@dataclass(frozen=True)
class Sample:
    """Stretches of episodes. Each is led by the earlier rows that a policy may look back at."""

    episodes: Episodes
    stretch: np.ndarray  # for each row, or -1 if it only leads up to one

    @classmethod
    def of(cls, data: OfflineData, history: int, random: np.random.Generator) -> Self:
        sides = (blocks_of(data.members, data.spec, held_out) for held_out in (False, True))
        blocks = [block for side in sides for block in side if block.transitions]
        blocks = [blocks[at] for at in random.permutation(len(blocks))[:_MOST_BLOCKS]]
        most = _affordable(data, history)
        share = most / sum(block.transitions for block in blocks)
        length = int(np.clip(min(most, data.accounting.transitions) // 30, 1, _STRETCH))
        lead = max(history - 1, 1)  # limits hold around the previous action
        parts = []
        for episodes in (block.load() for block in blocks):
            stretch = np.cumsum(episodes.starts | (episodes.step % length == 0)) - 1
            drawn = random.permutation(stretch[-1] + 1) < share * (stretch[-1] + 1)
            wanted = drawn[stretch] & episodes.has_action & ~episodes.overlap
            parts.append(cls(episodes, np.where(wanted, stretch, -1))._trimmed(lead))
        sample = cls._joined(parts)
        if len(sample) < FEWEST_ROWS:
            raise InputError(
                f"{data.manifests[0].name}: {len(sample)} rows are too few to explain a policy on. "
                f"It takes at least {FEWEST_ROWS}."
            )
        return sample

    def __len__(self) -> int:
        return int(np.sum(self.stretch >= 0))

    def __getitem__(self, column: str) -> np.ndarray:
        return self.episodes[column][self.stretch >= 0]

    def choices_of(self, candidate: Candidate) -> np.ndarray:
        """(rows, parts), as `Candidate.choose` gives them."""
        chosen = candidate.choose(self.episodes, "", np.random.default_rng(0))
        return chosen.reshape(len(chosen), -1)[self.stretch >= 0]

    def sides(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The rows to fit a tree to, and those to test it on, each in a random order."""
        _, stretch = np.unique(self.stretch[self.stretch >= 0], return_inverse=True)
        count = stretch.max() + 1
        is_tested = (random.permutation(count) < _TESTED * count)[stretch]
        order = random.permutation(len(stretch))
        return order[~is_tested[order]], order[is_tested[order]]

    def fewer(self, rows: int, history: int, random: np.random.Generator) -> "Sample":
        drawn = random.random(self.stretch.max() + 1) < rows / len(self)
        stretch = np.where(drawn[self.stretch], self.stretch, -1)
        return Sample(self.episodes, stretch)._trimmed(history - 1) if stretch.max() >= 0 else self

    def _trimmed(self, lead: int) -> "Sample":
        wanted, continues = self.stretch >= 0, ~self.episodes.starts[1:]
        for _ in range(lead):
            wanted[:-1] |= wanted[1:] & continues
        return Sample(self.episodes.cut(wanted), self.stretch[wanted])

    @classmethod
    def _joined(cls, parts: list["Sample"]) -> Self:
        blocks = [part.episodes for part in parts]
        columns = {
            name: np.concatenate([block[name] for block in blocks])
            for name in blocks[0].columns
            if all(name in block for block in blocks)
        }
        of_rows: dict[str, Any] = {
            field.name: np.concatenate([getattr(block, field.name) for block in blocks])
            for field in fields(Episodes)
            if isinstance(getattr(blocks[0], field.name), np.ndarray)
        }
        stretches, first = [], 0
        for part in parts:
            stretches.append(np.where(part.stretch < 0, -1, part.stretch + first))
            first += part.stretch.max(initial=0) + 1
        return cls(Episodes(columns, **of_rows), np.concatenate(stretches))


def _affordable(data: OfflineData, history: int) -> int:
    space, actions = data.spec.observations, data.spec.actions
    row_bytes = 8 * space.size + 2 * history * (4 * space.size + space.pixels) + 1
    most = min(MOST_ROWS, _MOST_BYTES // row_bytes)
    if isinstance(actions, CandidateSet):
        pairs = min(_MOST_PAIRS, _MOST_BYTES // (16 * actions.features.size + 1))
        most = min(most, int(pairs / actions.mean_count))
    return max(most, 300)
