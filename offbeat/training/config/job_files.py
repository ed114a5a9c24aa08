"""Job settings as YAML, and as KEY=VALUE overrides."""

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import yaml

from offbeat.core.settings import Settings
from offbeat.errors import InputError, printable

JOB_HEADER = b"# Written by offbeat: every setting of this run.\n"
# The key that a group's plain value stands for, as in `algo: iql`.
_SHORTHANDS = {"algo": "name", "data": "source"}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value!r} is set twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 3e-4 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(text := path.read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: a job file holds settings as `key: value` lines.")
    # A run's file that lacks this key is of a release that took no defaults from the log.
    earlier: dict[str, Any] = {"suited": {}} if text.startswith(JOB_HEADER) else {}
    return earlier | {str(key): value for key, value in (values or {}).items()}


def dump_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True)


def parse_assignment(text: str) -> tuple[str, Any]:
    """`algo.hidden=[64,64]` as its key and value."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes KEY=VALUE, not {printable(text)!r}.")
    try:
        return key.strip(), yaml.load(value, _Loader)
    except (yaml.YAMLError, ValueError):
        return key.strip(), value


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `values`, with the settings that the dotted keys name replaced."""
    merged = dict(values)
    for dotted, value in overrides.items():
        if dotted in _SHORTHANDS and _as_group(value) is None:
            dotted = f"{dotted}.{_SHORTHANDS[dotted]}"
        *groups, key = dotted.split(".")
        group = merged
        for name in groups:
            inner = {} if group.get(name) is None else _as_group(group[name])
            if inner is None and name not in _SHORTHANDS:
                raise InputError(f"Setting {printable(dotted)}: {name} has no settings inside it.")
            group[name] = {_SHORTHANDS[name]: group[name]} if inner is None else inner
            group = group[name]
        if dotted == "algo.preset" and value is not None:
            from offbeat.algos.registry import preset_keys  # late, since it imports torch

            # A stored job spells out every setting, which would leave the preset nothing to say.
            for name in preset_keys(group.get("name"), str(value)):
                if f"algo.{name}" not in overrides:
                    group.pop(name, None)
        group[key] = value
    return merged


def _as_group(value: Any) -> dict[str, Any] | None:
    """A copy of the settings in a mapping, a group of settings or an algorithm."""
    if isinstance(value, Settings):
        return {name: getattr(value, name) for name in value.model_fields_set}
    if is_dataclass(value) and not isinstance(value, type) and hasattr(value, "phases"):
        return {"name": type(value), **vars(value)}
    return dict(value) if isinstance(value, Mapping) else None


def given_settings(settings: Settings) -> dict[str, Any]:
    """Those that were set on purpose, as nested mappings."""
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    return {n: given_settings(v) if isinstance(v, Settings) else v for n, v in given.items()}
