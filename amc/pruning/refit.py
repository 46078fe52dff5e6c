"""Least-squares refit: the inputs that a layer keeps stand in for those that it loses."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from amc.graph.channels import Layer
from amc.pruning.statistics import Statistics

Mask = NDArray[np.bool_]


def refit(weight: Tensor, statistics: Statistics, kept: Mask) -> tuple[Tensor, Tensor]:
    """`W' = W H[:, S] inv(H[S, S])` for the kept columns S, and the mean that it loses.

    `kept` is (groups, columns). Both results hold every output of the groups that keep any
    column: (groups, outputs, taps, kept columns) and (groups, outputs).
    """
    matrices, shifts = [], []
    for W, H, mean, mask in zip(
        statistics.consumer.matrix(weight), statistics.H, statistics.mean, kept, strict=True
    ):
        if not mask.any():
            continue
        S, R = np.flatnonzero(mask), np.flatnonzero(~mask)
        new = W[..., S]
        if H.dim() == 2:
            H_S = H[S]
            lost = H_S[:, R] @ W[..., R].flatten(0, 1).mT
            new = new + torch.cholesky_solve(lost, torch.linalg.cholesky(H_S[:, S])).mT.view_as(new)
        matrices.append(new)
        shifts.append((W @ mean - new @ mean[S]).sum(1))
    return torch.stack(matrices), torch.stack(shifts)


def add_to_output(model: nn.Module, layer: Layer, shift: Tensor) -> None:
    """Raise the layer's output by `shift`, through its bias or else its batch norm."""
    if layer.bias is not None:
        bias = model.get_parameter(layer.bias)
        bias.data = bias.data + shift
    elif layer.norm is not None:
        mean = model.get_buffer(f"{layer.norm}.running_mean")
        mean.data = mean.data - shift
