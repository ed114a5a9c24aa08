"""Where a learner's next batch comes from, and its place in the data."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.sampling import Window
from offbeat.core.frames import FRAMES, rows_of
from offbeat.errors import InputError
from offbeat.learners.feeding.batches import ToTensors, sampled, seeded
from offbeat.learners.feeding.shifting import with_shifts

Columns = dict[str, Tensor]

_GATHERED_BYTES, _MOST_GATHERED = 1 << 20, 32
_SHUFFLED_IN_PLACE = 1 << 16  # rows: fewer are shuffled sooner than a thread is woken
_SHIFTS = 1  # keeps their seeds apart from a sampler's


@runtime_checkable
class Windowed(Protocol):
    """A stream that hands over many batches' rows at once, such as `OfflineData.sample` makes."""

    resident: bool
    windows_per_pass: int
    prelearner: Any

    def load(
        self, pass_index: int, window: int, cancelled: threading.Event | None = None
    ) -> dict[str, np.ndarray]: ...

    def order(self, pass_index: int, window: int, rows: int) -> np.ndarray: ...


@dataclass
class Position:
    passes: int = 0  # begun so far
    taken: int = 0  # batches of the pass under way; 0 between passes
    window: int = 0
    offset: int = 0  # batches taken from that window

    @property
    def pass_index(self) -> int:
        """The pass that the next batch is sought in."""
        return self.passes - bool(self.taken)


class Feed(ABC):
    """Batches without end: one pass after another."""

    def __init__(self, to_tensors: ToTensors, position: Position) -> None:
        self.position, self._to_tensors = position, to_tensors

    def take(self, count: int | None) -> Iterator[Columns]:
        """`count` batches or, for None, as many as it takes to come round to this place again."""
        if count is None:
            count = self.position.taken
            yield from iter(self._next, None)
        while count:
            if (batch := self._next()) is not None:
                count -= 1
                yield batch

    @property
    def has_one_shape(self) -> bool:
        """Whether every batch is known to have the same shapes."""
        return False

    def warm_up(self) -> None:  # noqa: B027
        """Wait until the first batch is at hand."""

    def close(self) -> None:  # noqa: B027
        """Stop any loading in the background."""

    def _next(self) -> Columns | None:
        """The next batch, or None once at the end of each pass."""
        position, batch = self.position, self._advance()
        if batch is None and not position.taken:
            hint = " A generator cannot be run again: pass a list or another re-iterable."
            raise InputError(
                f"Pass {position.passes + 1} over the data is empty: it gave no batches."
                + (hint if position.passes else "")
            )
        position.passes += not position.taken
        position.taken = 0 if batch is None else position.taken + 1
        return batch

    def _sampled(self, window: Window, index: Tensor, seed: int, rank: int) -> Columns:
        """Seeded by the place in the data, which a checkpoint holds and a sweep's members share."""
        place = seed, rank, self.position.pass_index, self.position.taken
        return sampled(self._to_tensors.algorithm, window, index, place)

    @abstractmethod
    def _advance(self) -> Columns | None: ...


class IterableFeed(Feed):
    """Any re-iterable of batches. A list is taken in order once, and shuffled after that."""

    def __init__(
        self,
        batches: Iterable[Mapping[str, Any]],
        to_tensors: ToTensors,
        position: Position,
        seed: int,
        rank: int = 0,
    ) -> None:
        super().__init__(to_tensors, position)
        self._batches, self._seed, self._rank = batches, seed, rank
        self._iterator: Iterator[Mapping[str, Any]] | None = None

    def _advance(self) -> Columns | None:
        if self._iterator is None or not self.position.taken:
            self._iterator = itertools.islice(
                self._pass(self.position.pass_index), self.position.taken, None
            )
        if (given := next(self._iterator, None)) is None:
            return None
        batch = self._to_tensors(given)
        if not self._to_tensors.algorithm.has_sampler:
            return batch
        every_row = torch.arange(len(batch["obs"]), device=self._to_tensors.device)
        return self._sampled(Window(batch), every_row, self._seed, self._rank)

    def _pass(self, index: int) -> Iterable[Mapping[str, Any]]:
        if not index or not isinstance(self._batches, Sequence):
            return self._batches
        order = np.random.default_rng([self._seed, index]).permutation(len(self._batches))
        return map(self._batches.__getitem__, order.tolist())


class WindowFeed(Feed):
    """Takes batches by index from a window on the device, while a thread prepares the next."""

    def __init__(self, stream: Windowed, to_tensors: ToTensors, position: Position) -> None:
        super().__init__(to_tensors, position)
        self._stream, self._window = stream, Window({})
        self._seeds = getattr(stream, "seed", 0), getattr(stream, "rank", 0)
        self._shift = getattr(stream.prelearner, "random_shift", 0)
        self._order: Tensor | None = None  # None until the position's window is opened
        self._gathered: list[Columns] = []  # the next batches, last first
        self._cancelled = threading.Event()
        self._loader = ThreadPoolExecutor(1, "offbeat-window")
        self._coming = _shuffled_windows(stream, to_tensors, replace(position), self._cancelled)
        self._upcoming: Future[tuple[Window, Tensor]] | None = None

    @property
    def has_one_shape(self) -> bool:
        return not self._to_tensors.algorithm.has_sampler

    def warm_up(self) -> None:
        if self._order is None:
            self._open()

    def close(self) -> None:
        self._cancelled.set()
        self._loader.shutdown(cancel_futures=True)
        self._coming.close()

    def _advance(self) -> Columns | None:
        position = self.position
        while True:
            order = self._open() if self._order is None else self._order
            if position.offset < len(order):
                self._gathered = self._gathered or self._gather(order[position.offset :])
                position.offset += 1
                return self._augmented(self._gathered.pop())
            position.window = (position.window + 1) % self._stream.windows_per_pass
            self._order, position.offset = None, 0
            if not position.window:
                return None

    def _augmented(self, batch: Columns) -> Columns:
        if not self._shift:
            return batch
        place = *self._seeds, self.position.pass_index, self.position.taken, _SHIFTS
        rng, space = seeded(self._to_tensors.device, place), self._to_tensors.spec.observations
        return with_shifts(batch, space, self._shift, rng)

    def _gather(self, order: Tensor) -> list[Columns]:
        """Several batches at once: for small rows, the calls cost more than the copying."""
        if self._to_tensors.algorithm.has_sampler:
            return [self._sampled(self._window, order[0], *self._seeds)]
        size, columns = order.shape[1], self._window.columns
        if FRAMES in columns:
            return [rows_of(columns, order[0])]
        many = _GATHERED_BYTES // (size * sum(each[0].nbytes for each in columns.values()))
        rows = order[: min(max(many, 1), _MOST_GATHERED)].flatten()
        # Autograd would refuse a loss that works in place on a piece from `split`.
        pieces = [_taken(each, rows).unsafe_split(size) for each in columns.values()]
        return [dict(zip(columns, batch, strict=True)) for batch in zip(*pieces, strict=True)][::-1]

    def _open(self) -> Tensor:
        self._window = Window({})  # let go first, so that at most two windows are ever held
        upcoming, self._upcoming = self._upcoming, None
        try:
            self._window, self._order = upcoming.result() if upcoming else next(self._coming)
        except BaseException:  # a later call tries again
            start = replace(self.position)
            self._coming = _shuffled_windows(self._stream, self._to_tensors, start, self._cancelled)
            raise
        if not self._stream.resident or self._order.numel() > _SHUFFLED_IN_PLACE:
            self._upcoming = self._loader.submit(next, self._coming)
        return self._order


def _taken(column: Tensor, rows: Tensor) -> Tensor:
    """On a CPU by NumPy, since torch would wake its threads, which then spin."""
    if column.is_cpu:
        return torch.from_numpy(column.numpy().take(rows.numpy(), axis=0))
    return column.index_select(0, rows)


def _shuffled_windows(
    stream: Windowed, to_tensors: ToTensors, start: Position, cancelled: threading.Event
) -> Generator[tuple[Window, Tensor], None, None]:
    """From `start` on and without end: each window on the device, with its batches' rows."""
    first, window = start.window, Window({})
    for pass_index in itertools.count(start.pass_index):
        with closing(_loaded(stream, to_tensors, pass_index, first, cancelled)) as loaded:
            for number in range(first, stream.windows_per_pass):
                if not (stream.resident and window.columns):
                    window = Window(next(loaded, {}))
                rows = len(next(iter(window.columns.values()), ()))
                order = torch.from_numpy(stream.order(pass_index, number, rows))
                yield window, to_tensors.move(order)
        first = 0


def _loaded(
    stream: Windowed, to_tensors: ToTensors, pass_index: int, first: int, cancelled: threading.Event
) -> Generator[Columns, None, None]:
    def moved(columns: Mapping[str, np.ndarray]) -> Columns:
        return to_tensors(columns) if columns else {}

    # An algorithm that samples reads whole columns, and so cannot be given shared frames.
    needs_whole = to_tensors.algorithm.has_sampler and getattr(
        stream.prelearner, "shares_frames", False
    )
    if needs_whole or not hasattr(stream, "windows"):
        for window in range(first, stream.windows_per_pass):
            yield moved(stream.load(pass_index, window, cancelled))
        return
    keep = to_tensors.device.type == "cpu"
    with closing(stream.windows(pass_index, first, cancelled, keep)) as windows:
        yield from map(moved, windows)
