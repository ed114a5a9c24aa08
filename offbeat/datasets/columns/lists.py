"""A column of lists as its items laid end to end, however the lists are written."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.datasets import limits
from offbeat.datasets.columns import cells, spellings
from offbeat.datasets.readers.textual.json_columns import column_of

_OPENING = r"^(array\(|tensor\()?[\[({]"
_NUMPY_NOISE = re.compile(r"np\.\w+(?=\()|^(array|tensor)(?=\()|,\s*dtype=[^)]+")
_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|"""
_PARTED = re.compile(_QUOTED + r"([^\s,;|\[\](){}'\"][^,;|\[\](){}]*)")
_SPACED = re.compile(_QUOTED + r"([^\s\[\](){}]+)")
_OBJECT = re.compile(r"""\{\s*['"][^'"]*['"]\s*:""")
_WORDS = {"nan": None, "null": None, "None": None, "true": True, "false": False, "inf": np.inf}
WHOLE_ID = r"^(0|-?[1-9]\d{0,18})$"  # whose spelling an integer keeps


@dataclass(frozen=True)
class Lists:
    items: pa.Array
    counts: np.ndarray  # for each row
    odd: np.ndarray  # the rows whose cell is no list, which count as empty


def holds_lists(array: pa.Array) -> bool:
    if cells.is_text(array):
        return spellings.mostly(array, rf"{_OPENING}|[,;|]")
    return cells.is_list(array)


def lists_in(array: pa.Array) -> Lists:
    if cells.is_list(array):
        counts = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        return Lists(array.flatten(), counts, np.zeros(len(array), bool))
    if not cells.is_text(array):
        return Lists(pa.nulls(0), np.zeros(len(array), np.int64), ~cells.absent(array))
    encoded = cells.without_missing_words(array).fill_null("[]").dictionary_encode()
    distinct = list(map(_parsed, encoded.dictionary.to_pylist()))
    parsed = [distinct[index] for index in encoded.indices.to_numpy().tolist()]
    items = column_of(list(chain.from_iterable(filter(None, parsed))))
    counts = np.array([len(cell or ()) for cell in parsed], np.int64)
    return Lists(items, counts, np.array([cell is None for cell in parsed], bool))


def rough_counts(array: pa.Array) -> np.ndarray:
    """About how many items each row has, without parsing any."""
    if cells.is_list(array):
        return np.asarray(pc.list_value_length(array).fill_null(0))
    if not cells.is_text(array):
        return np.zeros(len(array), np.int64)
    objects = np.asarray(pc.count_substring(array, "{").fill_null(0))
    marks = np.asarray(pc.count_substring_regex(array, r"[\s,;|]+").fill_null(0))
    return np.where(objects > 1, objects, marks + 1)


def candidate_leaves(items: pa.Array) -> dict[tuple[str, ...], pa.Array]:
    """A plain id has no keys. A plain vector is a struct with the one field `features`."""
    leaves = leaves_of(cells.unwrapped(items))
    return {keys or ("features",) * cells.is_list(leaf): leaf for keys, leaf in leaves}


def leaves_of(
    items: pa.Array, keys: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], pa.Array]]:
    """As `cells.leaves`, but a list of objects is one object, as Vowpal Wabbit means it."""
    if len(keys) > limits.NESTING:
        raise ValueError(f"it is nested more than {limits.NESTING} deep")
    if cells.is_list(items) and pa.types.is_struct(items.type.value_type):
        owners = np.repeat(np.arange(len(items)), rough_counts(items))
        for inner, leaf in leaves_of(items.flatten(), keys):
            filled, first = np.flatnonzero(~cells.absent(leaf))[::-1], np.full(len(items), -1)
            first[owners[filled]] = filled
            yield inner, leaf.take(pa.array(first, mask=first < 0))
    elif (inner_arrays := cells.children(items)) or pa.types.is_struct(items.type):
        for key, child in inner_arrays.items():
            yield from leaves_of(child, (*keys, key))
    else:
        yield keys, items


def _parsed(text: str) -> list[Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text, parse_constant=_constant), list):
            return value
    if _OBJECT.search(text):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy parts the objects of an array with spaces.
            value = _literal(ast.parse(re.sub(r"\}\s+\{", "}, {", text), mode="eval").body)
            return value if isinstance(value, list) else None
        return None
    text = _NUMPY_NOISE.sub("", text)
    is_bracketed = text[0] in "[({"
    if is_bracketed != (text[-1] in "])}") or re.search(r"\s\.\.\.[\s,]", text):  # cut short
        return None
    pattern = _SPACED if is_bracketed and not re.search("[,;|]", text) else _PARTED
    return [
        _bare(bare.strip()) if bare else re.sub(r"""\\(['"\\])""", r"\1", single or double)
        for single, double, bare in pattern.findall(text)
    ]


def _constant(word: str) -> float | None:
    return None if word == "NaN" else float(word)


def _bare(word: str) -> Any:
    if re.match(WHOLE_ID, digits := word.removesuffix(".")):
        return int(digits)
    return None if word in ("nan", "None", "null", "NULL") else word


def _literal(node: ast.expr | None) -> Any:
    """What Python or NumPy printed. Nothing is run."""
    match node:
        case ast.List(items) | ast.Tuple(items):
            return list(map(_literal, items))
        case ast.Dict(keys, values):
            return dict(zip(map(str, map(_literal, keys)), map(_literal, values), strict=True))
        case ast.Call(_, [inner]):  # such as np.float64(1.5)
            return _literal(inner)
        case ast.Name(word) if word in _WORDS:
            return _WORDS[word]
        case ast.UnaryOp(ast.USub(), inner):
            return -_literal(inner)
        case ast.Constant(str() | int() | float() | None as value):
            return value
    raise ValueError("no literal")
