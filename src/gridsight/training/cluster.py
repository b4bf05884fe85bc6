"""The processes that train together, of which there is usually one."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from gridsight.console import say
from gridsight.devices import select_devices
from gridsight.errors import GridsightError, InputError


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    rank: int = 0
    size: int = 1
    on_this_host: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that speaks and writes."""
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.leads:
            say(message)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum over the processes, in place. A CPU tensor does not wait for any GPU."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather[Value](self, value: Value) -> list[Value]:
        """Every process's `value`, in order of rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader[Value](self, work: Callable[[], Value]) -> Value:
        """Do `work` in the leader alone, and give every process its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [work()]
            except (GridsightError, OSError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launch_identity() -> str | None:
    """A text that stays the same when torchrun restarts its workers, and differs between launches."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    agent = psutil.Process(os.getppid())
    return f"{socket.gethostname()} {agent.pid} {agent.create_time():.0f} {os.environ['TORCHELASTIC_RUN_ID']}"


@contextmanager
def joined(device_request: str) -> Iterator[Cluster]:
    """Join the processes that torchrun started, or stand alone."""
    devices = select_devices(device_request)
    rank, size, local, on_this_host = (
        int(os.environ.get(name, default)) if under_torchrun() else default
        for name, default in (("RANK", 0), ("WORLD_SIZE", 1), ("LOCAL_RANK", 0), ("LOCAL_WORLD_SIZE", 1))
    )
    device = devices[0]
    if device.type == "cuda":
        if device_request in ("", "cuda"):
            devices = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
        if len(devices) < on_this_host:
            raise InputError(
                f"{on_this_host} processes on this machine have {len(devices)} GPUs. Start one for each GPU."
            )
        device = devices[local]
        torch.cuda.set_device(device)
    if size > 1:
        store, _, _ = next(dist.rendezvous("env://"))
        # torchrun's store outlives a restart, and still holds the dead workers' addresses.
        store = dist.PrefixStore(f"gridsight {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    yield Cluster(device, rank, size, on_this_host)
    # Not after an error: this waits for the others, and torchrun has to see the failure.
    if size > 1:
        dist.destroy_process_group()
