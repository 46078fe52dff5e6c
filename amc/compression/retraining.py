"""The two stages of retraining: prune by surgery, then train the quantized weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from amc.compression.surgery import LatentWeights, Surgery
from amc.compression.target import Target
from amc.data import CHUNK, Samples
from amc.errors import AmcError
from amc.graph import Layer
from amc.model.task import Task
from amc.model.traced import TracedModel
from amc.progress import Progress
from amc.pruning.statistics import Statistics
from amc.settings import CompressSettings
from amc.training.distil import Student
from amc.training.loop import Schedule, Trainer, shareable
from amc.training.recipes import FOLLOW, RELEARN, SHALLOW, Recipe

USUAL_SAMPLES, MAX_EPOCHS = 6500, 30
"""A model that is as slow as MobileNetV2 is shown this many samples."""
QUANTIZED_SHARES = {"none": 0, "codebook": 0.08}
"""Quantized weights get this share of the steps, where surgery comes first."""
LONG_STEPS, LONG_SAMPLES = 1500, 4096
PRUNED_BY, FROZEN_FROM = 0.5, 0.85
"""The shares of a stage after which the counts are final, and the masks too."""
INTERVALS = {"surgery": (4, 32), "retrain": (1, 4)}
"""Steps between revisions, at the start and the end. A quantized weight moves only by revisions."""

FLOAT_RATE, QUANTIZED_RATE, RELEARNING_RATE = 1.0, 2.0, 4.0
"""These set how fast latent weights move: see `Surgery`."""
DECAY = 0.1


@dataclass(frozen=True)
class RetrainingPlan:
    batch: int
    surgery_steps: int
    quantized_steps: int
    gradual: bool
    """Whether surgery is long enough to do part of the pruning itself."""
    relearns: bool
    """Whether it may leave the original's features behind, and learn from labels too. That takes a
    high rate, at which a deep model, or one with frozen batch norms, diverges."""

    @classmethod
    def of(
        cls, original: TracedModel, target: Target, samples: int, epochs: float | None
    ) -> "RetrainingPlan":
        """Counts from the model's cost and the data's size, never from the clock."""
        layers, speed = original.graph.layers, original.speed
        usual = min(USUAL_SAMPLES * speed**0.9, MAX_EPOCHS * samples)
        batch = shareable(2 ** int(math.log2(max(min(usual**0.5 / 10, 64), CHUNK))))
        if target.quantize == "codebook" and not target.surgery:  # there is little to make up for
            usual /= 2
        steps = math.ceil((usual if epochs is None else epochs * samples) / batch)
        share = QUANTIZED_SHARES.get(target.quantize, 0.5) if target.surgery else 1
        last = math.ceil(steps * share)
        gradual = steps - last >= LONG_STEPS
        plain = len(layers) <= SHALLOW and not any(x.norm for x in layers)
        relearns = gradual and plain and samples >= LONG_SAMPLES and original.differentiable
        return cls(batch, steps - last, last, gradual, relearns)


@dataclass(frozen=True, eq=False)
class Retraining:
    teacher: TracedModel
    task: Task
    statistics: Mapping[Layer, Statistics]
    samples: Samples
    target: Target
    plan: RetrainingPlan
    settings: CompressSettings
    progress: Progress

    def prune(
        self, model: nn.Module, latents: Sequence[LatentWeights], counts: Sequence[int]
    ) -> nn.Module:
        """Go from the masks of `latents` to these counts of kept weights, fast at first."""
        student, splice = Student(model, self.teacher, self.task), self.settings.splice
        if self.plan.relearns:
            surgery = Surgery(student.model, latents, {}, splice, RELEARNING_RATE, DECAY)
        else:
            surgery = Surgery(student.model, latents, self.statistics, splice, FLOAT_RATE)
        recipe = RELEARN if self.plan.relearns else FOLLOW
        self._train(student, surgery, counts, recipe, self.plan.surgery_steps, "surgery")
        if self.target.quantize == "none":
            self._trim(surgery)
        return student.model.requires_grad_(False)

    def quantize(self, model: nn.Module, latents: Sequence[LatentWeights]) -> list[nn.Module]:
        """The quantized model before its training, and after it. Both meet the budget."""
        student, recipe, statistics = (
            Student(model, self.teacher, self.task),
            FOLLOW,
            self.statistics,
        )
        if self.plan.relearns:
            recipe, statistics = replace(RELEARN, learning_rate=FOLLOW.learning_rate), {}
        surgery = Surgery(student.model, latents, statistics, self.settings.splice, QUANTIZED_RATE)
        self._trim(surgery)
        models = [self.target.finished(student.model)]
        if steps := self.plan.quantized_steps:
            counts = [x.kept if self.target.budget else x.latent.numel() for x in latents]
            self._train(student, surgery, counts, recipe, steps, "retrain")
            self._trim(surgery)
            models.append(self.target.finished(student.model))
        return models

    def _train(
        self,
        student: Student,
        surgery: Surgery,
        counts: Sequence[int],
        recipe: Recipe,
        steps: int,
        phase: str,
    ) -> None:
        starts = [max(x.kept, most) for x, most in zip(surgery.latents, counts, strict=True)]
        if not steps:
            return surgery.revise(counts)
        (first, last), due = INTERVALS[phase], 0.0
        recipe = replace(recipe, batch=self.plan.batch)
        trainer = Trainer(student, surgery, self.samples, recipe, self.settings.seed)
        for done in trainer.run(Schedule(steps), self.progress, phase):
            freezes = done >= FROZEN_FROM and due < math.inf
            if not all(x.latent.sum().isfinite() for x in surgery.latents):
                raise AmcError("the model's gradients are not finite: --epochs 0 needs none")
            if freezes or trainer.steps >= due:
                left, pairs = max(1 - done / PRUNED_BY, 0) ** 2, zip(starts, counts, strict=True)
                surgery.revise([round(start**left * end ** (1 - left)) for start, end in pairs])
                due = math.inf if freezes else trainer.steps + int(first + done * (last - first))
            if freezes and phase == "retrain":  # while there are steps left to mend what it cuts
                self._trim(surgery)

    def _trim(self, surgery: Surgery) -> None:
        """Cut the smallest weights of every layer until the real file fits."""
        target, boldness = self.target, 1.0
        while (excess := target.excess(surgery.model)) > 0:
            assert target.budget is not None
            boldness *= 2  # a small weight saves less than its share
            share = max(1 - boldness * (excess / (target.budget - target.fixed) + 2e-4), 0.5)
            counts = [x.kept if x.binary else int(share * x.kept) for x in surgery.latents]
            if counts == [x.kept for x in surgery.latents]:
                return
            surgery.revise(counts)
