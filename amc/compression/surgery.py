"""Train weights that are masked and quantized, by Dynamic Network Surgery (Guo et al., 2016).

The model's own weights are always the final ones. Behind each stands a *latent* weight, which gets
its gradient straight through the mask and the quantizer. From time to time the latent weights
decide anew which weights are kept, and which centroid each takes.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from amc.compression.layers import LayerWeights
from amc.compression.rounding import Rounding, mean_output, to_half
from amc.graph import Layer
from amc.pruning.refit import add_to_output
from amc.pruning.statistics import Statistics
from amc.training.optimizer import WhitenedAdam

MARGIN = 0.1
"""A weight is cut this far below the layer's threshold, and spliced this far above it."""
GAP_RATE, LIMIT_RATE = 0.3, 0.1
"""Of centroids: in units of the gap between them or of the largest, whichever is slower."""
PULL = 0.5
"""Of a latent weight towards its centroid. Without it, many would hover between two centroids."""
STIFF_DIRECTIONS, STIFF_FROM = 32, 5.0


class LatentWeights:
    """One layer's latent weights, mask and centroids."""

    def __init__(self, x: LayerWeights, latent: Tensor, rounding: Rounding) -> None:
        self.layer, self.binary = x.layer, x.form == "binary"
        self.latent = latent.detach().clone(memory_format=torch.contiguous_format)
        self.mask = self.latent.abs() > rounding.threshold
        self.kept = int(self.mask.sum())
        self.centroids = None if rounding.centroids is None else rounding.centroids.clone()
        if self.centroids is None:
            self.threshold = -1.0
            self.unit = float(self.latent[self.mask].abs().sum()) / max(self.kept, 1)
        else:
            self.threshold, self.edges = rounding.threshold, rounding.edges
            self.unit, self.limit = float(self.centroids.diff().median()), float(self.centroids[-1])
            self._assign()

    def revise(self, most: int, splice: bool) -> None:
        """The threshold is raised as far as it takes to keep no more than `most` weights."""
        if not self.binary:
            size = self.latent.abs()
            scores = torch.where(
                self.mask, size / (1 - MARGIN), size / (1 + MARGIN) if splice else -1
            )
            self.mask = scores > self.threshold if splice else self.mask
            self.kept = int(self.mask.count_nonzero())
            if self.kept > most:
                self.kept, largest = most, scores.view(-1).topk(most, sorted=False).indices
                self.mask.zero_().view(-1)[largest] = True
        if self.centroids is not None:
            self._assign()

    def weight(self) -> Tensor:
        if self.centroids is None:
            return self.latent * self.mask + 0.0
        table = torch.cat([self.centroids.new_zeros(1), to_half(self.centroids)])
        return table.index_select(0, self.index).view_as(self.latent)

    def pooled(self, gradient: Tensor) -> Tensor:
        """The centroids' gradient. Those of a binary layer stay each other's opposites."""
        sums = gradient.new_zeros(len(self.edges) + 2)
        sums = sums.index_add_(0, self.index, gradient.flatten())[1:]
        return sums - sums.flip(0) if self.binary else sums

    def _assign(self) -> None:
        nearest = torch.bucketize(self.latent, self.edges, out_int32=True)
        self.index = nearest.add_(1).mul_(self.mask).view(-1)


class Surgery:
    """An optimizer for the training loop. It trains the model's other parameters too.

    Latent weights move `latent_rate` times as fast as those, in units of the gap between centroids
    or else of a typical weight. Batch norms are frozen in the loop, so a layer's `statistics` stand
    in for them: its mean output is held, and steps along its strongest inputs are damped.
    """

    def __init__(
        self,
        model: nn.Module,
        latents: Sequence[LatentWeights],
        statistics: Mapping[Layer, Statistics],
        splice: bool,
        latent_rate: float,
        decay: float = 0.0,
    ) -> None:
        self.model, self.latents, self.statistics = model, latents, statistics
        self.splice, self.latent_rate, self.decay = splice, latent_rate, decay
        self.stiff = {x: _stiff(s) for x, s in statistics.items() if s.H.dim() == 3}
        self.weights = [model.get_parameter(x.layer.weight).requires_grad_(False) for x in latents]
        self.others = None
        if any(x.requires_grad for x in model.parameters()):
            self.others = WhitenedAdam(model, [], np.ones(1, bool))
        groups = []
        for x, weight in zip(latents, self.weights, strict=True):
            weight.requires_grad_()
            groups.append({"params": [x.latent], "scale": latent_rate * x.unit})
            if x.centroids is not None:
                scale = min(GAP_RATE * x.unit, LIMIT_RATE * x.limit)
                groups.append({"params": [x.centroids], "scale": scale})
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
        self._write()

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for x, weight in zip(self.latents, self.weights, strict=True):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradient, weight.grad = gradient.contiguous(), None
            x.latent.grad = self._damped(x.layer, gradient).contiguous()
            if x.centroids is not None:  # the clipping is BinaryNet's
                x.centroids.grad = x.pooled(gradient)
                x.latent.lerp_(weight, PULL * self.latent_rate * learning_rate).clamp_(
                    -x.limit, x.limit
                )
            elif self.decay:
                x.latent *= 1 - learning_rate * self.decay
        for group in self.adam.param_groups:
            group["lr"] = learning_rate * group["scale"]
        self.adam.step()
        self.adam.zero_grad()
        if self.others:
            self.others.step(learning_rate)
        self._write()

    def revise(self, counts: Sequence[int]) -> None:
        for x, most in zip(self.latents, counts, strict=True):
            x.revise(most, self.splice)
        self._write()

    def _damped(self, layer: Layer, gradient: Tensor) -> Tensor:
        if layer not in self.stiff:
            return gradient
        consumer, V = self.statistics[layer].consumer, self.stiff[layer]
        rows = (matrix := consumer.matrix(gradient)).flatten(1, 2)
        return consumer.weight((rows - rows @ V @ V.mT).view(matrix.shape), gradient.shape)

    @torch.no_grad()
    def _write(self) -> None:
        for x, weight in zip(self.latents, self.weights, strict=True):
            layer, new = x.layer, x.weight()
            if layer in self.statistics:
                add_to_output(self.model, layer, mean_output(self.statistics[layer], weight - new))
            weight.copy_(new)
            if (
                self.decay
                and layer.bias
                and layer.kind != "transposed"
                and x is not self.latents[-1]
            ):
                # A hidden unit that has lost all its weights is a constant: its bias goes too.
                self.model.get_parameter(layer.bias).mul_(new.flatten(1).any(1)).add_(0.0)


def _stiff(statistics: Statistics) -> Tensor:
    """V, such that `I - V Vᵀ` all but removes the directions in which the inputs are largest."""
    H, mean = statistics.H, statistics.mean[..., None]
    second = (H + mean @ mean.mT).to("cpu" if H.is_mps else H.device)  # MPS has no QR
    V, values, _ = torch.svd_lowrank(second, min(STIFF_DIRECTIONS, H.shape[1]))
    V, values = V.to(H), values.to(H)
    usual = H.diagonal(dim1=1, dim2=2).mean()
    return V * (values / (values + STIFF_FROM * usual)).sqrt()[:, None]
