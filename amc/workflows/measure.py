"""The figures of finished models: cost, score, and distance from the original."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from amc.data import Samples
from amc.data.classes import misnumbered
from amc.data.reading import tell_skipped
from amc.data.resizing import Size, resized
from amc.graph.copying import clone
from amc.graph.flops import count_flops, count_params, thop_flops
from amc.model.device import fast
from amc.model.kinds import Outputs, Regression
from amc.model.task import Task, is_table, joined
from amc.progress import SILENT, Progress
from amc.report.summary import Figures, Worst

CPU_BATCH_VALUES = 8 * 3 * 224 * 224  # few enough for the activations to stay in cache
MAX_BATCH = 32
KEPT_BYTES = 256 * 2**20
FEWEST_IN_CLASS = 5
FEWEST_FOR_KAPPA = 20
"""Samples on which guessing would be wrong."""


def measure(
    task: Task,
    original: nn.Module,
    models: dict[str, nn.Module],
    samples: Samples,
    device: torch.device,
    progress: Progress = SILENT,
    sizes: Mapping[str, Size | None] = {},
    share: bool = False,
) -> dict[str, Figures]:
    """The figures of "original" and then of each of `models`, in float32. None is changed.

    A model that is named in `sizes` gets its images at that size. Bad images are left out:
    afterwards, `samples.without_skipped()` are those that counted. `share` saves the memory of
    copying linear layers, for models that may keep whatever their own forward writes to those.
    """
    example = samples[:2].batch(device)

    def working_copy(model: nn.Module) -> nn.Module:
        weights = (p for x in model.modules() if type(x) is nn.Linear for p in x.parameters())
        shared = {id(x): nn.Parameter(x.detach(), x.requires_grad) for x in weights if share}
        model = clone(model, shared).float().eval()
        return fast(model, device, lambda model: task.forward(model, example))

    size = MAX_BATCH
    if device.type == "cpu":
        values = sum(x[0].numel() for x in tree_leaves(example) if torch.is_tensor(x) and x.dim())
        size = min(max(CPU_BATCH_VALUES // values, 1), MAX_BATCH)
    steps = progress.track(range((1 + len(models)) * math.ceil(len(samples) / size)), "measure")
    reference = _Reference(task, working_copy(original))
    figures, tallies = {}, {}
    for name, given in {"original": original, **models}.items():
        model = reference.model if name == "original" else working_copy(given)
        each = samples.batches(size, device, fill=False)
        batches = (batch for batch, _ in zip(each, steps, strict=False))
        own = sizes.get(name)
        score, tally = _compare(task, model, own, reference, batches)
        if not math.isfinite(divergence := sum(tally.divergences) / len(tally.divergences)):
            progress.note(f"The outputs of model {name!r} hold NaN or infinity on some samples.")
        if score is not None and math.isnan(score):
            progress.note(f"The adapter's score is NaN for model {name!r}, so it is left out.")
            score = None
        figures[name] = Figures(
            flops=count_flops(model, task.forward, resized(example, own)),
            thop_flops=thop_flops(model, task.forward, resized(example, own)),
            params=count_params(model),
            score=score,
            agreement=tally.agreement(),
            divergence=divergence,
            resolution=list(own) if own else None,
            skill=tally.skill(),
        )
        tallies[name] = tally
    deque(steps, maxlen=0)  # the last step is over
    tell_skipped(samples, progress)
    targets, answers = joined(tallies["original"].targets), joined(tallies["original"].wanted)
    labelled = task.classifies and targets is not None and answers is not None
    if labelled and (how := misnumbered(targets.tolist(), answers.tolist())):  # type: ignore[union-attr]
        progress.note(f"The labels are ignored, as they are not the model's classes: it {how}.")
        figures, targets = {name: replace(f, score=None) for name, f in figures.items()}, None
    return figures | {
        name: replace(figures[name], worst=tallies[name].worst(targets)) for name in models
    }


class _Reference:
    """The original's outputs by batch: kept up to `KEPT_BYTES`, and beyond that computed again."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self.task = task
        self.model = model
        self.kept: dict[int, Any] = {}
        self.room = KEPT_BYTES

    def outputs(self, index: int, batch: Any) -> Any:
        if index in self.kept:
            return self.kept[index]
        outputs = self.task.forward(self.model, batch)
        tensors = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
        self.room -= sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        if self.room >= 0:
            self.kept[index] = outputs
        return outputs


class _Tally:
    """One model beside the original, batch by batch."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.divergences: list[float] = []
        self.distances: list[float] = []
        self.found: list[Tensor] = []
        """The model's answers. `wanted` are the original's."""
        self.wanted: list[Tensor] = []
        self.targets: list[Tensor | None] = []

    def add(self, outputs: Any, reference: Any, batch: Any) -> None:
        kind, divergences = self.task.kind, self.task.divergence(outputs, reference).tolist()
        self.divergences += divergences
        self.distances += [float(kind.distance(outputs, reference))] * len(divergences)
        if is_table(outputs) and type(kind) is not Outputs:
            self.found.append(kind.answers(outputs).cpu())
            self.wanted.append(kind.answers(reference).cpu())
            self.targets.append(self.task.targets(reference, batch))

    def agreement(self) -> float | None:
        """With an original that always gives one class, any model might agree."""
        if not self.task.classifies or len((wanted := torch.cat(self.wanted)).unique()) == 1:
            return None
        return self.task.kind.agreement(torch.cat(self.found), wanted)

    def skill(self) -> float:
        """Cohen's kappa with the original's classes, the worst column's R², or the correlation."""
        if (agreement := self.agreement()) is not None:
            found, wanted = torch.cat(self.found), torch.cat(self.wanted)
            chance = float(found.bincount(minlength=int(wanted.max()) + 1)[wanted].float().mean())
            if len(found) - chance >= FEWEST_FOR_KAPPA:
                return (agreement * len(found) - chance) / (len(found) - chance)
        if (
            isinstance(kind := self.task.kind, Regression)
            and len(self.distances) > FEWEST_FOR_KAPPA
        ):
            return 1 - kind.worst_loss(torch.cat(self.found), torch.cat(self.wanted), None)
        return 1 - sum(self.distances) / len(self.distances)

    def worst(self, targets: Tensor | None) -> Worst | None:
        """By the targets or else the original's answers. A loss on few samples counts for less."""
        if not self.found:
            return None
        kind, found, wanted = self.task.kind, torch.cat(self.found), torch.cat(self.wanted)
        truth = wanted if targets is None else targets
        (before, counts), (after, _) = kind.parts(wanted, truth), kind.parts(found, truth)
        if not (judged := counts >= FEWEST_IN_CLASS).any():
            return None
        losses = (before - after).nan_to_num(1) * counts / (counts + FEWEST_IN_CLASS)
        i = int(losses.where(judged, -math.inf).argmax())
        metric = "agreement" if targets is None and self.task.classifies else kind.part_metric
        scores, too_rare = (float(before[i]), float(after[i])), int((~judged & (counts > 0)).sum())
        return Worst(kind.part, i, metric, *scores, int(counts[i]), too_rare)


@torch.no_grad()
def _compare(
    task: Task, model: nn.Module, size: Size | None, reference: _Reference, batches: Iterator[Any]
) -> tuple[float | None, _Tally]:
    """The score and the rest, in one pass that the task's `score` drives."""
    tally = _Tally(task)

    def results() -> Iterator[tuple[Any, Any]]:
        for index, batch in enumerate(batches):
            expected = reference.outputs(index, batch)
            same = model is reference.model
            outputs = expected if same else task.forward(model, resized(batch, size))
            tally.add(outputs, expected, batch)
            yield outputs, batch

    stream = results()
    score = task.score(stream)
    deque(stream, maxlen=0)  # without labels, `score` may stop at the first batch
    return None if score is None else float(score), tally
