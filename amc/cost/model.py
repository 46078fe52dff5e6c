"""What a model would cost at other widths, without building it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import nn

from amc.graph import FIXED, ChannelGraph
from amc.graph.flow import Term

Limits = dict[str, int]
"""An amount for each kind of cost: flops, params, or latency in nanoseconds."""


class Cost(Protocol):
    """A cost that never falls when a group gets wider."""

    touched: NDArray[np.int64]
    """For each group, the unpruned cost of the layers that it touches."""

    def __call__(self, widths: ArrayLike) -> NDArray[np.int64]:
        """The cost of bundles kept a group: shape (..., groups) to shape (...)."""
        ...


Costs = Mapping[str, Cost]
"""A function for each kind of cost."""


@dataclass(frozen=True)
class Span:
    """The cost with every group at its narrowest, and with none pruned."""

    least: int
    full: int

    @classmethod
    def of(cls, widths: Sequence[Sequence[int]], cost: Cost) -> "Span":
        """`widths` holds each group's legal ones."""
        return cls(*(int(cost([legal[end] for legal in widths])) for end in (0, -1)))

    def budget(self, fraction: float) -> int:
        return int(fraction * self.full)

    @property
    def floor(self) -> float:
        """The lowest fraction, in thousandths, whose budget pruning can meet, or else 1."""
        fractions = (n / 1000 for n in range(1, 1000))
        return next((f for f in fractions if self.least <= self.budget(f) < self.full), 1.0)


class Polynomial:
    """A sum of terms. Each is a product of dimensions, which are affine in the widths."""

    def __init__(self, graph: ChannelGraph, terms: Sequence[Term]) -> None:
        groups = len(graph.groups)
        column = np.empty(graph.bundles + 1, np.int64)
        column[FIXED] = groups
        for i, group in enumerate(graph.groups):
            column[group.bundles] = i
        full = np.array([group.bundles.size for group in graph.groups])

        # Row 0 pads the products. In the others: a dimension's share in each group, then in none.
        shares = {(0.0,) * groups + (1.0,): 0}
        order = max((len(term.dims) for term in terms), default=0)
        self._factors = np.zeros((order, len(terms)), np.int64)
        for t, term in enumerate(terms):
            for d, dim in enumerate(term.dims):
                share = np.bincount(column[dim], minlength=groups + 1) / len(dim)
                self._factors[d, t] = shares.setdefault(tuple(share), len(shares))
        table = np.array(list(shares)).T
        self._slopes, self._offsets = table[:-1] / full[:, None], table[-1]
        self._flops = np.array([term.flops for term in terms], float)
        self.touched = (self._slopes[:, self._factors].any(1) @ self._flops).astype(np.int64)

    def __call__(self, widths: ArrayLike) -> NDArray[np.int64]:
        fractions = np.asarray(widths, float) @ self._slopes + self._offsets
        total = fractions[..., self._factors].prod(-2) @ self._flops
        # Two samples were traced, so the exact total is a multiple of a half; counters round down.
        return (total + 0.25).astype(np.int64)


class FlopsCost(Polynomial):
    """Multiply-accumulates a sample, as `count_flops` would count them."""

    def __init__(self, graph: ChannelGraph) -> None:
        super().__init__(graph, graph.terms)


class ParamsCost(Polynomial):
    """The parameters of `model`, as `count_params` would count them."""

    def __init__(self, graph: ChannelGraph, model: nn.Module) -> None:
        terms = [Term(p.numel(), graph.dims_of(name)) for name, p in model.named_parameters()]
        super().__init__(graph, terms)


class Joint:
    """Several costs as one, which is at most `LIMIT` just when each is within its own limit.

    Above that it counts every excess, so that a cut is worth what it does for all unmet limits.
    """

    LIMIT = 10**9

    def __init__(self, costs: Costs, limits: Limits) -> None:
        self._parts = [(costs[kind], limit) for kind, limit in limits.items()]
        shares = np.max([cost.touched / limit for cost, limit in self._parts], 0)
        self.touched = (shares * self.LIMIT).astype(np.int64)

    def __call__(self, widths: ArrayLike) -> NDArray[np.int64]:
        shares = np.array([cost(widths) / limit for cost, limit in self._parts])
        total = shares.max(0).clip(max=1) + (shares - 1).clip(min=0).sum(0)
        return np.ceil(total * self.LIMIT).astype(np.int64)


def as_one(costs: Costs, limits: Limits) -> tuple[Cost, int]:
    """One cost and one limit that stand for all of `limits`."""
    if len(limits) > 1:
        return Joint(costs, limits), Joint.LIMIT
    [(kind, limit)] = limits.items()
    return costs[kind], limit
