"""What a file format has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import pyarrow as pa
import pyarrow.fs as pafs

TABLE_BYTES = 16 << 20  # readers aim for tables of this size, which bounds their memory
PART_BYTES = 64 << 20
HEAD_BYTES = 4096


@dataclass(frozen=True)
class SourceFile:
    """One file of a log, on any filesystem."""

    filesystem: pafs.FileSystem
    path: str
    name: str  # as the user would write it; for messages
    size: int
    modified_ns: int
    label: str = ""  # its path among the log's other files; empty if there are none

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
    """What a file states about itself. The user's options override all of it."""

    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # role -> names
    time_limit: int | None = None
    action_space: Literal["discrete", "continuous"] | None = None
    action_bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # flat low, high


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
