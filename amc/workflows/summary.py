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
from amc.model.traced import TracedModel
from amc.progress import Progress
from amc.pruning.candidate import Candidate, channels_of
from amc.report.summary import Metrics, Summary
from amc.storage.run import Run
from amc.workflows.inputs import Source
from amc.workflows.measure import measure

NEAR_CHANCE = 0.15
"""A model is near chance if it keeps less than this share of the original's skill."""


def kept_widths(original: TracedModel, candidate: Candidate) -> dict[str, tuple[int, int]]:
    """The channels that each group keeps, and all its channels."""
    kept = channels_of(original.graph, candidate.keep)
    return {group.name: (len(kept[group.name]), group.channels) for group in original.graph.groups}


@dataclass(frozen=True, eq=False)
class Unseen:
    """The samples that a run reports on."""

    source: Source
    task: Task
    original: TracedModel
    data: Splits
    samples: Samples
    kind: Literal["test", "held-out", "synthetic"]
    overlap: int

    @classmethod
    def of(cls, source: Source, task: Task, original: TracedModel, data: Splits) -> "Unseen":
        samples, is_test, overlap = data.unseen()
        if is_test:
            task = replace(task.on_test or task, untrained=task.untrained)
        kind: Any = "test" if is_test else "synthetic" if data.plan.synthetic else "held-out"
        return cls(source, task, original, data, samples, kind, overlap)

    def measure(
        self,
        models: dict[str, nn.Module],
        progress: Progress,
        sizes: Mapping[str, Size | None] = {},
        share: bool = False,
    ) -> dict[str, Metrics]:
        """Synthetic images say nothing of how often a model is right on real ones."""
        model, device = self.original.module, self.original.device
        found = measure(self.task, model, models, self.samples, device, progress, sizes, share)
        if size := self.source.size:
            found = {
                name: replace(f, resolution=f.resolution or [*size]) for name, f in found.items()
            }
        if self.kind != "synthetic":
            return found
        return {name: replace(f, agreement=None, worst=None) for name, f in found.items()}

    def summary(
        self,
        models: dict[str, Metrics],
        widths: dict[str, tuple[int, int]],
        counts: Mapping[str, int],
        run: Run,
        *missed: str | None,
        **fields: Any,
    ) -> Summary:
        """`missed` says how the last of `models` misses what was asked."""
        ruin = self._ruin(models["original"], list(models.values())[-1])
        fields.setdefault("frozen", self.original.graph.frozen)
        return Summary(
            shortfall=" ".join(filter(None, (ruin, *missed))) or None,
            models=models,
            metric=self.task.metric,
            measured_on=self.kind,
            samples=len(self.samples.without_skipped()),
            widths=widths,
            counts={"samples": len(self.data)} | {k: int(n) for k, n in counts.items() if n},
            seconds=run.progress.seconds(),
            split_seed=self.data.seed,
            outputs=self.task.kind.name,
            overlap=self.overlap,
            unrun=self.original.graph.unrun,
            pruned_before=self.source.earlier is not None,
            **fields,
        )

    def _ruin(self, original: Metrics, final: Metrics) -> str | None:
        if self.task.untrained:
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
