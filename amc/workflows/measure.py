"""The figures of finished models: cost, score, and distance from the original."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from amc import parallel
from amc.data import Samples
from amc.data.reading import tell_skipped
from amc.data.resizing import Size, resized
from amc.graph.copying import clone
from amc.graph.flops import count_flops, count_params, thop_flops
from amc.model.device import fast
from amc.model.task import Task
from amc.progress import SILENT, Progress
from amc.report.summary import Metrics
from amc.report.tally import Tally

CPU_BATCH_VALUES = 8 * 3 * 224 * 224  # few enough for the activations to stay in cache
MAX_BATCH = 32
KEPT_BYTES = 256 * 2**20


def measure(
    task: Task,
    original: nn.Module,
    models: dict[str, nn.Module],
    samples: Samples,
    device: torch.device,
    progress: Progress = SILENT,
    sizes: Mapping[str, Size | None] = {},
    share: bool = False,
) -> dict[str, Metrics]:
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
    reference = _Reference(task, working_copy(original))

    def compare(name: str) -> tuple[Metrics, Tally]:
        model = reference.model if name == "original" else working_copy(models[name])
        batches, own = samples.batches(size, device, fill=False), sizes.get(name)
        score, tally = _compare(task, model, own, reference, batches)
        found = Metrics(
            flops=count_flops(model, task.forward, resized(example, own)),
            thop_flops=thop_flops(model, task.forward, resized(example, own)),
            params=count_params(model),
            score=score,
            agreement=tally.agreement(),
            divergence=statistics.fmean(tally.divergences),
            resolution=list(own) if own else None,
            skill=tally.skill(),
        )
        return found, tally

    names = ["original", *models]
    figures, tallies = zip(*parallel.map(compare, names, progress.of("measure")), strict=True)
    tell_skipped(samples, progress)
    if how := tallies[0].misnumbered():
        progress.note(f"The labels are ignored, as they are not the model's classes: it {how}.")
    found = {}
    for name, each, tally in zip(names, figures, tallies, strict=True):
        if not math.isfinite(each.divergence):
            progress.note(f"The outputs of model {name!r} hold NaN or infinity on some samples.")
        if unscored := each.score is not None and math.isnan(each.score):
            progress.note(f"The adapter's score is NaN for model {name!r}, so it is left out.")
        worst = None if name == "original" else tally.worst(labelled=not how)
        found[name] = replace(each, score=None if how or unscored else each.score, worst=worst)
    return found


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


@torch.no_grad()
def _compare(
    task: Task, model: nn.Module, size: Size | None, reference: _Reference, batches: Iterator[Any]
) -> tuple[float | None, Tally]:
    """The score and the rest, in one pass that the task's `score` drives."""
    tally = Tally(task.kind)

    def results() -> Iterator[tuple[Any, Any]]:
        for index, batch in enumerate(batches):
            parallel.check_workers()
            expected = reference.outputs(index, batch)
            same = model is reference.model
            outputs = expected if same else task.forward(model, resized(batch, size))
            tally.add(task, outputs, expected, batch)
            yield outputs, batch

    stream = results()
    score = task.score(stream)
    deque(stream, maxlen=0)  # without labels, `score` may stop at the first batch
    return None if score is None else float(score), tally
