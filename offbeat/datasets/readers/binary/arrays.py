"""Reading a tree of named arrays, from a container or from memory."""

from abc import abstractmethod
from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import pyarrow as pa

from offbeat.datasets.readers.base import (
    Declared,
    Hints,
    Part,
    Reader,
    SourceFile,
    decoding,
    even_parts,
)
from offbeat.datasets.readers.trees.layouts import COUNTERS, find_steps
from offbeat.datasets.readers.trees.nodes import NOTES as NOTES
from offbeat.datasets.readers.trees.stretches import Steps

_IN_MEMORY = "arrays of steps"
_NO_HINTS = Hints()


class TreeReader(Reader):
    """A container of arrays. It only opens its files: every layout reads in every container."""

    seekable: ClassVar[bool] = True  # whether some rows can be read without those before them

    @abstractmethod
    def tree(self, file: SourceFile) -> AbstractContextManager[Any]:
        """The file's mappings, lists and arrays, which can be read while this is open."""

    def parts(self, file: SourceFile) -> list[Part]:
        if not self.seekable:
            return [Part(file, file.size)]
        with self._steps(file) as steps:
            return even_parts(file, *steps.sizes())

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with self._steps(part.file) as steps:
            yield from steps.tables(columns, part.selector)

    def declared(self, file: SourceFile) -> Declared:
        with self._steps(file) as steps:
            return steps.declared

    @contextmanager
    def _steps(self, file: SourceFile) -> Iterator[Steps]:
        with decoding(file.name, self.name), self.tree(file) as tree:
            yield find_steps(tree, file.hints, file.label)


def counters(attributes: Mapping[str, Any], members: Container[str]) -> dict[str, Any]:
    """Those of a file's attributes that say how much of a buffer is filled."""
    return {n: attributes[n] for n in COUNTERS if n in attributes and n not in members}


def tables_from_arrays(
    arrays: Mapping[str, Any],
    source: str,
    columns: Container[str] | None = None,
    steps: range | None = None,
    label: str = "",
    hints: Hints = _NO_HINTS,
) -> Iterator[pa.Table]:
    """The rows of a dict of arrays. `source` names the data in messages, `label` in episode ids."""
    with decoding(source, _IN_MEMORY):
        yield from find_steps(arrays, hints, label).tables(columns, steps)


def declared_by_arrays(arrays: Mapping[str, Any], source: str, hints: Hints) -> Declared:
    with decoding(source, _IN_MEMORY):
        return find_steps(arrays, hints, "").declared
