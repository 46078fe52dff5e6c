"""The one form in which the rest of the package sees data."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from amc.data.batches import Batch, as_tensors, check_finite, inputs_of, on_device, take, to_columns
from amc.data.skipping import BadImage, Skipped
from amc.errors import AmcError

MIN_SAMPLES = 64
CHUNK = 8
"""The usual number of samples in a batch."""


class Samples:
    """An indexable set of samples. The same index gives the same sample every time.

    `fetch` collates the samples at the given positions of the source, and `positions` are the ones
    that this view covers. `notes` are things to tell the user, such as why labels were ignored.
    `skipped` are the image files that `fetch` has failed on so far. All views of a source share
    those, and the digests of the samples that have been read.
    """

    def __init__(
        self,
        fetch: Callable[[np.ndarray], Batch],
        positions: range | np.ndarray,
        notes: Iterable[str] = (),
        skipped: Skipped | None = None,
    ) -> None:
        self._digests: dict[int, bytes] = {}
        self._fetch = fetch
        self._positions = positions
        self.notes = list(notes)
        self.skipped = skipped or Skipped(len(positions))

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
        view, positions = copy.copy(self), self._positions
        if isinstance(index, slice):
            view._positions = positions[index]
        else:
            chosen = [positions[i] for i in np.asarray(index).tolist()]
            view._positions = np.array(chosen, dtype=np.int64)
        return view

    def digests(self) -> list[bytes | None]:
        """A hash of each sample's inputs; None for one that has not been read."""
        return [self._digests.get(position) for position in self._positions]

    def map(self, change: Callable[[Batch], Batch]) -> "Samples":
        """A view in which every batch is passed through `change`."""

        def fetch(positions: np.ndarray) -> Batch:
            return change(as_tensors(self._fetch(positions)))

        return Samples(fetch, self._positions, self.notes, self.skipped)

    def without_skipped(self) -> "Samples":
        """A view of those that are not known to be bad."""
        bad = self.skipped.positions
        return self[[i for i, at in enumerate(self._positions) if at not in bad]] if bad else self

    def batch(self, device: torch.device | str = "cpu") -> Batch:
        """All of the samples, collated.

        Another of them stands in for a bad image, with its own label, so that the batch keeps its
        size and takes nothing from another split. Failing that, the source's first does.
        """
        batch = self._collate(device, fill=True)
        if batch is None:
            first = Samples(self._fetch, np.zeros(len(self), np.int64), skipped=self.skipped)
            if (batch := first._collate(device, fill=True)) is None:
                raise AmcError(f"too many images cannot be read, such as {self.skipped.faults[-1]}")
        return batch

    def batches(
        self, size: int, device: torch.device | str = "cpu", fill: bool = True
    ) -> Iterator[Batch]:
        """The samples in order, `size` at a time. The last batch may be smaller.

        Without `fill`, bad images are left out, so that each of the others counts once.
        """
        for start in range(0, len(self), size):
            part = self[start : start + size]
            if (batch := part.batch(device) if fill else part._collate(device, fill)) is not None:
                yield batch

    def _collate(self, device: torch.device | str, fill: bool) -> Batch | None:
        while len(good := self.without_skipped()) or not len(self):
            positions = np.array(good._positions, dtype=np.int64)
            positions = np.resize(positions, len(self)) if fill else positions
            try:
                batch = as_tensors(self._fetch(positions))
            except BadImage as bad:
                self.skipped.add(bad)
            else:
                check_finite(batch, positions)
                self._note_digests(batch, positions.tolist())
                return on_device(batch, device)
        return None

    def _note_digests(self, batch: Batch, positions: list[int]) -> None:
        """Zeros at the end do not count, since padding depends on the rest of the batch."""
        if not (new := [i for i, at in enumerate(positions) if at not in self._digests]):
            return
        leaves = filter(torch.is_tensor, tree_leaves(inputs_of(batch)))
        columns = [x.numpy(force=True) for x in leaves if x.shape[:1] == (len(positions),)]
        for i in new:
            content = b"".join(column[i].tobytes().rstrip(b"\0") for column in columns)
            self._digests[positions[i]] = hashlib.sha1(content, usedforsecurity=False).digest()
