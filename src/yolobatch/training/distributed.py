"""The ranks of a training run, one per device, and their collective operations."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from torch import Tensor, distributed

from yolobatch.errors import SecondaryError, UserError

_START_TIMEOUT = timedelta(hours=2)  # one node may take far longer than another to stage the data
_PEER_ERRORS = re.compile(r"connection (reset|closed)|broken pipe|timed out|remote process exited", re.IGNORECASE)


class PeerLostError(UserError, SecondaryError):
    """Raised on a rank when another rank fails. The root cause is on the other rank."""


@dataclass(frozen=True)
class RankContext:
    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum `tensor` over all ranks, in place."""
        if self.world_size > 1:
            with _translate_peer_errors():
                distributed.all_reduce(tensor)

    def all_reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is set on any rank. Reduces a CPU tensor, to avoid a device synchronization."""
        if self.world_size == 1:
            return flag
        flag_sum = torch.tensor([float(flag)])
        self.all_reduce(flag_sum)
        return bool(flag_sum)

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with _translate_peer_errors():
                distributed.all_gather_object(values, value)
        return values


def join_process_group(
    rank: RankContext, rendezvous: str | None, timeout_seconds: int, temporary_directory: Path
) -> None:
    """Initialize the process group.

    `rendezvous` is HOST:PORT on the main node. Without it, the ranks of a single node use a file store in
    `temporary_directory`.
    """
    store: distributed.Store
    with _translate_peer_errors():
        if rendezvous:
            host, _, port = rendezvous.rpartition(":")
            store = distributed.TCPStore(host, int(port), is_master=rank.is_main_process, timeout=_START_TIMEOUT)
            if rank.rank == rank.world_size - 1:  # on the main node, its hostname may resolve to the loopback address
                store.set("first-node", str(socket.getaddrinfo(host, None)[0][4][0]))
            main_node_address = store.get("first-node").decode()
        else:
            store, main_node_address = (
                distributed.FileStore(str(temporary_directory / "ranks"), rank.world_size),
                "127.0.0.1",
            )
        # By default, gloo advertises the address that the hostname resolves to.
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = find_route_interface(main_node_address)
        store.set(f"ready-{rank.rank}", "")
        store.wait([f"ready-{index}" for index in range(rank.world_size)], _START_TIMEOUT)
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if rank.on_gpu else "gloo",
            store=store,
            rank=rank.rank,
            world_size=rank.world_size,
            timeout=timedelta(seconds=timeout_seconds),
        )


def find_route_interface(address: str) -> str:
    """Return the name of the network interface whose address is the source of packets to `address`."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # only looks up the route; nothing is sent
        source_address = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(
        name
        for name, addresses in interfaces
        if source_address in (nic_address.address.partition("%")[0] for nic_address in addresses)
    )


@contextmanager
def _translate_peer_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistNetworkError) or _PEER_ERRORS.search(str(error))):
            raise
        raise PeerLostError(
            "Another training process died, or was silent for longer than --rank-timeout. The same command resumes "
            f"from the last checkpoint. The collective failed with: {' '.join(str(error).split())}"
        ) from None
