"""What a log's candidates look like, learned from its first rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from offbeat.core.offers import KEY_SIZE, MOST_CANDIDATES
from offbeat.core.spaces import CandidateSet, Field
from offbeat.datasets import limits
from offbeat.datasets.columns import cells, features
from offbeat.datasets.columns.candidates import too_long
from offbeat.datasets.columns.features import Leaves, Spelled, Words, find_leaf, is_named
from offbeat.datasets.columns.items import ItemFile, Items
from offbeat.datasets.columns.lists import candidate_leaves, holds_lists, lists_in, rough_counts
from offbeat.datasets.columns.paths import find_column
from offbeat.datasets.columns.spellings import SAMPLE_ROWS
from offbeat.datasets.options import DataOptions, as_flags
from offbeat.datasets.readers.base import Hints, reported_as
from offbeat.datasets.roles import Roles, plain
from offbeat.errors import InputError, MissingColumn, listing, printable, suggestion

_SAMPLE_ITEMS = 20_000


@dataclass(frozen=True)
class Positions:
    """How many actions fit only a count from 0, and how many only a count from 1."""

    zeros: int = 0
    lengths: int = 0

    @classmethod
    def of(cls, actions: np.ndarray, counts: np.ndarray) -> "Positions":
        return cls(*(int(np.sum((actions == edge) & (counts > 0))) for edge in (0, counts)))

    def __add__(self, other: "Positions") -> "Positions":
        return Positions(self.zeros + other.zeros, self.lengths + other.lengths)


@dataclass(frozen=True)
class CandidateLayout:
    space: CandidateSet  # with no figures yet, and only the table's categories
    items: Items | None
    positions: Positions  # in the first rows
    names: tuple[str, ...]  # of all the features, read or not
    likely_id: str | None  # a field that holds the actions, which are taken as positions

    @property
    def item_bytes(self) -> int:
        return 4 * (self.space.features.raw_size + KEY_SIZE)


class _FirstLists:
    """Beside their rows' actions."""

    def __init__(self, tables: Sequence[pa.Table], column: str, action: str) -> None:
        pairs = [
            (cells.unwrapped(table[at]), cells.unwrapped(table[acts]))
            for table in tables
            if (at := find_column(table, column)) is not None
            and (acts := find_column(table, action)) is not None
        ]
        array, actions = max(pairs, key=lambda pair: len(pair[0]) - pair[0].null_count)
        rows = np.flatnonzero(~cells.blank(array))[:SAMPLE_ROWS]
        rows = rows[: 1 + np.searchsorted(rough_counts(array.take(rows)).cumsum(), _SAMPLE_ITEMS)]
        self.array, self.actions = array.take(rows), actions.take(rows)
        self.are_lists = holds_lists(self.array)
        lists = lists_in(self.array)
        self.counts, self.leaves = lists.counts, candidate_leaves(lists.items)
        self.id_keys = () if () in self.leaves else _id_keys(self.leaves, action)
        self._acted = ~cells.absent(self.actions) & (self.counts > 0)

    def hold_actions(self, keys: tuple[str, ...]) -> bool:
        with suppress(pa.ArrowException):
            ids = Spelled.of(self.leaves[keys])
            is_taken = ids.indices == np.repeat(
                Spelled.of(self.actions).among(ids.words), self.counts
            )
            rows = np.repeat(np.arange(len(self.counts)), self.counts)
            return self._mostly(np.bincount(rows, is_taken, len(self.counts)) == 1)
        return False

    @property
    def are_placed(self) -> bool:
        places = cells.numbers(self.actions)[:, 0]
        return self._mostly((places == places.round()) & (places >= 0) & (places <= self.counts))

    def _mostly(self, holds: np.ndarray) -> bool:
        return bool(2 * holds[self._acted].sum() > self._acted.sum())


def _id_keys(leaves: Leaves, action: str) -> tuple[str, ...] | None:
    return find_leaf(leaves, action) or find_leaf(leaves, action.rpartition(".")[2])


def recognised_candidates(tables: Sequence[pa.Table], roles: Roles) -> tuple[str, ...]:
    """The column of that name, if it has no other role and its lists hold the actions."""
    taken = {name for names in roles.values() for name in names}
    for name in tables[0].column_names if len(roles["action"]) == 1 else ():
        if plain(name) == "candidates" and name not in taken:
            with suppress(ValueError, pa.ArrowException):
                first = _FirstLists(tables, name, roles["action"][0])
                if first.are_lists and first.id_keys is not None:
                    return (name,) * first.hold_actions(first.id_keys)
    return ()


def have_features(table: pa.Table, column: str, action: str, ignored: Sequence[str]) -> bool:
    with suppress(ValueError, pa.ArrowException):
        return bool(_usable(_FirstLists([table], column, action).leaves, ignored))
    return False


def candidate_layout(
    tables: Sequence[pa.Table],
    roles: Roles,
    action: tuple[Field, ...],
    options: DataOptions,
    file: str,
) -> CandidateLayout | None:
    [column] = roles.get("candidates", [None])
    if column is None and options.action_features is None:
        return None
    _check_action(action, roles, options, file)
    name, own = action[0].column, Leaves()
    id_name: str | None = name
    positions, likely_id, has_whole_ids = Positions(), None, False
    if column is not None:
        if options.on_bad_rows == "error" and not options.where:
            _refuse_long_lists(tables[0], column, file)
        first = _first_lists(tables, column, name, file)
        own = {keys: leaf for keys, leaf in first.leaves.items() if keys != first.id_keys}
        if first.id_keys is None:
            id_name, likely_id = None, _likely_id(first, column, name, options, file)
            positions = Positions.of(cells.numbers(first.actions)[:, 0], first.counts)
        else:
            id_name, ids = ".".join(first.id_keys) or name, first.leaves[first.id_keys]
            has_whole_ids = not cells.is_text(ids) and Spelled.of(ids).are_whole
    if id_name and options.first_position is not None:
        raise InputError(
            f"{file}: the candidates have ids, so {printable(name)} is taken as one, and "
            "--first-position does not apply. If it is a place in the list, make the id with "
            "--derive, as in 'item=candidates[place + 1]', and pass --column action=item."
        )

    table = None
    if options.action_features and id_name:
        keyed_by = (name, id_name, name.rpartition(".")[2])
        table = ItemFile.read(options.action_features, keyed_by, Hints(encoding=options.encoding))
        _check_offered(table, column)
    names = tuple(map(".".join, own | (table.leaves if table else {})))
    _check_ignored(options.ignore_features, names, file)
    own = _usable(own, options.ignore_features)
    labels = [each.removeprefix(f"{column}.") for each in options.categorical]
    fields = tuple(features.feature_fields(own, labels, file))
    if table:
        usable = _usable(table.leaves, options.ignore_features).items()
        rest = {keys: leaf for keys, leaf in usable if not find_leaf(own, ".".join(keys))}
        fields += tuple(features.feature_fields(rest, labels, table.name))
    fields = fields or ((Field(id_name, categories=()),) if id_name else ())
    _check_width(fields, file)
    items = None
    if table and id_name:
        words = Words(fields, id_name, table.name)
        items = table.items(fields, id_name, words)
        fields = tuple(
            replace(f, categories=tuple(words.codes[f.name])) if f.name in words.codes else f
            for f in fields
        )
        has_whole_ids = has_whole_ids if column else items.are_whole
    space = CandidateSet(
        fields,
        column,
        id_name,
        size=0,
        gaps=tuple(range(sum(field.size for field in fields) * options.fills)),
        has_whole_ids=has_whole_ids,
        first_position=options.first_position or 0,
    )
    return CandidateLayout(space, items, positions, names, likely_id)


def _usable(leaves: Leaves, ignored: Sequence[str]) -> Leaves:
    return {
        keys: leaf
        for keys, leaf in leaves.items()
        if keys and not (is_named(keys, ignored) or pa.types.is_null(leaf.type))
    }


def _refuse_long_lists(table: pa.Table, column: str, file: str) -> None:
    """A log whose rows list a whole catalogue would take long to read to its end."""
    array = cells.unwrapped(table[column])
    for row in np.flatnonzero(rough_counts(array) > MOST_CANDIDATES)[:1].tolist():
        with reported_as(f"{file}: column {printable(column)} cannot be used"):
            [count] = lists_in(array[row : row + 1]).counts.tolist()
        if count > MOST_CANDIDATES:
            raise InputError(
                f"{file}, row {row}, column {printable(column)}: {too_long(count)}. Data rows "
                "count from 0. Log the shortlist that each choice was made from."
            )


def _first_lists(tables: Sequence[pa.Table], column: str, action: str, file: str) -> _FirstLists:
    try:
        first = _FirstLists(tables, column, action)
    except (ValueError, pa.ArrowException) as error:
        raise InputError(f"{file}: column {printable(column)} cannot be used: {error}.") from None
    if not (first.are_lists and first.counts.any()):
        found = printable(repr(first.array[0].as_py())) if len(first.array) else "nothing"
        raise InputError(
            f"{file}: --column candidates needs a list of ids or of structs in each row, such as "
            f'["a", "b"], but the first rows of {printable(column)} hold {found}.'
        )
    return first


def _likely_id(
    first: _FirstLists, column: str, action: str, options: DataOptions, file: str
) -> str | None:
    """For structs that lack the action's name. Raises unless the actions can be positions."""
    found = next((".".join(keys) for keys in first.leaves if first.hold_actions(keys)), None)
    if first.are_placed and not options.action_features:
        return found
    cause = "--action-features needs an id" if first.are_placed else "the actions are no positions"
    raise InputError(
        f"{file}: the structs in {printable(column)} have no field {printable(action)}, and "
        f"{cause}. Their fields are {listing(map('.'.join, first.leaves))}. Name the action like "
        f"the one that is the id: {naming_the_id(found or 'FIELD', action)}."
    )


def naming_the_id(field: str, action: str) -> str:
    read = action if action.replace(".", "_").isidentifier() else f'"{action}"'
    return printable(as_flags({"derive": {field: read}, "columns": {"action": field}}), 200)


def _check_action(action: tuple[Field, ...], roles: Roles, options: DataOptions, file: str) -> None:
    if len(action) > 1 or action[0].size > 1 or action[0].keys:
        raise InputError(
            f"{file}: a choice among candidates is one id or position, but the action is "
            f"{listing(f'{f.name}{f.shape or str()}' for f in action)}. Name the one with "
            "--column action=NAME."
        )
    if options.action_space == "continuous":
        raise InputError(f"{file}: a choice among candidates cannot be continuous.")
    if "mask" in roles:
        raise InputError(
            f"{file}: candidates already say what a row allows, so they take no mask. "
            "Pass --column mask= with no name."
        )


def _check_offered(table: ItemFile, column: str | None) -> None:
    if column is None and (count := len(table.ids.indices)) > MOST_CANDIDATES:
        raise InputError(
            f"{table.name}: every row would offer all {count:,} items, and the limit is "
            f"{MOST_CANDIDATES:,}. Name the column that lists each row's own with "
            "--column candidates=NAME."
        )


def _check_ignored(patterns: Sequence[str], names: Sequence[str], file: str) -> None:
    for pattern in patterns:
        if "*" not in pattern and not any(is_named((*n.split("."),), [pattern]) for n in names):
            raise MissingColumn(
                f"{file}: the candidates have no feature {printable(pattern)!r}, which "
                f"--ignore-features names. {suggestion(pattern, names)}"
            )


def _check_width(fields: tuple[Field, ...], file: str) -> None:
    if not fields:
        raise InputError(f"{file}: the candidates have neither ids nor features to tell them by.")
    if (width := sum(field.size for field in fields)) > limits.CANDIDATE_WIDTH:
        raise InputError(
            f"{file}: a candidate has {width:,} numbers, and the limit is "
            f"{limits.CANDIDATE_WIDTH:,}. Leave some out with --ignore-features."
        )
