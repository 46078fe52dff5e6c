"""What each group costs in error: the ranking gives the curve's shape, and a trial its scale."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from amc.cost.model import Cost
from amc.envs.allocation import sensitivity
from amc.envs.problem import Allocation, Decision, Policy
from amc.graph import Layer
from amc.model.traced import Subject
from amc.progress import Progress
from amc.pruning.evaluator import Chunk, Evaluator
from amc.search.scoring import error_of

TRIAL_BUDGET = 0.8
"""Groups are tried at the widths that they would have under this share of the budget."""
MOST_KEPT = 0.7
"""A lighter cut changes the outputs too little to say much about a real one."""


def shape_of(layer: Layer) -> tuple[int, int, int, int, int, int]:
    """The paper's n, c, h, w, stride and k."""
    return len(layer.outputs), len(layer.inputs), *layer.size, layer.stride, layer.kernel


def probe(
    subject: Subject,
    cost: Cost,
    budget: int,
    evaluator: Evaluator,
    chunks: Sequence[Chunk],
    progress: Progress,
) -> list[Decision]:
    """Prune each group alone, near the width that it is likely to get, and measure the error."""
    decisions, orders = [], evaluator.pruner.orders
    for group, legal, order, touched in zip(
        subject.graph.groups, subject.costing.widths, orders, cost.touched, strict=True
    ):
        losses, shape = np.array([order.loss(width) for width in legal]), shape_of(group.producer)
        decisions.append(Decision(group.name, np.array(legal), losses, shape, int(touched)))
    trial = Allocation(decisions, cost, int(TRIAL_BUDGET * budget))
    likely = sensitivity(trial)

    def tried(t: int) -> int:
        widths, losses = decisions[t].widths, decisions[t].losses
        at = max(int(widths.searchsorted(min(likely[t], MOST_KEPT * widths[-1]), "right")) - 1, 0)
        # Dead channels cost nothing, which says nothing about the rest.
        return max(min(at, int((losses > 1e-3 * losses[0]).sum()) - 1), 0)

    def alone(t: int) -> Policy:
        policy = trial.full
        policy[t] = decisions[t].widths[tried(t)]
        return policy

    def scaled(t: int, outputs: Sequence[Any]) -> Decision:
        losses = decisions[t].losses
        error = error_of(subject.task, "distance", outputs, chunks)
        # The distance levels off at 1; its odds keep growing with the damage.
        odds = error / max(1 - error, 0.05)
        return replace(decisions[t], losses=losses * odds / max(losses[tried(t)], 1e-30))

    found = evaluator.each((alone(t), chunks) for t in range(len(decisions)))
    return [scaled(t, y) for t, y in enumerate(progress.track(found, "probe", len(decisions)))]
