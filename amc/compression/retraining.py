"""The two stages of retraining: prune by surgery, then train the quantized weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from amc.compression.settings import CompressSettings
from amc.compression.surgery import Held, Rates, Surgery
from amc.compression.target import Target
from amc.data import Samples
from amc.graph import ChannelGraph
from amc.plan import CHUNK, REFERENCE_WORK, work
from amc.progress import Progress
from amc.training.distil import Student, Teacher, Weights
from amc.training.loop import Recipe, Schedule, Trainer

USUAL_SAMPLES, MAX_EPOCHS = 14_000, 30
"""A model that is as slow as MobileNetV2 is shown this many samples."""
CODEBOOK_SHARE = 0.15
"""Of those, for training a codebook, which has little to make up for."""
LONG_STEPS, LONG_SAMPLES = 1500, 4096
"""From here on, surgery can afford to change the model's features and to learn from labels."""
PRUNED_BY, FROZEN_FROM = 0.5, 0.85
"""The shares of a stage after which the counts are final, and the masks too."""
FIRST_INTERVAL, LAST_INTERVAL = 4, 32
"""Steps between revisions of the masks."""

FOLLOW = Recipe(rate=3e-3, tolerated_rise=math.inf)
RELEARN = Recipe(
    rate=1e-2,
    weights=Weights(distance=0.0, divergence=0.5, features=0.0, labels=0.5),
    shift=1 / 28,
    tolerated_rise=math.inf,
)
GENTLE, BOLD, SIGNS = Rates(latent=2.0), Rates(latent=4.0, decay=0.1), Rates(latent=5.0)


@dataclass(frozen=True)
class Effort:
    batch: int
    surgery_steps: int
    quantized_steps: int
    relearns: bool

    @classmethod
    def of(
        cls, graph: ChannelGraph, target: Target, samples: int, epochs: float | None
    ) -> "Effort":
        """Counts from the model's cost and the data's size, never from the clock."""
        usual = min(USUAL_SAMPLES * (REFERENCE_WORK / work(graph)) ** 0.8, MAX_EPOCHS * samples)
        batch = 2 ** int(math.log2(max(min(usual**0.5 / 10, 64), CHUNK)))
        if target.quantize == "codebook" and not target.surgery:
            usual *= CODEBOOK_SHARE
        steps = math.ceil((usual if epochs is None else epochs * samples) / batch)
        shares = {"none": 0, "codebook": CODEBOOK_SHARE}
        last = math.ceil(steps * shares.get(target.quantize, 0.5)) if target.surgery else steps
        relearns = steps - last >= LONG_STEPS and samples >= LONG_SAMPLES
        return cls(batch, steps - last, last, relearns)


@dataclass(frozen=True, eq=False)
class Retraining:
    teacher: Teacher
    samples: Samples
    target: Target
    effort: Effort
    settings: CompressSettings
    progress: Progress

    def prune(self, model: nn.Module, held: Sequence[Held], counts: Sequence[int]) -> nn.Module:
        """Go from the masks of `held` to these counts of kept weights, fast at first."""
        student = Student(model, self.teacher)
        recipe, rates = (RELEARN, BOLD) if self.effort.relearns else (FOLLOW, GENTLE)
        surgery = Surgery(student.model, held, rates, self.settings.splice)
        self._train(student, surgery, counts, recipe, self.effort.surgery_steps, "surgery")
        if self.target.quantize == "none":
            self._trim(surgery)
        return student.model.requires_grad_(False)

    def quantize(self, model: nn.Module, held: Sequence[Held]) -> list[nn.Module]:
        """The quantized model before its training, and after it. Both meet the budget."""
        student = Student(model, self.teacher)
        recipe, rates = FOLLOW, GENTLE if self.target.quantize == "codebook" else SIGNS
        if self.effort.relearns:
            recipe = replace(RELEARN, rate=FOLLOW.rate)
        surgery = Surgery(student.model, held, rates, self.settings.splice)
        self._trim(surgery)
        models = [self.target.finished(student.model)]
        if steps := self.effort.quantized_steps:
            self._train(student, surgery, [x.kept for x in held], recipe, steps, "retrain")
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
        starts, due = [x.kept for x in surgery.held], 0.0
        if not steps:
            return surgery.revise(counts)
        recipe = replace(recipe, batch=self.effort.batch)
        trainer = Trainer(student, surgery, self.samples, recipe, self.settings.seed)
        for done in trainer.run(Schedule(steps), self.progress, phase):
            if trainer.steps < due and (done < FROZEN_FROM or due == math.inf):
                continue
            left = max(1 - done / PRUNED_BY, 0) ** 2
            surgery.revise(
                [round(a**left * b ** (1 - left)) for a, b in zip(starts, counts, strict=True)]
            )
            due = trainer.steps + FIRST_INTERVAL + done * (LAST_INTERVAL - FIRST_INTERVAL)
            if done >= FROZEN_FROM:
                due = math.inf
                if phase == "retrain":  # while there are steps left to mend what that cuts
                    self._trim(surgery)

    def _trim(self, surgery: Surgery) -> None:
        """Cut the smallest weights of every layer until the real file fits."""
        while (excess := self.target.excess(surgery.model)) > 0:
            assert self.target.budget is not None
            share = max(1 - 1.5 * excess / self.target.budget - 1e-3, 0.5)
            counts = [x.kept if x.binary else int(share * x.kept) for x in surgery.held]
            if counts == [x.kept for x in surgery.held]:
                return
            surgery.revise(counts)
