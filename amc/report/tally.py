"""One model beside the original, batch by batch: its agreement, its skill and its worst class."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from amc.data.classes import misnumbered
from amc.model.kinds import Classes, Outputs, Regression
from amc.model.task import Task, is_table, joined
from amc.report.summary import Worst

FEWEST_IN_CLASS = 5
FEWEST_FOR_KAPPA = 20
"""Kappa needs this many samples on which guessing would be wrong."""


class Tally:
    """`found` are the model's answers, and `wanted` the original's."""

    def __init__(self, kind: Outputs) -> None:
        self.kind = kind
        self.divergences: list[float] = []
        self.distances: list[float] = []
        self.found: list[Tensor] = []
        self.wanted: list[Tensor] = []
        self.targets: list[Tensor | None] = []

    def add(self, task: Task, outputs: Any, reference: Any, batch: Any) -> None:
        divergences = task.divergence(outputs, reference).tolist()
        self.divergences += divergences
        self.distances += [float(self.kind.distance(outputs, reference))] * len(divergences)
        if is_table(outputs):
            self.found.append(self.kind.answers(outputs).cpu())
            self.wanted.append(self.kind.answers(reference).cpu())
            self.targets.append(task.targets(reference, batch))

    def misnumbered(self) -> str | None:
        """How the labels show that they are not numbered as the original's classes, if they do."""
        if not isinstance(self.kind, Classes) or (labels := joined(self.targets)) is None:
            return None
        return misnumbered(labels.tolist(), torch.cat(self.wanted).tolist())

    def agreement(self) -> float | None:
        """With an original that always gives one class, any model might agree."""
        if not isinstance(self.kind, Classes) or len(torch.cat(self.wanted).unique()) == 1:
            return None
        return self.kind.agreement(torch.cat(self.found), torch.cat(self.wanted))

    def skill(self) -> float:
        """Cohen's kappa with the original's classes, the worst column's R², or the correlation."""
        if (agreement := self.agreement()) is not None:
            found, wanted = torch.cat(self.found), torch.cat(self.wanted)
            chance = float(found.bincount(minlength=int(wanted.max()) + 1)[wanted].float().mean())
            if len(found) - chance >= FEWEST_FOR_KAPPA:
                return (agreement * len(found) - chance) / (len(found) - chance)
            # One class has nearly all the samples, so each class's recall counts alike.
            recalls, counts = self.kind.parts(found, wanted)
            if (classes := int((judged := counts >= FEWEST_IN_CLASS).sum())) > 1:
                return (float(recalls[judged].sum()) - 1) / (classes - 1)
        if isinstance(self.kind, Regression) and len(self.distances) > FEWEST_FOR_KAPPA:
            return 1 - self.kind.worst_loss(torch.cat(self.found), torch.cat(self.wanted), None)
        return 1 - statistics.fmean(self.distances)

    def worst(self, labelled: bool) -> Worst | None:
        """By the targets or else the original's answers. A loss on few samples counts for less."""
        if not self.found:
            return None
        kind, found, wanted = self.kind, torch.cat(self.found), torch.cat(self.wanted)
        targets = joined(self.targets) if labelled else None
        truth = wanted if targets is None else targets
        (before, counts), (after, _) = kind.parts(wanted, truth), kind.parts(found, truth)
        if not (judged := counts >= FEWEST_IN_CLASS).any():
            return None
        losses = (before - after).nan_to_num(1) * counts / (counts + FEWEST_IN_CLASS)
        i = int(losses.where(judged, -math.inf).argmax())
        metric = kind.part_metric + " against the original" * (targets is None)
        scores, too_rare = (float(before[i]), float(after[i])), int((~judged & (counts > 0)).sum())
        return Worst(kind.part, i, metric, *scores, int(counts[i]), too_rare)
