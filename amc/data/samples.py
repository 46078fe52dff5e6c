"""The one form in which the rest of the package sees data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from amc.data.batches import Batch, as_tensors, check_finite, on_device, take, to_columns

MIN_SAMPLES = 64


class Samples:
    """An indexable set of samples. The same index gives the same sample every time.

    `fetch` collates the samples at the given positions of the source, and `positions` are the ones
    that this view covers. `notes` are things to tell the user, such as why labels were ignored.
    """

    def __init__(
        self,
        fetch: Callable[[np.ndarray], Batch],
        positions: range | np.ndarray,
        notes: Iterable[str] = (),
    ) -> None:
        self._fetch = fetch
        self._positions = positions
        self.notes = list(notes)

    @classmethod
    def of(cls, batch: Batch, notes: Iterable[str] = ()) -> "Samples":
        """Wrap a batch that is already in memory."""
        columns, size = to_columns(batch)
        check_finite(columns, range(size))
        return cls(partial(take, columns), range(size), notes)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: slice | Sequence[int] | np.ndarray | Tensor) -> "Samples":
        """A view of some of the samples. Nothing is read or copied."""
        positions = self._positions
        if isinstance(index, slice):
            return Samples(self._fetch, positions[index], self.notes)
        chosen = np.array([positions[i] for i in np.asarray(index).tolist()], dtype=np.int64)
        return Samples(self._fetch, chosen, self.notes)

    def map(self, change: Callable[[Batch], Batch]) -> "Samples":
        """A view in which every batch is passed through `change`."""
        return Samples(lambda at: change(as_tensors(self._fetch(at))), self._positions, self.notes)

    def batch(self, device: torch.device | str = "cpu") -> Batch:
        """All of the samples, collated."""
        positions = np.array(self._positions, dtype=np.int64)
        batch = as_tensors(self._fetch(positions))
        check_finite(batch, positions)
        return on_device(batch, device)

    def batches(self, size: int, device: torch.device | str = "cpu") -> Iterator[Batch]:
        """The samples in order, `size` at a time. The last batch may be smaller."""
        for start in range(0, len(self), size):
            yield self[start : start + size].batch(device)
