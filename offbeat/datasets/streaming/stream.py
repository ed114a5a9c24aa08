"""One learner's endless supply of batches, in an order fixed by the seed."""

import threading
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice

import numpy as np

from offbeat.core import frames
from offbeat.core.columns import EPISODE_NUMBER
from offbeat.core.frames import FRAMES, PIXEL_COLUMNS
from offbeat.datasets.streaming.blocks import Block
from offbeat.errors import InputError, listing
from offbeat.prelearners.prelearner import OfflinePreLearner
from offbeat.runtime.pipelines import Columns, map_items, stream_items

_BLOCKS_PEEKED = 4


@dataclass(frozen=True)
class Slice:
    """Some of a block's transitions."""

    block: Block
    start: int
    stop: int


class Stream:
    """A rank's share of each pass, cut into windows that are loaded whole and then shuffled.

    A pass lays the blocks end to end in a seeded order and gives each rank an equal stretch. A
    share of up to two windows, which streaming would hold anyway, is loaded once and kept.
    Iterating yields one pass of NumPy batches, and the next pass when iterated again.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        prelearner: OfflinePreLearner,
        *,
        batch_size: int,
        window_rows: int,
        seed: int,
        rank: int = 0,
        ranks: int = 1,
        on_ray: bool = True,
    ) -> None:
        self.blocks = [block for block in blocks if block.transitions]
        self.prelearner, self.batch_size, self.window_rows = prelearner, batch_size, window_rows
        self.seed, self.rank, self.on_ray = seed, rank, on_ray
        total = sum(block.transitions for block in self.blocks)
        self._first_row = rank * total // ranks
        self.rows = (rank + 1) * total // ranks - self._first_row
        largest_share = -(-total // ranks)
        self.updates_per_pass = -(-largest_share // batch_size)
        self.resident = largest_share <= 2 * window_rows
        updates_per_window = max(1, window_rows // batch_size)
        windows = -(-self.updates_per_pass // updates_per_window)
        self.windows_per_pass = 1 if self.resident else windows
        self._passes_begun = 0
        self._kept: Columns | None = None

    def __len__(self) -> int:
        return self.updates_per_pass

    def __iter__(self) -> Iterator[Columns]:
        self._passes_begun += 1
        return self._batches(self._passes_begun - 1)

    def load(
        self, pass_index: int, window: int, cancelled: threading.Event | None = None
    ) -> Columns:
        """A window's rows, read and pre-learned. Empty if a transform kept none."""
        with closing(self._windows(pass_index, range(window, window + 1), cancelled)) as windows:
            columns = next(windows, {})
        return frames.rows_of(columns, slice(None)) if FRAMES in columns else columns

    def windows(
        self,
        pass_index: int,
        first: int = 0,
        cancelled: threading.Event | None = None,
        keep: bool = True,
    ) -> Generator[Columns, None, None]:
        """The rest of a pass, from one Ray Data execution. Images may be shared frames.

        Without `keep`, even a resident share is not held here, since the caller has moved it.
        """
        return self._windows(pass_index, range(first, self.windows_per_pass), cancelled, keep)

    def _windows(
        self, pass_index: int, wanted: range, cancelled: threading.Event | None, keep: bool = True
    ) -> Generator[Columns, None, None]:
        if self._kept is not None:
            yield self._kept
            return
        plan = [self.slices(pass_index, window) for window in wanted]
        # A block that a window's edge cuts is read once, for both sides.
        blocks = [next(same) for _, same in groupby((p.block for ps in plan for p in ps), id)]
        read, ahead = partial(_prelearn_block, self.prelearner), max(*map(len, plan), 2)
        with closing(stream_items(read, blocks, on_ray=self.on_ray, ahead=ahead)) as arriving:
            block, columns = None, {}
            for parts in plan:
                buffer = _Buffer(sum(part.stop - part.start for part in parts))
                for part in parts:
                    if part.block is not block:
                        block, columns = part.block, next(arriving)
                    if cancelled is not None and cancelled.is_set():
                        return
                    buffer.append(_part_of(columns, part))
                if parts is plan[-1]:
                    columns = next(arriving, {})  # which ends the execution
                if self.resident and keep:
                    self._kept = buffer.columns()
                yield buffer.take()

    def peek(self, rows: int) -> Columns:
        """A random sample of up to `rows` rows from a few blocks, read in this process."""
        random, buffer = np.random.default_rng([self.seed, 2]), _Buffer(rows)
        # By their sizes, which differ widely in a log that has grown.
        sizes = np.array([block.transitions for block in self.blocks])
        waits = np.random.default_rng([self.seed, 3]).exponential(size=len(sizes)) / (sizes + 1e-9)
        order = np.argsort(waits)
        loaded = map_items(
            partial(_prelearn, self.prelearner), [self.blocks[at] for at in order], on_ray=False
        )
        # A pre-learner may leave nothing of a block.
        filled = (pair for pair in zip(loaded, order, strict=True) if _count(pair[0]))
        shares = (rows * sizes // sizes[order[:_BLOCKS_PEEKED]].sum()).clip(1)
        for columns, at in islice(filled, _BLOCKS_PEEKED):
            picked = random.permutation(_count(columns))[: min(shares[at], rows)]
            rows -= len(picked)
            if EPISODE_NUMBER in columns:  # an algorithm that samples needs steps in order
                picked = np.arange(len(picked))
            buffer.append({name: values[picked] for name, values in columns.items()})
        return buffer.columns()

    def whole_log(self) -> Iterator[Columns]:
        """Every rank's rows, a block at a time and in the stored order, read in this process."""
        for columns in map_items(partial(_prelearn, self.prelearner), self.blocks, on_ray=False):
            if len(columns["obs"]):
                yield columns

    def order(self, pass_index: int, window: int, rows: int) -> np.ndarray:
        """Row indices for each batch of a window. Rows come round again to fill the last batch."""
        updates, span = self._updates(window), self._span(window)
        count = len(updates) if rows == len(span) else -(-rows // self.batch_size)
        random = np.random.default_rng([self.seed, 1, pass_index, self.rank, window])
        return np.resize(random.permutation(rows), (count, self.batch_size))

    def slices(self, pass_index: int, window: int) -> list[Slice]:
        random = np.random.default_rng([self.seed, 0, 0 if self.resident else pass_index])
        span, position, found = self._span(window), 0, []
        for index in random.permutation(len(self.blocks)):
            block = self.blocks[index]
            start = max(span.start - position, 0)
            stop = min(span.stop - position, block.transitions)
            if start < stop:
                found.append(Slice(block, start, stop))
            position += block.transitions
        return found

    def _updates(self, window: int) -> range:
        total, windows = self.updates_per_pass, self.windows_per_pass
        return range(window * total // windows, (window + 1) * total // windows)

    def _span(self, window: int) -> range:
        """The window's rows, counted along the whole pass."""
        updates = self._updates(window)
        start = updates.start * self.rows // self.updates_per_pass
        # At batch size 1, a rank with a row fewer than the others has to repeat one.
        stop = max(updates.stop * self.rows // self.updates_per_pass, start + 1)
        return range(self._first_row + start, self._first_row + stop)

    def _batches(self, pass_index: int) -> Iterator[Columns]:
        with closing(self.windows(pass_index)) as windows:
            for window, columns in enumerate(windows):
                for index in self.order(pass_index, window, _count(columns)):
                    yield frames.rows_of(columns, index)


def _prelearn(prelearner: OfflinePreLearner, block: Block) -> Columns:
    return prelearner(block.load())


def _prelearn_block(prelearner: OfflinePreLearner, block: Block) -> Columns:
    if getattr(prelearner, "shares_frames", False):
        return prelearner.with_shared_frames(block.load())
    return _prelearn(prelearner, block)


def _part_of(columns: Columns, part: Slice) -> Columns:
    # In proportion, since a transform may have changed the number of rows.
    edges = (edge * _count(columns) // part.block.transitions for edge in (part.start, part.stop))
    return frames.cut(columns, slice(*edges))


def _count(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))  # the frames, if there are any, come last


class _Buffer:
    """Copies blocks into place as they arrive, so that a window is never held twice."""

    def __init__(self, expected_rows: int) -> None:
        self._expected = expected_rows
        self._arrays: Columns = {}
        self._filled: Counter[str] = Counter()

    def append(self, block: Columns) -> None:
        if not _count(block):
            return
        if self._arrays and (odd := block.keys() ^ self._arrays.keys()):
            raise InputError(
                f"The pre-learner makes the column {listing(sorted(odd))} for some blocks only."
            )
        # Each block counts its episodes and its frames from 0.
        offsets = {EPISODE_NUMBER: self._filled[EPISODE_NUMBER] << 32}
        offsets |= dict.fromkeys(PIXEL_COLUMNS if FRAMES in block else (), self._filled[FRAMES])
        for name, values in block.items():
            start, end = self._filled[name], self._filled[name] + len(values)
            held = self._arrays.get(name, values[:0])
            if len(held) < end:
                # Pages that are never written take no memory.
                expected = self._expected * (2 if name == FRAMES else 1)
                room = expected if end <= expected else 2 * end
                self._arrays[name] = np.empty((room, *values.shape[1:]), values.dtype)
                self._arrays[name][:start] = held[:start]
            self._arrays[name][start:end] = values + offsets[name] if name in offsets else values
            self._filled[name] = end

    def columns(self) -> Columns:
        return {name: values[: self._filled[name]] for name, values in self._arrays.items()}

    def take(self) -> Columns:
        """The columns, which are then the caller's alone to let go of."""
        columns, self._arrays = self.columns(), {}
        return columns
