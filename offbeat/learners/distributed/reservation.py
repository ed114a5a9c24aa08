"""Room on the cluster for a group of actors: for all of them, or for none."""

from math import ceil
from typing import Any

import ray
from ray.util import scheduling_strategies as scheduling

from offbeat.errors import WorkerLost
from offbeat.learners.distributed.resources import Strategy, place_ranks
from offbeat.runtime.startup import live_nodes


class Reservation:
    """One placement group, with `cpus` and `gpus` for each actor. If both are 0, there is none."""

    def __init__(self, size: int, cpus: int, gpus: float, strategy: Strategy) -> None:
        self._cpus, self._gpus, self._nodes = cpus, gpus, place_ranks(size, live_nodes())
        bundles = [{"CPU": cpus, "GPU": gpus}] * size
        self._group = ray.util.placement_group(bundles, strategy.upper()) if cpus or gpus else None

    def actor_options(self, rank: int) -> dict[str, Any]:
        if self._group:
            bundle = scheduling.PlacementGroupSchedulingStrategy(self._group, rank)
            return {"num_cpus": self._cpus, "num_gpus": self._gpus, "scheduling_strategy": bundle}
        near = scheduling.NodeAffinitySchedulingStrategy(self._nodes[rank], soft=True)
        # Ray puts an actor that asks for nothing at all on a random node.
        return {"num_cpus": 0, "memory": 1, "scheduling_strategy": near}

    def wait(self, seconds: float) -> None:
        # Short waits let signal handlers run.
        if self._group and not any(self._group.wait(1) for _ in range(ceil(seconds))):
            raise WorkerLost(
                f"Ray found no room in {seconds:g} s for {len(self._nodes)} processes with "
                f"{self._cpus} CPUs and {self._gpus:g} GPUs each. Does another job hold them?"
            )

    def close(self) -> None:
        group, self._group = self._group, None
        if group and ray.is_initialized():
            ray.util.remove_placement_group(group)
