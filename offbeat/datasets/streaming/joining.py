"""One action space for logs that are mixed. A `ValueError` says why there can be none."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.spaces import (
    CandidateSet,
    Choice,
    Discrete,
    Field,
    ItemTable,
    Mixed,
    field_offsets,
)
from offbeat.core.spec import floats
from offbeat.datasets.columns.items import Items, items_of
from offbeat.datasets.columns.offering import in_natural_order, recoded
from offbeat.datasets.prepare.action_figures import Ranges, joined_ranges, mixed_space
from offbeat.errors import listing


def joined_choice(first: Discrete | Choice, other: Discrete | Choice) -> Discrete:
    if isinstance(first.labels[0], str) != isinstance(other.labels[0], str):
        raise ValueError("one's actions are text, and the other's numbers")
    return Discrete(tuple(sorted({*first.labels, *other.labels})))


def joined_mixed(first: Mixed, other: Mixed) -> Mixed:
    """Within the bounds of `first`."""
    pairs = zip(first.choices, other.choices, strict=True)
    choices = {one.entry: joined_choice(one, two) for one, two in pairs}

    def ranges(space: Mixed) -> Ranges:
        found = {}
        for choice in space.choices:
            ends = np.stack([choice.low, choice.high], axis=1)
            for each in space.choices:
                codes = np.array([choices[each.entry].labels.index(x) for x in each.labels])
                ends[..., each.entry] = codes[ends[..., each.entry].astype(int)]
            for label, own in zip(choice.labels, np.sort(ends, axis=1), strict=True):
                found[choice.entry, choices[choice.entry].labels.index(label)] = own
        return found

    return mixed_space(first, choices, joined_ranges(ranges(first), ranges(other)))


def conformed(values: np.ndarray, own: tuple[Field, ...], wanted: tuple[Field, ...]) -> np.ndarray:
    """Candidates with the wanted fields and codes, found by name. Any key follows as it was.

    A number that they lack is NaN, and a word that the wanted field lacks is -1.
    """
    places = {field.name: (field, at) for field, at in zip(own, field_offsets(own), strict=True)}
    parts = []
    for field in wanted:
        found, at = places.get(field.name, (None, 0))
        if found is None or _form(found) != _form(field):
            found = replace(field, categories=None if field.categories is None else ("",))
            part = np.full((len(values), field.size), 0 if found.categories else np.nan, np.float32)
        else:
            part = values[:, at : at + field.size]
        if found.categories is not None and field.categories is not None:
            part = recoded(part, {0: found.categories}, {0: field.categories})
        parts.append(part)
    return np.hstack([*parts, values[:, sum(field.size for field in own) :]])


def _form(field: Field) -> tuple[str, int, bool]:
    return field.name, field.size, field.categories is None


def joined_candidates(first: CandidateSet, other: CandidateSet, share: float) -> CandidateSet:
    """`share` is the first's, of their rows."""
    if set(map(_form, first.fields)) != set(map(_form, other.fields)):
        names = [listing(field.name for field in space.fields) for space in (first, other)]
        raise ValueError(f"their candidates' features differ ({names[0]}, against {names[1]})")
    if (first.id_name is None) != (other.id_name is None):
        raise ValueError("only one's candidates have ids")
    named = {field.name: field for field in other.fields}
    places = dict(zip(named, field_offsets(other.fields), strict=True))
    order = [places[f.name] + entry for f in first.fields for entry in range(f.size)]
    shift, scale = np.take([other.shift, other.scale], order, axis=1)
    mean_count = share * first.mean_count + (1 - share) * other.mean_count
    share *= first.mean_count / mean_count  # of their candidates
    gap = shift - first.shift
    within = share * np.square(first.scale) + (1 - share) * np.square(scale)
    joined = replace(
        first,
        fields=tuple(_widened(field, named[field.name]) for field in first.fields),
        column=first.column or other.column,
        size=max(first.size, other.size),
        mean_count=mean_count,
        shift=floats(first.shift + (1 - share) * gap),
        scale=floats(np.sqrt(within + share * (1 - share) * gap**2)),
        gaps=tuple(sorted({*first.gaps, *map(order.index, other.gaps)})),
        has_whole_ids=first.has_whole_ids and other.has_whole_ids,
    )
    return replace(joined, table=_joined_table(joined, first, other))


def _widened(field: Field, other: Field) -> Field:
    if field.categories is None or other.categories is None:
        return field
    return replace(field, categories=in_natural_order({*field.categories, *other.categories}))


def _joined_table(joined: CandidateSet, *spaces: CandidateSet) -> ItemTable | None:
    """An item that both have is as the first has it."""
    tables = [(items_of(each.table), each.fields) for each in spaces if each.table]
    if not tables:
        return None
    if len({frozenset(items.fields) for items, _ in tables}) > 1:
        raise ValueError("their tables of --action-features give different features")
    ids = pa.concat_arrays([items.ids for items, _ in tables])
    values = np.concatenate([conformed(items.values, own, joined.fields) for items, own in tables])
    distinct = pc.unique(ids)
    are_whole = all(items.are_whole for items, _ in tables)
    firsts = np.asarray(pc.index_in(distinct, ids))
    return Items(distinct, tables[0][0].fields, values[firsts], are_whole).table()
