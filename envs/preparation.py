"""Turn a model and its samples into a `Problem`: calibrate, rank, probe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from amc.data import Samples
from amc.data.splits import Splits, split
from amc.data.synthetic import synthesise
from amc.envs.adapters import resolve
from amc.envs.allocation import nearest, sensitivity
from amc.envs.problem import Decision, Policy, Problem
from amc.envs.scoring import RotatingScore, default_error, score
from amc.envs.subject import Subject, check_above_chance, examine
from amc.plan import Plan, default_effort, make_plan
from amc.progress import SILENT, Progress
from amc.pruning.evaluator import Chunk, Evaluator
from amc.pruning.pruner import Pruner
from amc.pruning.ranking import Order, rank_by_magnitude, rank_by_surgeon
from amc.pruning.statistics import calibrate
from amc.runtime import repeatable
from amc.settings import Error, Settings

PROBES = (0.4, 0.75)
"""The fractions of a group that are kept to measure its sensitivity."""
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

    def build(self, widths: Sequence[int] | Policy) -> nn.Module:
        """The model that these widths give: sliced, refitted and recalibrated."""
        return self.evaluator.finish(np.asarray(widths), self.renorm)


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
    evaluator = Evaluator(Pruner(model, graph, statistics, orders), adapter.forward, plan.chunk)

    chunks = evaluator.chunks(splits.reward)
    decisions = [
        _decision(subject, evaluator, t, orders[t], chunks[: plan.probe // plan.chunk])
        for t in progress.track(range(len(orders)), "probe")
    ]
    error = settings.error or default_error(adapter)
    size = min(
        plan.episode // plan.chunk * (1 if error == "distance" else NOISY_ERROR_FACTOR), len(chunks)
    )
    sets = [chunks[i : i + size] for i in range(0, len(chunks) - size + 1, size)]
    unscored = Problem(decisions, subject.cost, subject.budget, lambda *_: NotImplemented)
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
    with repeatable(settings.seed):
        adapter = resolve(model, weights, input_size, mean, std)
        samples = adapter.samples(data)
        subject = examine(adapter, samples, settings)
        size = None if samples is None else len(samples)
        plan = make_plan(default_effort(subject.graph), len(subject.graph.groups), size, None)
        return prepare(
            subject, gather(subject, samples, plan, settings.seed, SILENT), plan, settings
        )


def _decision(
    subject: Subject, evaluator: Evaluator, t: int, order: Order, chunks: Sequence[Chunk]
) -> Decision:
    """The ranking gives the shape of a group's error curve. Pruning it alone gives the scale."""
    groups = subject.graph.groups
    group, layer, widths = groups[t], groups[t].producer, np.array(groups[t].widths)
    probed = np.unique(np.minimum(nearest(widths, np.array(PROBES)), widths[-2]))
    scales = []
    for width in probed:
        policy = np.array([g.widths[-1] for g in groups])
        policy[t] = width
        error = score(subject.adapter, "distance", evaluator.outputs(policy, chunks), chunks).error
        # The distance levels off at 1; its odds keep growing with the damage.
        odds = error / max(1 - error, 0.05)
        scales.append(np.log(max(odds, 1e-9) / max(order.loss(width), 1e-30)))
    losses = np.array([order.loss(w) for w in widths]) * np.exp(np.interp(widths, probed, scales))
    shape = len(layer.outputs), len(layer.inputs), *layer.size, layer.stride, layer.kernel
    losses = np.maximum.accumulate(losses[::-1])[::-1]
    return Decision(group.name, widths, losses, shape, int(subject.cost.touched[t]))
