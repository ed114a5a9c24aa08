"""What a store in the cache remembers of its preparing, so that files can be added to it."""

import io
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.core.offers import Offers
from offbeat.core.spaces import Field
from offbeat.core.spec import Moments, Statistics
from offbeat.datasets.columns.candidate_layout import CandidateLayout, Positions
from offbeat.datasets.columns.decoder import Decoder
from offbeat.datasets.columns.features import Words
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.mixing import ChoiceWatch
from offbeat.datasets.columns.offering import OfferDecoder
from offbeat.datasets.columns.rows import Fault, to_numpy
from offbeat.datasets.columns.watching import Watch
from offbeat.datasets.prepare.action_figures import Offered
from offbeat.datasets.prepare.assembly import Sightings, Tally
from offbeat.datasets.prepare.interpreting.findings import Finding
from offbeat.datasets.prepare.numbering import EpisodeCounter
from offbeat.datasets.prepare.padding import Tails
from offbeat.datasets.prepare.sharding import SAMPLE_SIZE, Outlier, Summary
from offbeat.datasets.prepare.signs import Signs
from offbeat.datasets.prepare.staging import Piece, Run, stage
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import ShardInfo

VERSION = 1  # a ledger of any other is passed over, and the log is prepared afresh


@dataclass
class Ledger:
    obstacle: str = ""  # why files cannot be added. The rest is then empty
    version: int = VERSION
    settled: list[Finding] = field(default_factory=list)
    layout: str = ""  # a digest
    names: list[tuple[str, str]] = field(default_factory=list)  # each file's, and its label
    runs: list[Run] = field(default_factory=list)  # their rows are gone, and their keys are not
    counter: EpisodeCounter | None = None
    tails: Tails = field(default_factory=Tails)
    counts: Tally = field(default_factory=Tally)
    shards: list[Summary] = field(default_factory=list)  # of their tallies, what `counts` lacks

    def dumps(self) -> bytes:
        _Writer(content := io.BytesIO()).dump(self)
        return content.getvalue()

    @classmethod
    def loads(cls, content: bytes, store: Place) -> "Ledger":
        """The decoders come back without their layouts."""
        try:
            ledger = _Reader(content, store).load()
        except Exception:  # damaged bytes can raise any
            ledger = None
        is_sound = isinstance(ledger, Ledger) and vars(ledger).get("version") == VERSION
        return ledger if is_sound else Ledger("the cache's record of it cannot be read")


# Others may write to a cache, so only these are ever built. None of them acts on its arguments.
_CLASSES = {
    (each.__module__, each.__name__): each
    for each in (
        *(Ledger, Finding, Run, Decoder, Watch, ChoiceWatch, OfferDecoder, Words, Positions, Fault),
        *(Field, EpisodeCounter, Tails, Tally, Sightings, Signs, Moments, Statistics, Summary),
        *(ShardInfo, Outlier, Offered, Offers, Counter),
    )
}


class _Writer(pickle.Pickler):
    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, np.ndarray | np.generic):
            return "array", thing.dtype.str, thing.shape, thing.tobytes()
        if isinstance(thing, Place):
            return "place", thing.basename
        return ("layout",) if isinstance(thing, ColumnLayout | CandidateLayout) else None


class _Reader(pickle.Unpickler):
    def __init__(self, content: bytes, store: Place) -> None:
        super().__init__(io.BytesIO(content))
        self._store = store

    def find_class(self, module: str, name: str) -> Any:
        return _CLASSES[module, name]

    def persistent_load(self, given: Any) -> Any:
        kind, *details = given
        if kind == "array":  # `frombuffer` makes no array of objects
            dtype, shape, content = details
            return np.frombuffer(content, dtype).reshape(shape).copy()[()]
        return self._store / details[0].replace("/", "") if kind == "place" else None


def remembered(part: Summary, share: float, is_first: bool) -> Summary:
    """A shard's figures, with samples of no more than about its `share` of the log's."""
    most, tally = ceil(2 * SAMPLE_SIZE * share), part.tally
    return replace(
        part,
        tally=Tally(returns=tally.returns, action_counts=tally.action_counts),
        return_sample=part.return_sample[:most].copy(),
        action_samples=[each[:: ceil(len(each) / most) or 1] for each in part.action_samples],
        places=0,
        offered=part.offered if is_first else replace(part.offered, sample=None),
    )


def keys_place(store: Place, batch: str, run: Run) -> Place:
    return store / f"_keys-{batch}-{run.place.basename}"


def stage_with_keys(
    layout: ColumnLayout, scratch: Place, store: Place, batch: str, task: tuple[int, list[Piece]]
) -> list[Run]:
    """As `stage`. It also writes each run's episode keys, in order, with a row of each file."""
    runs = stage(layout, scratch, task)
    for run in runs if "episode" in layout.roles else ():
        keys, sizes = to_numpy(run.read()["key"]), [rows for _, rows in run.files]
        firsts = np.repeat(np.cumsum([0, *sizes[:-1]], dtype=np.int32), sizes)
        keys, firsts = _without_repeats(keys, firsts)
        order = np.argsort(keys, kind="stable")
        keys, firsts = _without_repeats(keys[order], firsts[order])
        keys_place(store, batch, run).write_table(pa.table({"key": keys, "row": firsts}))
    return runs


def shared_keys(earlier: Place, later: Sequence[Place]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The keys of the earlier run that a later one has too, and their rows in the former."""
    table = earlier.read_table()
    known = to_numpy(table["key"])
    for place in later:
        keys = to_numpy(place.read_table()["key"])
        found = keys[known[np.searchsorted(known, keys).clip(max=len(known) - 1)] == keys]
        if len(found):
            yield found, np.unique(to_numpy(table["row"])[np.isin(known, found)])


def _without_repeats(keys: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_new = np.append(True, (keys[1:] != keys[:-1]) | (rows[1:] != rows[:-1]))
    return keys[is_new], rows[is_new]
