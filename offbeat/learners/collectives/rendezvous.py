"""How learners find each other without listening on more than they must."""

import ipaddress
import os
import socket
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist


@dataclass(frozen=True)
class Rendezvous:
    """A file for learners on one node; for several nodes, a port on rank 0's Ray address."""

    place: str
    port: int | None = None

    def connect(self, size: int, seconds: float) -> dist.Store:
        if self.port is None:
            return dist.FileStore(self.place, size)
        return dist.TCPStore(self.place, self.port, timeout=timedelta(seconds=seconds))


def host(address: str, size: int, one_node: bool, folder: str) -> tuple[Rendezvous, dist.Store]:
    """Open the rendezvous on rank 0."""
    if one_node:
        path = str(Path(tempfile.mkdtemp(prefix="offbeat-", dir=folder)) / "rendezvous")
        return Rendezvous(path), dist.FileStore(path, size)
    # Left to itself, the store would listen on every interface.
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        address,
        port,
        size,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return Rendezvous(address, port), store


def keep_to_interface(address: str) -> None:
    """Have gloo and NCCL use the interface of this address, unless the user chose another."""
    wanted = "127.0.0.1" if ipaddress.ip_address(address).is_loopback else address
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == wanted for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # or it is a prefix
