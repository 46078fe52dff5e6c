"""The class that users extend to plug in a model."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from amc.data import Batch, Samples
from amc.data.arrays import from_npz
from amc.data.batches import default_forward, targets_of
from amc.data.datasets import from_object
from amc.data.folders import from_folder
from amc.data.images import Preprocessing
from amc.data.samples import CHUNK
from amc.errors import AmcError, users_code
from amc.graph.copying import clone, move
from amc.graph.transient import stateless
from amc.model.kinds import Classes, Outputs
from amc.model.task import Task

PREPROCESSING = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")

Build = Callable[[], nn.Module]
"""A function that gives the model, which the caller must neither change nor run."""


class Adapter(ABC):
    """How to build a model, feed it and judge it. Only `build` is required.

        class Mine(amc.Adapter):
            def build(self):
                return MyNet()

            def forward(self, model, batch):
                return model(batch["left"], batch["right"])

    What the outputs mean is settled from the samples, wherever these methods are not overridden.
    """

    metric: str = "top-1"
    """The name of what `score` measures."""
    leave_alone: Sequence[str] = ()
    """Names or globs of modules that must not be pruned."""

    input_size: Sequence[int] | None = None
    """The input's (C, H, W). With `mean` and `std`, it says how image files become inputs."""
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    crop_pct: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    transform: Callable[..., Any] | None = None
    """A function from a PIL image to one input. It replaces the six attributes above."""

    name: str = ""
    """The name for the run's folder. By default, it is the name of the class."""
    source: Mapping[str, Any] = {}
    """Where the model came from, as JSON. `resolve` fills it in."""
    _knows_outputs = True
    """Whether an overridden `is_logits` is certain. If not, the samples settle the question."""

    @abstractmethod
    def build(self) -> nn.Module:
        """The trained model, with the same weights every time."""

    def data(self) -> Any:
        """The data to use when the caller passes none: a path, tensor, Dataset or DataLoader."""
        return None

    def test_data(self) -> Any:
        """The data for the final metrics and `amc eval`, which no model was trained on."""
        return None

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Run the model on a batch."""
        return default_forward(model, batch)

    def labels(self, batch: Batch) -> Tensor | None:
        """The class index of each sample, if the batch has them."""
        labels = targets_of(batch)
        if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point():
            return None
        return labels.long()

    def is_logits(self, outputs: Any) -> bool:
        """Whether the outputs are class scores. Override it where the data cannot show that."""
        if not isinstance(outputs, Tensor):
            return False
        return outputs.ndim == 2 and outputs.shape[1] > 1 and outputs.is_floating_point()

    def divergence(self, outputs: Any, reference: Any) -> Tensor:
        """How far each sample's outputs are from the original's: differentiable, 0 when equal."""
        kind = Classes() if self.is_logits(reference) else Outputs()
        return kind.divergence(outputs, reference)

    def score(self, results: Iterable[tuple[Any, Batch]]) -> float | None:
        """The metric over pairs of (outputs, batch), from 0 to 1 (best); None if there is none."""
        return Task(self.forward, Classes(), given_targets=self.labels).score(results)

    @property
    def preprocessing(self) -> dict[str, Any] | None:
        """The preprocessing as JSON; None if it is unknown or is the adapter's own code."""
        if self.input_size is None or self.transform is not None:
            return None
        values = {key: getattr(self, key) for key in PREPROCESSING}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}

    def samples(self, data: Any, test: bool = False, build: Build | None = None) -> Samples | None:
        """`data`, or else the adapter's own. `test` picks `test_data()`, and val/ beside a train/.

        Labels in files are matched to the classes of the model that `build` gives.
        """
        own = self.test_data if test else self.data
        if data is None and callable(own):  # a subclass may have an attribute of that name
            with users_code(f"the adapter's {'test_data' if test else 'data'}()"):
                data = own()
        if data is None:
            return None
        if not isinstance(data, str | os.PathLike):
            samples = from_object(data)
            if not len(samples):
                raise AmcError("the data is empty")
            return samples
        path = Path(data).expanduser()
        settings = {key: getattr(self, key) for key in PREPROCESSING}
        preprocessing = Preprocessing(**settings, transform=self.transform)
        build = build or self.build
        count_classes = partial(self._count_classes, build)
        classify = partial(self._classify, build)
        if os.path.isdir(path):  # noqa: PTH112 - pathlib raises for a name that is too long
            return from_folder(path, preprocessing, count_classes, classify, test)
        if not os.path.exists(path):  # noqa: PTH110
            raise AmcError(f"no such folder or file: {path}")
        if path.suffix.lower() != ".npz":
            raise AmcError(f"data must be a folder of images or an .npz file, not {path}")
        return from_npz(path, preprocessing, count_classes)

    def example(self, samples: Samples | None) -> Batch:
        """A batch of two, for tracing."""
        if samples is not None:
            return samples[[0, min(1, len(samples) - 1)]].batch()
        if self.input_size is None:
            raise AmcError("the model's input size is unknown: give --input-size or --data")
        return torch.randn(2, *self.input_size, generator=torch.Generator().manual_seed(0))

    def _count_classes(self, build: Build, batch: Batch) -> int | None:
        [outputs] = self._outputs(build, [batch])
        return outputs.shape[1] if self.is_logits(outputs) else None

    def _classify(self, build: Build, samples: Samples) -> list[int]:
        return torch.cat(self._outputs(build, samples.batches(CHUNK))).argmax(1).tolist()

    @torch.no_grad()
    def _outputs(self, build: Build, batches: Iterable[Batch]) -> list[Any]:
        model = move(clone(build()), "cpu").eval()
        with users_code("running the model on the data"):
            return [self.forward(model, batch) for batch in batches]


def task_of(adapter: Adapter) -> Task:
    """What the adapter says of its model. The samples settle the rest."""

    def own(method: str) -> Any:
        overridden = getattr(type(adapter), method) is not getattr(Adapter, method)
        return getattr(adapter, method) if overridden or method in vars(adapter) else None

    def forward(model: nn.Module, batch: Batch) -> Any:
        """Batches are used many times, so a model that changes its input in place gets a copy."""
        return stateless(adapter.forward)(model, tree_map_only(Tensor, torch.clone, batch))

    return Task(
        forward,
        is_logits=own("is_logits") if adapter._knows_outputs else None,
        given_targets=own("labels") or targets_of,
        own_divergence=own("divergence"),
        own_score=own("score"),
        own_metric=adapter.metric if own("score") else None,
    )
