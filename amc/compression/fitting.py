"""Choose the codebooks so that the real file uses the budget, which estimates only come near."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from amc.compression.layers import LayerWeights
from amc.compression.sparsity import WeightSparsity
from amc.compression.surgery import LatentWeights
from amc.compression.target import Target
from amc.graph.copying import clone

TRIES = 6
CLOSE = 0.01
"""A file that leaves this share of the budget unused is good enough."""
SHIFTS = np.arange(2, -4, -0.005)
SPACINGS = np.geomspace(0.1, 6.4, 25).tolist()
"""Of centroids, relative to the weights that surgery has left."""


def starting_counts(
    sparsity: WeightSparsity, target: Target, counts: Sequence[int], gradual: bool
) -> list[int]:
    """What to prune to at once. A `gradual` surgery starts halfway there, in the logarithm."""
    if gradual:
        pairs = zip(sparsity.layers, counts, strict=True)
        return [math.isqrt(kept * x.count) for x, kept in pairs]
    if target.quantize == "codebook" and not target.surgery:
        return _fit_counts(sparsity, target, counts)
    return list(counts)


def _fit_counts(sparsity: WeightSparsity, target: Target, counts: Sequence[int]) -> list[int]:
    """Move every layer's odds of keeping a weight by one factor, until the file is just right."""
    assert target.budget is not None
    layers = sparsity.layers
    tried: dict[float, int] = {}

    def shifted(shift: float) -> list[int]:
        odds = [
            kept / (x.count + 1 - kept) * np.exp(shift)
            for x, kept in zip(layers, counts, strict=True)
        ]
        found = zip(layers, odds, strict=True)
        return [min(max(round((x.count + 1) * o / (1 + o)), x.fewest), x.count) for x, o in found]

    def estimate(shift: float) -> int:
        return sum(map(LayerWeights.bytes, layers, shifted(shift)))

    shift, aim, slope = 0.0, CLOSE / 2 * target.budget, 1.0
    for _ in range(TRIES):
        excess = target.excess(sparsity.apply(shifted(shift)))
        if tried:  # a secant, in real bytes for each estimated one
            last, before = list(tried.items())[-1]
            slope = (excess - before) / (estimate(shift) - estimate(last) or 1)
        tried[shift] = excess
        wanted = estimate(shift) - (excess + aim) / min(max(slope, 0.3), 3)
        at = bisect_left(SHIFTS, True, hi=len(SHIFTS) - 1, key=lambda s: estimate(s) <= wanted)
        if abs(excess + aim) <= aim or (shift := float(SHIFTS[at])) in tried:
            break
    return shifted(min(tried, key=lambda shift: (tried[shift] > 0, abs(tried[shift]))))


@torch.no_grad()
def fit_spacing(model: nn.Module, target: Target) -> list[LatentWeights]:
    """For a model that surgery has pruned: the finest codebooks that fit."""
    layers, trial = target.layers(model), clone(model)
    counts = [max(int(x.weight.count_nonzero()), 1) for x in layers]

    def latents(spacing: float) -> list[LatentWeights]:
        return [
            LatentWeights(x, x.weight, x.rounding(k, spacing))
            for x, k in zip(layers, counts, strict=True)
        ]

    def fits(spacing: float) -> bool:
        for x in latents(spacing):
            trial.get_parameter(x.layer.weight).copy_(x.weight())
        return target.excess(trial) <= 0

    return latents(SPACINGS[bisect_left(SPACINGS, True, hi=len(SPACINGS) - 1, key=fits)])
