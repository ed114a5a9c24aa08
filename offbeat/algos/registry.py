"""Algorithms to and from plain settings, as job files and policies hold them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from offbeat.algos import ALGORITHMS
from offbeat.algos.base import Algorithm
from offbeat.errors import SettingError, suggestion
from offbeat.settings import explain, refuse_unknown_keys


def from_settings(settings: Mapping[str, Any]) -> Algorithm:
    """`settings` holds the algorithm's `name` and any of its hyperparameters."""
    values = dict(settings)
    name = values.pop("name", None)
    if name is None:
        raise SettingError((), f"name an algorithm with --algo. {suggestion('', ALGORITHMS)}")
    if (kind := ALGORITHMS.get(str(name).lower())) is None:
        raise SettingError(
            (), f"there is no algorithm {name!r}. {suggestion(str(name), ALGORITHMS)}"
        )
    refuse_unknown_keys(values, [each.name for each in fields(kind)])
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise explain(error) from None


def to_settings(algorithm: Algorithm) -> dict[str, Any]:
    values = TypeAdapter(type(algorithm)).dump_python(algorithm, mode="json")
    return {"name": algorithm.name, **values}
