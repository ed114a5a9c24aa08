"""Where a learner's next batch comes from, and its place in the data."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from offbeat.errors import InputError

Columns = dict[str, Tensor]
ToTensors = Callable[[Mapping[str, Any]], Columns]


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


class Feed(ABC):
    """Batches without end: one pass after another."""

    def __init__(self) -> None:
        self.passes = 0  # begun so far
        self.taken = 0  # batches of the pass under way; 0 between passes

    def take(self, count: int | None) -> Iterator[Columns]:
        """`count` batches or, for None, as many as it takes to come round to this place again."""
        if count is None:
            count = self.taken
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
        batch = self._advance(self.passes - bool(self.taken))
        if batch is None and not self.taken:
            hint = " A generator cannot be run again: pass a list or another re-iterable."
            raise InputError(
                f"Pass {self.passes + 1} over the data is empty: it gave no batches."
                + (hint if self.passes else "")
            )
        self.passes += not self.taken
        self.taken = 0 if batch is None else self.taken + 1
        return batch

    @abstractmethod
    def _advance(self, pass_index: int) -> Columns | None: ...


class IterableFeed(Feed):
    """Any re-iterable of batches. A list is taken in order once, and shuffled after that."""

    def __init__(
        self, batches: Iterable[Mapping[str, Any]], to_tensors: ToTensors, seed: int
    ) -> None:
        super().__init__()
        self._batches, self._to_tensors, self._seed = batches, to_tensors, seed
        self._iterator: Iterator[Mapping[str, Any]] = iter(())

    def _advance(self, pass_index: int) -> Columns | None:
        if not self.taken and pass_index and isinstance(self._batches, Sequence):
            order = np.random.default_rng([self._seed, pass_index]).permutation(len(self._batches))
            self._iterator = map(self._batches.__getitem__, order.tolist())
        elif not self.taken:
            self._iterator = iter(self._batches)
        batch = next(self._iterator, None)
        return None if batch is None else self._to_tensors(batch)


class WindowFeed(Feed):
    """Takes batches by index from a window on the device, while a thread loads the next window."""

    def __init__(self, stream: Windowed, to_tensors: ToTensors, device: torch.device) -> None:
        super().__init__()
        self._stream, self._to_tensors, self._device = stream, to_tensors, device
        self._window, self._offset = 0, 0
        self._columns: Columns = {}
        self._order: Tensor | None = None  # None until the window at hand is opened
        self._cancelled = threading.Event()
        self._loader = ThreadPoolExecutor(1, "offbeat-window")
        self._upcoming: Future[Columns] | None = None

    def warm_up(self) -> None:
        if self._order is None:
            self._open(self.passes - bool(self.taken))

    def close(self) -> None:
        self._cancelled.set()
        self._loader.shutdown(cancel_futures=True)

    def _advance(self, pass_index: int) -> Columns | None:
        while True:
            order = self._open(pass_index) if self._order is None else self._order
            if self._offset < len(order):
                rows = order[self._offset]
                self._offset += 1
                return {
                    name: values.index_select(0, rows) for name, values in self._columns.items()
                }
            self._window = (self._window + 1) % self._stream.windows_per_pass
            self._order, self._offset = None, 0
            if not self._window:
                return None

    def _open(self, pass_index: int) -> Tensor:
        stream = self._stream
        if not (stream.resident and self._columns):
            self._columns = {}  # let go first, so that no more than two windows are ever held
            upcoming, self._upcoming = self._upcoming, None
            self._columns = upcoming.result() if upcoming else self._load(pass_index, self._window)
        if not stream.resident:
            passes_ahead, window = divmod(self._window + 1, stream.windows_per_pass)
            self._upcoming = self._loader.submit(self._load, pass_index + passes_ahead, window)
        rows = len(next(iter(self._columns.values()), ()))
        self._order = torch.from_numpy(stream.order(pass_index, self._window, rows)).to(
            self._device
        )
        return self._order

    def _load(self, pass_index: int, window: int) -> Columns:
        columns = self._stream.load(pass_index, window, self._cancelled)
        return self._to_tensors(columns) if columns else {}
