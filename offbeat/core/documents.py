"""Versioned JSON files that hold one dataclass."""

import json
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from offbeat import __version__
from offbeat.core.settings import explain
from offbeat.errors import InputError, listing

Content = TypeVar("Content")


class UnknownVersion(InputError):
    """A whole file, in a version of its format that this release does not read."""


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    oldest: int | None = field(default=None, kw_only=True)  # that is still read, if not `version`

    @property
    def readable(self) -> range:
        return range(self.oldest or self.version, self.version + 1)

    def header(self) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version}

    def check(self, document: object, where: str) -> None:
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise InputError(f"{where}: not an {self.name} file.")
        if (version := document.get("format_version")) not in self.readable:
            raise UnknownVersion(
                f"{where}: format version {version!r} is not one that offbeat {__version__} reads "
                f"(it reads {listing(self.readable)}). Upgrade offbeat."
            )


@dataclass(frozen=True)
class DocumentFormat(Format, Generic[Content]):
    content: type[Content]

    def dumps(self, content: Content, without: Any = None) -> bytes:
        """`without` names fields to leave out, as pydantic's `exclude` does."""
        header = self.header() | {"written_by": __version__}
        body = TypeAdapter(self.content).dump_python(content, mode="json", exclude=without)
        return json.dumps(header | body, indent=1).encode() + b"\n"

    def loads(self, text: bytes, where: str) -> Content:
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: the file is damaged: {error}") from None
        self.check(document, where)
        try:
            return TypeAdapter(self.content).validate_python(document)
        except ValidationError as error:
            finding = explain(error)
            raise InputError(
                f"{where}: the file is damaged at {'.'.join(finding.path)}: {finding.problem}"
            ) from None
