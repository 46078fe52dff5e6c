"""Probes as a folder of ONNX files, to be timed on another machine and brought back."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from torch import nn

from amc.cost.latency.probes import ORIGINAL, build, design, distinct
from amc.cost.latency.runtimes import Runtime
from amc.cost.latency.sheet import read_sheet
from amc.cost.latency.time_probes import MANIFEST, SHEET, sheet
from amc.cost.latency.work import fingerprint, total, work
from amc.data import Batch, Forward
from amc.errors import AmcError
from amc.exporting.onnx_graph import to_onnx
from amc.graph import ChannelGraph
from amc.progress import SILENT, Progress
from amc.storage.files import staged

SCRIPT = "time_probes.py"
LEEWAY = 3
"""How many times as slow as the original a probe may be, or as fast as its work allows."""


def write_probes(
    folder: Path,
    runtime: Runtime,
    model: nn.Module,
    forward: Forward,
    example: Batch,
    graph: ChannelGraph,
    progress: Progress = SILENT,
) -> None:
    """Write the probes, the script that times them and a blank sheet into a new folder."""
    if runtime.name != "onnx":
        raise AmcError("probes are ONNX files: time PyTorch on the machine that runs amc")
    manifest, batch = _manifest(runtime, graph), runtime.batch_of(example)
    with staged(Path(folder)) as stage:
        for file, widths in progress.track(manifest["files"].items(), "export"):
            (stage / file).write_bytes(to_onnx(build(graph, model, widths), forward, batch))
        (stage / SCRIPT).write_bytes((resources.files("amc.cost.latency") / SCRIPT).read_bytes())
        (stage / SHEET).write_text(sheet(dict.fromkeys(manifest["files"], "")), encoding="utf-8")
        (stage / MANIFEST).write_text(json.dumps(manifest) + "\n", encoding="utf-8")


def read_timings(folder: Path, runtime: Runtime, graph: ChannelGraph) -> dict[str, float]:
    """The seconds of each distinct probe. The ONNX files need not have come back."""
    expected = _manifest(runtime, graph)
    _check_manifest(Path(folder), expected)
    path, probes = Path(folder, SHEET), distinct(design(graph))
    found = read_sheet(path, list(expected["files"]))
    milliseconds = dict(zip(probes, found, strict=True))

    # A slip of units or of the decimal point.
    amounts = [total(graph, terms)(list(probes.values())) for terms in work(graph).values()]
    for i, (name, time) in enumerate(milliseconds.items()):
        least = min((amount[i] / amount[0] for amount in amounts if amount[0]), default=1)
        if not least / LEEWAY <= time / milliseconds[ORIGINAL] <= LEEWAY:
            raise AmcError(
                f"{path}: {name}.onnx cannot take {time:g} ms if {ORIGINAL}.onnx takes "
                f"{milliseconds[ORIGINAL]:g} ms: give every row in milliseconds"
            )
    return {name: time / 1e3 for name, time in milliseconds.items()}


def _manifest(runtime: Runtime, graph: ChannelGraph) -> dict[str, Any]:
    return {
        "model": fingerprint(graph),
        "plain": graph.is_plain,
        "batch": runtime.batch,
        "threads": runtime.threads,
        "files": {f"{name}.onnx": list(w) for name, w in distinct(design(graph)).items()},
    }


def _check_manifest(folder: Path, expected: dict[str, Any]) -> None:
    path = folder / MANIFEST
    try:
        found = json.loads(path.read_text(encoding="utf-8-sig"))
        model, batch, files = found["model"], found["batch"], found["files"]
    except OSError as error:
        raise AmcError(
            f"cannot read {path}: {error.strerror}; --timings takes a folder of amc probes"
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise AmcError(f"{path} is damaged: write the probes again with amc probes") from error
    comparable = expected["plain"] or "plain" in found  # see `ChannelGraph.is_plain`
    if comparable and model != expected["model"]:
        raise AmcError(f"the probes in {folder} are of another model or input size")
    if files != expected["files"]:
        raise AmcError(
            f"the probes in {folder} were made with another leave_alone or version of amc: "
            "write them again with amc probes"
        )
    if batch != expected["batch"]:
        raise AmcError(f"the probes in {folder} take batches of {batch}: give --batch {batch}")
