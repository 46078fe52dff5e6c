"""Train weights that are masked and quantized, by Dynamic Network Surgery (Guo et al., 2016).

The model's own weights are always the final ones. Behind each stands a *latent* weight, which gets
its gradient straight through the mask and the quantizer. From time to time the latent weights
decide anew which weights are kept, and which centroid each takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from amc.compression.layers import LayerWeights
from amc.compression.rounding import Rounding, rounded, to_half
from amc.training.optimizer import WhitenedAdam

MARGIN = 0.1
"""A weight is cut this far below the layer's threshold, and spliced this far above it."""
CENTROID_RATE = 0.3
SETTLE = 0.0
EPS = 1e-12


@dataclass(frozen=True)
class Rates:
    """Relative to the loop's rate, which is that of biases and norms."""

    latent: float
    """In units of the gap between centroids or, without any, of a typical weight."""
    decay: float = 0.0


class Held:
    """One layer's latent weights, mask and centroids."""

    def __init__(self, x: LayerWeights, latent: Tensor, rounding: Rounding) -> None:
        self.layer, self.binary = x.layer, x.form == "binary"
        self.latent = latent.detach().clone(memory_format=torch.contiguous_format)
        self.mask = self.latent.abs() > rounding.threshold
        self.kept = int(self.mask.sum())
        self.centroids = None if rounding.centroids is None else rounding.centroids.clone()
        if self.centroids is None:
            self.unit = float(self.latent[self.mask].abs().sum()) / max(self.kept, 1)
        else:
            self.unit, self.edges = float(self.centroids.diff().median()), rounding.edges
            self.latent.lerp_(rounded(self.latent, rounding), SETTLE)
            self._assign()

    def revise(self, kept: int, splice: bool) -> None:
        """The threshold is set so that exactly `kept` weights stay."""
        if not self.binary:
            size = self.latent.abs()
            scores = torch.where(
                self.mask, size / (1 - MARGIN), size / (1 + MARGIN) if splice else -1
            )
            self.kept = kept if splice else min(kept, self.kept)
            self.mask.zero_().view(-1)[scores.view(-1).topk(self.kept, sorted=False).indices] = True
        if self.centroids is not None:
            self._assign()

    def weight(self) -> Tensor:
        if self.centroids is None:
            return self.latent * self.mask + 0.0
        table = torch.cat([self.centroids.new_zeros(1), to_half(self.centroids)])
        return table.index_select(0, self.index).view_as(self.latent)

    def take(self, gradient: Tensor) -> None:
        self.latent.grad = gradient = gradient.contiguous()
        if self.centroids is not None:
            sums = gradient.new_zeros(len(self.centroids) + 1)
            sums = sums.index_add_(0, self.index, gradient.view(-1))[1:]
            self.centroids.grad = sums - sums.flip(0) if self.binary else sums
        if self.binary:  # BinaryNet's clipping: beyond its sign's value a weight gains nothing
            self.latent.clamp_(-self.unit / 2, self.unit / 2)

    def _assign(self) -> None:
        self.index = ((torch.bucketize(self.latent, self.edges) + 1) * self.mask).view(-1)


class Surgery:
    """An optimizer for the training loop. It trains the model's other parameters too."""

    def __init__(self, model: nn.Module, held: Sequence[Held], rates: Rates, splice: bool) -> None:
        self.model, self.held, self.splice = model, held, splice
        self.weights = [model.get_parameter(x.layer.weight).requires_grad_(False) for x in held]
        self.others = None
        if any(x.requires_grad for x in model.parameters()):
            self.others = WhitenedAdam(model, [], np.ones(1, bool))
        groups = []
        for x, weight in zip(held, self.weights, strict=True):
            weight.requires_grad_()
            groups.append({"params": [x.latent], "scale": rates.latent * x.unit})
            if x.centroids is not None:
                groups.append({"params": [x.centroids], "scale": CENTROID_RATE * x.unit})
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=EPS, fused=True)
        self.decay = rates.decay
        self.write()

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for x, weight in zip(self.held, self.weights, strict=True):
            if weight.grad is not None:
                x.take(weight.grad)
                weight.grad = None
            if self.decay:
                x.latent *= 1 - rate * self.decay
        for group in self.adam.param_groups:
            group["lr"] = rate * group["scale"]
        self.adam.step()
        self.adam.zero_grad()
        if self.others:
            self.others.step(rate)
        self.write()

    def revise(self, counts: Sequence[int]) -> None:
        for x, kept in zip(self.held, counts, strict=True):
            x.revise(kept, self.splice)
        self.write()

    @torch.no_grad()
    def write(self) -> None:
        for x, weight in zip(self.held, self.weights, strict=True):
            weight.copy_(x.weight())
            if self.decay and x.layer.bias and x.layer.kind != "transposed":
                # Decay empties the units that nothing reads. Their biases would only take space.
                self.model.get_parameter(x.layer.bias).masked_fill_(~x.mask.flatten(1).any(1), 0)
