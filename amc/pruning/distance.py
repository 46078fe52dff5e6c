"""The measure of difference that the search and the recovery minimise."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def distance(outputs: Any, reference: Any) -> Tensor:
    """`|a - b|² / (|a|² + |b|²)` around the reference's mean, averaged over the float tensors.

    It is 0 for equal tensors and about 1 for unrelated ones. At equal spread it is one minus their
    correlation. Unlike squared error it does not pay for shrinking towards the mean, which
    silences the activations that follow; unlike KL divergence it counts every output, so a few
    samples are enough to rank models.
    """
    distances = []
    for a, b in zip(tree_leaves(outputs), tree_leaves(reference), strict=True):
        if isinstance(b, Tensor) and b.is_floating_point() and b.numel():
            error, b = (a - b).flatten(), (b - b.mean()).flatten()
            squared = error.dot(error)
            distances.append(squared / (squared + 2 * (error + b).dot(b) + 1e-20))
    return torch.stack(distances).mean()
