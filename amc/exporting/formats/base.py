"""What a format is given, what it must provide, and how its file is compared with the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from amc.data import Batch, Forward, Samples
from amc.errors import AmcError
from amc.exporting.onnx_graph import convert
from amc.exporting.program import exporting, named_outputs, needed_inputs, trace

TOLERANCE = 1e-3
"""The largest `Exported.difference` that a float32 file may have. Rounding gives about 1e-6."""

Runner = Callable[[Batch], list[Tensor]]
Pairs = list[tuple[Tensor, Tensor]]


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


@dataclass
class Source:
    """The model to export. It is traced once and converted once, however many files are written."""

    model: nn.Module
    forward: Forward
    example: Batch
    samples: Samples | None
    metadata: dict[str, str]
    """Every file must hold these entries."""

    @cached_property
    def input_names(self) -> list[str]:
        return needed_inputs(self.model, self.forward, self.example)

    @cached_property
    def program(self) -> ExportedProgram:
        return trace(self.model, self.forward, self.example, self.input_names)

    @cached_property
    def onnx(self) -> bytes:
        graph = convert(self.program, self.input_names, dynamic=True)
        for key, value in self.metadata.items():
            graph.metadata_props.add(key=key, value=value)
        return graph.SerializeToString()


class Format(ABC):
    """One kind of exported file."""

    file: str
    """The file's name."""
    min_samples = 0
    """How many real inputs it needs for calibration."""

    @abstractmethod
    def write(self, source: Source, path: Path) -> None:
        """Write the model and its metadata to `path`, and leave no other file."""

    @abstractmethod
    def open(self, source: Source, path: Path) -> Runner:
        """Load the file as a function from a batch to its output tensors."""

    @abstractmethod
    def read_metadata(self, path: Path) -> dict[str, str]:
        """The entries of an earlier export. Any other file has none."""

    def verify(self, source: Source, path: Path) -> Exported:
        """Raise unless the file gives the model's outputs, at other batch sizes than the traced."""
        batches = [
            tree_map_only(Tensor, partial(_take, rows), source.example) for rows in ([0], [1, 0, 1])
        ]
        if not (error := difference(self.compare(source, path, batches))) <= TOLERANCE:
            raise AmcError(
                f"nothing was written: the outputs of {path.name} differ from the model's by "
                f"{error:.1%}"
            )
        return Exported(path, path.stat().st_size, error)

    def compare(self, source: Source, path: Path, batches: list[Batch]) -> Pairs:
        """Each output of the file beside the model's, over all the batches."""
        with exporting(f"{path.name}, which does not run"):
            run = self.open(source, path)
            found = [run(batch) for batch in batches]
        with exporting("the model, which does not run at every batch size"):
            outputs = [source.forward(source.model, batch) for batch in batches]
        wanted = [list(named_outputs(each, ()).values()) for each in outputs]
        if [x.shape for x in tree_leaves(found)] != [x.shape for x in tree_leaves(wanted)]:
            raise AmcError(f"nothing was written: the outputs of {path.name} have other shapes")
        return list(zip(_joined(found), _joined(wanted), strict=True))


def difference(pairs: Pairs) -> float:
    floats = ((a.float(), b.float()) for a, b in pairs)
    return max(float((a - b).norm() / b.norm().clamp_min(1e-12)) for a, b in floats)


def _take(rows: list[int], x: Tensor) -> Tensor:
    x = x.cpu().float() if x.is_floating_point() else x.cpu()
    return x[rows] if x.shape[:1] == (2,) else x


def _joined(batches: list[list[Tensor]]) -> Iterator[Tensor]:
    """By output. One whose samples are not in its first dimension is flattened."""
    for parts in zip(*batches, strict=True):
        regular = parts[0].ndim and len({part.shape[1:] for part in parts}) == 1
        joined = torch.cat([part if regular else part.flatten() for part in parts])
        yield joined.nan_to_num(0, 0, 0)  # masked scores are infinite on both sides
