"""Train a pruned model towards its original, resumably, and keep it only if that helps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from amc import parallel
from amc.data import CHUNK
from amc.data.reading import passing_over_bad
from amc.data.resizing import Size, image_size
from amc.graph import Layer
from amc.model.distance import distance
from amc.model.task import Task
from amc.pruning.candidate import Candidate
from amc.pruning.evaluator import Chunk
from amc.pruning.statistics import Statistics
from amc.search.scoring import Scorer, error_of
from amc.storage.run import Run
from amc.training import recipes
from amc.training.augment import warp
from amc.training.distil import Student
from amc.training.loop import Schedule, Trainer, overwrite, shareable
from amc.training.optimizer import WhitenedAdam

SAMPLES_A_CHECK = 4
"""Between two checks lie at least this many times as many samples as a check reads."""
NEGLIGIBLE = 1e-3
"""This holds both for a distance, and for a loss by the adapter's own metric."""


class Best:
    """Of the models that it is offered, `model` is the one with the least `errors`.

    They are compared in order, and are on held-out samples.
    """

    def __init__(self, model: nn.Module, errors: Callable[[nn.Module], Sequence[float]]) -> None:
        self.model, self.errors = model, errors
        self.start = torch.tensor(errors(model))
        self.least = self.start.clone()

    @property
    def improved(self) -> bool:
        return not self.least.equal(self.start)

    def offer(self, model: nn.Module, last: bool = False) -> None:
        """The `last` model is taken as it is. Any other's weights are copied into `self.model`."""
        if (errors := torch.tensor(self.errors(model))).tolist() < self.least.tolist():
            self.model = model.requires_grad_(False) if last else self.model
            overwrite(self.tensors(), [errors, *model.parameters()])

    def tensors(self) -> list[Tensor]:
        return [self.least, *self.model.parameters()]


def distil(
    candidate: Candidate,
    scorer: Scorer,
    statistics: dict[Layer, Statistics],
    size: Size | None,
    recipe: recipes.Recipe,
    schedule: Schedule,
    seed: int,
    best: Best,
    run: Run,
    step: str,
    checks: int = 1,
) -> int:
    """Train a copy of the candidate, offer it to `best` `checks` times, and return the steps.

    The run keeps the state under `step`, whose first word is the phase. All processes start from
    the leader's state.
    """
    student = Student(candidate.model, scorer.evaluator.original, scorer.task, candidate.keep, size)
    optimizer = WhitenedAdam(student.model, statistics.values(), candidate.keep, recipe.betas)
    samples = passing_over_bad(scorer.data.training, run.progress)
    trainer, checked = Trainer(student, optimizer, samples, recipe, seed), torch.tensor(0)
    others = optimizer.tensors() + ([*best.tensors(), checked] if checks > 1 else [])

    def state() -> dict[str, Any]:
        found = {"trainer": trainer.state(), "others": others}
        return found | {"seconds": schedule.seconds, "batch": recipe.batch}

    if saved := run.get(step) or (parallel.size() > 1 and parallel.broadcast(state())):
        trainer.load(saved["trainer"])
        overwrite(others, saved["others"])
        schedule = Schedule(schedule.steps, saved["seconds"])
        if saved.get("batch", recipe.batch) != recipe.batch and schedule.steps < math.inf:
            trainer.steps = round(trainer.done * schedule.steps)  # the workers were more or fewer
    del saved
    least_steps = SAMPLES_A_CHECK * 2 * len(scorer.data.selection) / recipe.batch
    try:
        for done in trainer.run(schedule, run.progress, step.partition("_")[0]):
            if checked < int(done * checks) < checks:
                checked.fill_(int(done * checks))
                if trainer.steps / (done * checks) >= least_steps:
                    best.offer(student.model)
                run.progress.status(
                    f"held-out error {best.least[-1]:.4f}, from {best.start[-1]:.4f}"
                )
            if done == 1 or run.due():
                optimizer.pool()
                run.put(step, state())
    except KeyboardInterrupt:
        with parallel.alone():
            best.offer(student.model, last=True)
        raise
    best.offer(student.model, last=True)
    return trainer.steps


def recover(
    candidate: Candidate,
    scorer: Scorer,
    statistics: dict[Layer, Statistics],
    size: Size | None,
    schedule: Schedule,
    seed: int,
    run: Run,
    step: str,
) -> tuple[nn.Module, int]:
    """The short distillation that ends a run: the better model, and the steps that were taken.

    `scorer` is at the original's input size, and the candidate at `size`.
    """
    original, task, selection = scorer.evaluator.original, scorer.task, scorer.selection
    sized = scorer.at(size)
    if parallel.broadcast(
        _lost_nothing(task, sized.evaluator.run(candidate.model, selection), selection)
    ):
        run.progress.note("Pruning lost next to nothing, so there is nothing to recover.")
        return candidate.model, 0
    deep = len(original.graph.layers) > recipes.SHALLOW
    strong = deep and not size and parallel.lead(lambda: _can_warp(scorer, selection[0].batch))
    recipe = replace(recipes.DEEP if strong else recipes.LIGHT, batch=scorer.data.plan.chunk)
    if parallel.size() > 1:  # much of a small step's time is not in its samples, and is not shared
        batch = shareable(2 * recipe.batch)
        recipe = recipe.doubled().with_batch(batch, 2 * recipe.batch)
        recipe = replace(recipe, pooled=batch < CHUNK * parallel.size())
        schedule = Schedule(schedule.steps / 2, schedule.seconds)
    best = Best(candidate.model, lambda model: [sized.error_of(model, selection)])
    steps = distil(candidate, scorer, statistics, size, recipe, schedule, seed, best, run, step)
    if not best.improved:
        run.progress.note(
            "Recovery did not help on samples that it had not seen, so it was undone."
        )
    return best.model, steps


def _can_warp(scorer: Scorer, batch: Any) -> bool:
    """Tints leave the range of the inputs, and a model may take their logarithm."""
    warped = warp(batch, torch.Generator().manual_seed(0))
    outputs = scorer.task.forward(scorer.evaluator.original.module, warped)
    return image_size(batch) is not None and bool(distance(outputs, outputs).isfinite())


def _lost_nothing(task: Task, outputs: list[Any], chunks: Sequence[Chunk]) -> bool:
    """A small distance alone does not settle that: a restored image may show it."""
    references = [chunk.reference for chunk in chunks]
    if not error_of(task, "distance", outputs, chunks) <= NEGLIGIBLE:
        return False
    if task.own_score and task.score((c.reference, c.batch) for c in chunks) is not None:
        after, before = (error_of(task, "metric", y, chunks) for y in (outputs, references))
        return after <= before + NEGLIGIBLE
    if not task.classifies:
        return False
    found, wanted = (task.kind.table(torch.cat(y)) for y in (outputs, references))
    usual = wanted.mean(0)  # it may dwarf what changes from sample to sample
    return bool(distance(found - usual, wanted - usual) <= NEGLIGIBLE)
