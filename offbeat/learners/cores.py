"""How many cores this process may really use."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch


def limit_threads() -> int:
    """Lower torch's count of threads to the usable cores, unless the user has set one.

    In a container, torch counts the host's cores, and their threads would soon use up the quota.
    """
    if "OMP_NUM_THREADS" not in os.environ and (cores := usable_cores()) < torch.get_num_threads():
        torch.set_num_threads(cores)
    return torch.get_num_threads()


def usable_cores(root: Path = Path("/")) -> int:
    """By its affinity, and by the CPU quota of its control group and of each group above that."""
    allowed = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
    limits: list[float] = [len(allowed)]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount, own = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
                limits += (_quota(mount / each) for each in (own, *own.parents))
    return max(int(min(limits)), 1)


def _quota(group: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
        with suppress(OSError, ValueError):  # "max" is no limit, and nor is -1
            quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
            return quota / period if quota > 0 else math.inf
    return math.inf
