"""The processes that train together under torchrun or `accelerate launch`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar, cast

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
    cpu_group: "dist.ProcessGroup | None" = None
    """The group for objects and CPU tensors, if the default group takes none, as with NCCL."""

    def part(self, count: int) -> slice:
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def pool(self, values: Tensor) -> Tensor:
        """The mean over the team. Its gradient is this process's, since DDP averages those."""
        if self.size == 1:
            return values
        total = values.detach().clone()
        dist.all_reduce(total, group=self._group_for(total))
        return total / self.size + (values - values.detach())

    def agree(self, value: T) -> T:
        """Rank 0's value, with its tensors on the CPU."""
        if self.size == 1:
            return value
        box = [tree_map_only(Tensor, Tensor.cpu, value)]
        dist.broadcast_object_list(box, group=self.cpu_group)
        return box[0]

    def wrap(self, model: nn.Module) -> nn.Module:
        """A module whose backward leaves the team's mean gradient in `model`."""
        if self.size == 1:
            return model
        group = self._group_for(next(model.parameters()))
        return nn.parallel.DistributedDataParallel(
            model, process_group=group, init_sync=False, static_graph=True
        )

    def _group_for(self, tensor: Tensor) -> "dist.ProcessGroup | None":
        return self.cpu_group if tensor.is_cpu else None


ALONE = Team()


@contextmanager
def joined() -> Iterator[Team]:
    """The team that a launcher's environment describes, or that the caller has set up."""
    with ExitStack() as cleanup:
        if os.environ.get("WORLD_SIZE", "1") != "1" and not dist.is_initialized():
            _join_launcher()
            cleanup.callback(dist.destroy_process_group)
        if not (dist.is_available() and dist.is_initialized()):
            yield ALONE
            return
        cpu_group: dist.ProcessGroup | None = None
        if "cpu:" not in dist.get_backend_config():
            cpu_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
            cleanup.callback(dist.destroy_process_group, cpu_group)
        yield Team(dist.get_rank(), dist.get_world_size(), cpu_group)


def _join_launcher() -> None:
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    try:
        dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
    except (ValueError, dist.DistError) as error:
        cause = first_line(error)
        raise AmcError(f"WORLD_SIZE is set, but no team could be joined: {cause}") from error


def own_device(name: str | None) -> str | None:
    """Under a launcher, each process of a machine takes a GPU of its own."""
    if name in (None, "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return f"cuda:{os.environ['LOCAL_RANK']}"
    return name
