"""How a log is to be understood."""

import codecs
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_serializer

from offbeat.core.settings import Settings
from offbeat.core.uris import public_uri
from offbeat.datasets import limits
from offbeat.datasets.roles import ROLES
from offbeat.errors import printable, suggestion

FillRule = Literal["median", "last"] | float
KEEP_ALL, KEEP_TIME = "*", "(time)"  # in `keep`: whatever may help a verdict; the time column

_SECONDS = {
    "ms millisecond": 1e-3,
    "s sec second": 1,
    "m min minute": 60,
    "h hr hour": 3600,
    "d day": 86_400,
    "w week": 604_800,
}
_UNIX_TIME_UNITS = (1, 1e3, 1e6, 1e9)  # a second's worth
_REPEATED_FLAGS = {"columns": "--column", "derive": "--derive", "shift": "--shift"}


class DataOptions(Settings):
    """The data options of the command line. docs/data.md explains each.

    One that is None is settled by the log's layout, or by what its rows show.
    """

    columns: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # role -> names or globs
    categorical: tuple[str, ...] = ()
    time_limit: PositiveInt | None = None
    episode_end: Literal["terminated", "truncated"] = "truncated"
    one_step: bool = False
    action_space: Literal["discrete", "continuous"] | None = None
    normalized_actions: bool = False
    on_bad_rows: Literal["error", "drop-episode"] = "error"
    derive: dict[str, str] = Field(default_factory=dict)  # name -> SQL, in order
    where: tuple[str, ...] = ()
    shift: dict[str, int] = Field(default_factory=dict)  # column -> rows later
    on_missing: Literal["error", "fill"] | dict[str, FillRule] | None = None
    max_gap: PositiveFloat | str | None = None  # in the time column's units, or with a unit
    episode_per_file: bool | None = None
    axes: Literal["step", "episode,step", "step,env"] | None = None
    names: tuple[str, ...] = ()
    encoding: str | None = None
    last_row: Literal["step", "observation"] | None = None
    end_flags: Literal["all", "last"] | None = None
    chain: Literal["keep", "split", "rejoin"] | None = None
    reset_rows: Literal["keep", "drop"] | None = None
    zero_rows: Literal["keep", "drop"] | None = None
    spikes: Literal["keep", "clip"] = "clip"
    raw_actions: bool = False  # the user has said that actions are not normalized
    keep: tuple[str, ...] = ()  # side columns for the shards, which training ignores
    holdout_after: float | str | None = None  # in the time column's units, or ISO 8601
    action_features: str | None = None  # a table of features, keyed by the action column
    ignore_features: tuple[str, ...] = ()  # of candidates: names or globs
    first_position: Literal[0, 1] | None = None  # where the action is a place among candidates
    rules: Literal[1, 2] = 2  # 1 reads as release 0.1.0 did, so that its runs resume

    @field_validator("columns", mode="before")
    @classmethod
    def _known_roles(cls, columns: Any) -> Any:
        if not isinstance(columns, dict):
            return columns
        for role in columns:
            if role not in ROLES:
                raise ValueError(f"{role!r} is not a column role. {suggestion(str(role), ROLES)}")
        return {role: _names(names) for role, names in columns.items()}

    @field_validator("categorical", "names", "keep", "ignore_features", mode="before")
    @classmethod
    def _listed_names(cls, names: Any) -> Any:
        return _names(names)

    @field_validator("action_features", mode="before")
    @classmethod
    def _absolute_path(cls, path: Any) -> Any:
        """So that a run remembers the same file from any folder. An empty one switches it off."""
        if not isinstance(path, str | os.PathLike):
            return path
        if "://" in (text := os.fspath(path)):
            if public_uri(text) != text:
                raise ValueError("runs record this URI, so give its keys in the environment.")
            return text
        return os.path.abspath(Path(path).expanduser()) if path else None  # noqa: PTH100

    @field_validator("first_position", mode="before")
    @classmethod
    def _digit(cls, first: Any) -> Any:
        return int(first) if first in ("0", "1") else first

    @field_validator("where", mode="before")
    @classmethod
    def _conditions(cls, where: Any) -> Any:
        return (where,) if isinstance(where, str) else where or ()

    @field_validator("shift")
    @classmethod
    def _bounded_shifts(cls, shift: dict[str, int]) -> dict[str, int]:
        if any(abs(rows) > limits.SHIFT for rows in shift.values()):
            raise ValueError(f"a column can be shifted by at most {limits.SHIFT:,} rows.")
        return shift

    @field_validator("on_missing", mode="before")
    @classmethod
    def _fill_rules(cls, given: Any) -> Any:
        rules = given.values() if isinstance(given, Mapping) else ()
        if odd := [r for r in rules if r not in ("median", "last") and not _is_number(r)]:
            raise ValueError(f"a rule is median, last or a number, not {printable(repr(odd[0]))}.")
        if given not in (None, "error", "fill") and not isinstance(given, Mapping):
            raise ValueError(f"it is error, fill or a rule for each column, not {given!r}.")
        return given

    @field_validator("max_gap", mode="before")
    @classmethod
    def _gap(cls, gap: Any) -> Any:
        if gap is None:
            return None
        length = float(gap) if _is_number(gap) else seconds_in(str(gap))
        if not length > 0:
            raise ValueError("it must be longer than 0.")
        return length if _is_number(gap) else gap

    @field_validator("holdout_after", mode="before")
    @classmethod
    def _moment(cls, moment: Any) -> Any:
        if moment is None or (_is_number(moment) and not isinstance(moment, bool)):
            return moment if moment is None else float(moment)
        text = moment.isoformat() if isinstance(moment, date) else str(moment).strip()
        unix_time(text)
        return text

    @field_validator("axes", mode="before")
    @classmethod
    def _axis_names(cls, axes: Any) -> Any:
        return ",".join(map(str, _names(axes))).lower() if isinstance(axes, str | list) else axes

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            b"a".decode(name or "utf-8", "ignore")
        except LookupError:
            raise ValueError(
                f"{printable(str(name))} is no text encoding, such as cp1251."
            ) from None
        return name and codecs.lookup(name).name

    @model_serializer(mode="wrap")
    def _without_unsaid_end(self, dump: Any) -> Any:
        """Written down, the default of `episode_end` would override what a layout says."""
        values = dump(self)
        if "episode_end" not in self.model_fields_set:
            values.pop("episode_end", None)
        return values

    @property
    def given(self) -> dict[str, Any]:
        """The data options that say something, as a job file holds them."""
        unsaid = DataOptions().model_dump(mode="json")
        values = self.model_dump(mode="json", include=set(DataOptions.model_fields))
        return {name: value for name, value in values.items() if value != unsaid.get(name)}

    @property
    def fills(self) -> bool:
        return self.on_missing not in (None, "error")


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Options over others. A role or column that `over` does not name keeps what `base` says."""
    options = dict(base)
    for name, value in over.items():
        both_name_columns = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        options[name] = {**base[name], **value} if both_name_columns else value
    return options


def as_flags(options: Mapping[str, Any]) -> str:
    """As they would be typed in a shell."""
    return shlex.join(word for name, value in options.items() for word in _words(name, value))


def _words(name: str, value: Any) -> Iterator[str]:
    flag = _REPEATED_FLAGS.get(name, f"--{name.replace('_', '-')}")
    if isinstance(value, bool):
        yield flag if value else f"--no-{flag[2:]}"
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from (flag, f"{key}={_text(each)}")
    else:
        for each in value if name == "where" else [value]:
            yield from (flag, _text(each))


def _text(value: Any) -> str:
    return ",".join(value) if isinstance(value, list | tuple) else str(value)


def seconds_in(duration: str) -> float:
    if found := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]+)", duration.strip().lower()):
        for units, seconds in _SECONDS.items():
            if {found[2], found[2].removesuffix("s")} & set(units.split()):
                return float(found[1]) * seconds
    raise ValueError(f"{printable(duration)} is no length of time, such as 90s, 15min, 2h or 1d.")


def unix_time(text: str) -> float:
    """In microseconds. A time with no zone is in UTC, as it is in a log."""
    try:
        moment = datetime.fromisoformat(text + "-01" * bool(re.fullmatch(r"\d{4}-\d\d", text)))
    except ValueError:
        raise ValueError(
            f"{printable(text)!r} is no number and no ISO 8601 time, such as 2024-01-31T09:30."
        ) from None
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return since / timedelta(microseconds=1)


def unix_unit(times: np.ndarray) -> float | None:
    """A second's worth of these numbers, if they look like Unix times."""
    usual = np.median(known) if len(known := times[np.isfinite(times)]) else 0
    return next((unit for unit in _UNIX_TIME_UNITS if 5e8 < usual / unit < 5e9), None)


def _is_number(value: Any) -> bool:
    try:
        return abs(float(value)) < 3e38
    except (TypeError, ValueError):
        return False


def _names(names: Any) -> Any:
    if isinstance(names, str):
        return tuple(name.strip() for name in names.split(",") if name.strip())
    return () if names is None else names
