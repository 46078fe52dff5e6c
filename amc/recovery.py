"""The short distillation that ends a run, kept only if it helps."""

from typing import Any

import torch
from torch import Tensor, nn

from amc.data.reading import passing_over_bad
from amc.envs.preparation import ModelProblem, Prepared
from amc.envs.scoring import output_distance
from amc.pacing import Pace
from amc.pruning.refit import Mask
from amc.training.distil import distil

DIVERGENCE_WEIGHT = 0.3


def recover(
    prepared: Prepared, problem: ModelProblem, pruned: nn.Module, keep: Mask, pace: Pace
) -> nn.Module:
    adapter = problem.subject.adapter

    def loss(outputs: Any, reference: Any) -> Tensor:
        if not problem.subject.differentiable:
            return torch.zeros(())
        divergence = adapter.divergence(outputs, reference).mean()
        return output_distance(adapter, outputs, reference) + DIVERGENCE_WEIGHT * divergence.log1p()

    pruner, schedule = problem.evaluator.pruner, pace.recovery()
    trained = distil(
        pruned,
        pruner,
        keep,
        adapter.forward,
        loss,
        passing_over_bad(prepared.splits.training, pace.watch),
        schedule,
        prepared.settings.seed,
        problem.evaluator.chunk,
        problem.view.size,
    )
    selection = prepared.selection
    if problem.error_of(trained, selection) <= problem.error_of(pruned, selection):
        return trained
    pace.watch.note("Recovery did not help on samples that it had not seen, so it was undone.")
    return pruned
