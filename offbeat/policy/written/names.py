"""Telling a written policy from a stored one, by its name."""

import os
from collections.abc import Callable
from itertools import count
from typing import Any

from offbeat.errors import InputError, printable

UNIFORM = "uniform"
_PREFIXES = ("always:", "rule:", "python:")

# The callables that were given from Python, which no import may be able to reach.
given_functions: dict[str, Callable[..., Any]] = {}


def is_written(name: str | os.PathLike[str]) -> bool:
    """Whether it is uniform, always:, rule: or python:, and no path of that name exists."""
    text = os.fspath(name)
    # Unlike Path.exists, this is false for a name that is too long to be a path.
    return (text == UNIFORM or text.startswith(_PREFIXES)) and not os.path.lexists(text)


def policy_name(policy: str | os.PathLike[str] | Callable[..., Any]) -> str:
    """A POLICY as text. A callable gets a name that stands for it in this process."""
    if isinstance(policy, str | os.PathLike):
        return os.fspath(policy)
    if not callable(policy):
        raise InputError(
            "A policy is given as a path, as text such as always:1, or as a function, "
            f"not as {printable(type(policy).__name__)}."
        )
    named = policy if hasattr(policy, "__qualname__") else type(policy)
    first = f"python:{named.__module__}:{named.__qualname__}"
    names = (first if number == 1 else f"{first}#{number}" for number in count(1))
    return next(name for name in names if given_functions.setdefault(name, policy) == policy)


def refuse_written(name: str | os.PathLike[str]) -> None:
    if is_written(name):
        raise InputError(
            f"{printable(os.fspath(name))}: this needs a policy with weights, such as a run or a "
            "checkpoint. Constants, rules and functions are for evaluate, select, record and "
            "predict."
        )
