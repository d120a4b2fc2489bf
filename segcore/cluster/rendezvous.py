"""A Ray Train backend whose rendezvous store listens on at most one address.

PyTorch's default ``TCPStore`` listens on every network interface.
"""

import ipaddress
import socket
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch
from ray.train.torch import TorchConfig, get_device
from torch import distributed as dist

from segcore.cluster.nodes import get_current_node_id
from segcore.runtime.environment import set_environment_defaults

LOOPBACK_ADDRESS = "127.0.0.1"

# This is the path of a FileStore, or the IP address and port of a TCPStore.
RendezvousAddress = str | tuple[str, int]

# These references keep the store alive for the lifetime of the rank 0 worker.
_rendezvous_resources: list[object] = []


def _create_rendezvous(is_single_node: bool) -> RendezvousAddress:
    """Create the rendezvous store on the rank 0 worker, and return its address."""
    if is_single_node:
        # A file needs no socket, which also avoids PyTorch's host name lookups.
        directory = tempfile.TemporaryDirectory(prefix="segcore-rendezvous-")
        _rendezvous_resources.append(directory)
        return f"{directory.name}/store"

    ip_address = ray.util.get_node_ip_address()
    server = socket.create_server((ip_address, 0), family=socket.AF_INET6 if ":" in ip_address else socket.AF_INET)
    port = server.getsockname()[1]
    store = dist.TCPStore(ip_address, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())
    _rendezvous_resources.append(store)
    return ip_address, port


def _find_network_interface(ip_address: str) -> str | None:
    """Return the name of the network interface that has ``ip_address``."""
    if ipaddress.ip_address(ip_address).is_loopback:
        ip_address = LOOPBACK_ADDRESS
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == ip_address for entry in entries):
            return name
    return None


def _init_process_group(address: RendezvousAddress, rank: int, world_size: int, config: TorchConfig) -> None:
    # Gloo would choose the interface from the host name, which often resolves to loopback. The node's Ray address is
    # known to be reachable from the other nodes.
    ip_address = LOOPBACK_ADDRESS if isinstance(address, str) else ray.util.get_node_ip_address()
    interface = _find_network_interface(ip_address)
    if interface:
        set_environment_defaults({"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"})
    if config.backend == "nccl":
        torch.cuda.set_device(get_device())

    timeout = timedelta(seconds=config.timeout_s)
    store: dist.Store
    if isinstance(address, str):
        store = dist.FileStore(address, world_size)
    else:
        store = dist.TCPStore(*address, timeout=timeout)
    dist.init_process_group(config.backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


class _PrivateTorchBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        world_size = len(worker_group)
        if world_size <= 1:
            return
        is_single_node = len(set(worker_group.execute(get_current_node_id))) == 1
        address = worker_group.execute_single(0, _create_rendezvous, is_single_node)
        refs = [
            worker_group.execute_single_async(rank, _init_process_group, address, rank, world_size, backend_config)
            for rank in range(world_size)
        ]
        ray.get(refs)


@dataclass
class PrivateTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _PrivateTorchBackend
