"""One layer's weights: what keeping so many of them costs in bytes, and loses in accuracy."""

import math
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from amc.compression.rounding import Rounding, k_means, to_half
from amc.graph.channels import Layer

Form = Literal["float", "codebook", "ternary", "binary"]
"""How a layer's weights are stored. Binary layers keep every weight."""

SAMPLE = 4096
LADDER_STEP = 0.15
"""Between the legal counts of kept weights, in the logarithm of kept over removed."""
LADDER_TOP = 5.0
FEWEST, LOWEST_DENSITY = 16, 1 / 2000
RETRAINED_BITS = 3.5
"""What a codebook is allowed for the value of a weight that has been through surgery."""
FLOAT_BITS = 29.0
"""Huffman coding saves a few bits of the exponent."""
MAX_GAIN = 100.0
RECORD_BYTES = 40
"""A tensor's code tables."""


class LayerWeights:
    """`retrained` says that surgery will change the weights before they are quantized."""

    def __init__(self, layer: Layer, weight: Tensor, form: Form, retrained: bool) -> None:
        self.layer, self.weight, self.form, self.retrained = layer, weight, form, retrained
        self.count = weight.numel()

    @cached_property
    def magnitudes(self) -> Tensor:
        return torch.from_numpy(np.sort(self.weight.detach().abs().cpu().numpy(), None))

    @property
    def fewest(self) -> int:
        if self.form == "binary":
            return self.count
        return min(max(FEWEST, round(LOWEST_DENSITY * self.count)), self.count)

    def rounding(self, kept: int, spacing: float | None = None) -> Rounding:
        """For the `kept` largest weights. `spacing` is of a codebook, relative to their size."""
        threshold = float(self.magnitudes[-kept - 1]) if kept < self.count else -1.0
        if (found := self._clusters(kept, spacing, with_largest=True)) is None:
            return Rounding(threshold)
        centroids = torch.cat([-found[0].flip(0), found[0]])
        return Rounding(threshold, to_half(centroids).to(self.weight.device))

    def bytes(self, kept: int) -> int:
        """An estimate by the entropy, of the positions and of the values."""
        bits = {"float": FLOAT_BITS, "codebook": RETRAINED_BITS}.get(self.form, 1.0)
        table = 0
        if self.form == "codebook" and (found := self._clusters(kept, None)):
            bits, table = 1 + _entropy(found[1].bincount().numpy()), 4 * len(found[0])
        positions = 1.02 * self.count * _entropy(np.array([kept, self.count - kept]))
        return math.ceil((positions + kept * bits) / 8) + table + RECORD_BYTES

    def curve(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The legal counts of kept weights, and the loss at each. They end where keeping more
        would lose more, as it does for ternary weights.

        The loss is minus the logarithm of the share of the squared weights that survives. Shares
        multiply from layer to layer, so no layer is emptied for the sake of another.
        """
        odds = np.exp(np.arange(LADDER_TOP, -math.log(self.count), -LADDER_STEP))
        ladder = np.append(self.count * odds / (1 + odds), [self.fewest, self.count])
        counts = np.unique(ladder.round().astype(np.int64).clip(self.fewest))
        energy = np.append(0, self.magnitudes.double().square().cumsum(0))
        losses = energy[self.count - counts]
        for i, kept in enumerate(counts.tolist()):
            if found := self._clusters(kept, None):
                losses[i] += kept * float((self._sample(kept) - found[0][found[1]]).square().mean())
        end = int(losses.argmin()) + 1
        shares = np.minimum.accumulate(losses[:end]) / max(energy[-1], 1e-30)
        return counts[:end], -np.log1p(-shares.clip(max=1 - 1e-9))

    def _sample(self, kept: int) -> Tensor:
        """Evenly spaced quantiles of the magnitudes that are kept."""
        at = np.linspace(self.count - kept, self.count - 1, min(kept, SAMPLE))
        return self.magnitudes[at.round().astype(np.int64)]

    def _clusters(
        self, kept: int, spacing: float | None, with_largest: bool = False
    ) -> tuple[Tensor, Tensor] | None:
        if self.form == "float" or (self.retrained and spacing is None):
            return None
        sample = self._sample(kept)
        if self.form != "codebook":
            return k_means(sample, math.inf)
        size = float(sample.square().mean().sqrt())
        if with_largest and kept > SAMPLE:  # they lie far apart, and the quantiles skip most
            sample = torch.cat([sample, self.magnitudes[-8 * (kept // SAMPLE) :]]).sort().values
        if spacing is not None:
            return k_means(sample, spacing * size)
        # A bit is worth the same error whether it buys a finer value or one more weight, if the
        # threshold is half the spacing plus what pays for the bits of a weight's position.
        position = math.log2(max(2 * (self.count - kept) / kept, 1))
        return k_means(sample, float(sample[0]) / (0.5 + position * math.log(2) / 12))


def equalise(model: nn.Module, layer: Layer) -> None:
    """Scale the filters to one size, and undo that in the batch norm after them, which so holds a
    scale for each filter at no cost. Without a batch norm, nothing changes."""
    if layer.norm is None or layer.kind == "transposed":
        return
    norm, weight = model.get_submodule(layer.norm), model.get_parameter(layer.weight)
    state, eps, sizes = norm.state_dict(), vars(norm)["eps"], weight.abs().flatten(1).mean(1)
    if "weight" not in state or len(sizes) != len(state["weight"]) or not sizes.any():
        return
    gains = (sizes.mean() / sizes).clamp(max=MAX_GAIN)
    variance = state["running_var"]
    state["weight"] *= ((variance * gains**2 + eps) / (variance + eps)).sqrt() / gains
    variance *= gains**2
    state["running_mean"] *= gains
    weight.mul_(gains.view(-1, *[1] * (weight.dim() - 1)))
    if layer.bias is not None:
        model.get_parameter(layer.bias).mul_(gains)


def _entropy(counts: NDArray[np.int64]) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-shares @ np.log2(shares))
