"""Open a saved run: load its model, or measure it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amc.artifacts.changes import weights_hash
from amc.artifacts.checkpoint import Checkpoint, read_checkpoint
from amc.envs.adapters import Adapter, rebuild, resolve
from amc.envs.adapters.files import users_code
from amc.envs.subject import check_score
from amc.errors import AmcError
from amc.measure import measure
from amc.progress import SILENT, Progress
from amc.runtime import pick_device
from amc.summary import Figures


@dataclass(frozen=True)
class Evaluation:
    models: dict[str, Figures]
    """By name: original, if it was at hand, and pruned."""
    metric: str
    samples: int


def load(path: str | Path, model: nn.Module | Adapter | None = None) -> nn.Module:
    """The pruned model of the run at `path`, on the CPU and in eval mode. Nothing is downloaded.

    A run of a named model needs nothing more. For your own class, pass an unpruned instance as
    `model`: it is not changed, and its weights need not be trained.
    """
    checkpoint = read_checkpoint(Path(path).expanduser())
    adapter = _rebuild(checkpoint, pretrained=False) if model is None else resolve(model)
    return checkpoint.restore(adapter.build())


def evaluate(
    path: Path,
    data: Any,
    model: str | None = None,
    weights: Path | None = None,
    device: str | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """Measure the run at `path` on `data`, beside the original if its weights can be had."""
    target = pick_device(device)
    checkpoint = read_checkpoint(path.expanduser())
    if model is None:
        adapter = _rebuild(checkpoint, pretrained=weights is not None, weights=weights)
    else:
        saved = checkpoint.preprocessing or {}
        adapter = resolve(model, weights, *map(saved.get, ("input_size", "mean", "std")))
    built = adapter.build()
    pruned = checkpoint.restore(built).float()
    is_original = weights_hash(built) == checkpoint.original_sha256
    if weights is not None and not is_original:
        raise AmcError(f"{weights} does not hold the weights that {path} was pruned from")

    samples = adapter.samples(data, test=True)
    if samples is None:
        raise AmcError("there is nothing to measure on: give --data")
    for note in samples.notes:
        progress.note(note)
    example = adapter.example(samples)
    with torch.no_grad(), users_code("running the model on the data"):
        adapter.forward(pruned, example)
    check_score(adapter, pruned, samples, "cpu")

    try:
        original = built if is_original else _published_original(checkpoint, model)
    except AmcError as reason:
        progress.note(f"The original is left out: {reason}")
        alone = measure(adapter, pruned, {}, samples, target, progress)
        figures = {"pruned": replace(alone["original"], agreement=None)}
    else:
        figures = measure(adapter, original, {"pruned": pruned}, samples, target, progress)
    return Evaluation(figures, adapter.metric, len(samples))


def _rebuild(checkpoint: Checkpoint, pretrained: bool, weights: Path | None = None) -> Adapter:
    return rebuild(checkpoint.source, checkpoint.preprocessing, pretrained, weights)


def _published_original(checkpoint: Checkpoint, model: str | None) -> nn.Module:
    if model is not None:
        raise AmcError(f"{model} does not have the weights that were pruned: give --weights")
    original = _rebuild(checkpoint, pretrained=True).build()
    if weights_hash(original) != checkpoint.original_sha256:
        raise AmcError("its published weights are no longer those that were pruned")
    return original
