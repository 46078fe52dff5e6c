"""Several processes on one run, through `torch.distributed`.

Every process runs the same program. They share out its loops with `map`, and join their results
with `sum` and `gather`. The first process, the leader, alone reads and writes the run's folder.
With one process these functions do nothing. Importing this module needs no PyTorch.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import chain, zip_longest
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, TypeVar, cast

import cloudpickle

from amc.errors import AmcError, WorkerLost

if TYPE_CHECKING:
    from torch import Tensor, nn

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    """The process's number on its own machine, which picks its GPU."""
    cpu: Any = None
    """The process group for objects and CPU tensors, if the default one takes none."""


_ALONE = Group()
_group = ContextVar("group", default=_ALONE)
started: ContextVar[Sequence[subprocess.Popen[bytes]]] = ContextVar("started", default=())


def rank() -> int:
    return _group.get().rank


def size() -> int:
    return _group.get().size


def check_workers() -> None:
    """Raise if a worker has failed. Long loops call this, or the leader would learn of it only when
    it next waits for the others."""
    if any(worker.poll() for worker in started.get()):
        raise WorkerLost("a worker has stopped")


def own_device(name: str | None) -> str | None:
    """Each process of a machine takes a GPU of its own, unless one is named."""
    import torch

    own = _group.get().local_rank
    if name not in (None, "cuda") or own is None or not torch.cuda.is_available():
        return name
    return f"cuda:{own}"


def part(count: int) -> slice:
    """This process's equal part of `count` rows."""
    return slice(rank() * count // size(), (rank() + 1) * count // size())


def map(
    function: Callable[[Any], T], items: Sequence[Any], track: Callable[[Any], Iterable[Any]] = iter
) -> list[T]:
    """`function` of each item. Each process computes a share alone, and all get every result.

    `track` wraps this process's share, to show its progress.
    """
    if size() == 1:
        return [function(item) for item in track(items)]
    share, found = items[rank() :: size()], list[Any]()
    try:
        with alone():
            found += ([function(item)] for item in track(share))
    except WorkerLost:
        raise
    except AmcError as error:  # it is raised below, in every process
        found.append(error)
    results = list(filter(None, chain(*zip_longest(*gather(found)))))
    if failure := next((x for x in results if isinstance(x, AmcError)), None):
        raise failure
    return [result for [result] in results]


def lead(function: Callable[[], T]) -> T:
    """The leader alone calls `function`, and all get its result."""
    return map(lambda _: function(), [None])[0]


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks. Tensors arrive on this one's device."""
    if size() == 1:
        return [value]
    import torch.distributed as dist

    found: list[Any] = [None] * size()
    with _communicating():
        dist.all_gather_object(found, _pack(value), _group.get().cpu)
    return [value if i == rank() else pickle.loads(each) for i, each in enumerate(found)]


def broadcast(value: T) -> T:
    """The leader's value."""
    if size() == 1:
        return value
    import torch.distributed as dist

    box = [_pack(value) if rank() == 0 else b""]
    with _communicating():
        dist.broadcast_object_list(box, group=_group.get().cpu)
    return value if rank() == 0 else pickle.loads(box[0])


def sum(tensor: Tensor) -> Tensor:
    """Add up a tensor over the processes, in place."""
    if size() > 1:
        import torch.distributed as dist

        with _communicating():
            dist.all_reduce(tensor, group=_group.get().cpu if tensor.is_cpu else None)
    return tensor


def mean(values: Tensor) -> Tensor:
    """The mean over the processes. Its gradient is this one's, since DDP averages those."""
    if size() == 1:
        return values
    return sum(values.detach().clone()) / size() + (values - values.detach())


def exchange(shares: Sequence[Sequence[Tensor]]) -> None:
    """Give every process's tensors in `shares[i]` the values that they have in process i."""
    if size() == 1:
        return
    import torch
    import torch.distributed as dist

    flat = {i: torch.cat([x.flatten() for x in share]) for i, share in enumerate(shares) if share}
    with _communicating():
        groups = {i: _group.get().cpu if x.is_cpu else None for i, x in flat.items()}
        for sent in [dist.broadcast(x, i, groups[i], async_op=True) for i, x in flat.items()]:
            cast("dist.Work", sent).wait()
    for i in flat.keys() - {rank()}:
        for x, values in zip(shares[i], flat[i].split([x.numel() for x in shares[i]]), strict=True):
            x.copy_(values.view(x.shape))


def data_parallel(model: nn.Module) -> nn.Module:
    """A module whose backward leaves the processes' mean gradient in `model`."""
    if size() == 1:
        return model
    from torch.nn.parallel import DistributedDataParallel

    def laid_out_like(x: Tensor, grad: Tensor) -> Tensor:
        """A depthwise filter has two forms of the same strides, and DDP warns if they differ."""
        return grad if grad.stride() == x.stride() else x.detach().clone().copy_(grad)

    for parameter in filter(attrgetter("requires_grad"), model.parameters()):
        parameter.register_hook(partial(laid_out_like, parameter.detach()))
    group = _group.get().cpu if next(model.parameters()).is_cpu else None
    return DistributedDataParallel(
        model, process_group=group, init_sync=False, static_graph=True, gradient_as_bucket_view=True
    )


def alone() -> Any:
    """A context in which this process works as if it were the only one."""
    return within(_ALONE)


@contextmanager
def within(group: Group) -> Iterator[None]:
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # Gloo has no type for a closed connection
        raise WorkerLost("another process of the run has stopped") from error


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor goes to the receiver's own GPU."""
        if isinstance(value, sys.modules["torch"].Tensor) and value.is_cuda:
            return methodcaller("cuda"), (value.detach().cpu(),)
        return super().reducer_override(value)


def _pack(value: Any) -> bytes:
    _Pickler(buffer := BytesIO()).dump(value)
    return buffer.getvalue()
