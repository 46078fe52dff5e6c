"""All that the env knows: a list of decisions, what a policy costs and how it scores.

A *policy* is one width for each decision.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import nn

from amc.cost.budgets import Budget
from amc.envs.rewards import Reward, log_flops
from amc.graph import Layer

Policy = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Decision:
    """One choice of size, such as the channels of a group or the weights of a layer."""

    name: str
    widths: NDArray[np.int64]
    """The legal sizes, ascending. The last is the largest model."""
    losses: NDArray[np.float64]
    """The estimated error at each size, with everything else left whole."""
    shape: tuple[int, int, int, int, int, int]
    """The paper's n, c, h, w, stride and k of the layer."""
    touched: int = 0
    """The unpruned cost of the layers that the choice affects."""

    @classmethod
    def of(cls, name: str, layer: Layer, widths: ArrayLike, losses: ArrayLike) -> "Decision":
        shape = len(layer.outputs), len(layer.inputs), *layer.size, layer.stride, layer.kernel
        return cls(name, np.array(widths), np.array(losses), shape)


@dataclass(frozen=True)
class Score:
    error: float
    """From 0 to 1."""
    accuracy: float
    """The task's score; without targets, agreement with the original."""


@dataclass(frozen=True, eq=False)
class Problem:
    """A budget to share out. The allocation rules need only the first three fields."""

    decisions: Sequence[Decision]
    cost: Callable[[Policy], NDArray[np.int64]]
    """From policies (..., decisions) to costs (...). It never falls as a width grows."""
    budget: int
    score: Callable[[Policy, np.random.Generator], Score] = NotImplemented
    """The generator draws the samples to score on."""
    _: KW_ONLY
    costs: Mapping[str, Callable[[Policy], NDArray[np.int64]]] | None = None
    """What an episode reports, by name. By default it is `cost`, as "flops"."""
    reward: Reward = log_flops
    """From an episode's error and those costs."""
    build: Callable[[Sequence[int] | Policy], nn.Module] = NotImplemented
    """The model that a policy gives: cut, refitted and recalibrated."""

    @property
    def full(self) -> Policy:
        return np.array([decision.widths[-1] for decision in self.decisions])

    @property
    def floor(self) -> Policy:
        return np.array([decision.widths[0] for decision in self.decisions])

    def under(self, budget: Budget) -> "Problem":
        """The same decisions under another budget."""
        cost, limit = budget.as_one()
        return replace(self, cost=cost, budget=limit, costs=budget.costs)
