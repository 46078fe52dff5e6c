"""The kinds of outputs that a model can have, each with its own error and score.

| Kind | Divergence | Score | Parts |
|---|---|---|---|
| `Outputs` (unknown) | squared error, each column on its own scale | none | |
| `Classes` | KL | top-1 | recall of each class |
| `MultiLabel` | KL, summed over the labels | macro F1 | F1 of each label |
| `Regression` | as for `Outputs` | mean R² | R² of each column |
| `Embeddings` | squared distance, over the mean one from the centre | recall@1 | |
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from amc.model.distance import distance
from amc.model.scales import Scale, float_outputs

Link = Callable[[Any], Any]
FEW_CLASSES = 20
"""Among more, a class needs three samples before its loss can be told from chance."""


def identity(outputs: Any) -> Any:
    return outputs


def undo_softmax(probabilities: Tensor) -> Tensor:
    """Centred, since softmax has lost the mean logit. The floor keeps gradients finite."""
    logs = probabilities.float().clamp_min(1e-30).log()
    return logs - logs.mean(1, keepdim=True)


def undo_sigmoid(probabilities: Tensor) -> Tensor:
    return probabilities.float().logit(1e-7)


@dataclass(frozen=True)
class Outputs:
    """Outputs whose meaning is unknown. Their error is right for every kind."""

    name: ClassVar[str] = "unknown"
    metric: ClassVar[str] = "closeness"
    part: ClassVar[str] = "column"
    part_metric: ClassVar[str] = "R²"

    link: Link = identity
    """Undoes a final softmax or sigmoid."""
    scales: Sequence[Scale | None] = ()

    def standardised(self, outputs: Any) -> list[Tensor]:
        """The float outputs, in units in which all columns matter alike."""
        return [x if s is None else s.standardise(x) for x, s in self._with_scales(outputs)]

    def distance(self, outputs: Any, reference: Any, shared: bool = False) -> Tensor:
        return distance(self.standardised(outputs), self.standardised(reference), shared)

    def divergence(self, outputs: Any, reference: Any) -> Tensor:
        """For each sample: 0 if its outputs are the reference, and about 1 if they are the mean."""
        errors, wanted = [], self._with_scales(reference)
        for a, (b, scale) in zip(float_outputs(self.link(outputs)), wanted, strict=True):
            if len(b) != len(wanted[0][0]):  # it has no row for each sample
                continue
            if scale is None:
                variance = b.detach().var(correction=0)
                variance = torch.where(variance > 0, variance, b.detach().square().mean())
                error = (a - b).square() / variance.clamp_min(1e-12)
            else:
                error = (scale.standardise(a) - scale.standardise(b)).square()
            errors.append(error.flatten(1).mean(1))
        return torch.stack(errors).mean(0)

    def table(self, outputs: Tensor) -> Tensor:
        """One output tensor as (samples, columns), with its link undone."""
        return self.link(outputs).float().reshape(len(outputs), -1)

    def answers(self, outputs: Tensor) -> Tensor:
        """What the model says of each sample, in the form of its targets."""
        return self.table(outputs)

    def targets(self, given: Tensor, outputs: Tensor) -> Tensor | None:
        """A batch's targets, if they can be those of such outputs."""
        return None

    def parts(self, answers: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The score of each class, label or column, and how many samples each rests on."""
        known = targets.isfinite()
        errors, spreads = (
            torch.where(known, (targets - guess).square(), 0).sum(0)
            for guess in (answers, targets.nanmean(0))
        )
        return 1 - errors / spreads, known.sum(0) * (spreads > 0)

    def score(self, answers: Tensor, targets: Tensor) -> float:
        scores, counts = self.parts(answers, targets)
        return float(scores[counts > 0].mean())

    def agreement(self, answers: Tensor, reference: Tensor) -> float:
        """The score against the original's answers; if they may be classes, at most top-1."""
        score = self.score(answers, reference)
        if type(self) is not Outputs:
            return score
        return min(float((answers.argmax(1) == reference.argmax(1)).float().mean()), score)

    def members(self, reference: Tensor, targets: Tensor | None) -> Tensor | None:
        """Which samples belong to which class, where there may be classes: (samples, classes)."""
        return Classes(self.link).members(reference, None)

    def worst_loss(self, outputs: Tensor, reference: Tensor, targets: Tensor | None) -> float:
        """An estimate of the most that any one class or column has lost of its score."""
        as_classes = Classes(self.link).worst_loss(outputs, reference, None)
        return max(as_classes, Regression(self.link).worst_loss(outputs, reference, None))

    def _with_scales(self, outputs: Any) -> list[tuple[Tensor, Scale | None]]:
        tensors = float_outputs(self.link(outputs))
        scales = self.scales if len(self.scales) == len(tensors) else [None] * len(tensors)
        return [(x, s if s and s.fits(x) else None) for x, s in zip(tensors, scales, strict=True)]


class Classes(Outputs):
    """Each sample is of one class. A single column is the log-odds of class 1."""

    name, metric, part, part_metric = "classes", "top-1", "class", "recall"

    def table(self, outputs: Tensor) -> Tensor:
        logits = super().table(outputs)
        return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits

    def standardised(self, outputs: Any) -> list[Tensor]:
        return [self.table(outputs)]

    def distance(self, outputs: Any, reference: Any, shared: bool = False) -> Tensor:
        a, b = (x - x.mean(1, keepdim=True) for x in map(self.table, (outputs, reference)))
        return distance(a, b, shared)  # Softmax ignores a sample's mean logit.

    def divergence(self, outputs: Any, reference: Any) -> Tensor:
        log_q, log_p = (self.table(x).log_softmax(1) for x in (outputs, reference))
        return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1).clamp_min(0)

    def answers(self, outputs: Tensor) -> Tensor:
        return self.table(outputs).argmax(1)

    def targets(self, given: Tensor, outputs: Tensor) -> Tensor | None:
        """Class indices, from whole numbers of any type, or from one-hot or smoothed rows."""
        classes = max(outputs[0].numel(), 2)
        if given.shape[1:] == (classes,):
            rows = given.float()
            sums_to_one = (rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-3).all()
            return rows.argmax(1) if sums_to_one else None
        labels = whole_numbers(given)
        return (
            labels if labels is not None and 0 <= labels.min() <= labels.max() < classes else None
        )

    def parts(self, answers: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        counts = targets.bincount()
        return targets[answers == targets].bincount(minlength=len(counts)) / counts, counts

    def score(self, answers: Tensor, targets: Tensor) -> float:
        return int((answers == targets).sum()) / len(targets)

    def members(self, reference: Tensor, targets: Tensor | None) -> Tensor:
        labels = self.answers(reference) if targets is None else targets
        return F.one_hot(labels, self.table(reference).shape[1]).bool()

    def worst_loss(self, outputs: Tensor, reference: Tensor, targets: Tensor | None) -> float:
        members = self.members(reference, targets)
        before, after = (
            x[members][:, None] - x.masked_fill(members, -math.inf).amax(1, keepdim=True)
            for x in map(self.table, (reference, outputs))
        )
        loss = _worst_recall_loss(before, after, members)
        if members.shape[1] == 2:  # A risk that never passes 0.5 has only its ranking to lose.
            was, now = (
                mean_auc(self.table(x).diff(), members[:, 1:]) for x in (reference, outputs)
            )
            loss = loss if math.isnan(was) else max(loss, 2 * (was - now))
        return loss


class MultiLabel(Outputs):
    """Each column is the log-odds of a label, and a sample may have any number of them."""

    name, metric, part, part_metric = "multi-label", "macro F1", "label", "F1"

    def divergence(self, outputs: Any, reference: Any) -> Tensor:
        q, p = self.table(outputs), self.table(reference)
        return (F.softplus(q) - F.softplus(p) - p.sigmoid() * (q - p)).sum(1).clamp_min(0)

    def answers(self, outputs: Tensor) -> Tensor:
        return self.table(outputs) > 0

    def targets(self, given: Tensor, outputs: Tensor) -> Tensor | None:
        binary = given.shape == outputs.shape and ((given == 0) | (given == 1)).all()
        return given.bool() if binary else None

    def parts(self, answers: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * (answers & targets).sum(0) / (answers.sum(0) + targets.sum(0)), targets.sum(0)

    def members(self, reference: Tensor, targets: Tensor | None) -> Tensor:
        return self.answers(reference) if targets is None else targets

    def worst_loss(self, outputs: Tensor, reference: Tensor, targets: Tensor | None) -> float:
        members = self.members(reference, targets)
        return _worst_recall_loss(self.table(reference), self.table(outputs), members)


class Regression(Outputs):
    """Each column is a quantity. A target of NaN is unknown."""

    name, metric = "regression", "R²"

    def targets(self, given: Tensor, outputs: Tensor) -> Tensor | None:
        return given.float().reshape(len(given), -1) if given.numel() == outputs.numel() else None

    def members(self, reference: Tensor, targets: Tensor | None) -> None:
        return None

    def worst_loss(self, outputs: Tensor, reference: Tensor, targets: Tensor | None) -> float:
        scores, counts = self.parts(self.answers(outputs), self.answers(reference))
        return float((1 - scores).where(counts > 0, 0).nan_to_num(1).max())


class Embeddings(Outputs):
    """Vectors that are compared by their cosine. All columns share one scale."""

    name, metric = "embeddings", "recall@1"

    def targets(self, given: Tensor, outputs: Tensor) -> Tensor | None:
        return whole_numbers(given)

    def parts(self, answers: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros(0), torch.zeros(0)

    def score(self, answers: Tensor, targets: Tensor) -> float:
        """How often a sample's nearest neighbour has its label, of the labels that occur twice."""
        _, label, counts = targets.unique(return_inverse=True, return_counts=True)
        return float((label[_nearest(answers)] == label)[counts[label] > 1].float().mean())

    def agreement(self, answers: Tensor, reference: Tensor) -> float:
        return float((_nearest(answers) == _nearest(reference)).float().mean())

    def members(self, reference: Tensor, targets: Tensor | None) -> None:
        return None

    def worst_loss(self, outputs: Tensor, reference: Tensor, targets: Tensor | None) -> float:
        return 0.0


def whole_numbers(given: Tensor) -> Tensor | None:
    """As int64, if there is one for each sample."""
    labels = given.flatten().long()
    return labels if len(labels) == len(given) and (labels == given.flatten()).all() else None


def mean_auc(scores: Tensor, members: Tensor) -> float:
    """Over the columns that have five members and five others; NaN if none has."""
    leads = (x[member, None] - x[~member] for x, member in zip(scores.T, members.T, strict=True))
    return float(torch.tensor([x.sign().mean() for x in leads if min(x.shape) >= 5]).mean() + 1) / 2


def _nearest(vectors: Tensor) -> Tensor:
    """The index of each vector's nearest other one, by cosine."""
    unit, found = F.normalize(vectors), []
    for start in range(0, len(unit), 1024):
        cosines = unit[start : start + 1024] @ unit.T
        cosines.diagonal(start).fill_(-2)
        found.append(cosines.argmax(1))
    return torch.cat(found)


def _worst_recall_loss(before: Tensor, after: Tensor, members: Tensor) -> float:
    """From the margins by which each class's samples are recognised, before and after pruning.

    A rare class has too few samples to count its misses. Its margins show them coming: recall is
    read off their mean and spread, and the spread borrows from the other classes.
    """
    counts = members.sum(0)
    present = int((counts > 0).sum())
    judged = counts >= (1 if present <= FEW_CLASSES else 3)
    if not judged.any():
        return 0.0

    def moments(margins: Tensor) -> tuple[Tensor, Tensor]:
        mean = (margins * members).sum(0) / counts.clamp_min(1)
        squares = ((margins - mean).square() * members).sum(0)
        pooled = squares.sum() / (counts.sum() - present).clamp_min(1)
        return mean, ((squares + 2 * pooled) / (counts + 1)).sqrt() + 1e-12

    def recall(mean: Tensor, spread: Tensor) -> Tensor:
        return torch.sigmoid(1.7 * mean / spread)  # close to the normal, with heavier tails

    # One standard error of caution, less what the worst of so many classes shows by chance.
    caution = 1 - math.sqrt(2 * math.log(max(present / 2, 1)))
    (mean, spread), error = moments(after), moments(after - before)[1] / counts.clamp_min(1).sqrt()
    losses = recall(*moments(before)) - recall(mean - caution * error, spread)
    return float(losses[judged].nan_to_num(1).max())
