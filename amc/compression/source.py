"""The model to compress, which may be a run's, and what its file must say about it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from amc.compression.packed import pack
from amc.data import Samples
from amc.data.resizing import Size, resized
from amc.graph.flops import count_params
from amc.progress import Progress

if TYPE_CHECKING:
    from amc.envs.adapters import Adapter
    from amc.workflows.saved import SavedRun


@dataclass(frozen=True, eq=False)
class Source:
    adapter: Adapter
    model: nn.Module
    """The one to compress. A run's is not the one that the adapter builds."""
    pack: Callable[[nn.Module], bytes]
    original_bytes: int
    """Four for each parameter of the model before any pruning."""
    run: SavedRun | None = None

    @classmethod
    def of_model(cls, adapter: Adapter) -> Source:
        original = adapter.build()
        packer = partial(pack, original, source=adapter.source, preprocessing=adapter.preprocessing)
        return cls(adapter, original, packer, 4 * count_params(original))

    @classmethod
    def of_run(cls, run: SavedRun) -> Source:
        saved, original = run.checkpoint, run.unpruned
        packer = partial(
            pack,
            original,
            source=saved.source,
            preprocessing=saved.preprocessing,
            resolution=saved.resolution,
            original_sha256=saved.original_sha256,
        )
        adapter = copy.copy(run.adapter)
        if run.size and adapter.input_size:
            adapter.input_size = adapter.input_size[0], *run.size
        return cls(adapter, run.pruned, packer, 4 * count_params(original), run)

    @property
    def size(self) -> Size | None:
        """Of the model's images, if they are not the original's."""
        return self.run.size if self.run else None

    def samples(self, data: Any, progress: Progress, test: bool = False) -> Samples | None:
        """At the size that the model takes."""
        if self.run:
            samples, size = self.run.samples(data, progress, test), self.size
            return samples.map(partial(resized, size=size)) if samples and size else samples
        samples = self.adapter.samples(data, test, lambda: self.model)
        for note in samples.notes if samples else ():
            progress.note(note)
        return samples
