"""Files that run without this package. Each is compared with the model before it is written."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from amc.data import Batch, Forward, Samples
from amc.data.seeding import seeded
from amc.errors import AmcError
from amc.exporting.destination import MARK, WEIGHTS_HASH, replacing
from amc.exporting.formats import FORMATS
from amc.exporting.formats.base import Exported, Format, Source
from amc.model.device import portable
from amc.progress import SILENT, Progress
from amc.storage.changes import weights_hash


def export(
    model: nn.Module,
    forward: Forward,
    example: Batch,
    folder: Path,
    formats: Sequence[str] = ("onnx", "pt2"),
    int8: bool = False,
    samples: Samples | None = None,
    preprocessing: dict[str, Any] | None = None,
    progress: Progress = SILENT,
) -> list[Exported]:
    """Write `forward(model, batch)` into `folder`, for batches like `example` (of two samples).

    No file is written unless all of them pass, and none but an earlier export is replaced.
    """
    names = [*formats, "int8"] if int8 else formats
    if unknown := [name for name in names if name not in FORMATS]:
        raise AmcError(f"unknown format {unknown[0]!r}: use {' or '.join(FORMATS)}")
    if not names:
        raise AmcError(f"there is nothing to export: choose {' or '.join(FORMATS)}")
    chosen: dict[str, Format] = {x: resolve_name(FORMATS[x])() for x in FORMATS if x in names}
    for name, each in chosen.items():
        if len(samples or ()) < (needed := each.min_samples):
            raise AmcError(
                f"{name} is calibrated on real inputs: give --data, with {needed} or more"
            )

    folder, written = Path(folder).expanduser(), []
    files = [each.file for each in chosen.values()]
    metadata = {MARK: json.dumps(preprocessing), WEIGHTS_HASH: weights_hash(model)}
    with replacing(folder, files) as stage, seeded(0), torch.no_grad():
        source = Source(portable(model), forward, example, samples, metadata)
        for each in progress.track(chosen.values(), "export"):
            progress.status(each.file)
            each.write(source, stage / each.file)
            written.append(replace(each.verify(source, stage / each.file), path=folder / each.file))
    return written
