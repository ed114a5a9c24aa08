"""Running a command while watching its whole process tree, and the machine under it."""

import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import psutil

_SAMPLE_SECONDS = 2


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    steal_share: float  # of the machine's CPU time; much above 0, timings mean little
    output: str
    started_at: float  # since the epoch


def tree_bytes(root: psutil.Process) -> int:
    """The proportional set size of a process and its descendants: shared pages count once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it is just ending
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.uss)  # only Linux has PSS
    return total


class PeakMeter:
    """Reading PSS walks page tables and slows the job, so it is only done when RSS has changed."""

    def __init__(self, root: psutil.Process) -> None:
        self._root, self._resident, self.peak = root, 0, 0

    def sample(self) -> None:
        resident = 0
        with suppress(psutil.NoSuchProcess):
            resident = self._root.memory_info().rss
            resident += sum(each.memory_info().rss for each in self._root.children(recursive=True))
        if abs(resident - self._resident) > self._resident / 100:
            self._resident, self.peak = resident, max(self.peak, tree_bytes(self._root))


class StealMeter:
    """The CPU time that a virtual machine's host has given to others since this was created."""

    def __init__(self) -> None:
        self._before = psutil.cpu_times()

    def share(self) -> float:
        now = psutil.cpu_times()
        stolen = getattr(now, "steal", 0.0) - getattr(self._before, "steal", 0.0)
        return stolen / max(sum(now) - sum(self._before), 1e-9)


def measure(
    command: Sequence[object],
    env: Mapping[str, str] | None = None,
    watch_memory: bool = False,
    cwd: Path | None = None,
) -> Measured:
    """Run the command to its end. If it fails, raise with its standard error."""
    arguments, steal = list(map(str, command)), StealMeter()
    with TemporaryFile("w+") as output, TemporaryFile("w+") as errors:
        started, started_at = time.perf_counter(), time.time()
        with subprocess.Popen(arguments, env=env, cwd=cwd, stdout=output, stderr=errors) as job:
            try:
                memory = PeakMeter(psutil.Process(job.pid))
                while job.returncode is None:
                    if watch_memory:
                        memory.sample()
                    with suppress(subprocess.TimeoutExpired):
                        job.wait(_SAMPLE_SECONDS)
            finally:
                job.terminate()
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if job.returncode:
            raise RuntimeError(f"{' '.join(arguments)} exited {job.returncode}:\n{errors.read()}")
        return Measured(seconds, memory.peak, steal.share(), output.read(), started_at)
