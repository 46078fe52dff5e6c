"""The measure of difference that the search and the recovery minimise."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from amc import parallel


def distance(outputs: Any, reference: Any, shared: bool = False) -> Tensor:
    """`|a - b|² / (|a|² + |b|²)` around the reference's mean, averaged over the float tensors.

    It is 0 for equal tensors and about 1 for unrelated ones. At equal spread it is one minus their
    correlation. Unlike squared error it does not pay for shrinking towards the mean, which
    silences the activations that follow; unlike KL divergence it counts every output, so a few
    samples are enough to rank models. With `shared`, each process has a part of the batch.
    """
    pool = parallel.mean if shared else torch.as_tensor
    pairs = [
        (a, b)
        for a, b in zip(tree_leaves(outputs), tree_leaves(reference), strict=True)
        if isinstance(b, Tensor) and b.is_floating_point() and b.numel()
    ]
    sums = []
    for (a, b), mean in zip(pairs, pool(torch.stack([b.mean() for _, b in pairs])), strict=True):
        error, b = (a - b).flatten(), (b - mean).flatten()
        sums.append(torch.stack([error.dot(error), (error + b).dot(b)]))
    squared, common = pool(torch.stack(sums, 1))
    return (squared / (squared + 2 * common + 1e-20)).mean()
