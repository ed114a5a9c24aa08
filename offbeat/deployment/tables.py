"""A policy's observations in a table, read as they were read from its training log."""

import logging
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.offers import Offers
from offbeat.core.preprocessing import Derivation, roots
from offbeat.core.spaces import CandidateSet, Field, ObservationSpace
from offbeat.core.spec import DataSpec
from offbeat.core.sql import programs
from offbeat.datasets.columns import cells, paths
from offbeat.datasets.columns.candidates import offers_in, with_table
from offbeat.datasets.columns.deriving import Deriver
from offbeat.datasets.columns.rows import CheckedTable
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.staging import Piece
from offbeat.datasets.roles import loosely_matching, matching
from offbeat.errors import InputError, listing, printable, suggestion
from offbeat.policy.limiting import Limiter
from offbeat.policy.lookup import may_be_missing
from offbeat.policy.observations import category_codes
from offbeat.policy.policy import Policy

logger = logging.getLogger(__name__)

Observed = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # numbers, pixels and masks


class Beside(NamedTuple):
    offers: Offers | None
    previous: dict[str, np.ndarray]  # by column


@dataclass(frozen=True)
class TableReading:
    spec: DataSpec
    columns: dict[str, str]  # for each of the policy's, the table's name for it
    deriver: Deriver | None
    options: DataOptions

    @classmethod
    def of(
        cls, spec: DataSpec, options: DataOptions, sample: pa.Table, file: str
    ) -> "TableReading":
        """Options that concern only actions, rewards and episodes are not looked at."""
        space, derivable = spec.observations, _derivable(spec.observations, options)
        observed = _columns_of(space.fields + space.images)
        masks = [name for name in _columns_of(spec.mask_fields) if name not in observed]
        columns: dict[str, str] = {}
        for role, own, beside in (("obs", observed, masks), ("mask", masks, [])):
            patterns = options.columns.get(role, ())
            if own and not _means(patterns, own, beside):
                blank = {name: pa.nulls(len(sample)) for name in derivable}
                table = pa.table(
                    dict(zip(sample.column_names, sample.columns, strict=True)) | blank
                )
                columns |= _renamed(role, own, patterns, table, file)
            else:
                columns |= {name: name for name in own}
        if shifted := [name for name in columns.values() if options.shift.get(name)]:
            logger.warning(
                "Each row is taken alone, so %s is not shifted as in training. "
                "The table has to hold the shifted values.",
                listing(shifted),
            )
        listed = options.columns.get("candidates", ()) if spec.actions.kind == "candidates" else ()
        deriver = _deriver(
            derivable,
            [*columns.values(), *listed, *Limiter(spec).previous_fields],
            space,
            options,
            sample,
            file,
        )
        return cls(spec, columns, deriver, options)

    def read(self, table: pa.Table, piece: Piece) -> tuple[CheckedTable, Observed]:
        """The faults of the rows, those that --where leaves out, and what the others observe."""
        spec, space, file, kept = self.spec, self.spec.observations, piece.part.file.name, None
        if self.deriver:
            table, kept = self.deriver.apply(piece.with_absent(table, self.deriver.inputs), file)
        fields = space.fields + space.images + spec.mask_fields
        source = CheckedTable(self._observed(table, piece, fields), file, fields)
        source.take_verdicts(table, kept)
        fills = space.filling is not None and self.options.on_missing != "error"
        numbers = _values(source, space.fields, space.history, fills=fills)
        pixels = _values(source, space.images, space.history)
        if space.images:
            is_bad = (pixels != pixels.clip(0, 255).round()).any((1, 2))
            source.reject(is_bad, space.images[0].name, "a pixel is no whole number from 0 to 255")
        mask = None
        if spec.mask_fields:
            mask = _values(source, spec.mask_fields, 1, are_flags=True)[:, 0] != 0
            source.reject(~mask.any(1), spec.mask_fields[0].name, "the mask allows no action")
        numbers = numbers if space.fields else np.zeros((*numbers.shape[:2], 1))
        rows = slice(None) if kept is None else kept
        return source, (numbers[rows], pixels[rows], None if mask is None else mask[rows])

    def beside(self, source: CheckedTable, table: pa.Table, piece: Piece) -> Beside:
        """What else the rows that are read tell the policy. Their faults go to `source`."""
        limiter, read = Limiter(self.spec), ~source.unread
        if not (limiter.has_memory or isinstance(self.spec.actions, CandidateSet)):
            return Beside(None, {})
        if self.deriver:
            table, _ = self.deriver.apply(
                piece.with_absent(table, self.deriver.inputs), source.file
            )
        previous = {
            name: _latest(source, array, name, field.size, self.spec.observations.history)[read]
            for name, (_, field) in limiter.previous_fields.items()
            if (array := column_in(table, name)) is not None
        }
        if not isinstance(space := self.spec.actions, CandidateSet):
            return Beside(None, previous)
        [column] = self.options.columns.get("candidates") or [space.column or ""]
        if (array := column_in(table, column) if column else None) is None and column:
            raise InputError(
                f"{source.file}: it lacks the column {printable(column)}, which lists the "
                "candidates. Name it with --column candidates=NAME."
            )
        if self.spec.observations.filling and self.options.on_missing != "error":  # as in `act`
            space = replace(space, gaps=tuple(range(space.features.size)))
        return Beside(offers_in(source, array, space).take(read), previous)

    def _observed(self, table: pa.Table, piece: Piece, fields: tuple[Field, ...]) -> pa.Table:
        """Just the policy's columns, under its own names."""
        space, file = self.spec.observations, piece.part.file.name
        table = paths.with_columns(table, self.columns.values())
        found = {own: paths.find_column(table, name) for own, name in self.columns.items()}
        is_sparse = piece.reader.sparse and any(at is not None for at in found.values())
        needed = {field.column for field in fields if not may_be_missing(space, field)}
        observed = {}
        for own, position in found.items():
            name = self.columns[own].removeprefix("-")
            if position is None and (own in needed or not is_sparse):
                raise InputError(
                    f"{file}: it lacks the column {printable(name)}, which the policy was trained "
                    f"on. {suggestion(name, table.column_names)}"
                )
            observed[own] = pa.nulls(len(table)) if position is None else table[position]
            if pa.types.is_null(observed[own].type):
                warnings.warn(
                    f"{file}: rows with no {printable(name)} count as missing it.", stacklevel=1
                )
        return pa.table(observed) if observed else table.select([])


def with_items(policy: Policy, file: str | None) -> Policy:
    """With a newer table of the items' features, if one is named."""
    if not file:
        return policy
    if not isinstance(space := policy.spec.actions, CandidateSet):
        raise InputError(f"--action-features is for candidates, and the actions are {space}.")
    return policy.with_spec(actions=with_table(space, file))


def column_in(table: pa.Table, name: str) -> pa.Array | None:
    table = paths.with_columns(table, [name])
    position = paths.find_column(table, name)
    return None if position is None else cells.unwrapped(table[position])


def _latest(
    source: CheckedTable, array: pa.Array, name: str, size: int, history: int
) -> np.ndarray:
    """A cell may list a whole window. An empty one stands for no previous action."""
    array = cells.without_missing_words(array)
    count = size * (history if np.prod(cells.cell_shape(array)) == history * size else 1)
    values = cells.numbers(array, count, np.float32)
    is_bad = np.isinf(values).any(axis=1) | (
        np.isnan(values).any(axis=1) & ~cells.only_lacks_values(array, values)
    )
    source.reject(is_bad, name, lambda row: cells.fault(array[row : row + 1], count))
    return values[:, -size:]


def _columns_of(fields: tuple[Field, ...]) -> list[str]:
    return list(dict.fromkeys(field.column for field in fields))


def _means(patterns: Iterable[str], own: list[str], beside: list[str]) -> bool:
    """Whether these name the policy's own columns, as the options of its run do."""
    found = [[p] if p in own else loosely_matching(p, own + beside) for p in patterns]
    return not found or (all(found) and {name for each in found for name in each} >= set(own))


def _renamed(
    role: str, own: list[str], patterns: tuple[str, ...], table: pa.Table, file: str
) -> dict[str, str]:
    spelled = paths.spelled_out({role: patterns}, table, file)[role]
    stored = paths.with_columns(table, spelled).column_names
    given = matching(spelled, stored, f"--column {role}", file)
    if len(given) != len(own):
        raise InputError(
            f"{file}: --column {role} names {listing(given)}, but the policy needs a column for "
            f"each of {listing(own)}, in that order."
        )
    return dict(zip(own, given, strict=True))


def _derivable(space: ObservationSpace, options: DataOptions) -> dict[str, str]:
    """The policy's expressions and the options', which override them. No shifted one is a row's."""
    own = space.derivation.columns if space.derivation else ()
    steps = options.derive if dict(own).keys() <= options.derive.keys() else dict(own)
    return {
        name: sql for name, sql in (steps | options.derive).items() if not options.shift.get(name)
    }


def _deriver(
    derivable: dict[str, str],
    names: Iterable[str],
    space: ObservationSpace,
    options: DataOptions,
    sample: pa.Table,
    file: str,
) -> Deriver | None:
    """For just those columns that the observation or the filter needs."""
    if not derivable and not options.where:
        return None
    raw = dict(space.derivation.inputs if space.derivation else ())
    lacking = {name for name in raw if paths.find_column(sample, name) is None}
    steps = sorted(derivable.items(), key=lambda step: step[0] not in lacking)  # those come first
    if space.derivation:  # a derived column that the table has stands, if it cannot be made
        made = {name: programs.needed(space.derivation, [name]) for name in derivable}
        steps = [
            (name, sql)
            for name, sql in steps
            if name in raw
            or name not in sample.column_names
            or not (own := made[name])
            or (name, sql) not in own.columns
            or not lacking.difference(derivable).intersection(dict(own.inputs))
        ]
    wanted = {root for name in names for root in roots(name)}
    wanted.update(*(programs.reads((None, sql), derivable) for sql in options.where))
    needed = programs.needed(Derivation(tuple(steps), ()), wanted)
    derive = dict(needed.columns if needed else ())
    if not derive and not options.where:
        return None
    return Deriver.of(sample, derive, options.where, file, like=space.derivation)


def _values(
    source: CheckedTable,
    fields: tuple[Field, ...],
    history: int,
    are_flags: bool = False,
    fills: bool = False,
) -> np.ndarray:
    """(rows, history, numbers). With a history, each cell holds the whole window."""
    rows = len(source.table)
    parts = [np.zeros((rows, history, 0), np.float32)]
    for field, array in zip(fields, source.leaves(fields), strict=True):
        is_window = (
            np.prod(cells.cell_shape(array)) == history * field.size if history > 1 else True
        )
        if not is_window:
            raise InputError(
                f"{source.file}: the policy sees the last {history} observations, so each cell of "
                f"{printable(field.name)} has to list that many, oldest first."
            )
        gaps = np.False_
        if field.categories is None:
            array = cells.without_missing_words(array) if fills else array
            flags = cells.truths_as_numbers(array) if field.boolean or are_flags else array
            values = cells.numbers(flags, history * field.size, np.float32)
            if (
                are_flags and field.keys and field.size == 1
            ):  # a key that is left out allows nothing
                values = np.where(cells.absent(array)[:, None], 0, values)
            if fills:
                gaps = np.isnan(values) & cells.only_lacks_values(flags, values)[:, None]
        else:
            values = _codes(field, array, history, fills or "" in field.categories, source.unread)
        known = source.finite(np.where(gaps, 0, values), field.name, array, np.zeros(rows, bool))
        parts.append(np.where(gaps, values, known).reshape(rows, history, -1))
    return np.concatenate(parts, axis=2)


def _codes(
    field: Field, array: pa.Array, history: int, may_be_empty: bool, unread: np.ndarray
) -> np.ndarray:
    if history > 1:
        array = pc.if_else(pc.equal(pc.list_value_length(array), history), array, None)
        unread = unread | cells.absent(array)
        frames = (pc.list_element(array, index) for index in range(history))
        return np.hstack([_codes(field, each, 1, may_be_empty, unread) for each in frames])
    words = cells.texts(cells.unwrapped(array))
    words = pc.if_else(unread, None, words.fill_null("") if may_be_empty else words)
    encoded = words.dictionary_encode()
    codes = category_codes(field, encoded.dictionary.to_pylist())
    return cells.numbers(pa.array(codes).take(encoded.indices), 1, np.float32)
