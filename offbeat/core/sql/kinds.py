"""The kinds of value that SQL is given. A policy stores the kind of each column that it reads."""

import json
from typing import Any

import pyarrow as pa

# A key of TYPES, OTHER, a list of its entries' kind, or a dict of its fields' kinds.
Kind = Any

TYPES = {
    "number": pa.float64(),
    "float32": pa.float32(),  # rounded so when acting too, or x > 0.1 could come out otherwise
    "whole": pa.int64(),
    "truth": pa.bool_(),
    "text": pa.string(),
    "date": pa.date32(),
    "time": pa.timestamp("us"),
    "zoned time": pa.timestamp("us", "UTC"),
}
OTHER = "other"  # passed on in whatever type it has
_WIDER = {"whole": "number", "date": "time"}
_NOUNS = {"truth": "true or false", "text": "text", "date": "an ISO 8601 date"}


def spelled(kind: Kind) -> str:
    return kind if isinstance(kind, str) else json.dumps(kind)


def widened(kind: Kind) -> Kind:
    """For the 2.5 in a column whose first rows hold only whole numbers."""
    if isinstance(kind, dict):
        return {key: widened(each) for key, each in kind.items()}
    return [widened(kind[0])] if isinstance(kind, list) else _WIDER.get(kind, kind)


def noun(kind: Kind) -> str:
    if not isinstance(kind, str):
        return f"{'a list' if isinstance(kind, list) else 'an object'} of the form {spelled(kind)}"
    if kind.endswith("time"):
        return "an ISO 8601 time"
    return "a whole number" if kind == "whole" else _NOUNS.get(kind, "a number")
