"""Python values as SQL is given them, in the kinds that their columns had in the log."""

import datetime as dt
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.core.preprocessing import Derivation, is_missing
from offbeat.core.sql import programs
from offbeat.core.sql.kinds import OTHER, TYPES, Kind

_TRUTHS = {"true": 1, "false": 0}


def derive(
    derivation: Derivation, cells: Mapping[str, Sequence[Any]], rows: int
) -> programs.Result:
    """`cells` has a value for each row of each input."""

    def read(name: str, kind: Kind) -> tuple[pa.Array, dict[int, Any]]:
        values, misfits = [None] * rows, {}
        for row, cell in enumerate(cells[name]):
            try:
                values[row] = _fitted(cell, kind)
            except (TypeError, ValueError, OverflowError, RecursionError):
                misfits[row] = cell
        return pa.array(values, _arrow_type(kind)), misfits

    return programs.run(derivation, (), read, rows)


def _arrow_type(kind: Kind) -> pa.DataType | None:
    """None if it is left to the values."""
    if isinstance(kind, str):
        return TYPES.get(kind)
    inner = list(map(_arrow_type, kind.values() if isinstance(kind, dict) else kind))
    if None in inner:
        return None
    return pa.list_(*inner) if isinstance(kind, list) else pa.struct(zip(kind, inner, strict=True))


def _fitted(cell: Any, kind: Kind) -> Any:
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]")
    cell = cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
    if is_missing(cell, in_words=kind != "text"):
        return None
    if isinstance(kind, str):
        return cell if kind == OTHER else _scalar(cell, kind)
    cell = json.loads(cell) if isinstance(cell, str) else cell
    if isinstance(kind, dict) and isinstance(cell, Mapping):
        return {key: _fitted(cell.get(key), each) for key, each in kind.items()}
    if isinstance(kind, list) and isinstance(cell, list | tuple):
        return [_fitted(entry, kind[0]) for entry in cell]
    raise TypeError


def _scalar(cell: Any, kind: str) -> Any:
    cell = cell.strip() if isinstance(cell, str) else cell
    if kind == "text":
        cell = int(cell) if isinstance(cell, float) and cell.is_integer() else cell
        return json.dumps(cell) if isinstance(cell, bool | list | dict) else str(cell)
    if kind in ("date", "time", "zoned time"):
        time = dt.datetime.fromisoformat(cell.isoformat() if isinstance(cell, dt.date) else cell)
        time = time.astimezone(dt.UTC).replace(tzinfo=None) if time.tzinfo else time
        if kind == "date" and time.time() != dt.time():
            raise ValueError
        return time.date() if kind == "date" else time
    if isinstance(cell, str):
        cell = int(cell) if cell.lstrip("-").isdecimal() else _TRUTHS.get(cell.lower(), cell)
    if kind in ("number", "float32"):
        return float(cell)
    whole = cell if isinstance(cell, int) else float(cell)
    if whole != int(whole) or not (whole in (0, 1) if kind == "truth" else abs(whole) < 2**63):
        raise ValueError
    return bool(whole) if kind == "truth" else int(whole)
