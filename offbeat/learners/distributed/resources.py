"""What a group's learners ask of Ray, and whether it can be had."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import floor

from offbeat.errors import InputError

_LEARNERS_A_CORE = 2  # past this, learners spend their time waiting for one another

Resources = Mapping[str, float]  # one node's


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
    cores = [int(node.get("CPU", 0)) for node in nodes]
    devices = sum(int(node.get("GPU", 0)) for node in nodes)
    if gpus and (room := devices * floor(1 / gpus)) < learners:
        raise InputError(
            f"--learners {learners} with --gpus-per-learner {gpus:g} cannot be had: "
            f"Ray has {devices} GPUs, which is room for {room} such learners."
        )
    room = sum(count // cpus for count in cores) if cpus else _LEARNERS_A_CORE * sum(cores)
    if room < learners:
        each = f" with cpus_per_learner {cpus}" if cpus else ""
        raise InputError(
            f"--learners {learners}{each} cannot be had: "
            f"Ray has {sum(cores)} CPUs, which is room for {room} such learners."
        )
    if gpus and cpus:
        slots = [int(node.get("GPU", 0)) * floor(1 / gpus) for node in nodes]
        if (room := sum(map(min, slots, (count // cpus for count in cores)))) < learners:
            raise InputError(
                f"--learners {learners} with cpus_per_learner {cpus} cannot be had: "
                f"the nodes that have GPUs have CPUs for {room} such learners."
            )
    usable = [count for count in cores if count]
    threads = cpus or (1 if gpus else max(1, min(usable) // -(-learners // len(usable))))
    hosts = [count for count, node in zip(cores, nodes, strict=True) if node.get("GPU") or not gpus]
    return Share(threads, _reservation(learners, threads, cores, hosts), gpus)


def after_a_loss(share: Share, learners: int, nodes: Collection[Resources]) -> Share:
    """Ray lists a dead node for a while, so CPUs are reserved only if any one node could go."""
    cores = sorted(int(node.get("CPU", 0)) for node in nodes)
    left = cores[:-1] or cores
    reserved = share.reserved_cpus and _reservation(learners, share.threads, left, left)
    return replace(share, reserved_cpus=reserved)


def place_ranks(learners: int, nodes: Mapping[str, Resources]) -> list[str]:
    """A node for each rank: the one that leaves it the most cores.

    Ray cannot balance learners that reserve no CPU.
    """
    taken, places = dict.fromkeys(nodes, 0), []
    for _ in range(learners):
        places.append(max(nodes, key=lambda node: nodes[node].get("CPU", 0) / (taken[node] + 1)))
        taken[places[-1]] += 1
    return places


def _reservation(learners: int, threads: int, cores: list[int], hosts: list[int]) -> int:
    # Reader tasks wait for ever if learners reserve every CPU, so then they reserve none.
    fits = sum(count // threads for count in hosts) >= learners
    return threads if fits and learners * threads < sum(cores) else 0
