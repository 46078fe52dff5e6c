"""What every verb's summary says: the figures on unseen samples, and any shortfall."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from amc.data import Samples
from amc.data.resizing import Size
from amc.data.splits import Splits
from amc.model.task import Task
from amc.model.traced import Traced
from amc.progress import Progress
from amc.report.summary import Figures, Summary
from amc.workflows.measure import measure

NEAR_CHANCE = 0.15
"""Of the original's skill."""


@dataclass(frozen=True, eq=False)
class Unseen:
    """The samples that a run reports on."""

    subject: Traced
    task: Task
    samples: Samples
    source: Literal["test", "held-out", "synthetic"]
    overlap: int

    @classmethod
    def of(cls, subject: Traced, splits: Splits, test: Samples | None, synthetic: bool) -> "Unseen":
        samples, is_test, overlap = splits.unseen(test)
        if is_test:
            return cls(subject, subject.test_task or subject.task, samples, "test", overlap)
        return cls(
            subject, subject.task, samples, "synthetic" if synthetic else "held-out", overlap
        )

    def measure(
        self,
        models: dict[str, nn.Module],
        progress: Progress,
        sizes: Mapping[str, Size | None] = {},
        share: bool = False,
    ) -> dict[str, Figures]:
        """Synthetic images say nothing of how often a model is right on real ones."""
        model, device = self.subject.model, self.subject.device
        found = measure(self.task, model, models, self.samples, device, progress, sizes, share)
        if self.source != "synthetic":
            return found
        return {name: replace(f, agreement=None, worst=None) for name, f in found.items()}

    def summary(self, models: dict[str, Figures], *missed: str | None, **fields: Any) -> Summary:
        """`missed` says how the last of `models` misses what was asked."""
        ruin = self._ruin(models["original"], list(models.values())[-1])
        return Summary(
            shortfall=" ".join(filter(None, (ruin, *missed))) or None,
            models=models,
            metric=self.task.metric,
            measured_on=self.source,
            samples=len(self.samples.without_skipped()),
            outputs=self.task.kind.name,
            overlap=self.overlap,
            unrun=self.subject.graph.unrun,
            **fields,
        )

    def _ruin(self, original: Figures, final: Figures) -> str | None:
        if self.subject.untrained:
            return "The original was never trained: its batch norms have seen no data."
        if not math.isfinite(final.divergence):
            return "The model gives NaN or infinity on some samples."
        skill = final.skill
        if self.task.own_score and original.score:  # the user's own word on what matters
            skill = (final.score or 0) / original.score
            skill = min(skill, final.skill or 0) if self.task.classifies else skill
        if skill is not None and skill < NEAR_CHANCE:
            return "The model has fallen to near chance: give it a larger budget."
        return None
