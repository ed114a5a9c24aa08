"""The features and ids of candidates, whether a struct or a table gives them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.spaces import Field
from offbeat.datasets import limits
from offbeat.datasets.columns import cells
from offbeat.datasets.columns.fields import fields_of
from offbeat.datasets.columns.lists import WHOLE_ID
from offbeat.datasets.options import DataOptions, as_flags
from offbeat.datasets.roles import loosely_matching, plain
from offbeat.errors import InputError, printable
from offbeat.policy.observations import category_text

Leaves = dict[tuple[str, ...], pa.Array]  # by the keys that lead to each
_FILLING = DataOptions(on_missing="fill")  # so that NA does not make a column one of text


@dataclass(frozen=True)
class Spelled:
    """Cells as positions among their distinct texts, each in its one spelling."""

    words: pa.Array
    indices: np.ndarray  # an empty cell has the position of ""

    @classmethod
    def of(cls, array: pa.Array) -> Self:
        array = cells.unwrapped(array)
        if not (cells.is_text(array) or pa.types.is_integer(array.type)):
            array = cells.texts(array)
        stored = array.dictionary_encode(null_encoding="encode")
        words = cells.texts(stored.dictionary).fill_null("")
        if pc.string_is_ascii(words).false_count:
            words = pa.array(map(category_text, words.to_pylist()), pa.string())
        distinct = words.dictionary_encode()
        return cls(distinct.dictionary, distinct.indices.to_numpy()[stored.indices.to_numpy()])

    @property
    def blank(self) -> np.ndarray:
        return np.asarray(pc.equal(self.words, ""))[self.indices]

    @property
    def are_whole(self) -> bool:
        with suppress(pa.ArrowInvalid):
            self.as_integers()
            return not pc.match_substring_regex(self.words, f"{WHOLE_ID}|^$").false_count
        return False

    def as_integers(self) -> np.ndarray:
        """The words, with 0 for an empty one."""
        return np.asarray(pc.if_else(pc.equal(self.words, ""), "0", self.words).cast(pa.int64()))

    def among(self, words: pa.Array) -> np.ndarray:
        """Each cell's position in `words`, or -1."""
        return np.asarray(pc.index_in(self.words, words).fill_null(-1))[self.indices]

    def shown(self, cell: int) -> str:
        return printable(self.words[int(self.indices[cell])].as_py())


Coder = Callable[[Field, Spelled], np.ndarray]


def known_codes(field: Field, spelled: Spelled) -> np.ndarray:
    return spelled.among(pa.array(field.categories, pa.string()))


class Words:
    """A `Coder` whose vocabularies grow, from those that the fields have."""

    def __init__(self, fields: Sequence[Field], id_name: str | None, file: str) -> None:
        self.id_name, self.file = id_name, file
        self.codes = {
            field.name: {word: code for code, word in enumerate(field.categories)}
            for field in fields
            if field.categories is not None
        }

    def __call__(self, field: Field, spelled: Spelled) -> np.ndarray:
        known, words = self.codes[field.name], spelled.words[: limits.CATEGORIES + 1].to_pylist()
        codes = np.array([known.setdefault(word, len(known)) for word in words], np.int32)
        if len(known) > limits.CATEGORIES:
            raise too_many_words(field, self.id_name, self.file)
        return np.asarray(codes[spelled.indices])


def too_many_words(field: Field, id_name: str | None, where: str) -> InputError:
    if field.name == id_name:
        return InputError(
            f"{where}: the candidates have more than {limits.CATEGORIES:,} different ids, and no "
            "features to tell them by. List them as structs, or pass --action-features FILE."
        )
    return InputError(
        f"{where}: the candidates' feature {printable(field.name)} has more than "
        f"{limits.CATEGORIES:,} different texts, the limit for categories, so it may be an id or "
        f"a title. {leaving_out(field.name)}"
    )


def leaving_out(*names: str) -> str:
    return f"Leave it out with {printable(as_flags({'ignore_features': names}), 200)}."


def is_named(keys: tuple[str, ...], patterns: Collection[str]) -> bool:
    """Whether a name or glob stands for this field, or for one that holds it."""
    names = [".".join(keys[: depth + 1]) for depth in range(len(keys))]
    return any(
        fnmatchcase(name.lower(), pattern.lower())
        or (plain(name) == plain(pattern) and "*" not in pattern)
        for name in names
        for pattern in patterns
    )


def find_leaf(leaves: Mapping[tuple[str, ...], pa.Array], name: str) -> tuple[str, ...] | None:
    """In any letter case."""
    named = {".".join(keys): keys for keys in leaves if keys}
    found = [name] if name in named else loosely_matching(name, list(named))
    return named[found[0]] if found else None


def feature_fields(leaves: Leaves, categorical: Collection[str], file: str) -> list[Field]:
    fields = []
    for keys, array in leaves.items():
        name = ".".join(keys)
        labels = [name] * is_named(keys, categorical)
        try:
            [field] = fields_of([pa.table({name: array})], [name], labels, file, _FILLING)
        except InputError as error:
            raise InputError(f"{error} {leaving_out(name)}") from None
        if field.categories is None:
            values, is_odd = numbers_of(field, array)
            if is_odd.any() and np.isnan(values).all():
                cause = cells.fault(array.filter(is_odd)[:1], field.size)
                raise InputError(
                    f"{file}: a candidate's features are numbers, lists of numbers, truths and "
                    f"texts, but in {printable(name)}, {cause}. {leaving_out(name)}"
                )
        fields.append(replace(field, column=keys[0], keys=keys[1:]))
    return fields


def numbers_of(field: Field, array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """With NaN for what is missing, and the cells that are wrong rather than missing."""
    array = cells.without_missing_words(array)
    values = cells.numbers(cells.truths_as_numbers(array) if field.boolean else array, field.size)
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if np.isfinite(values).all():
        return values, np.zeros(len(values), bool)
    is_odd = np.isnan(values).any(axis=1) & ~cells.only_lacks_values(array, values)
    return values, is_odd | np.isinf(values).any(axis=1)
