"""Spellings that SQL reads otherwise than someone who is used to Python would mean them."""

from collections.abc import Iterator
from typing import Any

from offbeat.core.sql.expressions import SqlError, nodes_of

_ORDERINGS = ("LESSTHAN", "GREATERTHAN", "LESSTHANOREQUALTO", "GREATERTHANOREQUALTO")


def refuse_slips(sql: str) -> None:
    """For those that can hardly be meant as SQL reads them."""
    for node in nodes_of(sql):
        if slip := _slip(node):
            raise SqlError(slip)


def doubts(sql: str, has_fractions: bool) -> Iterator[str]:
    """For those that may be. `has_fractions` is whether it reads numbers that are not whole."""
    calls = {(n.get("function_name"), len(n.get("arguments", ()))) for n in nodes_of(sql)}
    if ("log", 1) in calls:
        yield "log() is to the base 10. Write ln() or log10() to say which you mean"
    if ("//", 2) in calls and has_fractions:
        yield "// rounds only when both sides are whole numbers. To round down, write floor(a / b)"


def _slip(node: dict[str, Any]) -> str | None:
    if node.get("function_name") in ("^", "**"):
        base = node["arguments"][0]["expression"]
        is_negated = base.get("function_name") == "-" and len(base["arguments"]) == 1
        is_bare = base["query_location"] == node["query_location"]  # no bracket comes before it
        if is_bare and (is_negated or _number(base).startswith("-")):
            return "SQL reads -x^2 as (-x)^2, which loses the minus. Write -(x^2), or else (-x)^2"
    if node["class"] == "COMPARISON" and "DISTINCT" not in node["type"]:
        sides = node["left"], node["right"]
        if any(side.get("literal", {}).get("kind") == "NULL_LITERAL" for side in sides):
            return "a comparison with NULL is never true. Write IS NULL or IS NOT NULL"
        if _is_ordering(node) and any(map(_is_ordering, sides)):
            return "SQL does not chain comparisons. For a < x < b, write a < x AND x < b"
    if node["type"] == "ARRAY_EXTRACT":
        holder, index = node["children"]
        if holder["type"] in ("COLUMN_REF", "ARRAY_EXTRACT") and _number(index) == "0":
            return "lists count from 1 in SQL, so [0] is always NULL. The first entry is [1]"
    return None


def _is_ordering(node: dict[str, Any]) -> bool:
    return node["type"].removeprefix("COMPARE_") in _ORDERINGS


def _number(node: dict[str, Any]) -> str:
    """As it is written; empty for anything else."""
    literal = node.get("literal", {})
    return "" if literal.get("kind") == "STRING" else literal.get("text") or ""
