"""AMC's fine-grained mode: a search space in which each layer keeps some of its weights."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from amc import parallel
from amc.compression.layers import LayerWeights
from amc.compression.rounding import Feedback, Rounding, mean_output, rounded
from amc.compression.target import Target
from amc.cost.model import Costs
from amc.envs.allocation import lower_hull
from amc.envs.problem import Decision, Policy, Problem
from amc.graph import Layer
from amc.graph.copying import clone
from amc.progress import Progress
from amc.pruning.candidate import Candidate
from amc.pruning.refit import add_to_output
from amc.pruning.statistics import Statistics

CACHE_BYTES = 512 << 20
PASSES, SURPLUS = 3, 1.15


class WeightSparsity:
    """A size is a count of kept weights, or 0 to leave the layer as it is. Every channel stays."""

    def __init__(
        self,
        model: nn.Module,
        statistics: dict[Layer, Statistics],
        target: Target,
        progress: Progress,
    ) -> None:
        self.model, self.statistics, self.target = model, statistics, target
        self.layers = layers = target.layers(model)
        self.decisions, self._prices = zip(
            *parallel.map(self._curve, layers, progress.of("rank")), strict=True
        )
        self.touched = np.array([prices[-1] for prices in self._prices])
        self._feedback = {x: Feedback(s) for x, s in statistics.items() if s.H.dim() == 3}
        # A search returns to the same few counts, so the latest roundings are kept.
        versions = max(CACHE_BYTES // sum(x.weight.nbytes for x in layers), 2)
        self._rounded = [lru_cache(versions)(self._round) for _ in layers]

    def __call__(self, widths: ArrayLike) -> NDArray[np.int64]:
        """What policies cost, in bytes or in weights."""
        columns = zip(
            np.moveaxis(np.asarray(widths), -1, 0), self.decisions, self._prices, strict=True
        )
        each = [np.interp(counts, decision.widths, prices) for counts, decision, prices in columns]
        return self.target.fixed + np.rint(each).astype(np.int64).sum(0)

    def costs(self, before: Costs) -> Costs:
        return {"params": self}

    def build(self, policy: Policy, before: Candidate) -> Candidate:
        return replace(before, model=self.apply(policy.tolist()), policy=policy)

    def by_one_threshold(self, problem: Problem) -> Policy:
        """Keep the weights above the lowest magnitude that meets the budget, in whichever layer."""
        magnitudes = [x.magnitudes.numpy() for x in self.layers]

        def policy(threshold: np.float32) -> Policy:
            above = [len(each) - each.searchsorted(threshold, "right") for each in magnitudes]
            return np.clip(above, problem.floor, problem.full)

        def fits(threshold: np.float32) -> bool:
            return bool(self(policy(threshold)) <= problem.budget)

        thresholds = np.sort(np.concatenate(magnitudes))
        return policy(thresholds[bisect_left(thresholds, True, hi=len(thresholds) - 1, key=fits)])

    def settle(self, x: LayerWeights, kept: int) -> tuple[Tensor, Rounding]:
        """Latent weights, and the rounding that turns them into about `kept` nonzero ones."""
        if x.layer not in self._feedback:
            return x.weight, x.rounding(kept)
        asked = kept
        for _ in range(PASSES):  # Feedback widens the weights, so more of them pass a threshold.
            latent = self._feedback[x.layer](x.weight, rounding := x.rounding(asked))
            if (found := int((latent.abs() > rounding.threshold).sum())) <= SURPLUS * kept:
                break
            asked = max(asked * kept // found, 1)
        return latent, rounding

    def release(self) -> None:
        """Free what only `settle` and `build` need, which is several times the model."""
        self._feedback.clear()
        self._rounded.clear()

    @torch.no_grad()
    def apply(self, counts: Sequence[int]) -> nn.Module:
        """A copy of the model, pruned and rounded without any training."""
        model = clone(self.model)
        for x, find, kept in zip(self.layers, self._rounded, counts, strict=True):
            if kept:
                weight, shift = find(x, int(kept))
                model.get_parameter(x.layer.weight).copy_(weight)
                if shift is not None:
                    add_to_output(model, x.layer, shift)
        return model

    def _curve(self, x: LayerWeights) -> tuple[Decision, NDArray[np.int64]]:
        """A layer's decision, and what each of its counts costs."""
        counts, losses = x.curve()
        prices = np.maximum.accumulate([self.target.cost(x, kept) for kept in counts.tolist()])
        # Positions cost bits too, so the first weights cut from a dense layer save nothing. Rules
        # look one step ahead, and would empty the other layers rather than take such a step.
        saves = np.diff(prices, append=np.inf) > 0
        hull = lower_hull(prices[saves], losses[saves])
        return Decision.of(x.layer.weight, x.layer, counts[saves], hull), prices[saves]

    def _round(self, x: LayerWeights, kept: int) -> tuple[Tensor, Tensor | None]:
        """The new weight, and the mean that the layer's outputs lose by it."""
        weight = torch.empty_like(x.weight)
        weight.copy_(rounded(*self.settle(x, kept)) + 0.0)
        if (found := self.statistics.get(x.layer)) is None:
            return weight, None
        return weight, mean_output(found, x.weight - weight)
