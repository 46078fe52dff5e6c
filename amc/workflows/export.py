"""`amc export`: write a saved run as files that need no AMC."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amc.cost.latency import Runtime, time_files
from amc.data.resizing import resized
from amc.envs.adapters import Adapter
from amc.errors import AmcError, users_code
from amc.exporting import writer
from amc.exporting.destination import default_folder
from amc.exporting.writer import Exported
from amc.graph.transient import find_transient
from amc.progress import SILENT, Progress
from amc.workflows.load import SavedRun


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
) -> list[Exported]:
    """Write the run at `path` as files that need no AMC, into `out` or else the run's folder.

    `data` calibrates `int8`, and shows the inputs of a model whose input size is not known.
    """
    int8 = int8 or "int8" in formats
    run = SavedRun(Path(path), model, weights)
    del run.unpruned  # or it would stay in memory beside the exporters' copies
    adapter, shrink = run.adapter, partial(resized, size=run.size)
    needed = int8 or data is not None or adapter.input_size is None
    needed |= type(adapter).data is not Adapter.data  # its batches may hold more than an image
    samples = run.samples(data, progress) if needed else None
    if samples is None and adapter.input_size is None:
        raise AmcError("the run does not say what its model's inputs look like: give --data")
    example = shrink(adapter.example(samples))
    find_transient(run.pruned, adapter.forward, example)
    with torch.no_grad(), users_code("running the model on the data"):
        adapter.forward(run.pruned, example)
    written = writer.export(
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


def _timed(files: list[Exported], example: Any, run: Path, progress: Progress) -> list[Exported]:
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
