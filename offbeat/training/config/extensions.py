"""The user's own callbacks, transforms and classes, as a job's settings."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from offbeat.core import plugins
from offbeat.errors import SettingError
from offbeat.training.config.secrets import resolved, without_secrets


@dataclasses.dataclass(frozen=True)
class Extension:
    """A function or an object, or a class with the arguments to call it with."""

    target: Any
    arguments: Mapping[str, Any]

    @classmethod
    def parse(cls, value: Any) -> "Extension":
        """A mapping holds the `name` and the arguments."""
        if isinstance(value, Extension):
            return value
        arguments = resolved(dict(value) if isinstance(value, Mapping) else {"name": value})
        if "name" not in arguments:
            raise SettingError(("name",), "it is required.")
        target = plugins.load(arguments.pop("name"))
        if arguments and not isinstance(target, type):
            raise SettingError((), "only a class takes arguments.")
        return cls(target, arguments)

    def build(self) -> Any:
        if not isinstance(self.target, type):
            return self.target
        try:
            return self.target(**self.arguments)
        except TypeError as error:
            raise SettingError(
                (), f"{plugins.name_of(self.target)} cannot be built: {error}."
            ) from error

    def identity(self) -> str:
        """Differs for extensions that differ, also where their descriptions leave that out."""
        return json.dumps([id(self.target), self.arguments], default=id, skipkeys=True)

    def describe(self) -> Any:
        target, arguments = self.target, self.arguments
        if not hasattr(target, "__qualname__"):
            arguments = vars(target) if dataclasses.is_dataclass(target) else {}
            target = type(target)
        return {"name": plugins.name_of(target), **without_secrets(arguments)}


Buildable = Annotated[
    Extension, PlainValidator(Extension.parse), PlainSerializer(Extension.describe)
]
Named = Annotated[
    Any,
    PlainValidator(lambda name: name and plugins.load(name)),
    PlainSerializer(lambda thing: thing and plugins.name_of(thing)),
]
