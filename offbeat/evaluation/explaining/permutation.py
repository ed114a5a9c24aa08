"""Which features a policy heeds: how far its actions move when one is shuffled among the rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.core.offers import Offers
from offbeat.core.spaces import CandidateSet, Field, field_offsets
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError
from offbeat.evaluation.candidates import Candidate
from offbeat.evaluation.explaining.features import entries_of
from offbeat.evaluation.explaining.parts import Action
from offbeat.evaluation.explaining.sample import Sample
from offbeat.policy.written.columns import column_name

_ROWS, _FEWEST_ROWS, _ALL_ROWS = 3000, 300, 200_000  # the last over all the features
_LONGEST_VECTOR = 64  # a longer one is shuffled whole


def importance(
    candidate: Candidate, action: Action, sample: Sample, random: np.random.Generator
) -> list[dict[str, Any]]:
    """For choices it is the share of rows that change. An amount's mean move counts as a share of
    the mean distance between two rows' amounts. It is None where a shuffled row makes it fail.
    """
    groups = list(_groups(candidate.spec))
    rows = int(np.clip(_ALL_ROWS // (len(groups) or 1), _FEWEST_ROWS, _ROWS))
    sample = sample.fewer(rows, candidate.history, random)
    before = action.as_logged(sample.choices_of(candidate))
    usual = action.distances(before, random.permutation(before)).mean(axis=0)
    usual[action.choices] = 1
    found: list[dict[str, Any]] = []
    for name, column, positions in groups:
        found.append({"feature": name, "importance": None})
        values = _shuffled(sample.episodes[column], positions, random)
        shuffled = replace(sample, episodes=sample.episodes.with_columns(**{column: values}))
        with suppress(InputError):
            after = action.as_logged(shuffled.choices_of(candidate))
            moved = action.distances(before, after).mean(axis=0) / np.where(usual, usual, 1)
            changed = moved.mean() if action.amounts else 1 - action.agree(before, after).mean()
            found[-1]["importance"] = float(changed)
    return sorted(found, key=lambda each: -1 if (v := each["importance"]) is None else -v)


def _groups(spec: DataSpec) -> Iterator[tuple[str, str, list[int]]]:
    """Each feature's name, and its column of the episodes and positions in that."""
    space = spec.observations
    marked = space.filling.marked if space.filling else ()
    for name, positions in _named(space.fields):
        marks = [space.raw_size + at for at, each in enumerate(marked) if each in positions]
        yield name, "obs", positions + marks
    for image, offset in zip(space.images, field_offsets(space.images), strict=True):
        yield column_name(image), "pixels", list(range(offset, offset + image.size))
    if isinstance(spec.actions, CandidateSet):
        for name, positions in _named(spec.actions.fields):
            yield f"candidate.{name}", "candidates", positions


def _named(fields: tuple[Field, ...]) -> Iterator[tuple[str, list[int]]]:
    for field, offset in zip(fields, field_offsets(fields), strict=True):
        if field.size > _LONGEST_VECTOR:
            yield column_name(field), list(range(offset, offset + field.size))
        else:
            for at, entry in enumerate(entries_of(field), offset):
                yield column_name(field) + entry, [at]


def _shuffled(values: np.ndarray, positions: list[int], random: np.random.Generator) -> np.ndarray:
    if values.dtype == object:
        offers = Offers.of(values)
        return replace(offers, values=_shuffled(offers.values, positions, random)).cells()
    shuffled = values.copy()
    shuffled[:, positions] = random.permutation(values[:, positions])
    return shuffled
