"""An update's random numbers. They depend only on seeds and counts, so no checkpoint holds any."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from offbeat.algos.base import Phase
from offbeat.learners.collectives.peers import Peers

_APART = 2_654_435_761  # between the seeds of two ranks; a CPU generator reads only 32 bits


def default_generator(device: torch.device) -> torch.Generator:
    """The one that dropout draws from."""
    if device.type != "cuda":
        return torch.default_generator
    index = torch.empty(0, device=device).get_device()
    return torch.cuda.default_generators[index]


def without_dropout(network: nn.Module) -> nn.Module:
    """As `eval`, but a layer that keeps estimates, as a spectral norm does, goes on with them."""
    for module in network.modules():
        buffers = dict(module.named_buffers(recurse=False))
        module.training &= not buffers.keys().isdisjoint(module.state_dict())
    return network


class Randomness:
    def __init__(self, seed: int, device: torch.device, peers: Peers) -> None:
        self._seed, self._device, self._peers = seed, device, peers
        self._default = default_generator(device)
        self._own = torch.Generator(self._default.device)

    def noise(self, phases: Sequence[Phase], rows: int, count: int) -> dict[str, Tensor]:
        """This rank's rows of the noise for the whole group's batch, however many ranks it has."""
        wanted = {f"{each.name}/{name}": n for each in phases for name, n in each.noise.items()}
        if not wanted:
            return {}
        self._own.manual_seed(self._seed + count)
        return {
            name: (torch.randn if noise.kind == "normal" else torch.rand)(
                (self._peers.size * rows, *noise.shape), generator=self._own, device=self._device
            ).narrow(0, self._peers.rank * rows, rows)
            for name, noise in wanted.items()
        }

    @contextmanager
    def seeding_dropout(self, count: int) -> Iterator[None]:
        """The rest of the process finds torch's generator as it left it."""
        before = self._default.get_state()
        self._default.manual_seed(self._seed + count + _APART * (1 + self._peers.rank))
        try:
            yield
        finally:
            self._default.set_state(before)
