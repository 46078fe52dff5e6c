"""All that the env knows: a list of decisions, what a policy costs and how it scores.

A *policy* is one width for each decision.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import NDArray

from amc.envs.rewards import log_flops

Policy = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Decision:
    """One choice of width."""

    name: str
    widths: NDArray[np.int64]
    """The legal widths, ascending. The last leaves the model as it is."""
    losses: NDArray[np.float64]
    """The estimated error at each width, with everything else left whole."""
    shape: tuple[int, int, int, int, int, int]
    """n, c, h, w, stride and k of the first layer that produces these channels."""
    touched: int
    """The unpruned cost of the layers that the choice affects."""


@dataclass(frozen=True)
class Score:
    error: float
    """In [0, 1]."""
    accuracy: float
    """The adapter's metric; without labels, agreement with the original."""


@dataclass(frozen=True, eq=False)
class Allocation:
    """A budget to share out."""

    decisions: Sequence[Decision]
    cost: Callable[[Policy], NDArray[np.int64]]
    """From policies (..., decisions) to costs (...). It never falls as a width grows."""
    budget: int

    @property
    def full(self) -> Policy:
        return np.array([decision.widths[-1] for decision in self.decisions])

    @property
    def floor(self) -> Policy:
        return np.array([decision.widths[0] for decision in self.decisions])


@dataclass(frozen=True, eq=False)
class Problem(Allocation):
    score: Callable[[Policy, np.random.Generator], Score]
    """The generator draws the samples to score on."""
    _: KW_ONLY
    costs: Mapping[str, Callable[[Policy], NDArray[np.int64]]] | None = None
    """What an episode reports, by name. By default `cost`, as "flops"."""
    reward: Callable[[float, Mapping[str, int]], float] = log_flops
    """From an episode's error and those costs."""
