"""Open a saved run: load its model, measure it, or export it."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from amc.compression.packed import read_packed
from amc.compression.result import SUFFIX
from amc.compression.source import Source
from amc.cost.latency import Runtime, time_files
from amc.data import Samples
from amc.data.images import NoPreprocessing
from amc.data.resizing import Size, resized
from amc.envs.adapters import Adapter, rebuild, resolve, task_of
from amc.envs.adapters.named import NamedAdapter, in_registry
from amc.envs.adapters.options import restore_cropping
from amc.envs.adapters.user import build_for
from amc.errors import AmcError, users_code
from amc.exporting.program import portable
from amc.graph.transient import find_transient
from amc.model.device import pick_device, working
from amc.model.evidence import Evidence, settle
from amc.model.traced import check_score
from amc.progress import SILENT, Progress
from amc.report.summary import Figures
from amc.settings import names_code
from amc.storage.checkpoint import Checkpoint, read_checkpoint
from amc.storage.files import MANIFEST, best_so_far
from amc.workflows.measure import measure

if TYPE_CHECKING:
    from amc.exporting.writer import Exported


@dataclass(frozen=True)
class Evaluation:
    models: dict[str, Figures]
    """By name: original, if it was at hand, and pruned."""
    metric: str
    samples: int
    on_own_data: bool
    """Whether the samples are the adapter's `data()`, for lack of test data."""


def load(path: str | Path, model: nn.Module | Adapter | None = None) -> nn.Module:
    """The model of the run or `.amcz` file at `path`, on the CPU and in eval mode.

    Nothing is downloaded. A run of a named model needs nothing more. For your own class, pass
    an unpruned instance as `model`: it is not changed, and its weights need not be trained.
    """
    checkpoint = _read(Path(path))
    adapter = _rebuild(checkpoint, pretrained=False) if model is None else resolve(model)
    return checkpoint.restore(build_for(adapter, checkpoint)[1])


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


def export(
    path: str | Path,
    data: Any = None,
    *,
    model: str | nn.Module | Adapter | None = None,
    weights: str | Path | None = None,
    out: str | Path | None = None,
    formats: Sequence[str] = ("onnx", "pt2"),
    int8: bool = False,
    progress: Progress = SILENT,
) -> "list[Exported]":
    """Write the run at `path` as files that need no AMC, into `out` or else the run's folder.

    `data` calibrates `int8`, and shows the inputs of a model whose input size is not known.
    """
    from amc.exporting import writer as files  # ONNX takes a second or two to import
    from amc.exporting.destination import default_folder

    run = SavedRun(Path(path), model, weights)
    del run.unpruned  # or it would stay in memory beside the exporters' copies
    adapter, shrink = run.adapter, partial(resized, size=run.size)
    needed = int8 or data is not None or adapter.input_size is None
    samples = run.samples(data, progress) if needed or _has_own_inputs(adapter) else None
    if samples is None and adapter.input_size is None:
        raise AmcError("the run does not say what its model's inputs look like: give --data")
    example = shrink(adapter.example(samples))
    find_transient(run.pruned, adapter.forward, example)
    with torch.no_grad(), users_code("running the model on the data"):
        adapter.forward(run.pruned, example)
    written = files.export(
        run.pruned,
        adapter.forward,
        example,
        Path(out or default_folder(Path(path), run.pruned)),
        [formats] if isinstance(formats, str) else formats,
        int8,
        samples and samples.map(shrink),
        run.checkpoint.preprocessing,
        progress,
    )
    return _timed(written, example, Path(path).expanduser(), progress) if int8 else written


def _timed(
    files: "list[Exported]", example: Any, run: Path, progress: Progress
) -> "list[Exported]":
    """int8 is not always quicker, so the ONNX files are timed as the run timed its models."""
    runtime, paths = Runtime(), [x.path for x in files if x.path.suffix == ".onnx"]
    with suppress(OSError, ValueError, LookupError, TypeError):  # a run needs only its checkpoint
        settings = json.loads((run / "settings.json").read_bytes())
        if settings["runtime"] == "onnx":
            runtime = Runtime("onnx", settings["threads"], settings["batch"])
    try:
        seconds = time_files(runtime, paths, example)
    except AmcError as error:
        progress.note(f"Not timed: {error}")
        return files
    return [
        replace(x, seconds=seconds[x.path], runtime=str(runtime)) if x.path in paths else x
        for x in files
    ]


class SavedRun:
    """A run's pruned model, with an adapter that reads data as the original did."""

    def __init__(
        self, path: Path, model: str | nn.Module | Adapter | None, weights: str | Path | None
    ) -> None:
        self.checkpoint = checkpoint = _read(path)
        self.size: Size | None = None
        if checkpoint.resolution:
            height, width = checkpoint.resolution["pruned"]
            self.size = height, width
        if model is None:
            self.adapter = _rebuild(checkpoint, pretrained=weights is not None, weights=weights)
        else:
            saved = checkpoint.original_preprocessing
            self.adapter = resolve(model, weights, *map(saved.get, ("input_size", "mean", "std")))
            if isinstance(self.adapter, NamedAdapter):
                restore_cropping(self.adapter, saved)
        self.adapter, self.unpruned = build_for(self.adapter, checkpoint)
        """The architecture, which need not have the original's weights."""
        self.pruned = checkpoint.restore(self.unpruned).float()
        self._trained = checkpoint.was_pruned_from(self.unpruned)
        self._own = model is not None
        if weights is not None and not self._trained:
            raise AmcError(f"{weights} does not hold the weights that {path} was pruned from")

    def original(self) -> tuple[Adapter, nn.Module]:
        """The model as it was before pruning, with its weights, and the adapter that built it."""
        if self._trained:
            return self.adapter, self.unpruned
        if self._own:
            name = self.adapter.name
            raise AmcError(f"{name} does not have the weights that were pruned: give --weights")
        adapter = _rebuild(self.checkpoint, pretrained=True)
        self.unpruned = adapter.build()
        if not self.checkpoint.was_pruned_from(self.unpruned):
            raise AmcError("the model's published weights are no longer those that were pruned")
        return adapter, self.unpruned

    def samples(self, data: Any, progress: Progress, test: bool = False) -> Samples | None:
        try:
            # Where the order of class folders is in doubt a trained model is asked, so this one.
            samples = self.adapter.samples(data, test, lambda: self.pruned)
        except NoPreprocessing as error:  # commands on a run have no options for it
            raise AmcError(
                "the run has no preprocessing for images: give --model an adapter with input_size, "
                "mean and std or with a transform, or give preprocessed floats in an .npz"
            ) from error
        for note in samples.notes if samples else ():
            progress.note(note)
        return samples


def run_path(source: object) -> Path | None:
    """The path that `source` is, unless it is a model or names one."""
    if isinstance(source, os.PathLike):
        return Path(source).expanduser()
    if not isinstance(source, str) or in_registry(source) or names_code(source):
        return None
    path = Path(source).expanduser()
    is_run = len(path.parts) > 1 or path.suffix == SUFFIX or os.path.lexists(path / MANIFEST)
    return path if is_run else None


def open_source(path: Path | None, model: Any, weights: Any, *preprocessing: Any) -> Source:
    """The model of the run at `path`, of which `model` is the class; or else `model` itself."""
    if path is None:
        return Source.of_model(resolve(model, weights, *preprocessing))
    if any(option is not None for option in preprocessing):
        raise AmcError("a run brings its own preprocessing: leave out its size, mean and std")
    if path.is_file() or (best_so_far(path) and not (path / MANIFEST).exists()):
        raise AmcError(f"{path} is not the folder of a finished run")
    return Source.of_run(SavedRun(path, model, weights))


def _read(path: Path) -> Checkpoint:
    path = path.expanduser()
    packed = path.is_file() or (path.suffix == SUFFIX and not path.is_dir())
    return read_packed(path) if packed else read_checkpoint(path)


def _has_own_inputs(adapter: Adapter) -> bool:
    """Then a batch may be more than one image of the input size."""
    return type(adapter).data is not Adapter.data


def _rebuild(
    checkpoint: Checkpoint, pretrained: bool, weights: str | Path | None = None
) -> Adapter:
    return rebuild(checkpoint.source, checkpoint.original_preprocessing, pretrained, weights)
