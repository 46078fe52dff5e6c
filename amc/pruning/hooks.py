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
TRANSPOSED_ARGUMENTS = (*ARGUMENTS[:-1], "output_padding", "groups", "dilation")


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

    @property
    def reaches(self) -> list[int]:
        """From the kernel's first tap to its last, along each axis."""
        kernel = self.arguments["weight"].shape[2:]
        return [d * (k - 1) for d, k in zip(self.per_axis("dilation", 1), kernel, strict=True)]

    @property
    def paddings(self) -> list[int]:
        """Of both sides together, along each axis."""
        if isinstance(padding := self.arguments.get("padding"), str):
            return [reach * (padding == "same") for reach in self.reaches]
        return [2 * side for side in self.per_axis("padding", 0)]

    def coverage(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """What a convolution's taps read, on average over the positions of its output.

        A tap reads zeros in the padding, and between the inputs of a transposed convolution. The
        results are each tap's mean input, zeros included, as (channels, taps), and the share of
        positions at which two taps both read the input, as (taps, taps).
        """
        x = self.arguments["input"]
        means, overlap = x.mean(0), x.new_ones(1, 1)
        strides, dilations = self.per_axis("stride", 1), self.per_axis("dilation", 1)
        for axis, (reach, padding) in enumerate(zip(self.reaches, self.paddings, strict=True)):
            offsets = np.arange(0, reach + 1, dilations[axis])[:, None] - padding // 2
            size, length = x.shape[axis + 2], output.shape[axis + 2]
            transposed = self.layer.kind == "transposed"
            sparse, dense = (size, length) if transposed else (length, size)
            places = offsets + strides[axis] * np.arange(sparse)
            taps, steps = np.nonzero((places >= 0) & (places < dense))
            places = places[taps, steps]
            reads, writes = x.new_zeros(len(offsets), size), x.new_zeros(len(offsets), length)
            reads[taps, steps if transposed else places] = 1
            writes[taps, places if transposed else steps] = 1
            means = means.movedim(1, -1) @ reads.mT / length
            overlap = torch.kron(overlap, writes @ writes.mT / length)
        return means.flatten(1), overlap

    def patches(self, x: Tensor, positions: Tensor) -> Tensor:
        """What a convolution reads of `x` for those rows of its output: (positions, columns)."""
        strides, dilations = self.per_axis("stride", 1), self.per_axis("dilation", 1)
        reaches, totals = self.reaches, self.paddings
        if any(totals):
            x = F.pad(x, [side for t in reversed(totals) for side in (t // 2, t - t // 2)])
        x = x.movedim(1, -1)
        for axis, reach in enumerate(reaches):
            x = x.unfold(axis + 1, reach + 1, strides[axis])[..., :: dilations[axis]]
        index = np.unravel_index(positions.cpu().numpy(), x.shape[: len(reaches) + 1])
        return x[index].flatten(1)


class LayerHook(TorchFunctionMode):
    """While active, `visit` runs in place of each of the given layers and returns its output.

    A layer that the model does not have is passed over. Layers are known by their weights, so
    subclasses, functional calls and modules that pad for themselves are all seen with the input
    that the operator really gets.
    """

    def __init__(
        self, model: nn.Module, layers: Iterable[Layer], visit: Callable[[Call], Tensor]
    ) -> None:
        super().__init__()
        self.layers = by_weight(model, layers)
        self.visit = visit
        self.pooled: tuple[Tensor, Tensor, int] | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in OPERATORS:
            names = TRANSPOSED_ARGUMENTS if func in TRANSPOSED else ARGUMENTS
            arguments = dict(zip(names, args, strict=False)) | kwargs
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


def by_weight(model: nn.Module, layers: Iterable[Layer]) -> dict[int, Layer]:
    """Those of the original's layers that `model` has too, by the id of their weight there."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    return {id(weights[layer.weight]): layer for layer in layers if layer.weight in weights}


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
