"""One nested order for each group, so that any width keeps a prefix of it.

Bundles are removed greedily by the Optimal Brain Surgeon cost. With P = inv(H), removing the
columns b of a consumer and refitting the others adds `tr(W_b' G W_b inv(P_bb))` to the error.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from amc.graph.channels import Group, Ids
from amc.pruning.statistics import Statistics

ROUND = 16
"""Bundles removed between two updates of the whole matrices."""


@dataclass(frozen=True)
class Order:
    """A group's bundles, the most important first in each part."""

    bundles: Ids
    losses: NDArray[np.float64]
    """`losses[i]` estimates the error of removing `bundles[:, i]`, once all later ones are gone."""

    def loss(self, width: int) -> float:
        return float(self.losses[width // len(self.bundles) :].sum())


@dataclass(frozen=True)
class _Block:
    """The columns of one consumer that belong to the group, bundle by bundle."""

    bundles: Ids
    W: Tensor
    """(bundles, columns a bundle, rows), with the root of G multiplied in."""
    P: Tensor
    """(bundles, columns a bundle, bundles, columns a bundle)."""

    @classmethod
    def of(cls, columns: Ids, W: Tensor, P: Tensor) -> "_Block":
        """From columns that are sorted by bundle. A layer may read some bundles more often than
        others. Those get dummy columns, which have no weight and are independent of the rest."""
        bundles, counts = np.unique(columns, return_counts=True)
        real = np.arange(counts.max()) < counts[:, None]
        if not real.all():
            i = torch.from_numpy(np.flatnonzero(real))
            W = W.new_zeros(real.size, W.shape[1]).index_copy_(0, i, W)
            P = torch.eye(real.size, dtype=P.dtype).index_put_((i[:, None], i), P)
        return cls(bundles, W.reshape(*real.shape, -1), P.view(*real.shape, *real.shape))

    def costs(self) -> NDArray[np.float64]:
        P = self.P.diagonal(dim1=0, dim2=2).movedim(-1, 0)
        if P.shape[1] == 1:
            costs = self.W.square().sum((1, 2)) / P.flatten()
        else:
            solved = torch.linalg.solve_ex(P, self.W @ self.W.mT).result
            costs = solved.diagonal(dim1=1, dim2=2).sum(1)
        return np.abs(costs.numpy().astype(float))

    def only(self, chosen: NDArray[np.bool_]) -> "_Block":
        i = np.flatnonzero(chosen[self.bundles])
        return _Block(self.bundles[i], self.W[i], self.P[i][:, :, i])

    def without(self, chosen: NDArray[np.bool_]) -> "_Block":
        gone = chosen[self.bundles]
        if not gone.any():
            return self
        b, rest = np.flatnonzero(gone), self.only(~chosen)
        P_b = self.P[b].flatten(0, 1)
        P_br = P_b[:, np.flatnonzero(~gone)].flatten(1)
        K = torch.linalg.solve_ex(P_b[:, b].flatten(1), P_br).result.mT
        W = torch.addmm(rest.W.flatten(0, 1), K, self.W[b].flatten(0, 1), alpha=-1)
        P = torch.addmm(rest.P.reshape(len(K), len(K)), K, P_br, alpha=-1)
        return _Block(rest.bundles, W.view(rest.W.shape), P.view(rest.P.shape))


def rank_by_surgeon(model: nn.Module, group: Group, statistics: Iterable[Statistics]) -> Order:
    blocks, constant = _blocks(model, statistics, group)

    def mask(bundles: Ids) -> NDArray[np.bool_]:
        chosen = np.zeros(len(constant), bool)
        chosen[bundles] = True
        return chosen

    def cheapest_first(blocks: list[_Block], bundles: Ids) -> tuple[Ids, float]:
        costs = constant.copy()
        for block in blocks:
            if len(block.bundles):
                costs[block.bundles] += np.nan_to_num(block.costs())
        bundles = np.take_along_axis(bundles, costs[bundles].argsort(1, kind="stable"), 1)
        return bundles, costs[bundles[:, 0]].sum()

    left, removed, losses = group.bundles, [], []
    while left.size:
        # The costs within a shortlist stay exact under updates of the shortlist alone.
        left, _ = cheapest_first(blocks, left)
        shortlist, left = left[:, : 2 * ROUND], left[:, 2 * ROUND :]
        small = [block.only(mask(shortlist)) for block in blocks]
        for _ in range(min(ROUND, shortlist.shape[1])):
            shortlist, loss = cheapest_first(small, shortlist)
            removed.append(shortlist[:, 0])
            losses.append(loss)
            shortlist = shortlist[:, 1:]
            small = [block.without(mask(removed[-1])) for block in small]
        left = np.concatenate([shortlist, left], 1)
        blocks = [block.without(mask(np.stack(removed))) for block in blocks]
    return Order(np.stack(removed[::-1], 1), np.array(losses[::-1]))


def rank_by_magnitude(model: nn.Module, group: Group, statistics: Iterable[Statistics]) -> Order:
    """The paper's order: by the absolute sum of a bundle's outgoing weights."""
    sums = np.zeros(group.bundles.max() + 1)
    for s in statistics:
        columns = s.consumer.columns
        W = _matrix(model, s)
        ours = np.isin(columns, group.bundles)
        np.add.at(sums, columns[ours], W.abs().sum((1, 2)).cpu().numpy()[ours])
    bundles = np.take_along_axis(group.bundles, (-sums[group.bundles]).argsort(1, kind="stable"), 1)
    return Order(bundles, np.square(sums[bundles]).sum(0))


def _matrix(model: nn.Module, statistics: Statistics) -> Tensor:
    consumer = statistics.consumer
    return consumer.matrix(model.get_parameter(consumer.layer.weight))


def _blocks(
    model: nn.Module, statistics: Iterable[Statistics], group: Group
) -> tuple[list[_Block], NDArray[np.float64]]:
    """A block for each consumer's convolution group that reads `group`. Consumers too wide to be
    refitted give a constant cost for each bundle instead."""
    blocks, constant = [], np.zeros(group.bundles.max() + 1)
    for s in statistics:
        columns = s.consumer.columns
        ours = np.isin(columns, group.bundles)
        if not ours.any():
            continue
        for g, (H, G, matrix) in enumerate(zip(s.curvature, s.G, _matrix(model, s), strict=True)):
            if not len(i := np.flatnonzero(ours[g])):
                continue
            i = i[columns[g, i].argsort(kind="stable")]
            W = matrix[..., i].flatten(1)
            W = torch.linalg.cholesky(G).mT @ W if G.dim() == 2 else G.sqrt()[:, None] * W
            W = W.reshape(-1, len(i)).mT
            if H.dim() == 1:
                np.add.at(constant, columns[g, i], (W.square().sum(1) * H[i]).cpu().numpy())
                continue
            P = torch.cholesky_inverse(torch.linalg.cholesky(H))[i][:, i]
            # The greedy loop is thousands of small steps, each of which would wait for a GPU.
            blocks.append(_Block.of(columns[g, i], W.cpu(), P.cpu()))
    return blocks, constant
