"""One SQL expression: checking that it concerns a single row, and running it in a shut DuckDB."""

import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.errors import printable

Path = tuple[str, ...]  # a column, and then fields inside it
_Node = dict[str, Any]

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "ieee_floating_point_ops": False,  # ln(-1) fails, and does not become a NaN that exceeds all
    "threads": 1,
    "memory_limit": "2GB",
    "temp_directory": "",
}
_OTHER_ROWS = "To take a value from another row of the episode, use --shift"
_REFUSED = {
    "SUBQUERY": "it holds a subquery, and can only use the row's own columns",
    "WINDOW": f"it holds a window function, which reads other rows. {_OTHER_ROWS}",
    "STAR": "it holds * or COLUMNS(). Name each column",
    "POSITIONAL_REFERENCE": "it takes a column by its position. Name the column",
    "PARAMETER": "it holds a parameter, which nothing fills in",
}
_CLOCK = re.compile(
    r"now|today|localtime(stamp)?|(get_)?current_\w+|transaction_timestamp|txid_current|getvariable"
)
_UNSTEADY = "can differ from one call to the next, but a row must always give the same result"
_WIDENED = {
    r"DECIMAL\(\d+, ?\d+\)": "DOUBLE",
    r"\b(TINYINT|SMALLINT|INTEGER|HUGEINT)(?=[,)\[]|$)": "BIGINT",  # a type, and no field's name
}
_local = threading.local()


class SqlError(ValueError):
    """What is wrong with an expression. The caller says whose it is."""

    def __init__(self, problem: str, unknown: str | None = None) -> None:
        super().__init__(problem)
        self.unknown = unknown  # the column or field that it names in vain


@dataclass(frozen=True)
class Expression:
    paths: tuple[Path, ...]  # all that may be columns; a lambda's parameters look the same
    as_text: frozenset[Path]  # those that it compares with text, joins as text or tries to cast


@lru_cache(1024)
def parsed(sql: str) -> Expression:
    nodes = nodes_of(sql)
    for node in nodes:
        if problem := _problem(node):
            raise SqlError(problem)
    paths = [tuple(node["column_names"]) for node in nodes if node["class"] == "COLUMN_REF"]
    for node in nodes:  # name.upper() is parsed as a function of the schema `name`
        if node["class"] == "FUNCTION" and node.get("schema"):
            paths.append(tuple(node["qualified_name"]["path"][:-1]))
    texts = [each.get("column_names") for node in nodes for each in _used_as_text(node)]
    return Expression(tuple(dict.fromkeys(paths)), frozenset(map(tuple, filter(None, texts))))


def nodes_of(sql: str) -> list[_Node]:
    """Every part of the expression, as DuckDB's parser describes it."""
    return list(_nodes(_expression(sql)))


def conjuncts(sql: str) -> list[str]:
    """The conditions that AND joins."""
    parsed(sql)
    if (node := _expression(sql))["type"] != "CONJUNCTION_AND":
        return [sql]
    tree, parts = _tree(sql), []
    for child in node["children"]:
        tree["statements"][0]["node"]["select_list"] = [child]
        parts.append(_scalar("json_deserialize_sql(?)", json.dumps(tree)).removeprefix("SELECT "))
    return parts


def computed(sql: str, table: pa.Table, is_condition: bool) -> tuple[pa.Array, np.ndarray]:
    """The value of each row, and the rows on which the expression fails, which get null."""
    typed = _typed(sql, table.schema, is_condition)
    try:
        values, failed = _projected(table, typed)[0], pa.repeat(False, len(table))
    except SqlError:  # in a struct, a NULL result can be told from a failure
        boxed = _projected(table, f"TRY({{'value': {typed}}})")[0]
        [values], failed = boxed.flatten(), boxed.is_null()
    values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if pa.types.is_floating(values.type) and (is_nan := pc.is_nan(values)).true_count:
        values, failed = pc.if_else(is_nan, None, values), pc.or_kleene(failed, is_nan)
    return values, np.flatnonzero(failed) if pc.any(failed).as_py() else np.zeros(0, int)


def failure(sql: str, row: pa.Table, is_condition: bool) -> str:
    """Why the expression fails on this row."""
    try:
        _projected(row, _typed(sql, row.schema, is_condition))
    except SqlError as error:
        return str(error)
    return "the result is not a number"


@lru_cache(1024)
def _typed(sql: str, schema: pa.Schema, is_condition: bool) -> str:
    """The expression, cast to the type that it is delivered in."""
    whole = f"(\n{sql}\n)"  # on lines of their own, after a comment too
    with _reported():
        name = wanted = str(_connection().from_arrow(schema.empty_table()).project(whole).types[0])
    for narrow, wide in _WIDENED.items():
        wanted = re.sub(narrow, wide, wanted)
    wanted = "BOOLEAN" if is_condition else wanted
    return whole if wanted == name else f"CAST({whole} AS {wanted})"


def _projected(table: pa.Table, sql: str) -> pa.Table:
    with _reported():
        return _connection().from_arrow(table).project(sql).to_arrow_table()


@contextmanager
def _reported() -> Iterator[None]:
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        said = re.sub(r"^[\w ]+ Error: | Use TRY\(.*", "", str(error).partition("\n")[0])
        unknown = re.match(r'(?:Referenced (?:column|table)|Could not find key) "(.*?)"', said)
        raise SqlError(printable(said.rstrip("."), 300), unknown and unknown[1]) from None


def _connection() -> Any:
    """One for each thread, since opening one takes longer than most queries."""
    import duckdb

    if getattr(_local, "process", None) != os.getpid():
        _local.connection = duckdb.connect(config=_SETTINGS)
        _local.connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'")
        _local.connection.execute("SET enable_progress_bar = false; SET lock_configuration = true")
        _local.process = os.getpid()
    return _local.connection


def _scalar(call: str, argument: str) -> Any:
    return _connection().execute(f"SELECT {call}", [argument]).fetchall()[0][0]


def _tree(sql: str) -> _Node:
    try:
        tree: _Node = json.loads(_scalar("json_serialize_sql(?)", f"SELECT {sql}"))
    except RecursionError:
        raise SqlError("it is nested too deeply") from None
    return tree


def _expression(sql: str) -> _Node:
    """It has to parse both bare and in brackets, so it can neither hold nor open anything more."""
    bare, bracketed = _tree(sql), _tree(f"(\n{sql}\n)")
    if re.match(r"(?i)[\s(]*(select|from|with)\s", sql):
        raise SqlError(_REFUSED["SUBQUERY"])
    if bare["error"] and bare["error_type"] == "parser":
        raise SqlError(f"it is not SQL: {printable(bare['error_message'], 200)}")
    if not bare["error"] and not bracketed["error"]:
        [statement, *more] = bare["statements"]
        if not more and len(listed := statement["node"].get("select_list", ())) == 1:
            return dict(listed[0])
    raise SqlError("it must be exactly one expression, such as price * quantity")


def _nodes(tree: Any) -> Iterator[_Node]:
    pending = [tree]
    while pending:
        if isinstance(each := pending.pop(), list):
            pending += reversed(each)
        elif isinstance(each, dict):
            if "class" in each:
                yield each
            pending += reversed(each.values())


def _problem(node: _Node) -> str | None:
    if node["class"] == "COLUMN_REF":
        name = node["column_names"][-1].lower()
        is_clock = re.fullmatch("current_(date|time|timestamp)|localtime(stamp)?", name)
        return f"{name} {_UNSTEADY}" if is_clock and len(node["column_names"]) == 1 else None
    if node["class"] != "FUNCTION":
        return _REFUSED.get(node["class"])
    name = node["function_name"].lower()
    if name == "age" and len(node["arguments"]) + bool(node.get("schema")) == 1:
        return f"age() with one argument {_UNSTEADY}"
    return _function_problem(name)


@cache
def _function_problem(name: str) -> str | None:
    forms = _functions().get(name, [])
    kinds = {kind for kind, _, _ in forms}
    if name in ("unnest", "unlist"):
        return f"{name}() makes several rows of one. Take an entry of a list as in name[1]"
    if kinds & {"aggregate", "window"} and not kinds & {"scalar", "macro"}:
        pair = {"max": "greatest", "min": "least"}.get(name)
        advice = f"For a row's own values, use {pair}()" if pair else _OTHER_ROWS
        return f"{name}() is an aggregate, which reads other rows. {advice}"
    if _CLOCK.fullmatch(name) or any(stability == "VOLATILE" for _, stability, _ in forms):
        return f"{name}() {_UNSTEADY}"
    bodies = [_tree(body) for kind, _, body in forms if kind == "macro"]
    inner = (node for node in _nodes(bodies) if node.get("function_name") != name)
    problem = next(filter(None, map(_problem, inner)), None)
    return problem and f"in {name}(), {problem}"


@cache
def _functions() -> dict[str, list[tuple[str, str, str]]]:
    found: dict[str, list[Any]] = {}
    query = "SELECT DISTINCT function_name, function_type, stability, macro_definition"
    for name, *form in _connection().execute(f"{query} FROM duckdb_functions()").fetchall():
        found.setdefault(name, []).append(tuple(form))
    return found


def _used_as_text(node: _Node) -> list[_Node]:
    if node.get("function_name") in ("||", "concat", "concat_ws"):
        return [argument["expression"] for argument in node["arguments"]]
    if node["class"] == "CAST":
        is_text = node["type_expr"].get("type_name", "").upper() in ("VARCHAR", "TEXT", "STRING")
        return [node["child"]] if is_text or node["try_cast"] else []
    if not re.fullmatch("COMPARE_(NOT_?)?(EQUAL|IN|DISTINCT_FROM)", node["type"]):
        return []
    sides = node.get("children") or [node["left"], node["right"]]
    return sides if any(s.get("literal", {}).get("kind") == "STRING" for s in sides) else []
