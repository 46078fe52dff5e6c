"""The model to compress, which may be a run's, and what its file must say about it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from amc.compression.packed import pack
from amc.cost.count import count_params
from amc.data import Samples
from amc.data.resizing import Size, resized
from amc.progress import Progress

if TYPE_CHECKING:
    from amc.envs.adapters import Adapter
    from amc.runs import SavedRun


@dataclass(frozen=True, eq=False)
class Source:
    adapter: Adapter
    """Builds the model to compress."""
    pack: Callable[[nn.Module], bytes]
    original_bytes: int
    """Four for each parameter of the model before any pruning."""
    reader: Adapter
    """Reads data as the original did."""
    size: Size | None = None
    """Of the model's images, if they are not the original's."""

    @classmethod
    def of_model(cls, adapter: Adapter) -> Source:
        original = adapter.build()
        packer = partial(pack, original, source=adapter.source, preprocessing=adapter.preprocessing)
        return cls(_building(adapter, original), packer, 4 * count_params(original), adapter)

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
        adapter = _building(run.adapter, run.pruned)
        if run.size and adapter.input_size:
            adapter.input_size = adapter.input_size[0], *run.size
        return cls(adapter, packer, 4 * count_params(original), run.adapter, run.size)

    def samples(self, data: Any, progress: Progress, test: bool = False) -> Samples | None:
        """At the size that the model takes."""
        if (samples := self.reader.samples(data, test, self.adapter.build)) is None:
            return None
        for note in samples.notes:
            progress.note(note)
        return samples.map(partial(resized, size=self.size)) if self.size else samples


def _building(adapter: Adapter, model: nn.Module) -> Adapter:
    adapter = copy.copy(adapter)
    vars(adapter)["build"] = lambda: model
    return adapter
