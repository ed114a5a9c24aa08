"""The other learners of a group, joined by `torch.distributed`."""

from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from offbeat.errors import WorkerLost
from offbeat.learners.collectives.shared_memory import SharedSum


class Peers:
    """The default is a learner on its own."""

    def __init__(self, rank: int = 0, size: int = 1, backend: str | None = None) -> None:
        self.rank, self.size, self.backend = rank, size, backend
        self.shared_sum: SharedSum | None = None
        # Read from another thread, to tell a stuck rank from those that it holds up.
        self.waiting = False

    @classmethod
    def join(
        cls,
        store: dist.Store,
        rank: int,
        size: int,
        backend: str,
        seconds: float,
        one_node: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        timeout = timedelta(seconds=seconds)
        place: dict[str, Any] = {"rank": rank, "world_size": size, "device_id": device}
        dist.init_process_group(backend, store=store, timeout=timeout, **place)
        peers = cls(rank, size, backend)
        if backend == "gloo" and one_node:
            peers.shared_sum = SharedSum.join(rank, size, seconds)
        return peers

    def average(self, values: Tensor) -> None:
        """Replace `values` with their mean over the ranks, the same to the bit on each."""
        if self.backend is None:
            return
        self.waiting = True
        try:
            if self.shared_sum and values.is_cpu:
                self.shared_sum(values)
            else:
                dist.all_reduce(values)
        except RuntimeError as error:
            raise WorkerLost(f"Learner {self.rank} lost touch with the others: {error}") from error
        finally:
            self.waiting = False
        values /= self.size
