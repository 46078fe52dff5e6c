"""Files that run without this package. Each is compared with the model before it is written."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from amc.data import Batch, Forward, Samples
from amc.data.seeding import seeded
from amc.errors import AmcError
from amc.exporting.destination import FILES, INT8_FILE, MARK, WEIGHTS_HASH, replacing
from amc.exporting.onnx_graph import convert, feed
from amc.exporting.program import exporting, named_outputs, needed_inputs, portable, trace
from amc.exporting.quantize import fragile_nodes, open_session, quantize
from amc.progress import SILENT, Progress
from amc.storage.changes import weights_hash

TOLERANCE = 1e-3
"""Of `Exported.difference` in float32. Rounding gives about 1e-6."""
INT8_TOLERANCE = 0.5
"""Of the error, relative to how much the outputs vary from sample to sample."""
CALIBRATION, COMPARISON, FEWEST, CHUNK, TRIALS = 64, 128, 16, 4, 8

Run = Callable[[Batch], list[Tensor]]


@dataclass(frozen=True)
class Exported:
    """A file that was written, and how it compared with the model."""

    path: Path
    bytes: int
    difference: float
    """`|file - model| / |model|`, of the output in which that is largest."""
    agreement: float | None = None
    """For int8 with one row of scores a sample: how often the highest is the model's."""
    samples: int | None = None
    """For int8: how many samples it was compared on. It was calibrated on others."""
    spared: float | None = None
    """For int8: the share of its operators that stay in float32."""
    seconds: float | None = None
    """For the ONNX files of an int8 export: the time of one batch on `runtime`."""
    runtime: str | None = None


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
    if unknown := [name for name in formats if name not in FILES]:
        raise AmcError(f"unknown format {unknown[0]!r}: use {' or '.join(FILES)}")
    if int8 and (samples is None or len(samples) < FEWEST):
        raise AmcError(f"int8 is calibrated on real inputs: give --data, with {FEWEST} or more")
    files = [file for name, file in FILES.items() if name in formats] + [INT8_FILE] * int8
    if not files:
        raise AmcError(f"there is nothing to export: choose {' or '.join(FILES)}")

    folder = Path(folder).expanduser()
    metadata = {MARK: json.dumps(preprocessing), WEIGHTS_HASH: weights_hash(model)}
    with replacing(folder, files) as stage, seeded(0), torch.no_grad():
        writer = _Writer(portable(model), forward, example, metadata)
        written = []
        for file in progress.track(files, "export"):
            progress.status(file)
            if file == INT8_FILE and samples is not None:
                written.append(writer.int8(stage / file, samples))
            else:
                written.append(writer.float32(stage / file))
    return [replace(each, path=folder / each.path.name) for each in written]


@dataclass
class _Writer:
    """Traces once and converts once, whichever files are asked for."""

    model: nn.Module
    forward: Forward
    example: Batch
    metadata: dict[str, str]

    @cached_property
    def names(self) -> list[str]:
        return needed_inputs(self.model, self.forward, self.example)

    @cached_property
    def program(self) -> ExportedProgram:
        return trace(self.model, self.forward, self.example, self.names)

    @cached_property
    def graph(self) -> bytes:
        graph = convert(self.program, self.names, dynamic=True)
        for key, value in self.metadata.items():
            graph.metadata_props.add(key=key, value=value)
        return graph.SerializeToString()

    def float32(self, path: Path) -> Exported:
        if path.suffix == ".onnx":
            path.write_bytes(self.graph)
        else:
            _save_program(self.program, path, self.metadata)
        batches = [tree_map_only(Tensor, _taking(rows), self.example) for rows in ([0], [1, 0, 1])]
        difference = _difference(self._compare(path, batches))
        if not difference <= TOLERANCE:
            raise AmcError(
                f"nothing was written: the outputs of {path.name} differ from the model's by "
                f"{difference:.1%}"
            )
        return Exported(path, path.stat().st_size, difference)

    def int8(self, path: Path, samples: Samples) -> Exported:
        order = np.random.default_rng(0).permutation(len(samples))  # data is often sorted by class
        cut = min(CALIBRATION, len(samples) // 2)
        calibration, others = samples[order[:cut]], samples[order[cut : cut + COMPARISON]]
        source = path.with_name("float32.onnx")
        source.write_bytes(self.graph)
        graph, trials = onnx.load(source).graph, list(calibration.batches(CHUNK))
        feeds = [feed((node.name for node in graph.input), batch) for batch in trials]
        spared: list[str] = []
        quantize(source, path, feeds)
        if _over_spread(self._scores(path, trials[:TRIALS])) > 0.9 * INT8_TOLERANCE:
            quantize(source, path, feeds, spared := fragile_nodes(source, feeds))

        pairs = self._scores(path, [*others[:1].batches(1), *others[1:].batches(CHUNK)])
        if (ratio := _over_spread(pairs)) > INT8_TOLERANCE:
            raise AmcError(
                f"nothing was written: this model does not survive int8, where its error is "
                f"{ratio:.0%} of its outputs' spread; export it without --int8"
            )
        (found, wanted), *more = pairs
        agreement = None
        if not more and wanted.ndim == 2 and wanted.shape[1] > 1:
            agreement = float((found.argmax(1) == wanted.argmax(1)).double().mean())
        size, share = path.stat().st_size, len(spared) / len(graph.node)
        return Exported(path, size, _difference(pairs), agreement, len(others), share)

    def _scores(self, path: Path, batches: list[Batch]) -> list[tuple[Tensor, Tensor]]:
        """The size of an error in an index means nothing, unless indices are all there is."""
        pairs = self._compare(path, batches)
        scores = [pair for pair in pairs if pair[1].is_floating_point()]
        return scores or [(a.float(), b.float()) for a, b in pairs]

    def _compare(self, path: Path, batches: list[Batch]) -> list[tuple[Tensor, Tensor]]:
        """Each output of the file beside the model's, over all the batches."""
        with exporting(f"{path.name}, which does not run"):
            run = _open_onnx(path) if path.suffix == ".onnx" else _open_program(path, self.names)
            found = [run(batch) for batch in batches]
        with exporting("the model, which does not run at every batch size"):
            outputs = [self.forward(self.model, batch) for batch in batches]
        wanted = [list(named_outputs(each, ()).values()) for each in outputs]
        if [x.shape for x in tree_leaves(found)] != [x.shape for x in tree_leaves(wanted)]:
            raise AmcError(f"nothing was written: the outputs of {path.name} have other shapes")
        return list(zip(_joined(found), _joined(wanted), strict=True))


def _save_program(program: ExportedProgram, path: Path, extras: dict[str, str]) -> None:
    """Without its example, which would be a pickle, and without what says where nodes came from."""
    example, program.example_inputs = program.example_inputs, None
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            for key in ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node"):
                node.meta.pop(key, None)
    with exporting(path.name):
        torch.export.save(program, path, extra_files=extras)
    program.example_inputs = example


def _open_program(path: Path, names: list[str]) -> Run:
    module = torch.export.load(path).module()
    return lambda batch: tree_leaves(module(*map(torch.tensor, feed(names, batch).values())))


def _open_onnx(path: Path) -> Run:
    session = open_session(path.read_bytes())
    return lambda batch: list(map(torch.tensor, session.run(None, feed(session, batch))))


def _taking(rows: list[int]) -> Callable[[Tensor], Tensor]:
    def take(x: Tensor) -> Tensor:
        x = x.cpu().float() if x.is_floating_point() else x.cpu()
        return x[rows] if x.shape[:1] == (2,) else x

    return take


def _joined(batches: list[list[Tensor]]) -> Iterator[Tensor]:
    """By output. One whose samples are not in its first dimension is flattened."""
    for parts in zip(*batches, strict=True):
        regular = parts[0].ndim and len({part.shape[1:] for part in parts}) == 1
        joined = torch.cat([part if regular else part.flatten() for part in parts])
        yield joined.nan_to_num(0, 0, 0)  # masked scores are infinite on both sides


def _over_spread(pairs: list[tuple[Tensor, Tensor]]) -> float:
    """The worst output's error, relative to how much that varies from sample to sample."""
    sizes = ((float((a - b).norm()), float((b - b.mean(0)).norm())) for a, b in pairs)
    return max((error / spread for error, spread in sizes if spread > 0), default=0)


def _difference(pairs: list[tuple[Tensor, Tensor]]) -> float:
    floats = ((a.float(), b.float()) for a, b in pairs)
    return max(float((a - b).norm() / b.norm().clamp_min(1e-12)) for a, b in floats)
