"""The short distillation that ends a run, kept only if it helps."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from amc.data.reading import passing_over_bad
from amc.envs.adapters import Adapter
from amc.envs.preparation import ModelProblem, Prepared
from amc.envs.scoring import default_error, score
from amc.progress import Progress
from amc.pruning.evaluator import Chunk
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
    if _lost_nothing(subject.adapter, outputs, selection):
        progress.note("Pruning lost next to nothing, so there is nothing to recover.")
        return pruned, 0
    teacher = Teacher(subject.adapter, subject.model, subject.graph.layers, subject.differentiable)
    student = Student(pruned, teacher, keep, problem.view.size)
    optimizer = WhitenedAdam(student.model, prepared.pruner.statistics.values(), keep)
    samples = passing_over_bad(prepared.splits.training, progress)
    light = len(teacher.layers) <= SHALLOW or problem.view.size
    recipe = replace(LIGHT if light else RECIPE, batch=prepared.plan.chunk)
    trainer = Trainer(student, optimizer, samples, recipe, prepared.settings.seed)
    name = f"recover_{problem.name}"
    deque(resumably(trainer, schedule, optimizer.tensors(), journal, name, progress), maxlen=0)

    trained = student.model.requires_grad_(False)
    before = score(subject.adapter, problem.error, outputs, selection).error
    if problem.error_of(trained, selection) <= before:
        return trained, trainer.steps
    progress.note("Recovery did not help on samples that it had not seen, so it was undone.")
    return pruned, trainer.steps


def _lost_nothing(adapter: Adapter, outputs: list[Any], chunks: Sequence[Chunk]) -> bool:
    """A small distance settles that only for a classifier: a restored image may show it."""
    if not score(adapter, "distance", outputs, chunks).error <= NEGLIGIBLE:
        return False
    if default_error(adapter) != "metric":
        return adapter.is_logits(outputs[0])
    references = [chunk.reference for chunk in chunks]
    found, wanted = (score(adapter, "metric", y, chunks).error for y in (outputs, references))
    return found <= wanted + NEGLIGIBLE
