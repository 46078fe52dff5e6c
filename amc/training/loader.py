"""Shuffled batches without end, from any place in the sequence."""

import multiprocessing
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from amc import parallel
from amc.data import Batch, Samples
from amc.data.batches import on_device

MAX_READERS = 8
READ_AHEAD_FROM = 4096
"""Fewer samples than this are soon in the cache, which a reader's process would not keep."""
TRIAL_SAMPLES = 32


class Loader:
    """This process's part of each batch. `order` and `taken` are all of its state."""

    def __init__(
        self, samples: Samples, size: int, device: torch.device, generator: torch.Generator
    ) -> None:
        self.samples, self.size, self.device = samples, size, device
        self.generator = generator
        self.seek(torch.zeros(0, dtype=torch.int64), 0)

    def seek(self, order: torch.Tensor, taken: int) -> None:
        self.order, self.taken = order, taken
        self._epoch: Iterator[Batch] | None = None

    def __next__(self) -> Batch:
        if (self.taken + 1) * self.size > len(self.order):
            count = len(self.samples)  # many processes' batch may be larger than that
            orders = (
                torch.randperm(count, generator=self.generator) for _ in range(0, self.size, count)
            )
            self.seek(torch.cat(list(orders)), 0)
        if self._epoch is None:
            rows = self.order[: len(self.order) // self.size * self.size].view(-1, self.size)
            self._epoch = self._read(rows[self.taken :, parallel.part(self.size)])
        self.taken += 1
        return on_device(next(self._epoch), self.device)

    def _read(self, rows: torch.Tensor) -> Iterator[Batch]:
        """Beside an accelerator, the CPU's cores decode ahead."""
        return iter(
            DataLoader(
                _Batches(self.samples, rows),
                batch_size=None,
                collate_fn=_unchanged,
                generator=torch.Generator(),
                num_workers=(readers := self._readers()),
                multiprocessing_context="fork" if readers else None,  # samples are closures
            )
        )

    def _readers(self) -> int:
        wanted = self.device.type == "cuda" and len(self.samples) >= READ_AHEAD_FROM
        if not (wanted and self._can_fork):
            return 0
        machine = int(os.environ.get("LOCAL_WORLD_SIZE", parallel.size()))
        return min((os.cpu_count() or 1) // machine, MAX_READERS)

    @cached_property
    def _can_fork(self) -> bool:
        """A forked process cannot use CUDA, so samples must be neither kept nor made on a GPU."""
        forks = "fork" in multiprocessing.get_all_start_methods()
        if not forks or multiprocessing.current_process().daemon:  # a daemon may have no children
            return False
        trial = self.samples[:: max(len(self.samples) // TRIAL_SAMPLES, 1)]
        with _DeviceWatch() as watch:
            trial.batch()
        return watch.only_cpu


class _DeviceWatch(TorchFunctionMode):
    """Sees every tensor that is used, since a finished batch does not show where it came from."""

    only_cpu = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        used = tree_leaves((args, kwargs, result))
        self.only_cpu &= all(x.is_cpu for x in used if torch.is_tensor(x))
        return result


class _Batches(Dataset[Batch]):
    def __init__(self, samples: Samples, rows: torch.Tensor) -> None:
        self.samples, self.rows = samples, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        return self.samples[self.rows[index]].batch()


def _unchanged(batch: Any) -> Any:
    return batch
