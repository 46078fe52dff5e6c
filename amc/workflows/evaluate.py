"""`amc eval`: measure a saved run."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from amc.data.resizing import resized
from amc.envs.adapters import task_of
from amc.errors import AmcError, users_code
from amc.model.device import pick_device, portable, working
from amc.model.evidence import Evidence, settle
from amc.model.traced import check_score
from amc.progress import SILENT, Progress
from amc.report.summary import Metrics
from amc.workflows.load import SavedRun
from amc.workflows.measure import measure


@dataclass(frozen=True)
class Evaluation:
    models: dict[str, Metrics]
    """By name: original, if it was at hand, and pruned."""
    metric: str
    samples: int
    on_own_data: bool
    """Whether the samples are the adapter's `data()`, for lack of test data."""


def evaluate(
    path: Path,
    data: Any,
    model: str | None = None,
    weights: Path | None = None,
    device: str | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """Measure the run at `path` on `data`, beside the original if its weights can be had."""
    target, run = pick_device(device), SavedRun(path, model, weights)
    adapter, pruned, size = run.adapter, run.pruned, run.size
    samples = run.samples(data, progress, test=True)
    if on_own_data := samples is None:
        with users_code("the adapter's data()"):
            data = adapter.data()
        samples = run.samples(data, progress, test=True)
    if samples is None:
        raise AmcError("there is nothing to measure on: give --data")
    with working(0, device):
        small = samples.map(partial(resized, size=size))
        task = task_of(adapter)
        with users_code("running the model on the data"):
            task.forward(pruned, adapter.example(small))
        check_score(task, pruned, small, "cpu")
        try:
            _, original = run.original()
        except AmcError as reason:
            progress.note(f"The original is left out: {reason}")
            task = settle(task, Evidence.gather(task, portable(pruned), small, "cpu"))
            alone = measure(task, pruned, {}, small, target, progress)["original"]
            figures = {"pruned": replace(alone, agreement=None, resolution=size and list(size))}
        else:
            models, sizes = {"pruned": pruned}, {"pruned": size}
            task = settle(task, Evidence.gather(task, portable(original), samples, "cpu"))
            figures = measure(task, original, models, samples, target, progress, sizes)
    return Evaluation(figures, task.metric, len(samples.without_skipped()), on_own_data)
