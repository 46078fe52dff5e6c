"""The values that a layer's weights may take, and moving the weights there at little cost."""

from dataclasses import dataclass

import torch
from torch import Tensor

from amc.pruning.statistics import Statistics

MAX_LEVELS = 127
"""Of each sign. With zero, a weight's index then fits a byte."""
K_MEANS_STEPS = 2
"""More would even out how often the centroids occur, which Huffman coding pays for."""
BLOCK = 64
DAMPING = 0.01
"""Or inputs that were silent in calibration get large weights, and the error wakes them."""


@dataclass(frozen=True, eq=False)
class Rounding:
    """Weights up to `threshold` in magnitude become 0, and the others the nearest centroid."""

    threshold: float
    centroids: Tensor | None = None
    """Ascending. Without any, the weights that are kept stay as they are."""

    @property
    def edges(self) -> Tensor:
        assert self.centroids is not None
        return (self.centroids[1:] + self.centroids[:-1]) / 2


def k_means(magnitudes: Tensor, spacing: float) -> tuple[Tensor, Tensor]:
    """Centroids of ascending magnitudes, and each one's cluster. As in Deep Compression they start
    evenly spaced, so that the few large weights keep centroids of their own."""
    low, span = magnitudes[0], float(magnitudes[-1] - magnitudes[0])
    spacing = max(spacing, span / (MAX_LEVELS - 1), 1e-30)
    clusters = ((magnitudes - low) / spacing).long()
    for _ in range(K_MEANS_STEPS):
        counts = clusters.bincount()
        centroids = (clusters.bincount(magnitudes) / counts)[counts > 0]
        clusters = torch.bucketize(magnitudes, (centroids[1:] + centroids[:-1]) / 2)
    return centroids, clusters


def to_half(x: Tensor) -> Tensor:
    """`x` with the values of float16, which the file holds in two bytes, if they are in range."""
    half = x.half().to(x.dtype) + 0.0
    close = (half - x).abs().max() <= 1e-3 * x.abs().max() if x.numel() else True
    return half if close else x


def to_eight_bits(x: Tensor) -> Tensor:
    scale = to_half(x.abs().max() / MAX_LEVELS)
    return (x / scale).round() * scale + 0.0 if scale else x


def rounded(x: Tensor, rounding: Rounding, edges: Tensor | None = None) -> Tensor:
    kept = x.abs() > rounding.threshold
    if rounding.centroids is not None:
        edges = rounding.edges if edges is None else edges
        x = rounding.centroids[torch.bucketize(x.contiguous(), edges)]
    return x * kept


def mean_output(statistics: Statistics, weight: Tensor) -> Tensor:
    """What these weights add to each of the layer's outputs, on average."""
    matrix = statistics.consumer.matrix(weight)
    return torch.einsum("gotc,gtc->go", matrix, statistics.row_means).flatten()


class Feedback:
    """Round a layer column by column, and let the columns to come make up for the error so far.

    This is the Optimal Brain Surgeon's update in the form of GPTQ (Frantar et al., 2022). With the
    inputs' covariance as `H = (I + M) D (I + M)ᵀ` for a strictly upper triangular M, column j is
    rounded from `W[:, j] + (W - Q) M[:, j]`.
    """

    def __init__(self, statistics: Statistics) -> None:
        self.consumer, H = statistics.consumer, statistics.curvature
        # The inputs that vary most go first, while there are most columns left to stand in.
        self.order = H.diagonal(dim1=1, dim2=2).mean(0).argsort(descending=True, stable=True)
        backwards = self.order.flip(0)
        damped = H[:, backwards][:, :, backwards].cpu()
        damped.diagonal(dim1=1, dim2=2).add_(DAMPING * damped.diagonal(dim1=1, dim2=2).mean())
        L = torch.linalg.cholesky(damped).to(H.device)
        self.M_T = (L / L.diagonal(dim1=1, dim2=2)[:, None]).flip(1, 2).mT.contiguous()

    def __call__(self, weight: Tensor, rounding: Rounding) -> Tensor:
        """The values to round in place of `weight`."""
        matrix = self.consumer.matrix(weight)
        W = matrix.flatten(1, 2).mT[:, self.order].contiguous()
        latent, errors = W.clone(), torch.empty_like(W)
        edges = None if rounding.centroids is None else rounding.edges
        for start in range(0, W.shape[1], BLOCK):
            block = slice(start, start + BLOCK)
            latent[:, block] += self.M_T[:, block, :start] @ errors[:, :start]
            for j in range(W.shape[1])[block]:
                column = latent[:, j : j + 1]
                column += self.M_T[:, j : j + 1, start:j] @ errors[:, start:j]
                errors[:, j : j + 1] = W[:, j : j + 1] - rounded(column, rounding, edges)
        latent = latent[:, self.order.argsort()].mT.reshape(matrix.shape)
        return self.consumer.weight(latent, weight.shape).contiguous()
