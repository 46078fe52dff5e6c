"""Settle what kind of outputs a model has, from its adapter, its targets and the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from amc.data import Batch, Samples
from amc.data.classes import guessing
from amc.data.samples import CHUNK
from amc.errors import AmcError, users_code
from amc.model.kinds import (
    Classes,
    Embeddings,
    Link,
    MultiLabel,
    Outputs,
    Regression,
    identity,
    undo_sigmoid,
    undo_softmax,
    whole_numbers,
)
from amc.model.scales import Scale, float_outputs, scales_of
from amc.model.task import Task, is_table, joined

MAX_SAMPLES, MIN_SAMPLES, MAX_NARROW, ENOUGH_VALUES = 128, 32, 1024, 2**15
"""Wide outputs show what they are on fewer samples. A weak fit of one or two columns needs more."""
MIN_EMBEDDING, MIN_CLASSES = 8, 5
"""Fewer quantities than `MIN_CLASSES` often cancel out, as class scores do."""


@dataclass(frozen=True)
class Evidence:
    """What the original gives for a few batches."""

    outputs: list[Any]
    targets: Tensor | None
    """As the batches have them."""
    link: Link

    @classmethod
    def gather(cls, task: Task, model: nn.Module, samples: Samples, device: Any) -> "Evidence":
        """From all over the samples, which may be sorted."""
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
        outputs, targets, values = [], [], 0
        for batch in samples[order[:MAX_NARROW]].batches(CHUNK, device):
            with users_code(f"running the model on a batch of {CHUNK}"):
                outputs.append(task.forward(model, batch))
                targets.append(task.given_targets(batch))
            values += sum(x.numel() for x in float_outputs(outputs[-1]))
            seen, is_rows = len(outputs) * CHUNK, is_table(outputs[0])
            few = is_rows and seen < MIN_SAMPLES
            narrow = is_rows and outputs[0][0].numel() <= 2 and targets[0] is not None
            if (values >= ENOUGH_VALUES and not few) or (seen >= MAX_SAMPLES and not narrow):
                break
        pairs = zip(outputs, targets, strict=True)
        aligned = all(is_table(y) and getattr(t, "shape", ())[:1] == y.shape[:1] for y, t in pairs)
        return cls(
            outputs, joined(targets) if aligned else None, _link(task, model, batch, outputs)
        )

    @property
    def table(self) -> Tensor | None:
        """All the outputs, if they are a row for each sample."""
        table = joined(self.outputs) if is_table(self.outputs[0]) else None
        return None if table is None else table.float()


def settle(task: Task, evidence: Evidence) -> Task:
    """The task, with the kind of outputs that the evidence shows."""
    if (table := evidence.table) is None:
        return replace(task, kind=Outputs(scales=scales_of(evidence.outputs)))
    declared = task.is_logits(evidence.outputs[0]) if task.is_logits else None
    if table[0].numel() == 1 and not declared:  # `is_logits` asks about several columns
        declared = None
    targets, link = evidence.targets, evidence.link
    labels = None if targets is None or task.own_score else whole_numbers(targets)
    if labels is not None and labels.min() > 0 and _names_labels(table, labels, link, first=1):
        raise AmcError("the labels count from 1, and the model's classes from 0: subtract 1")
    kind = Classes if declared else _by_targets(table, targets, link, declared is None)
    kind = kind or _by_outputs(table, link, declared is None)
    if kind is Classes:
        fit = targets is None or Classes().targets(targets, table) is not None
        return replace(task, kind=Classes(link), has_targets=task.has_targets and fit)
    if kind is Regression and not _predicts(table, targets):  # they may be in other units
        task = replace(task, has_targets=False)
    link = link if kind in (MultiLabel, Outputs) else identity
    scale = Scale.along(1, [kind(link).table(table)])
    if kind is Embeddings:
        spread = table.var(0, correction=0).mean().sqrt().clamp_min(1e-12)
        scale = replace(scale, spread=spread.expand_as(scale.mean))
    return replace(task, kind=kind(link, [scale]))


def _by_targets(
    table: Tensor, targets: Tensor | None, link: Link, may_classify: bool
) -> type[Outputs] | None:
    """None where there are no targets that say anything."""
    if targets is None:
        return None
    columns, labels = table[0].numel(), Classes().targets(targets, table)
    quantities = Regression().targets(targets, table)
    binary = quantities is not None and bool(((quantities == 0) | (quantities == 1)).all())
    one_hot = binary and columns > 1 and labels is not None
    probabilities = link is undo_softmax or (binary and link is undo_sigmoid)
    if not (one_hot or probabilities) and _predicts(table, targets):
        return Regression
    if labels is not None and may_classify:
        return Embeddings if _tells_identities(table, labels, link) else Classes
    if quantities is not None:
        return MultiLabel if binary and columns > 1 else Regression
    if (labels := whole_numbers(targets)) is None:
        return Outputs if targets.is_floating_point() else None
    if may_classify and _names_labels(table, labels, link):  # others, such as -100, mark no label
        return Classes
    return Embeddings if _tells_identities(table, labels, link) else None


def _names_labels(table: Tensor, labels: Tensor, link: Link, first: int = 0) -> bool:
    """Whether the top column, counted from `first`, is the label far more often than by chance."""
    matches = (Classes(link).answers(table)[:, None] + first == labels).float()
    chance = float(matches.mean())
    return float(matches.diag().mean()) - chance > max((1 - chance) / 3, 2 / len(table) ** 0.5)


def _predicts(table: Tensor, targets: Tensor | None) -> bool:
    """Whether the outputs are nearer to the targets than the targets' mean is."""
    kind = Regression()
    quantities = None if targets is None else kind.targets(targets, table)
    return quantities is not None and kind.score(kind.answers(table), quantities) > 0


def _by_outputs(table: Tensor, link: Link, may_classify: bool) -> type[Outputs]:
    if table[0].numel() == 1:
        return Outputs
    log_probabilities = bool((table.logsumexp(1).abs() < 1e-4).all())
    if may_classify and (link is undo_softmax or log_probabilities or _looks_like_logits(table)):
        return Classes
    return Embeddings if _has_one_length(table) else Outputs


def _looks_like_logits(table: Tensor) -> bool:
    """Whether the columns share a scale and take turns to win, and show a mark of training with a
    softmax. A row's mean has no gradient, so it hardly varies, or under Adam falls as the row
    spreads out. And the winner ends further ahead than in normal noise of the same covariance."""
    columns, means, spreads = table.shape[1], table.mean(1), table.std(0)
    wins = table.argmax(1).bincount()
    alike = spreads.max() < 8 * spreads.min() and (table < 0).any()
    if not alike or wins.max() == len(table) or table.softmax(1).amax(1).median() < 0.2:
        return False
    steady = columns * means.var() < 0.1 * spreads.square().mean()
    falls = torch.stack([means, table.std(1)]).corrcoef()[0, 1] < -0.55
    one_up = (means < 0).float().mean() > 0.9 and (table.amax(1) > 0).float().mean() > 0.97
    if columns >= MIN_CLASSES and (steady or (falls and one_up)):
        return True
    mixing = torch.randn(512, len(table), generator=torch.Generator().manual_seed(0))
    noise = table.mean(0) + mixing @ (table - table.mean(0)) / len(table) ** 0.5
    lead, by_chance = ((-x.topk(2).values.diff()).median() for x in (table, noise))
    return bool(lead > 1.7 * by_chance and (wins > 0).sum() >= min(0.8 * columns, 12))


def _has_one_length(table: Tensor) -> bool:
    lengths = table.norm(dim=1)
    return table.shape[1] >= MIN_EMBEDDING and bool(lengths.std() < 1e-4 * lengths.mean())


def _tells_identities(table: Tensor, labels: Tensor, link: Link) -> bool:
    """Whether the labels say who is who among embeddings, and are not those of the columns."""
    columns = table[0].numel()
    if columns < MIN_EMBEDDING or link is not identity or _looks_like_logits(table):
        return False
    if not guessing(labels.tolist(), table.argmax(1).tolist(), int(labels.unique().numel())):
        return False
    counts = labels.unique(return_counts=True)[1]
    chance = float((counts / len(labels)).square().sum())
    clustered = Embeddings().score(table, labels) > (1 + chance) / 2
    return _has_one_length(table) or (clustered and columns not in (len(counts), labels.max() + 1))


def _link(task: Task, model: nn.Module, batch: Batch, outputs: Sequence[Any]) -> Link:
    """Outputs are probabilities if they stay so when the inputs are fainter, or much louder.

    Sigmoids add up to 1 too, for as long as the model is sure of one class.
    """

    def bounded(tables: Sequence[Any]) -> bool:
        return all(is_table(y) and not ((y < 0) | (y > 1)).any() for y in tables)

    def probe(gain: float) -> list[Any]:
        def scale(x: Tensor) -> Tensor:  # Whole numbers from -1 up may index an embedding.
            if not x.is_floating_point():
                return x
            return x.where(((x % 1 == 0) & (x >= -1)).all(0), x * gain)

        try:
            found = task.forward(model, tree_map_only(Tensor, scale, batch))
        except Exception:  # It ran on the batch itself, so it rejects only these made-up inputs.
            return []
        return [found] if is_table(found) and found.isfinite().all() else []

    if not bounded(outputs) or not bounded(faint := probe(0.1)):
        return identity
    if all(y[0].numel() > 1 and ((y.sum(1) - 1).abs() < 1e-4).all() for y in [*outputs, *faint]):
        return undo_softmax
    sigmoid = bounded(probe(100)) and not any(_has_one_length(y) for y in outputs if y.dim() > 1)
    return undo_sigmoid if sigmoid else identity
