"""The figures of finished models: cost, score, and distance from the original."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from amc.copying import clone
from amc.cost.count import count_flops, count_params, thop_flops
from amc.data.classes import misnumbered
from amc.data.reading import tell_skipped
from amc.data.resizing import Size, resized
from amc.outputs import class_labels
from amc.progress import SILENT, Progress
from amc.runtime import fast
from amc.summary import Figures

if TYPE_CHECKING:
    from amc.data import Samples
    from amc.envs.adapters import Adapter

CPU_BATCH_VALUES = 8 * 3 * 224 * 224  # few enough for the activations to stay in cache
MAX_BATCH = 32
KEPT_BYTES = 256 * 2**20


def measure(
    adapter: Adapter,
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
        return fast(model, device, lambda model: adapter.forward(model, example))

    size = MAX_BATCH
    if device.type == "cpu":
        values = sum(x[0].numel() for x in tree_leaves(example) if torch.is_tensor(x) and x.dim())
        size = min(max(CPU_BATCH_VALUES // values, 1), MAX_BATCH)
    steps = progress.track(range((1 + len(models)) * math.ceil(len(samples) / size)), "measure")
    reference = _Reference(adapter, working_copy(original))
    figures = {}
    for name, given in {"original": original, **models}.items():
        model = reference.model if name == "original" else working_copy(given)
        each = samples.batches(size, device, fill=False)
        batches = (batch for batch, _ in zip(each, steps, strict=False))
        own = sizes.get(name)
        score, agreement, divergence = _compare(adapter, model, own, reference, batches)
        if not math.isfinite(divergence):
            progress.note(f"The outputs of model {name!r} hold NaN or infinity on some samples.")
        if score is not None and math.isnan(score):
            progress.note(f"The adapter's score is NaN for model {name!r}, so it is left out.")
            score = None
        figures[name] = Figures(
            flops=count_flops(model, adapter.forward, resized(example, own)),
            thop_flops=thop_flops(model, adapter.forward, resized(example, own)),
            params=count_params(model),
            score=score,
            agreement=agreement,
            divergence=divergence,
            resolution=list(own) if own else None,
        )
    deque(steps, maxlen=0)  # the last step is over
    tell_skipped(samples, progress)
    if how := misnumbered(reference.labels, reference.answers):
        progress.note(f"The labels are ignored, as they are not the model's classes: it {how}.")
        return {name: replace(each, score=None) for name, each in figures.items()}
    return figures


class _Reference:
    """The original's outputs by batch: kept up to `KEPT_BYTES`, and beyond that computed again."""

    def __init__(self, adapter: Adapter, model: nn.Module) -> None:
        self.adapter = adapter
        self.model = model
        self.kept: dict[int, Any] = {}
        self.room = KEPT_BYTES
        self.labels: list[int] = []
        self.answers: list[int] = []

    def outputs(self, index: int, batch: Any) -> Any:
        if index in self.kept:
            return self.kept[index]
        outputs = self.adapter.forward(self.model, batch)
        tensors = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
        self.room -= sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        if self.room >= 0:
            self.kept[index] = outputs
        return outputs


@torch.no_grad()
def _compare(
    adapter: Adapter,
    model: nn.Module,
    size: Size | None,
    reference: _Reference,
    batches: Iterator[Any],
) -> tuple[float | None, float | None, float]:
    """Score, agreement and divergence, in one pass that `adapter.score` drives."""
    divergences, agreements = [], []

    def results() -> Iterator[tuple[Any, Any]]:
        for index, batch in enumerate(batches):
            expected = reference.outputs(index, batch)
            same = model is reference.model
            outputs = expected if same else adapter.forward(model, resized(batch, size))
            if same and (labels := class_labels(adapter, outputs, batch)) is not None:
                reference.labels += labels.tolist()
                reference.answers += outputs.argmax(1).tolist()
            divergences.extend(adapter.divergence(outputs, expected).tolist())
            if adapter.is_logits(expected):
                agreements.extend((outputs.argmax(1) == expected.argmax(1)).tolist())
            yield outputs, batch

    stream = results()
    score = adapter.score(stream)
    deque(stream, maxlen=0)  # without labels, `score` may stop at the first batch
    return (
        None if score is None else float(score),
        sum(agreements) / len(agreements) if agreements else None,
        sum(divergences) / len(divergences),
    )
