"""See a model's layers as matrix products, and step in when one runs.

A layer computes `y = W x` for each convolution group, where `x` is one *patch*: the inputs under
the kernel at one position.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from amc.graph.channels import Layer

CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
OPERATORS = {*CONVOLUTIONS, *TRANSPOSED, F.linear}
POOLS = {F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d, F.avg_pool2d}
MEANS = {torch.mean, Tensor.mean}
POOLS |= MEANS
ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation")


@dataclass
class Call:
    """One call of a layer."""

    layer: Layer
    run: Callable[[], Tensor]
    arguments: dict[str, Any]
    unpooled: Tensor | None
    """The feature map, if the input is its global average."""

    def rows(self, tensor: Tensor) -> Tensor:
        """The layer's input or output as (positions, channels)."""
        channels_last = tensor if self.layer.kind == "linear" else tensor.movedim(1, -1)
        return channels_last.flatten(0, -2)

    def per_axis(self, name: str, default: int) -> list[int]:
        """A convolution's argument, with a value for each axis of the kernel."""
        axes = self.arguments["weight"].dim() - 2
        return np.broadcast_to(self.arguments.get(name, default), axes).tolist()

    def patches(self, x: Tensor, positions: Tensor) -> Tensor:
        """What a convolution reads of `x` for those rows of its output: (positions, columns)."""
        kernel = self.arguments["weight"].shape[2:]
        strides, dilations = self.per_axis("stride", 1), self.per_axis("dilation", 1)
        reaches = [d * (k - 1) for d, k in zip(dilations, kernel, strict=True)]
        if isinstance(padding := self.arguments.get("padding"), str):
            totals = [reach * (padding == "same") for reach in reaches]
        else:
            totals = [2 * side for side in self.per_axis("padding", 0)]
        if any(totals):
            x = F.pad(x, [side for t in reversed(totals) for side in (t // 2, t - t // 2)])
        x = x.movedim(1, -1)
        for axis, reach in enumerate(reaches):
            x = x.unfold(axis + 1, reach + 1, strides[axis])[..., :: dilations[axis]]
        index = np.unravel_index(positions.cpu().numpy(), x.shape[: len(kernel) + 1])
        return x[index].flatten(1)


class Tap(TorchFunctionMode):
    """While active, `visit` runs in place of each of the given layers and returns its output.

    Layers are known by their weights, so subclasses, functional calls and modules that pad for
    themselves are all seen with the input that the operator really gets.
    """

    def __init__(
        self, model: nn.Module, layers: Iterable[Layer], visit: Callable[[Call], Tensor]
    ) -> None:
        super().__init__()
        self.layers = {id(model.get_parameter(layer.weight)): layer for layer in layers}
        self.visit = visit
        self.pooled: tuple[Tensor, Tensor, int] | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in OPERATORS:
            arguments = dict(zip(ARGUMENTS, args, strict=False)) | kwargs
            if layer := self.layers.get(id(arguments["weight"])):
                unpooled = self._unpooled(arguments["input"])
                return self.visit(Call(layer, lambda: func(*args, **kwargs), arguments, unpooled))
        output = func(*args, **kwargs)
        if func in POOLS and args and _pools_positions(func, args, kwargs):
            self.pooled = args[0], output, args[0]._version + output._version
        return output

    def _unpooled(self, x: Tensor) -> Tensor | None:
        if self.pooled is None:
            return None
        before, after, version = self.pooled
        same = x.data_ptr() == after.data_ptr() and x.shape[:2] == before.shape[:2]
        untouched = before._version + after._version == version
        return before if same and untouched and after.numel() == x.shape[:2].numel() else None


def _pools_positions(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an average is over the positions of a map (samples, channels, ...)."""
    rank = args[0].dim()
    if func not in MEANS or rank < 3:
        return rank > 2
    over = args[1] if len(args) > 1 else kwargs.get("dim")
    return over is not None and {int(axis) % rank for axis in np.ravel(over)} == {*range(2, rank)}


def pick(total: int, count: int, generator: torch.Generator) -> Tensor:
    """Up to `count` different positions out of `total`."""
    return torch.randperm(total, generator=generator)[:count]
