"""Means and covariances of more rows than fit in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from amc import parallel

MAX_COLUMNS = 2560
"""The widest full covariance. Time grows with its cube, and the samples needed with its size."""


class Moments:
    """The running mean and covariance of rows (groups, samples, columns)."""

    def __init__(self, max_columns: int = MAX_COLUMNS) -> None:
        self.count, self.max_columns = 0, max_columns

    def add(self, rows: Tensor, origin: Tensor | None = None) -> None:
        if not self.count:
            groups, _, columns = rows.shape
            # Summing around a first guess at the mean keeps fp32 from cancelling.
            self.origin = rows.mean(1, keepdim=True) if origin is None else origin
            self.sum = torch.zeros_like(self.origin)
            self.full = columns <= self.max_columns
            self.products = rows.new_zeros(groups, columns if self.full else 1, columns)
        rows = rows - self.origin
        self.count += rows.shape[1]
        self.sum += rows.sum(1, keepdim=True)
        if self.full:
            self.products.baddbmm_(rows.mT, rows)
        else:
            self.products += rows.square().sum(1, keepdim=True)

    def pool(self, parts: Sequence[tuple[int, Tensor]]) -> None:
        """Add the rows of the other processes. `parts` has the count and the mean of each one's."""
        total = sum(count for count, _ in parts)
        mean = torch.stack([count / total * own for count, own in parts]).sum(0)
        if not self.count:
            self.add(mean[:, :0], mean)
        shift = self.origin - mean
        moved = self.sum + self.count * shift
        if self.full:
            self.products.baddbmm_(shift.mT, moved).baddbmm_(self.sum.mT, shift)
        else:
            self.products += shift * (moved + self.sum)
        parallel.sum(self.products)
        self.count, self.origin, self.sum = total, mean, torch.zeros_like(mean)

    @property
    def mean(self) -> Tensor:
        return self.origin + self.sum / self.count

    def finish(self, centred: bool, shrinkage: float, floor: float = 1e-6) -> tuple[Tensor, Tensor]:
        """The mean (groups, columns) and the covariance, its diagonal raised by `shrinkage`.

        The covariance is (groups, columns, columns), or only its diagonal, (groups, columns),
        above `max_columns`.
        """
        offset, mean = self.sum / self.count, self.mean

        def outer(row: Tensor) -> Tensor:
            return row.mT * row if self.full else row * row

        H = self.products / self.count - outer(offset)
        if not centred:
            H += outer(mean)
        diagonal = H.diagonal(dim1=1, dim2=2) if self.full else H[:, 0]
        # Dead channels have zero or slightly negative variance: damp relative to the mean too.
        least = floor * diagonal.mean().clamp(min=1e-12)
        diagonal.clamp_(min=0).mul_(1 + shrinkage).add_(least)
        return mean[:, 0], H if self.full else diagonal
