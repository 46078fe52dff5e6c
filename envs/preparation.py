"""Turn a model and its samples into a `Problem`: calibrate, rank, probe."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from amc.data import Samples
from amc.data.splits import Splits, split
from amc.data.synthetic import synthesise
from amc.envs.adapters import resolve
from amc.envs.allocation import sensitivity
from amc.envs.probing import probe
from amc.envs.problem import Allocation, Policy, Problem
from amc.envs.scoring import RotatingScore, default_error, score
from amc.envs.subject import Subject, check_above_chance, examine
from amc.plan import Plan, make_plan
from amc.progress import SILENT, Progress
from amc.pruning.evaluator import Chunk, Evaluator
from amc.pruning.pruner import Pruner
from amc.pruning.ranking import rank_by_magnitude, rank_by_surgeon
from amc.pruning.sequential import refit_in_sequence
from amc.pruning.statistics import calibrate
from amc.runtime import working
from amc.settings import Error, Settings

NOISY_ERROR_FACTOR = 4
"""How many times more samples an episode gets when its error is not the distance."""


@dataclass(frozen=True, eq=False)
class ModelProblem(Problem):
    """A problem with a real network behind it."""

    subject: Subject
    evaluator: Evaluator
    error: Error
    renorm: Sequence[Chunk]
    """The calibration samples on which a finished model's batch norms are matched."""

    sequential: Samples
    """The calibration samples for `build_in_sequence`. There may be none."""

    def build(self, widths: Sequence[int] | Policy) -> nn.Module:
        """The model that these widths give: sliced, refitted and recalibrated."""
        return self.evaluator.finish(np.asarray(widths), self.renorm)

    def build_in_sequence(self, widths: Policy) -> nn.Module:
        """The same, with a slower refit that is better for light pruning."""
        batch = self.sequential.batch(self.subject.device)
        return refit_in_sequence(self.evaluator.pruner, widths, self.evaluator.forward, batch)

    def error_of(self, model: nn.Module, chunks: Sequence[Chunk]) -> float:
        outputs = [self.evaluator.forward(model, chunk.batch) for chunk in chunks]
        return score(self.subject.adapter, self.error, outputs, chunks).error


def gather(
    subject: Subject, samples: Samples | None, plan: Plan, seed: int, progress: Progress
) -> Splits:
    """Split the samples, making them first if there are none."""
    adapter = subject.adapter
    if samples is None:
        samples = synthesise(subject.model, adapter, plan.synthetic, seed, progress)
    splits = split(samples, plan, seed)
    check_above_chance(subject, splits.training)
    return splits


def prepare(
    subject: Subject, splits: Splits, plan: Plan, settings: Settings, progress: Progress = SILENT
) -> ModelProblem:
    """Do everything that does not depend on the widths."""
    adapter, model, graph = subject.adapter, subject.model, subject.graph
    total = plan.calibration // plan.chunk
    batches = progress.track(
        splits.calibration.batches(plan.chunk, subject.device), "calibrate", total
    )
    with_gradients = plan.gradient // plan.chunk * subject.differentiable
    generator = torch.Generator().manual_seed(settings.seed)
    statistics = calibrate(
        model, graph.layers, adapter.forward, batches, total, with_gradients, generator
    )
    rank = rank_by_surgeon if settings.ranking == "surgeon" else rank_by_magnitude
    orders = [rank(model, g, statistics.values()) for g in progress.track(graph.groups, "rank")]
    pruner = Pruner(model, graph, statistics, orders)
    evaluator = Evaluator(pruner, adapter.forward, plan.chunk, plan.batch)

    chunks = evaluator.chunks(splits.reward)
    decisions = probe(subject, evaluator, chunks[: plan.probe // plan.chunk], progress)
    error = settings.error or default_error(adapter)
    size = min(
        plan.episode // plan.chunk * (1 if error == "distance" else NOISY_ERROR_FACTOR), len(chunks)
    )
    sets = [chunks[i : i + size] for i in range(0, len(chunks) - size + 1, size)]
    unscored = Allocation(decisions, subject.cost, subject.budget)
    rotating = RotatingScore(adapter, error, evaluator, sets, sensitivity(unscored))
    return ModelProblem(
        decisions,
        subject.cost,
        subject.budget,
        rotating,
        subject,
        evaluator,
        error,
        evaluator.chunks(splits.calibration[: plan.renorm]),
        splits.calibration[: plan.sequential],
    )


def prepare_for_env(
    model: Any,
    data: Any,
    weights: Any = None,
    input_size: Any = None,
    mean: Any = None,
    std: Any = None,
    **options: Any,
) -> ModelProblem:
    settings = Settings(**options, recover=False)
    with working(settings.seed, settings.device):
        adapter = resolve(model, weights, input_size, mean, std)
        samples = adapter.samples(data)
        subject = examine(adapter, samples, settings)
        plan = make_plan(subject.graph, samples)
        return prepare(
            subject, gather(subject, samples, plan, settings.seed, SILENT), plan, settings
        )
