"""A rule: one expression that gives an action, over columns of NumPy arrays."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from offbeat.core.sql import expressions, pitfalls
from offbeat.core.sql.expressions import SqlError

_PLAIN = (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating)


def checked(sql: str) -> list[str]:
    """Refuses what cannot be a rule, and gives any doubts about what can."""
    expressions.parsed(sql)
    pitfalls.refuse_slips(sql)
    if any(node.get("function_name") == "//" for node in expressions.nodes_of(sql)):
        raise SqlError("a rule sees every number as a fraction, so for a // b write floor(a / b)")
    return list(pitfalls.doubts(sql, has_fractions=False))


def reads(sql: str, names: Sequence[str]) -> list[str]:
    """Those of the names that it may use. A name such as a.b is also the field b of a."""
    paths = [".".join(path).lower() + "." for path in expressions.parsed(sql).paths]
    return [
        name
        for name in names
        if any(path.startswith(own := name.lower() + ".") or own.startswith(path) for path in paths)
    ]


def spelled_out(sql: str, unknown: str) -> str:
    """The whole dotted name of which SQL did not know a part."""
    paths = expressions.parsed(sql).paths
    return next((".".join(path) for path in paths if unknown in path), unknown)


def compared_words(sql: str) -> Iterator[tuple[str, str]]:
    """Each column that is tested for being some text, with that text."""
    for node in expressions.nodes_of(sql):
        if node["type"] in ("COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_IN", "COMPARE_NOT_IN"):
            sides = node.get("children") or [node["left"], node["right"]]
            names = [".".join(side["column_names"]) for side in sides if "column_names" in side]
            for literal in (side.get("literal", {}) for side in sides):
                if len(names) == 1 and literal.get("kind") == "STRING":
                    yield names[0], literal.get("text") or ""


def results(
    sql: str, columns: Mapping[str, np.ndarray], rows: int
) -> tuple[np.ndarray, tuple[int, str] | None]:
    """(rows, parts), with None or NaN for NULL. Also a row on which it fails, and why."""
    table = _table({name: _array(values) for name, values in columns.items()}, rows)
    values, failed = expressions.computed(sql, table, is_condition=False)
    if len(failed):
        row = int(failed[0])
        return np.zeros((0, 0)), (row, expressions.failure(sql, table.slice(row, 1), False))
    return _parts(values), None


def _array(values: np.ndarray) -> pa.Array:
    flat = values.reshape(-1)
    if values.dtype.kind in "OU":
        array = pa.array(flat, pa.string())
    else:
        array = pa.array(flat if values.dtype == bool else flat.astype(float), from_pandas=True)
    if values.ndim == 1 and array.null_count == len(array) > 0 and values.dtype.kind == "f":
        return pa.nulls(len(array))  # an empty column of a text file may be meant as any type
    for length in reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, length), array)
    return array


def _table(arrays: dict[str, pa.Array], rows: int) -> pa.Table:
    """A dotted name can be written both as a.b and as "a.b"."""
    return pa.table(_nested(arrays) | arrays or {"(rows)": pa.nulls(rows)})


def _nested(arrays: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    inner: dict[str, dict[str, pa.Array]] = {}
    for name, array in arrays.items():
        first, _, rest = name.partition(".")
        if first and rest:
            inner.setdefault(first, {})[rest] = array
    members = {name: _nested(own) | own for name, own in inner.items()}
    return {
        name: pa.StructArray.from_arrays(list(own.values()), list(own))
        for name, own in members.items()
    }


def _parts(values: pa.Array) -> np.ndarray:
    """A list or a struct has an entry for each part of the action."""
    kind, rows = values.type, len(values)
    if not rows or values.null_count:
        return values.is_valid().to_numpy(zero_copy_only=False)[:, None].choose([np.nan, 0])
    if pa.types.is_struct(kind):
        return np.hstack([_parts(each).astype(object) for each in values.flatten()])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = np.unique(values.value_lengths())
        if len(lengths) > 1 or not lengths[0]:
            raise SqlError("its lists must all be of one length, with an entry for each part")
        return _parts(values.flatten()).reshape(rows, -1)
    if pa.types.is_dictionary(kind):
        return _parts(values.dictionary_decode())
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    if not is_text and not any(test(kind) for test in _PLAIN):
        raise SqlError(f"it gives a {kind}, but an action is a number, a truth, text or a list")
    found: np.ndarray = values.to_numpy(zero_copy_only=False)
    return found[:, None]
