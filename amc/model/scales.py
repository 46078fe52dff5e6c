"""The scale of each column of a model's outputs, so that a price does not drown out a rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from amc.errors import AmcError

UNEVEN = 10.0
"""A map's channels get a scale each if the whole map varies this many times as much as one."""
MAX_TRAILING_COLUMNS = 64
"""A longer last axis is taken to be time or space."""


@dataclass(frozen=True)
class Scale:
    """The mean and the standard deviation of each index along one axis."""

    axis: int
    mean: Tensor
    spread: Tensor

    @classmethod
    def along(cls, axis: int, batches: Sequence[Tensor]) -> "Scale":
        rows = torch.cat([x.cpu().movedim(axis, -1).flatten(0, -2) for x in batches]).float()
        mean, spread = rows.mean(0), rows.std(0, correction=0)
        # A column that is mostly constant, such as a rarely active ReLU, shows no scale of its own.
        idle = ((rows == rows.median(0).values).float().mean(0) > 0.5) | (spread == 0)
        usual = spread[~idle].median() if not idle.all() else rows.abs().max().clamp_min(1e-6)
        return cls(axis, mean, torch.where(idle, spread.maximum(usual), spread))

    def fits(self, x: Tensor) -> bool:
        return x.dim() > 1 and x.shape[self.axis] == len(self.mean)

    def standardise(self, x: Tensor) -> Tensor:
        columns = x.movedim(self.axis, -1)
        return ((columns - self.mean.to(x.device)) / self.spread.to(x.device)).movedim(
            -1, self.axis
        )


def float_outputs(outputs: Any) -> list[Tensor]:
    """The float tensors among the outputs. A vector becomes one column."""
    found = [
        leaf.float().view(-1, 1) if leaf.dim() < 2 else leaf.float()
        for leaf in tree_leaves(outputs)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() and leaf.dim()
    ]
    if not found:
        raise AmcError(
            f"the model returns {type(outputs).__name__}, with no float tensor to compare: "
            "return tensors from an adapter's forward()"
        )
    return found


def scales_of(batches: Sequence[Any]) -> list[Scale | None]:
    """A scale for each of the `float_outputs`, or None for one that has the same throughout."""
    return [_scale(each) for each in zip(*map(float_outputs, batches), strict=False)]


def _scale(batches: Sequence[Tensor]) -> Scale | None:
    first = batches[0]
    axes = [1] + [-1] * (first.dim() == 3 and first.shape[-1] <= MAX_TRAILING_COLUMNS)
    steady = (axis for axis in axes if all(x.shape[axis] == first.shape[axis] for x in batches))
    scales = [Scale.along(axis, batches) for axis in steady]
    finest = min(scales, key=lambda scale: float(scale.spread.min()), default=None)
    if finest is None or first.dim() == 2:
        return finest
    whole = (finest.spread.square().mean() + finest.mean.var(correction=0)).sqrt()
    return finest if whole > UNEVEN * finest.spread.min() else None
