"""The smaller input sizes that a model takes, and its graph at each."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial

import torch

from amc.data import Forward
from amc.data.batches import on_device
from amc.data.resizing import Size, image_size, output_shapes, resized
from amc.errors import AmcError
from amc.graph import ChannelGraph, trace
from amc.model.device import portable
from amc.model.traced import TracedModel

OTHER_SHAPES = "or its outputs then have other shapes"


def pixels(size: Sequence[int] | None) -> str:
    return "×".join(map(str, size or ()))


class Resolutions:
    """Throughout the package, a size of None is the original's own, which is `native` here."""

    def __init__(self, original: TracedModel, forward: Forward, leave_alone: Sequence[str]) -> None:
        self.original, self.forward, self.leave_alone = original, forward, leave_alone
        self.native = image_size(original.example)
        self._graphs: dict[Size | None, ChannelGraph | None] = {None: original.graph}

    @cached_property
    def smaller(self) -> list[Size]:
        """The sizes that the model takes, down to a quarter: in steps of 8 from 224."""
        side = min(self.native or (0,))
        step = 1 << max((side // 24).bit_length() - 1, 0)
        sides = range((side - 1) // step * step, max(side // 4 - 1, 1), -step)
        return [size for size in map(self._scaled, sides) if self._accepts(size)]

    def first(self, resolution: int | str | None) -> Size | None:
        """The largest size that the setting allows. Raises if the model does not take it."""
        if resolution is None or resolution == min(self.native or (0,)):
            return None
        if self.native is None:
            raise AmcError("resolution needs inputs that are images, all of one size")
        if isinstance(resolution, str):
            if self.smaller:
                return None
            native = pixels(self.native)
            raise AmcError(f"the model takes no inputs smaller than {native}, {OTHER_SHAPES}")
        if resolution > min(self.native):
            raise AmcError(f"resolution {resolution} is above the original's {pixels(self.native)}")
        if not self._accepts(size := self._scaled(resolution)) or self.graph(size) is None:
            raise AmcError(f"the model does not take inputs of {pixels(size)}, {OTHER_SHAPES}")
        return size

    def graph(self, size: Size | None) -> ChannelGraph | None:
        """None where the model cannot be traced at that size, or has other groups there."""
        if size not in self._graphs:
            self._graphs[size], original = None, self.original
            example = on_device(resized(original.example, size), "cpu")
            with suppress(AmcError):
                graph = trace(portable(original.module), self.forward, example, self.leave_alone)
                same = graph.signature()["groups"] == original.graph.signature()["groups"]
                self._graphs[size] = graph if same else None
        return self._graphs[size]

    def _scaled(self, shorter: int) -> Size:
        assert self.native is not None
        height, width = (round(side * shorter / min(self.native)) for side in self.native)
        return height, width

    def _accepts(self, size: Size) -> bool:
        return self._output_shapes(size) == self._native_shapes

    @cached_property
    def _native_shapes(self) -> list[torch.Size] | None:
        return self._output_shapes(None)

    def _output_shapes(self, size: Size | None) -> list[torch.Size] | None:
        run = partial(self.forward, self.original.module)
        return output_shapes(run, resized(self.original.example, size))
