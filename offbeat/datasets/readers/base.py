"""What a file format has to provide, and how its reader reports errors and sizes its tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol, TypeVar, runtime_checkable

import pyarrow as pa
import pyarrow.fs as pafs

from offbeat.errors import InputError, printable

TABLE_BYTES = 16 << 20  # readers aim for tables of this size, which bounds their memory
PART_BYTES = 64 << 20
HEAD_BYTES = 4096
FAULT_COLUMN = "(fault)"  # text: why a row is bad, where its cells cannot show it; else null
WARNING_MARK = b"offbeat.warning"  # in a table's metadata: a sentence that names its file
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Hints:
    """The data options that a reader needs."""

    names: tuple[str, ...] = ()
    encoding: str | None = None
    axes: str | None = None
    rules: int = 2


@dataclass(frozen=True)
class SourceFile:
    """One file of a log, on any filesystem."""

    filesystem: pafs.FileSystem
    path: str
    name: str  # as the user would write it; for messages
    size: int
    modified_ns: int
    label: str = ""  # its path among the log's other files; empty if there are none
    hints: Hints = Hints()

    def open(self) -> pa.NativeFile:
        """The raw bytes, seekable."""
        return self.filesystem.open_input_file(self.path)


@dataclass(frozen=True)
class Part:
    """A run of a file's rows that can be read without the others."""

    file: SourceFile
    size: int  # roughly the decoded bytes; only used to balance work
    selector: Any = None  # the reader's own note of which rows these are


@dataclass(frozen=True)
class Declared:
    """What a file or its layout states about a log. The user's options override all of it."""

    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # role -> names
    time_limit: int | None = None
    action_space: Literal["discrete", "continuous"] | None = None
    action_bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # flat low, high
    layout: str = ""  # the tool whose layout this is
    options: Mapping[str, Any] = field(default_factory=dict)  # other data options that it implies
    notes: tuple[str, ...] = ()  # what was settled, in sentences for the user
    warnings: tuple[str, ...] = ()  # what was left open, each naming the cause and the option


@runtime_checkable
class Tolerant(Protocol):
    """A choice of columns, some of which are only kept on the side and must never stop a read."""

    @property
    def tolerated(self) -> Container[str]: ...


class Reader(ABC):
    """Turns files of one format into Arrow tables with a row per step, in file order.

    A reader decodes and nothing else: it keeps every row, and leaves judging cells to the caller.
    A column whose cells share no Arrow type is delivered as text, and an absent cell as null.
    An unreadable file raises `InputError` naming it. Readers hold no state and are picklable.
    """

    name: ClassVar[str]
    sparse: ClassVar[bool] = False  # whether a table lacks a column that none of its rows fills

    @abstractmethod
    def recognises(self, file: SourceFile, head: bytes) -> bool:
        """Whether the content is in this format. `head` is the first `HEAD_BYTES` raw bytes."""

    def parts(self, file: SourceFile) -> list[Part]:
        """The file cut into pieces of about `PART_BYTES`, where the format allows cutting."""
        return [Part(file, file.size)]

    @abstractmethod
    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        """The part's rows. Columns other than `columns` may be left out."""

    def declared(self, file: SourceFile) -> Declared:
        return Declared()

    def sidecars(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Those of a folder's files that describe this format's data and hold no rows."""
        return []


def decoding(source: str, format_name: str) -> AbstractContextManager[None]:
    return reported_as(f"{source}: cannot be read as {format_name}")


@contextmanager
def reported_as(problem: str) -> Iterator[None]:
    """Reports any failure inside as bad input. `problem` names the source."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # on damaged bytes, decoders raise nearly every kind there is
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        reason = printable(" ".join(reason.split()) or type(error).__name__, most=300)
        raise InputError(f"{problem}: {reason}") from error


def table_spans(rows: range, row_bytes: int) -> Iterator[range]:
    """The rows in runs that each fill about one table."""
    return _spans(rows, TABLE_BYTES // max(row_bytes, 1))


def even_parts(file: SourceFile, count: int, item_bytes: int) -> list[Part]:
    """Parts whose selectors are ranges over `count` rows, batches or episodes of similar size."""
    spans = _spans(range(count), PART_BYTES // max(item_bytes, 1))
    return [Part(file, len(span) * item_bytes, span) for span in spans]


def merged(tables: Iterable[pa.Table], most: int | None = None) -> Iterator[pa.Table]:
    """Small neighbouring tables joined, `most` at a time, since each has a fixed cost later."""
    pending: list[pa.Table] = []
    size = 0
    for table in tables:
        table_bytes = table.nbytes
        is_full = size + table_bytes > TABLE_BYTES or len(pending) == most
        if pending and (is_full or table.schema != pending[0].schema):
            yield pa.concat_tables(pending).combine_chunks()
            pending, size = [], 0
        pending.append(table)
        size += table_bytes
    if pending:
        yield pa.concat_tables(pending).combine_chunks()


def runs(items: Iterable[_Item], size: Callable[[_Item], int], full: int) -> Iterator[list[_Item]]:
    """The items in order, in lists that each end as soon as their sizes add up to `full`."""
    run, total = [], 0
    for item in items:
        run.append(item)
        total += size(item)
        if total >= full:
            yield run
            run, total = [], 0
    if run:
        yield run


def _spans(items: range, most: int) -> Iterator[range]:
    most = max(most, 1)
    return (items[start : start + most] for start in range(0, len(items), most))
