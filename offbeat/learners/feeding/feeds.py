"""Where a learner's next batch comes from, and its place in the data."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.sampling import Window
from offbeat.errors import InputError
from offbeat.learners.feeding.batches import ToTensors, sampled

Columns = dict[str, Tensor]

_GATHERED_BYTES, _MOST_GATHERED = 1 << 20, 32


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
            self._iterator = islice(self._pass(self.position.pass_index), self.position.taken, None)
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
    """Takes batches by index from a window on the device, while a thread loads the next window."""

    def __init__(self, stream: Windowed, to_tensors: ToTensors, position: Position) -> None:
        super().__init__(to_tensors, position)
        self._stream = stream
        self._window = Window({})
        self._order: Tensor | None = None  # None until the position's window is opened
        self._gathered: list[Columns] = []  # the next batches, last first
        self._cancelled = threading.Event()
        self._loader = ThreadPoolExecutor(1, "offbeat-window")
        self._upcoming: Future[Columns] | None = None

    def warm_up(self) -> None:
        if self._order is None:
            self._open()

    def close(self) -> None:
        self._cancelled.set()
        self._loader.shutdown(cancel_futures=True)

    def _advance(self) -> Columns | None:
        position = self.position
        while True:
            order = self._open() if self._order is None else self._order
            if position.offset < len(order):
                self._gathered = self._gathered or self._gather(order[position.offset :])
                position.offset += 1
                return self._gathered.pop()
            position.window = (position.window + 1) % self._stream.windows_per_pass
            self._order, position.offset = None, 0
            if not position.window:
                return None

    def _gather(self, order: Tensor) -> list[Columns]:
        """Several batches at once: for small rows, the calls cost more than the copying."""
        if self._to_tensors.algorithm.has_sampler:
            seed, rank = (getattr(self._stream, name, 0) for name in ("seed", "rank"))
            return [self._sampled(self._window, order[0], seed, rank)]
        size, columns = order.shape[1], self._window.columns
        count = _GATHERED_BYTES // (size * sum(each[0].nbytes for each in columns.values()))
        rows = order[: min(max(count, 1), _MOST_GATHERED)].flatten()
        # Autograd would refuse a loss that works in place on a piece from `split`.
        pieces = [each.index_select(0, rows).unsafe_split(size) for each in columns.values()]
        return [dict(zip(columns, batch, strict=True)) for batch in zip(*pieces, strict=True)][::-1]

    def _open(self) -> Tensor:
        stream, pass_index, window = self._stream, self.position.pass_index, self.position.window
        if not (stream.resident and self._window.columns):
            self._window = Window({})  # let go first, so that at most two windows are ever held
            upcoming, self._upcoming = self._upcoming, None
            self._window = Window(upcoming.result() if upcoming else self._load(pass_index, window))
        if not stream.resident:
            passes_ahead, following = divmod(window + 1, stream.windows_per_pass)
            self._upcoming = self._loader.submit(self._load, pass_index + passes_ahead, following)
        rows = len(next(iter(self._window.columns.values()), ()))
        self._order = self._to_tensors.move(
            torch.from_numpy(stream.order(pass_index, window, rows))
        )
        return self._order

    def _load(self, pass_index: int, window: int) -> Columns:
        columns = self._stream.load(pass_index, window, self._cancelled)
        return self._to_tensors(columns) if columns else {}
