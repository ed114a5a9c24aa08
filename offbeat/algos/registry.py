"""Algorithms to and from plain settings, as job files and policies hold them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from offbeat.algos import ALGORITHMS, ONE_STEP
from offbeat.algos.auto import Auto
from offbeat.algos.base import Algorithm
from offbeat.core import plugins
from offbeat.core.settings import explain, refuse_unknown_keys
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, SettingError, listing, suggestion


def from_settings(settings: Mapping[str, Any]) -> Algorithm:
    """`settings` holds the algorithm's `name`, maybe a `preset`, and any hyperparameters."""
    values = dict(settings)
    kind = _kind(values.pop("name", None))
    refuse_unknown_keys(values, ["preset", *(each.name for each in fields(kind))])
    if (preset := values.pop("preset", None)) is not None:
        values = kind.preset_settings(str(preset)) | values
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise explain(error) from None


def setting_names(algo: Any) -> set[str]:
    """Those of the algorithm that a job's `algo` names."""
    name = algo.get("name") if isinstance(algo, Mapping) else algo
    return {each.name for each in fields(name if isinstance(name, Algorithm) else _kind(name))}


def preset_keys(name: Any, preset: str) -> list[str]:
    return list(_kind(name).presets.get(preset, ())) if name else []


def to_settings(algorithm: Algorithm) -> dict[str, Any]:
    kind, encoder = type(algorithm), algorithm.encoder
    values = to_jsonable_python(vars(algorithm) | {"encoder": encoder and plugins.name_of(encoder)})
    name = kind.name if _named().get(kind.name) is kind else plugins.name_of(kind)
    return {"name": name, **values}


def check_handles(algorithm: Algorithm, spec: DataSpec) -> None:
    if (kind := spec.actions.kind) not in algorithm.handles:
        others = listing((name for name, each in ALGORITHMS.items() if kind in each.handles), 99)
        raise InputError(
            f"{algorithm.name} takes {' or '.join(algorithm.handles)} actions, and these are "
            f"{spec.actions}. The algorithms that take them are {others}."
            + " If these are continuous actions, pass --action-space continuous."
            * (kind != "candidates" and algorithm.handles == ("continuous",))
        )
    if spec.chunk > 1 and not _takes_chunks(algorithm, wide := spec.for_networks):
        others = listing((n for n, each in ALGORITHMS.items() if _takes_chunks(each(), wide)), 99)
        problem = f"{algorithm.name} cannot learn chunks of these actions. These can: {others}."
        raise SettingError(("prelearner", "chunk"), problem)


def _takes_chunks(algorithm: Algorithm, wide: DataSpec) -> bool:
    """A state of its own would miss the steps at which a chunk is played."""
    return wide.actions.kind in algorithm.handles and not algorithm.initial_state(wide)


def _named() -> dict[str, type[Algorithm]]:
    return {**ALGORITHMS, **ONE_STEP, Auto.name: Auto}


def _kind(name: Any) -> type[Algorithm]:
    if name is None:
        return Auto
    if isinstance(name, type) or ":" in str(name):
        kind: type[Algorithm] = plugins.load(name, Algorithm)
        return kind
    if str(name).lower() not in _named():
        raise SettingError((), f"there is no algorithm {name!r}. {suggestion(str(name), _named())}")
    return _named()[str(name).lower()]
