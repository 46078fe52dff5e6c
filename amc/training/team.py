"""The processes that train together under torchrun or `accelerate launch`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from amc.errors import AmcError, first_line

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """Each process takes an equal part of every batch. Rank 0 decides, and writes."""

    rank: int = 0
    size: int = 1

    def part(self, count: int) -> slice:
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def pool(self, values: Tensor) -> Tensor:
        """The mean over the team. Its gradient is this process's, since DDP averages those."""
        if self.size == 1:
            return values
        total = values.detach().clone()
        dist.all_reduce(total)
        return total / self.size + (values - values.detach())

    def agree(self, value: T) -> T:
        """Rank 0's value, with its tensors on the CPU."""
        if self.size == 1:
            return value
        box = [tree_map_only(Tensor, Tensor.cpu, value)]
        dist.broadcast_object_list(box)
        return box[0]

    def wrap(self, model: nn.Module) -> nn.Module:
        """A module whose backward leaves the team's mean gradient in `model`."""
        if self.size == 1:
            return model
        return nn.parallel.DistributedDataParallel(model, init_sync=False, static_graph=True)


ALONE = Team()


@contextmanager
def joined() -> Iterator[Team]:
    """The team that a launcher's environment describes, or that the caller has set up."""
    ours = os.environ.get("WORLD_SIZE", "1") != "1" and not dist.is_initialized()
    if ours:
        nccl = torch.cuda.is_available() and dist.is_nccl_available()
        try:
            dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
        except (ValueError, dist.DistError) as error:
            cause = first_line(error)
            raise AmcError(f"WORLD_SIZE is set, but no team could be joined: {cause}") from error
    try:
        running = dist.is_available() and dist.is_initialized()
        yield Team(dist.get_rank(), dist.get_world_size()) if running else ALONE
    finally:
        if ours:
            dist.destroy_process_group()


def own_device(name: str | None) -> str | None:
    """Under a launcher, each process of a machine takes a GPU of its own."""
    if name in (None, "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return f"cuda:{os.environ['LOCAL_RANK']}"
    return name
