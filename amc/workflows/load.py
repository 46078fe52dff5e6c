"""`amc.load`, and the saved run that the other verbs open."""

from pathlib import Path
from typing import Any

from torch import nn

from amc.compression.packed import SUFFIX, read_packed
from amc.data import Samples
from amc.data.images import NoPreprocessing
from amc.data.resizing import Size
from amc.envs.adapters import Adapter, rebuild, resolve
from amc.envs.adapters.named import NamedAdapter
from amc.envs.adapters.options import restore_cropping
from amc.envs.adapters.user import build_for
from amc.errors import AmcError
from amc.progress import Progress
from amc.storage.checkpoint import Checkpoint, read_checkpoint


def load(path: str | Path, model: nn.Module | Adapter | None = None) -> nn.Module:
    """The model of the run or `.amcz` file at `path`, on the CPU and in eval mode.

    Nothing is downloaded. A run of a named model needs nothing more. For your own class, pass
    an unpruned instance as `model`: it is not changed, and its weights need not be trained.
    """
    checkpoint = _read(Path(path))
    adapter = _rebuild(checkpoint, pretrained=False) if model is None else resolve(model)
    return checkpoint.restore(build_for(adapter, checkpoint)[1])


class SavedRun:
    """A run's pruned model, with an adapter that reads data as the original did."""

    def __init__(
        self, path: Path, model: str | nn.Module | Adapter | None, weights: str | Path | None
    ) -> None:
        self.path, self.checkpoint = path, (checkpoint := _read(path))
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


def _read(path: Path) -> Checkpoint:
    path = path.expanduser()
    packed = path.is_file() or (path.suffix == SUFFIX and not path.is_dir())
    return read_packed(path) if packed else read_checkpoint(path)


def _rebuild(
    checkpoint: Checkpoint, pretrained: bool, weights: str | Path | None = None
) -> Adapter:
    return rebuild(checkpoint.source, checkpoint.original_preprocessing, pretrained, weights)
