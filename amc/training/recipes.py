"""The short distillation that ends a run, kept only if it helps."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from amc.data.reading import passing_over_bad
from amc.data.resizing import image_size
from amc.model.distance import distance
from amc.model.task import Task
from amc.progress import Progress
from amc.pruning.evaluator import Chunk
from amc.pruning.refit import Mask
from amc.search.scoring import error_of
from amc.training.augment import warp
from amc.training.distil import Student, Teacher, Weights
from amc.training.loop import SHALLOW, Recipe, Schedule, Trainer
from amc.training.optimizer import WhitenedAdam
from amc.training.resuming import resumably
from amc.workflows.problems import ModelProblem, Prepared

RECIPE = Recipe(rate=4e-3, weights=Weights(features=400), augmentation="strong", strong_until=0.8)
"""A deep model overfits its few samples unless they are varied, and its features hold it close."""
LIGHT = Recipe()
"""Better for a shallow model. So it is for a smaller input, on which the original's features do
not lead to the outputs that are wanted."""
NEGLIGIBLE = 1e-3
"""Both as a distance, and as a loss by the adapter's own metric."""


def recover(
    prepared: Prepared,
    problem: ModelProblem,
    pruned: nn.Module,
    keep: Mask,
    schedule: Schedule,
    progress: Progress,
) -> tuple[nn.Module, int]:
    """The better of `pruned` and a trained copy, and the steps that were taken."""
    subject, journal, selection = prepared.subject, prepared.journal, prepared.selection
    outputs = [problem.evaluator.forward(pruned, chunk.batch) for chunk in selection]
    if _lost_nothing(subject.task, outputs, selection):
        progress.note("Pruning lost next to nothing, so there is nothing to recover.")
        return pruned, 0
    teacher = Teacher(subject.task, subject.model, subject.graph.layers, subject.differentiable)
    student = Student(pruned, teacher, keep, problem.view.size)
    optimizer = WhitenedAdam(student.model, prepared.pruner.statistics.values(), keep)
    samples = passing_over_bad(prepared.splits.training, progress)
    deep = len(teacher.layers) > SHALLOW
    strong = deep and not problem.view.size and _can_warp(teacher, selection[0].batch)
    recipe = replace(RECIPE if strong else LIGHT, batch=prepared.plan.chunk)
    trainer = Trainer(student, optimizer, samples, recipe, prepared.settings.seed)
    name = f"recover_{problem.name}"
    deque(resumably(trainer, schedule, optimizer.tensors(), journal, name, progress), maxlen=0)

    trained = student.model.requires_grad_(False)
    before = error_of(subject.task, problem.error, outputs, selection)
    if problem.error_of(trained, selection) <= before:
        return trained, trainer.steps
    progress.note("Recovery did not help on samples that it had not seen, so it was undone.")
    return pruned, trainer.steps


def _can_warp(teacher: Teacher, batch: Any) -> bool:
    """Tints leave the range of the inputs, and a model may take their logarithm."""
    outputs = teacher.task.forward(teacher.model, warp(batch, torch.Generator().manual_seed(0)))
    return image_size(batch) is not None and bool(distance(outputs, outputs).isfinite())


def _lost_nothing(task: Task, outputs: list[Any], chunks: Sequence[Chunk]) -> bool:
    """A small distance alone does not settle that: a restored image may show it."""
    references = [chunk.reference for chunk in chunks]
    if not error_of(task, "distance", outputs, chunks) <= NEGLIGIBLE:
        return False
    if (
        task.own_score
        and task.score((chunk.reference, chunk.batch) for chunk in chunks) is not None
    ):
        after, before = (error_of(task, "metric", y, chunks) for y in (outputs, references))
        return after <= before + NEGLIGIBLE
    if not task.classifies:
        return False
    found, wanted = (task.kind.table(torch.cat(y)) for y in (outputs, references))
    usual = wanted.mean(0)  # it may dwarf what changes from sample to sample
    return bool(distance(found - usual, wanted - usual) <= NEGLIGIBLE)
