"""What each decision costs in error: its space gives the curve's shape, and a trial its scale."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from amc import parallel
from amc.cost.budgets import Budget
from amc.envs.allocation import sensitivity
from amc.envs.problem import Decision, Problem
from amc.progress import Progress
from amc.pruning.evaluator import Chunk
from amc.search.scoring import Scorer, error_of


@dataclass(frozen=True)
class Trials:
    """Where decisions are tried, and how to read the result."""

    budget: float
    """Each is tried at the size that it would have under this share of the budget."""
    most_kept: float
    """A lighter cut changes the outputs too little to say much about a real one."""
    negligible: Callable[[NDArray[np.float64]], float]
    """From a decision's losses, the loss that says nothing about larger ones."""
    loss: Callable[[float], float]
    """From the distance, which levels off at 1, to a loss that keeps growing with the damage."""
    untouched: int | None = None
    """The size that leaves a layer as it is, if that is not the largest."""


CUT_TRIALS = Trials(0.8, 0.7, lambda losses: 1e-3 * losses[0], lambda e: e / max(1 - e, 0.05))
SPARSITY_TRIALS = Trials(1, 1, lambda _: 1e-2, lambda e: -math.log(max(1 - e, 0.01)), untouched=0)


def probe(
    decisions: Sequence[Decision],
    budget: Budget,
    scorer: Scorer,
    chunks: Sequence[Chunk],
    trials: Trials,
    progress: Progress,
) -> list[Decision]:
    """Try each decision alone, near the size that it is likely to get, and scale its losses."""
    cost, limit = budget.as_one()
    problem = Problem(decisions, cost, int(trials.budget * limit))
    likely = sensitivity(problem)

    def scaled(t: int) -> Decision:
        widths, losses = decisions[t].widths, decisions[t].losses
        at = int(widths.searchsorted(min(likely[t], trials.most_kept * widths[-1]), "right")) - 1
        at = max(min(at, int((losses > trials.negligible(losses)).sum()) - 1), 0)
        policy = (
            problem.full if trials.untouched is None else np.full_like(likely, trials.untouched)
        )
        policy[t] = widths[at]
        error = error_of(scorer.task, "distance", scorer.evaluator.outputs(policy, chunks), chunks)
        losses = losses * trials.loss(error) / max(losses[at], 1e-30)
        return replace(decisions[t], losses=losses, touched=int(cost.touched[t]))

    return parallel.map(scaled, range(len(decisions)), progress.of("probe"))
