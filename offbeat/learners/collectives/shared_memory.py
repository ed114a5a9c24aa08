"""Summing over CPU learners on one machine, through shared memory.

gloo hands each message to its own threads and a TCP socket. With every core busy learning, those
hand-overs take as long as the update itself.
"""

import mmap
import os
import select
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

_MOST_RANKS = 8  # each rank adds up every rank's values, so past this gloo's ring does less work
_SLOT_FLOATS = 1 << 18
_SPIN_SECONDS = 0.002  # waking a sleeping core takes longer than the usual wait


class SharedSum:
    """Each rank writes to its own slot, tells the others through their pipes, and adds all up."""

    def __init__(self, folder: Path, rank: int, size: int, seconds: float) -> None:
        self._rank, self._seconds, self._round = rank, seconds, 0
        with (folder / "slots").open("r+b") as file:
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
        # Two sets, used in turn: a quick rank writes its next while a slow one still reads.
        self._slots = memory.view(2, size, _SLOT_FLOATS)
        self._pipes = [os.open(folder / str(n), os.O_RDWR | os.O_NONBLOCK) for n in range(size)]

    @classmethod
    def join(cls, rank: int, size: int, seconds: float) -> Self | None:
        """All of the process group's ranks call this. None for all, unless it works for all."""
        paths, joined = [_create(size) if rank == 0 else None], None
        dist.broadcast_object_list(paths)
        try:
            with suppress(OSError):
                joined = cls(paths[0], rank, size, seconds) if paths[0] else None
            failures = torch.tensor([joined is None], dtype=torch.int64)
            dist.all_reduce(failures)
        finally:
            if rank == 0 and paths[0]:
                shutil.rmtree(paths[0], ignore_errors=True)  # the open files live on without names
        return None if failures.item() else joined

    def __call__(self, values: Tensor) -> None:
        """In rank order, so that every rank gets the same bits."""
        for piece in values.split(_SLOT_FLOATS):
            slots = self._slots[self._round % 2, :, : len(piece)].unbind()
            self._round += 1
            slots[self._rank].copy_(piece)
            self._wait_for_all()
            torch.add(slots[0], slots[1], out=piece)
            for slot in slots[2:]:
                piece += slot

    def _wait_for_all(self) -> None:
        own, missing = self._pipes[self._rank], len(self._pipes) - 1
        for pipe in self._pipes:
            if pipe != own:
                os.write(pipe, b".")
        poll, sleep_from = select.poll(), time.perf_counter() + _SPIN_SECONDS
        poll.register(own, select.POLLIN)
        while missing:
            may_sleep = time.perf_counter() > sleep_from
            if poll.poll(1000 * self._seconds if may_sleep else 0):
                missing -= len(os.read(own, missing))
            elif may_sleep:
                raise RuntimeError(f"no answer within {self._seconds:g} s")
            else:
                os.sched_yield()


def _create(size: int) -> Path | None:
    if not 2 <= size <= _MOST_RANKS or not os.access("/dev/shm", os.W_OK):
        return None
    folder = Path(tempfile.mkdtemp(prefix="offbeat-", dir="/dev/shm"))
    # Allocated now, since a page that is lacking later would kill the process.
    with suppress(OSError), (folder / "slots").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, 4 * 2 * size * _SLOT_FLOATS)
        for rank in range(size):
            os.mkfifo(folder / str(rank))
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    return None
