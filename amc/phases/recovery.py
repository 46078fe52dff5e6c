"""The short distillation that ends a run, kept only if it helps."""

from collections import deque
from dataclasses import replace

from torch import nn

from amc.data.reading import passing_over_bad
from amc.envs.preparation import ModelProblem, Prepared
from amc.progress import Progress
from amc.pruning.refit import Mask
from amc.training.distil import Student, Teacher, Weights
from amc.training.loop import SHALLOW, Recipe, Schedule, Trainer
from amc.training.optimizer import WhitenedAdam
from amc.training.resuming import resumably

RECIPE = Recipe(rate=4e-3, weights=Weights(features=400), augmentation="strong", strong_until=0.8)
"""A deep model overfits its few samples unless they are varied, and its features hold it close."""
LIGHT = Recipe()
"""Better for a shallow model. So it is for a smaller input, on which the original's features do
not lead to the outputs that are wanted."""


def recover(
    prepared: Prepared,
    problem: ModelProblem,
    pruned: nn.Module,
    keep: Mask,
    schedule: Schedule,
    progress: Progress,
) -> tuple[nn.Module, int]:
    """The better of `pruned` and a trained copy, and the steps that were taken."""
    subject, journal = prepared.subject, prepared.journal
    teacher = Teacher(subject.adapter, subject.model, subject.graph.layers, subject.differentiable)
    student = Student(pruned, teacher, keep, problem.view.size)
    optimizer = WhitenedAdam(student.model, prepared.pruner.statistics.values(), keep)
    samples = passing_over_bad(prepared.splits.training, progress)
    light = len(teacher.layers) <= SHALLOW or problem.view.size
    recipe = replace(LIGHT if light else RECIPE, batch=prepared.plan.chunk)
    trainer = Trainer(student, optimizer, samples, recipe, prepared.settings.seed)
    name = f"recover_{problem.name}"
    deque(resumably(trainer, schedule, optimizer.tensors(), journal, name, progress), maxlen=0)

    trained, selection = student.model.requires_grad_(False), prepared.selection
    if problem.error_of(trained, selection) <= problem.error_of(pruned, selection):
        return trained, trainer.steps
    progress.note("Recovery did not help on samples that it had not seen, so it was undone.")
    return pruned, trainer.steps
