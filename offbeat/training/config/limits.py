"""The job key `actions`: limits on what the policy may do, by the names of the log's actions."""

import logging
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, PositiveFloat

from offbeat.core.settings import Settings
from offbeat.core.spaces import (
    ActionSpace,
    Continuous,
    Discrete,
    Field,
    Label,
    Mixed,
    entry_names,
    field_offsets,
)
from offbeat.core.spec import Limit
from offbeat.datasets.roles import plain
from offbeat.errors import SettingError, listing, printable, suggestion

logger = logging.getLogger(__name__)


class ActionLimits(Settings):
    """In the log's units. For an action of several numbers, each is one number or a list."""

    min: float | tuple[float, ...] | None = None
    max: float | tuple[float, ...] | None = None
    max_change: PositiveFloat | tuple[PositiveFloat, ...] | None = None  # from step to step


def _by_dotted_name(given: Any) -> Any:
    """A name with dots in it comes nested from --set."""
    if not isinstance(given, Mapping):
        return {} if given is None else given
    found: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(value, Mapping) and any(isinstance(v, Mapping) for v in value.values()):
            found |= {f"{name}.{key}": each for key, each in _by_dotted_name(value).items()}
        elif value is not None:
            found[str(name)] = value
    return found


LimitsByName = Annotated[dict[str, ActionLimits], BeforeValidator(_by_dotted_name)]


def resolved(
    given: Mapping[str, ActionLimits], fields: tuple[Field, ...], space: ActionSpace
) -> tuple[Limit, ...]:
    limits: dict[int, Limit] = {}
    for name, own in given.items():
        entries = _entries(name, fields)
        ends = [_spread(name, key, value, len(entries)) for key, value in own]
        for limit in map(Limit, entries, *ends):
            problem = next(_problems(limit, space), None)
            if problem or limit.entry in limits:
                raise SettingError(("actions", name), problem or "it is limited twice.")
            limits[limit.entry] = limit
            if labels := _ruled_out(limit, space):
                logger.warning(
                    "The limits on %s rule out %s, which the log has only with other amounts.",
                    *(printable(name), listing(labels)),
                )
    return tuple(limits.values())


def _ruled_out(limit: Limit, space: ActionSpace) -> list[Label]:
    return [
        label
        for choice in (space.choices if isinstance(space, Mixed) else ())
        for label, low, high in zip(choice.labels, choice.low, choice.high, strict=True)
        if (limit.low is not None and high[limit.entry] < limit.low)
        or (limit.high is not None and low[limit.entry] > limit.high)
    ]


def _entries(name: str, fields: tuple[Field, ...]) -> range:
    known = {each: range(at, at + 1) for at, each in enumerate(entry_names(fields))}
    for field, at in zip(fields, field_offsets(fields), strict=True):
        names = filter(None, (".".join(field.keys), field.name))
        known |= dict.fromkeys(names, range(at, at + field.size))
    alike = [each for each in known if plain(each) == plain(name)]
    if name in known or len(alike) == 1:
        return known[name if name in known else alike[0]]
    hint = suggestion(name, [field.name for field in fields])
    raise SettingError(("actions", name), f"the log has no such action. {hint}")


def _spread(name: str, key: str, value: Any, count: int) -> list[float | None]:
    if not isinstance(value, tuple):
        return [value] * count
    if len(value) != count:
        raise SettingError(("actions", name, key), f"give one number, or a list of {count}.")
    return list(value)


def _problems(limit: Limit, space: ActionSpace) -> Iterator[str]:
    low = -np.inf if limit.low is None else limit.low
    high = np.inf if limit.high is None else limit.high
    if low > high:
        yield f"its min, {low:g}, is above its max, {high:g}."
    if isinstance(space, Discrete):
        if any(isinstance(label, str) for label in space.labels):
            yield f"limits are for numbers, and its values are {listing(space.labels)}."
        elif not any(low <= float(label) <= high for label in space.labels):
            yield f"none of its values, {listing(space.labels)}, lies within these limits."
    elif not isinstance(space, Continuous) or (
        isinstance(space, Mixed) and limit.entry not in space.amounts
    ):
        yield (
            f"limits are for amounts or for a lone choice, and the actions are {space}. "
            "If it is an amount, pass --action-space continuous."
        )
    elif low > space.high[limit.entry] or high < space.low[limit.entry]:
        yield (
            f"the log has it from {space.low[limit.entry]:g} to {space.high[limit.entry]:g}, "
            "all outside these limits. Are they in the log's units?"
        )
