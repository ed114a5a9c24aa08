"""Telling an action's choices from its amounts, where it has both."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from offbeat.core.spaces import Field, field_offsets
from offbeat.datasets import limits
from offbeat.datasets.columns import cells
from offbeat.datasets.columns.rows import CheckedTable

FEW_CHOICES = 10  # more whole numbers than this, beside floats, are an amount


def possible_choices(
    action: Mapping[Field, pa.Array], named: Container[Field], kind: str | None
) -> tuple[Field, ...]:
    """Of an action's fields, given their first cells. Naming some turns off the guess at others."""
    may_guess = kind is None and not any(each in named for each in action)
    return tuple(
        each
        for each, first in action.items()
        if each.size <= limits.CHOICES
        and (
            each in named
            or (kind != "continuous" and (each.boolean or each.categories is not None))
            or (may_guess and cells.holds_whole_numbers(first))
        )
    )


@dataclass
class ChoiceWatch:
    """What one run shows of the fields that may be choices."""

    values: dict[int, set[float]] = field(default_factory=dict)  # by entry, up to the limit
    fractional: set[Field] = field(default_factory=set)  # not always written as integers
    # An amount, a choice, and a label of it that never comes with that amount.
    blanks: set[tuple[Field, Field, str]] = field(default_factory=set)

    def see(
        self,
        source: CheckedTable,
        fields: tuple[Field, ...],
        watched: Sequence[Field],
        action: np.ndarray,
    ) -> None:
        arrays = dict(zip(fields, source.leaves(fields), strict=True))
        sound = source.acted & ~source.bad
        for each, at in zip(fields, field_offsets(fields), strict=True):
            if each not in watched or each.categories is not None:
                continue
            if not cells.holds_whole_numbers(arrays[each].filter(~source.unread)):
                self.fractional.add(each)
            for entry in range(at, at + each.size):
                if len(seen := self.values.setdefault(entry, set())) <= limits.CATEGORIES:
                    seen.update(np.unique(action[sound, entry])[: limits.CATEGORIES + 1].tolist())
        if source.bad.any():
            self._note_blanks(arrays, [each for each in watched if each.size == 1])

    def _note_blanks(self, arrays: Mapping[Field, pa.Array], choices: Sequence[Field]) -> None:
        for amount in (each for each in arrays if each.categories is None and each.size == 1):
            blank = np.isnan(cells.numbers(arrays[amount])[:, 0]) & (not amount.boolean)
            for choice in choices if blank.any() else ():
                words = cells.texts(arrays[choice])
                without, having = ({*words.filter(side).to_pylist()} for side in (blank, ~blank))
                if choice != amount and len(without | having) <= limits.CHOICES:
                    self.blanks.update((amount, choice, w) for w in without - having - {None})


def choice_fields(
    fields: tuple[Field, ...],
    watched: Sequence[Field],
    named: Container[Field],
    runs: Sequence[ChoiceWatch],
) -> list[Field]:
    """Those of the watched fields that the whole log bears out."""
    found = []
    for each, at in zip(fields, field_offsets(fields), strict=True):
        counts = [len(values_of(entry, runs)) for entry in range(at, at + each.size)]
        is_whole = not any(each in run.fractional for run in runs)
        is_stated = each in named or each.boolean or each.categories is not None
        if each in watched and (is_stated or (is_whole and 1 < max(counts) <= FEW_CHOICES)):
            found.append(each)
    return found


def values_of(entry: int, runs: Sequence[ChoiceWatch]) -> list[float]:
    return sorted(set().union(*(run.values.get(entry, ()) for run in runs)))
