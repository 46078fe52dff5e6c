"""Turn a model and its samples into a `Problem`: calibrate, rank, probe."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from amc.cluster import Workers
from amc.cost.budgets import View
from amc.cost.model import Limits, as_one
from amc.data import Samples
from amc.data.resizing import resized
from amc.data.splits import Splits, split
from amc.envs.adapters import resolve
from amc.envs.allocation import sensitivity
from amc.envs.problem import Allocation, Decision, Policy, Problem
from amc.envs.rewards import log_flops, log_params, mnasnet
from amc.errors import AmcError
from amc.model.device import working
from amc.model.traced import Subject, Traced, examine, settled
from amc.progress import SILENT, Progress
from amc.pruning.cuts.channels import Pruner
from amc.pruning.evaluator import Chunk, Evaluator
from amc.pruning.ranking import Order, rank_by_magnitude, rank_by_surgeon
from amc.pruning.sequential import refit_in_sequence
from amc.pruning.statistics import MAX_COLUMNS, Statistics, consumers
from amc.pruning.synthetic import synthesise
from amc.search.probing import probe
from amc.search.scoring import RotatingScore, episode_sets, error_of
from amc.settings import Error, Settings
from amc.storage.journal import NO_JOURNAL, Journal
from amc.workflows.effort import Plan, make_plan


@dataclass(frozen=True, eq=False)
class ScoredProblem(Problem):
    """A problem with a real network behind it."""

    subject: Traced
    evaluator: Evaluator
    error: Error

    def error_of(self, model: nn.Module, chunks: Sequence[Chunk]) -> float:
        outputs = [self.evaluator.forward(model, chunk.batch) for chunk in chunks]
        return error_of(self.subject.task, self.error, outputs, chunks)


@dataclass(frozen=True, eq=False)
class ModelProblem(ScoredProblem):
    """The problem of how many channels to keep."""

    subject: Subject
    view: View
    """The input size that the pruned model takes."""
    limits: Limits
    renorm: Sequence[Chunk]
    """The calibration samples on which a finished model's batch norms are matched."""
    sequential: Samples
    """The calibration samples for `build_in_sequence`. There may be none."""

    @property
    def name(self) -> str:
        """Tells it from the run's other problems."""
        return _name(self.view, self.limits)

    def build(self, widths: Sequence[int] | Policy) -> nn.Module:
        """The model that these widths give: sliced, refitted and recalibrated."""
        return self.evaluator.finish(np.asarray(widths), self.renorm)

    def build_in_sequence(self, widths: Policy) -> nn.Module:
        """The same, with a slower refit that is better for light pruning."""
        batch = self.sequential.batch(self.subject.device)
        return refit_in_sequence(self.evaluator.pruner, widths, self.evaluator.forward, batch)


def _name(view: View, limits: Limits) -> str:
    return "_".join([*(f"{kind}{n}" for kind, n in limits.items()), *map(str, view.size or ())])


def gather(
    subject: Traced,
    samples: Samples | None,
    plan: Plan,
    seed: int,
    progress: Progress,
    journal: Journal = NO_JOURNAL,
) -> Splits:
    """Split the samples, making them first if there are none."""
    if samples is None:
        adapter = subject.adapter
        make = partial(synthesise, subject.model, adapter, plan.synthetic, seed, progress)
        samples = Samples.of(journal.keep("synthetic", lambda: make().batch().contiguous()))
    return split(samples, plan, seed)


class Prepared:
    """All that does not depend on the budget: the statistics, and the order of each group."""

    def __init__(
        self,
        subject: Subject,
        splits: Splits,
        plan: Plan,
        settings: Settings,
        progress: Progress,
        journal: Journal = NO_JOURNAL,
        workers: Workers | None = None,
    ) -> None:
        self.subject, self.splits, self.plan = subject, splits, plan
        self.settings, self.progress = settings, progress
        self.error = settings.error or subject.task.error
        self.journal, self.workers = journal, workers or Workers()
        model, graph, device = subject.model, subject.graph, subject.device
        moments = journal.keep("statistics", self._calibrate)
        found = {
            layer: Statistics(consumer, *(x.to(device) for x in moments[layer.weight]))
            for layer, consumer in consumers(model, graph.layers, MAX_COLUMNS).items()
            if layer.weight in moments
        }
        rank = rank_by_surgeon if settings.ranking == "surgeon" else rank_by_magnitude
        ranked = (rank(model, g, found.values()) for g in progress.track(graph.groups, "rank"))
        orders = journal.keep("orders", lambda: list(map(vars, ranked)))
        self.pruner = Pruner(model, graph, found, [Order(**order) for order in orders])

    def evaluator(self, view: View | None = None) -> Evaluator:
        """For candidates at that input size, by default the original's."""
        forward = (view or self.subject.task).forward
        return self.workers.evaluator(self.pruner, forward, self.plan.chunk, self.plan.batch)

    @cached_property
    def selection(self) -> list[Chunk]:
        """With the original's outputs at its own input size."""
        return self.evaluator().chunks(self.splits.selection)

    def problem(self, limits: Limits, view: View | None = None) -> ModelProblem:
        """The problem of meeting these limits, by default at the input size that suits them."""
        view, plan, splits = view or self._best_view(limits), self.plan, self.splits
        evaluator, costs = self.evaluator(view), self.subject.costing.costs(view)
        chunks = evaluator.chunks(splits.reward)
        unscored = self._probe(view, limits, chunks)
        sets = episode_sets(chunks, plan, self.error)
        rewards = {"flops": log_flops, "params": log_params}
        return ModelProblem(
            **vars(unscored),
            score=RotatingScore(
                self.subject.task, self.error, evaluator, sets, sensitivity(unscored)
            ),
            costs=costs,
            reward=rewards.get(self.settings.reward) or partial(mnasnet, limits["latency"]),
            subject=self.subject,
            view=view,
            limits=limits,
            evaluator=evaluator,
            error=self.error,
            renorm=evaluator.chunks(splits.calibration[: plan.renorm]),
            sequential=splits.calibration[: plan.sequential],
        )

    def temper(self, model: nn.Module, view: View) -> float:
        """Scale the last layer so that class scores spread as the original's do: a smaller input
        can make a classifier far too sure. Returns the selection set's error."""
        task, chunks = self.subject.task, self.selection
        outputs = [view.forward(model, chunk.batch) for chunk in chunks]
        before = error_of(task, self.error, outputs, chunks)
        if view.size is None or not task.classifies:
            return before
        found, wanted = (
            task.kind.table(torch.cat(y)).std(1).mean()
            for y in (outputs, [c.reference for c in chunks])
        )
        last = [layer for layer in self.pruner.graph.layers if layer.flops][-1]
        tensors = [model.get_parameter(name) for name in (last.weight, last.bias) if name]
        saved, gain = [tensor.clone() for tensor in tensors], wanted / found
        for tensor in tensors:
            tensor.mul_(gain)
        scaled = [view.forward(model, chunk.batch) for chunk in chunks]
        if torch.allclose(
            task.kind.table(scaled[0]), gain * task.kind.table(outputs[0]), 1e-3, 1e-3
        ):
            return error_of(task, self.error, scaled, chunks)
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.copy_(value)
        return before

    def _calibrate(self) -> dict[str, list[torch.Tensor]]:
        subject, plan = self.subject, self.plan
        total = plan.calibration // plan.chunk
        standardised, size = subject.task.standardised, subject.costing.views[0].size
        batches = self.splits.calibration.batches(plan.chunk, subject.device)
        found = self.workers.calibrate(
            subject.model,
            subject.graph.layers,
            lambda model, batch: standardised(model, resized(batch, size)),
            self.progress.track(batches, "calibrate", total),
            total,
            plan.gradient // plan.chunk * subject.differentiable,
            torch.Generator().manual_seed(self.settings.seed),
        )
        return {layer.weight: s.tensors() for layer, s in found.items()}

    def _probe(self, view: View, limits: Limits, chunks: Sequence[Chunk]) -> Allocation:
        cost, budget = as_one(self.subject.costing.costs(view), limits)
        chunks = chunks[: self.plan.probe // self.plan.chunk]
        probing = partial(
            probe, self.subject, cost, budget, self.evaluator(view), chunks, self.progress
        )
        found = self.journal.keep(
            f"probes_{_name(view, limits)}_{len(chunks)}", lambda: list(map(vars, probing()))
        )
        return Allocation([Decision(**each) for each in found], cost, budget)

    def _best_view(self, limits: Limits) -> View:
        """The input size at which the sensitivity rule stays closest to the original."""
        costing, splits = self.subject.costing, self.splits
        if len(views := costing.views_within(limits)) == 1:
            return views[0]
        middle = views[len(views) // 2]
        trial = self.evaluator(middle).chunks(splits.reward[: self.plan.probe])
        decisions = self._probe(middle, limits, trial).decisions

        def error(view: View) -> float:
            widths = sensitivity(Allocation(decisions, *as_one(costing.costs(view), limits)))
            evaluator = self.evaluator(view)
            model = evaluator.finish(widths, evaluator.chunks(splits.reward[: self.plan.probe]))
            return self.temper(model, view)

        return min(self.progress.track(views, "resolution"), key=error)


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
    if len(settings.budgets()) != 1:
        raise AmcError("an env has one budget: neither several values nor max_drop")
    with working(settings.seed, settings.device):
        adapter = resolve(model, weights, input_size, mean, std)
        build = cache(adapter.build)
        samples = adapter.samples(data, build=build)
        subject = examine(adapter, samples, settings, build=build)
        plan = make_plan(subject.graph, samples, settings)
        splits = gather(subject, samples, plan, settings.seed, SILENT)
        subject = settled(subject, splits, None, SILENT)
        return Prepared(subject, splits, plan, settings, SILENT).problem(subject.costing.budgets[0])
