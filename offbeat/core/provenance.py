"""Which rows were trained on, in terms that outlast a log's move or its growth."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FileRows:
    """One file of a log, as it was when it was read."""

    path: str
    rows: int
    size: int
    mark: str  # of its first and last bytes; empty for a folder of arrays
    # Checksums of the episode and step that each row was put at, which a holdout goes by.
    places: int
    first_places: int  # of its first rows alone


@dataclass(frozen=True)
class Holdout:
    """What a job set aside: a share of the episodes or groups, or the rows from some time on."""

    share: float = 0.0
    seed: int = 0
    group: tuple[str, ...] = ()
    after: float | str | None = None
    time_column: str | None = None
