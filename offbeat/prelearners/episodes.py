"""A block of episodes as flat arrays: what transforms work on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

_ROW_FIELDS = ("starts", "step", "transition", "has_action", "overlap", "keep")


@dataclass(frozen=True)
class Tail:
    """The rest of an episode from some row on. The default adds nothing."""

    value: float = 0.0  # its discounted return
    discount: float = 1.0  # what the value of its final observation counts for
    final: Mapping[str, np.ndarray] | None = None  # that observation; None until its block

    def then(self, later: "Tail") -> "Tail":
        if self.final is not None:
            return self
        value = self.value + self.discount * later.value
        return Tail(value, self.discount * later.discount, later.final)


@dataclass(frozen=True)
class Episodes:
    """Episodes laid end to end, each in order. Every array has one entry a row.

    `columns` starts with `obs`, `action`, `reward`, `next_obs` and `terminated`, and where the log
    has them `pixels`, `mask` and `candidates` with their `next_` forms. Only rows marked `keep` are
    trained on; the others are there to be looked at. They are an episode's final observation, and
    the `overlap` that a very long episode shares with the neighbouring blocks.
    """

    columns: Mapping[str, np.ndarray]
    starts: np.ndarray  # the first row of an episode, or of its part in this block
    step: np.ndarray  # the row's position in its whole episode
    transition: np.ndarray  # false on a final observation
    has_action: np.ndarray
    overlap: np.ndarray
    keep: np.ndarray
    tail: Tail | None = None  # given: what follows this block, if its last episode goes on
    head: Tail | None = None  # set by `ReturnToGo`: this block as the tail of the one before

    @classmethod
    def of(cls, lengths: Sequence[int], **columns: np.ndarray) -> Self:
        """Whole episodes of the given lengths, in which every row is a transition."""
        step = np.concatenate([np.arange(length) for length in lengths])
        every = np.ones(len(step), bool)
        return cls(columns, step == 0, step, every, every, ~every, every)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def with_columns(self, **columns: np.ndarray) -> Self:
        for name, values in columns.items():
            if len(values) != len(self):
                raise ValueError(f"Column {name} has {len(values)} rows, not {len(self)}.")
        return replace(self, columns={**self.columns, **columns})

    def filter(self, wanted: np.ndarray) -> Self:
        """Train on fewer rows. The others still count towards returns and n-step sums."""
        return replace(self, keep=self.keep & wanted)

    def cut(self, wanted: np.ndarray) -> Self:
        """Remove rows altogether. An episode is truncated wherever that opens a gap in it."""
        if wanted.all():
            return self
        rows = {name: getattr(self, name)[wanted] for name in _ROW_FIELDS}
        after_gap = np.append(False, ~wanted[:-1])
        rows["starts"] |= after_gap[wanted]
        columns = {name: values[wanted] for name, values in self.columns.items()}
        return replace(self, columns=columns, **rows)

    @cached_property
    def episode(self) -> np.ndarray:
        """Each row's episode, counted from 0 within the block."""
        return np.cumsum(self.starts) - 1

    def last_of(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the index of the last marked row of its episode; never before itself."""
        index = np.arange(len(self))
        last = np.maximum.reduceat(np.where(rows, index, 0), np.flatnonzero(self.starts))
        return np.maximum(last[self.episode], index)

    @property
    def unfinished(self) -> np.ndarray:
        """The block's own rows of an episode that has more transitions in the next block."""
        own = np.flatnonzero(~self.overlap)
        following = own[-1] + 1 if len(own) else len(self)
        if following == len(self) or not self.transition[following]:
            return np.zeros(len(self), bool)
        return ~self.overlap & (self.episode == self.episode[following])
