"""Least-squares refit: the inputs that a layer keeps stand in for those that it loses."""

import numpy as np
import torch
from torch import Tensor, nn

from amc.graph.channels import Layer
from amc.graph.slicing import Mask
from amc.pruning.statistics import Statistics

RIDGE = 1e-2


def with_ridge(H: Tensor, W: Tensor) -> Tensor:
    """H, with each input's variance raised by a share of the usual one, for a fit of W.

    Least squares would give a huge weight to an input that was all but silent in calibration, and
    a rare sample that wakes that input would blow the model up. An input that is merely on a small
    scale has large weights already, and is raised that much less.
    """
    squares = W.flatten(0, -2).square().sum(0)
    usual = (H.diagonal() * squares).mean()
    typical = squares[squares > 0].median().nan_to_num(1)
    return H + (RIDGE * usual / squares.clamp(min=typical)).diag()


def refit(weight: Tensor, statistics: Statistics, kept: Mask) -> tuple[Tensor, Tensor]:
    """`W' = W H[:, S] inv(H[S, S])` for the kept columns S, and the mean that it loses.

    `kept` is (groups, columns). Both results hold every output of the groups that keep any
    column: (groups, outputs, taps, kept columns) and (groups, outputs).
    """
    matrices, shifts = [], []
    for g, W in enumerate(statistics.consumer.matrix(weight)):
        if not kept[g].any():
            continue
        S, R = np.flatnonzero(kept[g]), np.flatnonzero(~kept[g])
        H, means = statistics.H[g], statistics.row_means[g]
        new, wanted = W[..., S], (W * means).sum(2)
        if H.dim() == 2:
            H_S = with_ridge(H, W)[S]
            L = torch.linalg.cholesky(H_S[:, S])
            lost = H_S[:, R] @ W[..., R].flatten(0, 1).mT
            new = new + torch.cholesky_solve(lost, L).mT.view_as(new)
            if statistics.overlap is not None:
                lost = wanted - (new * means[:, S]).sum(2)
                new += _even_out(lost, statistics.mean[g, S], L, *statistics.patterns)
        matrices.append(new)
        shifts.append((wanted - (new * means[:, S]).sum(2)).sum(1))
    return torch.stack(matrices), torch.stack(shifts)


def _even_out(lost: Tensor, mean: Tensor, L: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """The least-squares change of weights for the means `lost` by each (output, tap).

    A bias gives back only their average over positions. For the stripes and borders that remain,
    each tap draws on `inv(H) mean`, the mixture of kept inputs that is most nearly constant.
    """
    mixture = torch.cholesky_solve(mean[:, None], L)[:, 0]
    gains = values / (1 + mean.dot(mixture) * values)
    return ((lost @ vectors * gains) @ vectors.mT)[..., None] * mixture


def add_to_output(model: nn.Module, layer: Layer, shift: Tensor) -> None:
    """Raise the layer's output by `shift`, through its bias or else its batch norm."""
    if layer.bias is not None:
        bias = model.get_parameter(layer.bias)
        bias.data = bias.data + shift
    elif layer.norm is not None:
        mean = model.get_buffer(f"{layer.norm}.running_mean")
        mean.data = mean.data - shift
