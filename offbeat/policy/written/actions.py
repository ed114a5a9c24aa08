"""What a written policy gives, as the actions of a log or an environment."""

from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from offbeat.core.spaces import ActionSpace, Continuous, Discrete, Label, Mixed, choices_of
from offbeat.errors import InputError, listing, printable
from offbeat.policy.observations import category_text

_TRUTHS = {"true": True, "false": False}


def literal(word: str) -> Label:
    """The truth, number or text that a user means by a word."""
    for kind in (int, float):
        with suppress(ValueError):
            if "_" not in word and abs(number := kind(word)) < np.inf:
                return number
    return _TRUTHS.get(word.lower(), word)


def position_of(value: Any, labels: Sequence[Label]) -> int:
    """Among the labels, or -1. It takes 1, 1.0, "1" and true for one another, if need be."""
    if value in labels:
        return labels.index(value)
    meant = literal(value) if isinstance(value, str) else value
    for position, label in enumerate(labels):
        own = literal(label) if isinstance(label, str) and not isinstance(value, str) else label
        is_float = isinstance(own, float) and isinstance(meant, float)
        with np.errstate(over="ignore"):
            if own == meant or (is_float and np.float32(own) == np.float32(meant)):
                return position
    return -1


def codes_for(name: str, actions: np.ndarray, space: ActionSpace) -> np.ndarray:
    """(rows, parts) of positions among the labels, with -1 for a label that is not among them."""
    choices = choices_of(space)
    check_width(name, actions.shape[1], space)
    codes = np.empty(actions.shape, np.int64)
    for part, choice in enumerate(choices):
        values = actions[:, part].tolist()
        found = {value: _code(name, value, choice.labels) for value in dict.fromkeys(values)}
        codes[:, part] = [found[value] for value in values]
    return codes


def numbers_for(name: str, actions: np.ndarray, space: Continuous) -> np.ndarray:
    """(rows, size) of finite numbers, which may lie outside the bounds."""
    check_width(name, actions.shape[1], space)
    if isinstance(space, Mixed):
        actions = actions.astype(object)
        for choice in space.choices:
            given = actions[:, [choice.entry]]
            actions[:, [choice.entry]] = codes_for(name, given, Discrete(choice.labels))
    for value in actions.flat if actions.dtype.kind not in "fiu" else ():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise InputError(f"{name}: it gives {shown(value)}, but the actions are {space}.")
    numbers = actions.astype(np.float64)
    if (is_bad := ~(np.abs(numbers) <= np.finfo(np.float32).max)).any():
        raise InputError(f"{name}: it gives {numbers[is_bad][0]}, which is too large an action.")
    return numbers


def check_width(name: str, given: int, space: ActionSpace) -> None:
    if given != (wanted := len(choices_of(space)) or space.size):
        raise InputError(
            f"{name}: it gives {given} {'value' if given == 1 else 'values'} for each action, "
            f"but an action has {wanted}: the actions are {space}."
        )


def shown(value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    return str(value).lower() if isinstance(value, bool) else printable(repr(value))


def _code(name: str, value: Any, labels: Sequence[Label]) -> int:
    if isinstance(value, bool):
        has_both = all(position_of(truth, labels) >= 0 for truth in (False, True))
        if not has_both and any(literal(str(label)) not in (0, 1) for label in labels):
            raise InputError(
                f"{name}: it gives true or false, but the actions are {listing(labels)}. Give one "
                f"of those, as in CASE WHEN ... THEN {shown(labels[-1])} "
                f"ELSE {shown(labels[0])} END."
            )
    if (code := position_of(value, labels)) < 0 and isinstance(value, str):
        plain = category_text(value).casefold()
        if alike := [label for label in labels if category_text(label).casefold() == plain]:
            raise InputError(
                f"{name}: it gives {shown(value)}, but the action is spelled {shown(alike[0])}."
            )
    return code
