"""The training of `amc finetune`, and the choice of its best model."""

import math
import time
from dataclasses import replace

import torch
from torch import nn

from amc.cost.budgets import View
from amc.data import Batch
from amc.data.reading import passing_over_bad
from amc.data.resizing import image_size
from amc.data.splits import Splits
from amc.errors import AmcError
from amc.graph.copying import clone
from amc.model.device import fast
from amc.model.traced import Traced
from amc.parallel import Team
from amc.progress import Progress
from amc.pruning.evaluator import Chunk
from amc.pruning.refit import Mask
from amc.pruning.statistics import calibrate
from amc.search.scoring import ERRORS, error_of
from amc.settings import Tuning
from amc.storage.run import Job
from amc.training import recipes as recovery
from amc.training.augment import warp
from amc.training.distil import Student, Teacher
from amc.training.loop import SHALLOW, Schedule, Trainer, overwrite
from amc.training.optimizer import WhitenedAdam
from amc.training.resuming import resumably
from amc.workflows.effort import Plan, default_effort

RECIPE = replace(
    recovery.RECIPE,
    rate=2.5e-3,
    weights=replace(recovery.RECIPE.weights, labels=0.1),
    tolerated_rise=1.5,
    mixed_precision=True,
)
CHECKS = 10
"""How often the held-out samples are scored. A short training has only the last check."""
SAMPLES_A_CHECK = 4
"""The least that a tenth of the training must be, in multiples of the held-out samples."""
USUAL_SAMPLES, MAX_EPOCHS = 20_000, 100
"""Without a limit, a model of effort 1 is shown this many samples."""
SAVING_SECONDS = 4.0


class Best:
    """Of the models that it is offered, `model` is the one that does best on held-out samples.

    The original has often learned those by heart, and then they say little about new ones. So they
    count both as they are and warped.
    """

    def __init__(self, given: nn.Module, subject: Traced, view: View, batches: list[Batch]) -> None:
        generator = torch.Generator().manual_seed(0)
        self.task, self.view, self.plain = subject.task, view, len(batches)
        batches = batches + [warp(x, generator) for x in batches if image_size(x)]
        self.chunks = [Chunk(x, subject.task.forward(subject.model, x), []) for x in batches]
        model = fast(clone(given), subject.device, lambda m: view.forward(m, batches[0]))
        self.model = model.requires_grad_(False)
        self.start = self._errors(self.model)
        self.least = self.start.clone()

    @torch.no_grad()
    def offer(self, model: nn.Module) -> None:
        if (errors := self._errors(model)).tolist() < self.least.tolist():
            overwrite(self.tensors(), [errors, *model.parameters()])

    def tensors(self) -> list[torch.Tensor]:
        return [self.least, *self.model.parameters()]

    def _errors(self, model: nn.Module) -> torch.Tensor:
        """By the adapter's own metric, if it has one, and then by likeness to the original.

        Distance alone overlooks how sure a classifier is, and divergence hangs on a few samples.
        """
        task, chunks = self.task, self.chunks
        outputs = [self.view.forward(model, chunk.batch) for chunk in chunks]
        own = 0.0
        if task.own_score:  # no target follows a warp
            own = error_of(task, "metric", outputs[: self.plain], chunks[: self.plain])
        errors = (ERRORS[name](task, outputs, chunks) for name in ("distance", "divergence"))
        return torch.tensor([own, math.sqrt(abs(math.prod(errors)))]).nan_to_num(1)


class Tuner:
    """`start` refuses a time limit that is too short, and `train` fills the rest."""

    def __init__(
        self,
        job: Job[Tuning],
        subject: Traced,
        splits: Splits,
        plan: Plan,
        team: Team,
        progress: Progress,
    ) -> None:
        self.job, self.subject, self.splits, self.plan = job, subject, splits, plan
        self.team, self.progress = team, progress
        self.samples = passing_over_bad(splits.training, progress)
        self.batch = self._batch_size()
        self._closing = 0.0

    def start(self, pruned: nn.Module, view: View, to_measure: int) -> Best:
        """`to_measure` samples will be measured after the training, within its time limit."""
        subject, begun = self.subject, time.monotonic()
        batches = list(self.splits.selection.batches(self.plan.chunk, subject.device))
        best = Best(pruned, subject, view, batches)
        passes = 2 * (1 + to_measure / self.plan.chunk / len(best.chunks))
        self._closing = passes * (time.monotonic() - begun) + SAVING_SECONDS
        self._seconds_left()
        return best

    def train(self, best: Best, keep: Mask) -> dict[str, int]:
        """Improve on `best`, and return the effort that took."""
        subject, job, progress = self.subject, self.job, self.progress
        teacher = Teacher(subject.task, subject.model, subject.graph.layers, subject.differentiable)
        student = Student(best.model, teacher, keep, best.view.size)
        optimizer = self._optimizer(student.model, keep)
        rate = RECIPE.rate * (self.batch / self.plan.chunk) ** 0.25
        recipe = replace(RECIPE, batch=self.batch, rate=rate)
        if len(teacher.layers) <= SHALLOW:
            light = replace(recovery.LIGHT.weights, labels=RECIPE.weights.labels)
            recipe = replace(recipe, weights=light)
        trainer = Trainer(student, optimizer, self.samples, recipe, job.settings.seed, self.team)

        schedule, checked = Schedule(self._steps(), self._seconds_left()), torch.tensor(0)
        others = [*optimizer.tensors(), *best.tensors(), checked]
        least_steps = SAMPLES_A_CHECK * len(best.chunks) * self.plan.chunk / self.batch
        try:
            for done in resumably(trainer, schedule, others, job.journal, "finetune", progress):
                if job.leader and int(done * CHECKS) > checked:
                    checked.fill_(int(done * CHECKS))
                    if done == 1 or trainer.steps / (done * CHECKS) >= least_steps:
                        best.offer(student.model)
                    progress.status(f"held-out error {best.least[1]:.4f}, from {best.start[1]:.4f}")
        except KeyboardInterrupt:
            best.offer(student.model)
            raise
        if best.least.equal(best.start):
            progress.note(
                "Fine-tuning did not help on samples that it had not seen: the model stays."
            )
        return {"training": len(self.samples), "batch": self.batch, "steps": trainer.steps}

    def _optimizer(self, model: nn.Module, keep: Mask) -> WhitenedAdam:
        subject, plan = self.subject, self.plan
        count, forward = plan.renorm // plan.chunk, subject.task.forward
        batches = self.samples[: plan.renorm].batches(plan.chunk, subject.device)
        batches = self.progress.track(batches, "calibrate", count)
        generator = torch.Generator().manual_seed(self.job.settings.seed)
        found = calibrate(
            subject.model, subject.graph.layers, forward, batches, count, 0, generator
        )
        return WhitenedAdam(model, found.values(), keep)

    def _batch_size(self) -> int:
        """Each process takes as many samples, in pairs. A resumed run keeps its size."""
        unit, most = 2 * self.team.size, len(self.samples)
        usual = self.plan.chunk if self.subject.device.type == "cpu" else max(self.plan.batch, 32)
        asked = self.job.settings.batch_size or -(-usual // unit) * unit
        batch = self.team.agree(self.job.journal.keep("batch", lambda: asked))
        if batch % unit or batch > most:
            raise AmcError(f"the batch size must be a multiple of {unit} up to {most}, not {batch}")
        return batch

    def _steps(self) -> float:
        settings, epoch = self.job.settings, len(self.samples) // self.batch
        if settings.epochs is not None:
            return math.ceil(settings.epochs * epoch)
        usual = math.ceil(USUAL_SAMPLES * default_effort(self.subject.graph) / self.batch)
        return math.inf if settings.time_limit else min(usual, MAX_EPOCHS * epoch)

    def _seconds_left(self) -> float:
        limit = self.job.settings.time_limit or math.inf
        left = self.team.agree(self.job.start + limit - time.monotonic() - self._closing)
        if left <= 0 and self.team.agree(self.job.journal.get("finetune") is None):
            needed = math.ceil(2 * (limit - left))
            raise AmcError(f"the time limit is too short: this run needs {needed} s")
        return left
