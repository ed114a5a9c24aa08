"""What a group's learners ask of Ray, and whether it can be had."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import ceil, floor, inf
from typing import Literal

from offbeat.errors import InputError

_LEARNERS_A_CORE = 2  # past this, learners spend their time waiting for one another

Resources = Mapping[str, float]  # one node's
Strategy = Literal["pack", "spread"]  # onto as few nodes as possible, or as many


@dataclass(frozen=True)
class Share:
    """One learner's."""

    threads: int
    reserved_cpus: int
    gpus: float

    @property
    def backend(self) -> str:
        return "nccl" if self.gpus == 1 else "gloo"  # NCCL refuses two ranks on one GPU


def plan_share(learners: int, cpus: int | None, gpus: float, nodes: Collection[Resources]) -> Share:
    """`cpus` None shares the cores out evenly."""
    cores, devices = (sum(int(node.get(kind, 0)) for node in nodes) for kind in ("CPU", "GPU"))
    room = room_for(cpus, gpus, nodes) if cpus or gpus else learners
    if not cpus:
        room = min(room, _LEARNERS_A_CORE * cores)
    if room < learners:
        asked = [f" with cpus_per_learner {cpus}"] if cpus else []
        asked += [f" with --gpus-per-learner {gpus:g}"] if gpus else []
        raise InputError(
            f"--learners {learners}{' and'.join(asked)} cannot be had: Ray's nodes have "
            f"{cores} CPUs and {devices} GPUs, which is room for {room} such learners."
        )
    threads = cpus or threads_for(learners, gpus, nodes)
    return Share(threads, _reserved(learners, threads, gpus, nodes), gpus)


def room_for(cpus: int | None, gpus: float, nodes: Collection[Resources]) -> int:
    """How many processes fit. None spans two nodes, or parts of two GPUs."""
    by_cpus = [int(node.get("CPU", 0)) // cpus if cpus else inf for node in nodes]
    by_gpus = [int(node.get("GPU", 0)) * floor(1 / gpus) if gpus else inf for node in nodes]
    return int(sum(map(min, by_cpus, by_gpus)))


def threads_for(processes: int, gpus: float, nodes: Collection[Resources]) -> int:
    """An even share of the cores, or one for a process that has a GPU."""
    cores = [count for node in nodes if (count := int(node.get("CPU", 0)))]
    return 1 if gpus else max(1, min(cores) // ceil(processes / len(cores)))


def after_a_loss(share: Share, learners: int, nodes: Collection[Resources]) -> Share:
    """Ray lists a dead node for a while, so CPUs are reserved only if any one node could go."""
    left = sorted(nodes, key=lambda node: node.get("CPU", 0))[:-1] or nodes
    reserved = share.reserved_cpus and _reserved(learners, share.threads, share.gpus, left)
    return replace(share, reserved_cpus=reserved)


def place_ranks(learners: int, nodes: Mapping[str, Resources]) -> list[str]:
    """A node for each rank: the one that leaves it the most cores.

    Ray cannot balance learners that reserve nothing, even in a placement group.
    """
    taken, places = dict.fromkeys(nodes, 0), []
    for _ in range(learners):
        places.append(max(nodes, key=lambda node: nodes[node].get("CPU", 0) / (taken[node] + 1)))
        taken[places[-1]] += 1
    return places


def _reserved(learners: int, threads: int, gpus: float, nodes: Collection[Resources]) -> int:
    # Reader tasks wait for ever if learners reserve every CPU, so then they reserve none.
    leaves_some = learners * threads < sum(node.get("CPU", 0) for node in nodes)
    return threads if leaves_some and room_for(threads, gpus, nodes) >= learners else 0
