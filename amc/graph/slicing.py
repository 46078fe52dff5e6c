"""Copy a model with fewer channels."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from amc.graph.channels import Ids
from amc.graph.copying import clone

Dim = Ids | None
"""The id of each index along one dimension of a tensor, or None where the size cannot change.

The second dimension of a grouped convolution's weight has one row of ids for each group.
"""
Mask = NDArray[np.bool_]


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers; a shared one appears once."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def dotted(*parts: object) -> str:
    """Join the parts of a name as a state dict does. The root's name is empty."""
    return ".".join(filter(None, map(str, parts)))


def copy_with(model: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """A deep copy in which `replace(name, tensor)` stands for each parameter and buffer."""
    return clone(model, {id(t): replace(name, t) for name, t in named_tensors(model).items()})


def size(dim: Ids, kept: Mask) -> int:
    """How long a dimension is when only the ids marked in `kept` stay."""
    return int(kept[np.atleast_2d(dim)[0]].sum())


def cut(tensor: Tensor, dims: list[Dim], kept: Mask) -> Tensor:
    """A copy of `tensor` with only the kept indices, in the same memory format."""
    result = whole = tensor.detach()
    # Last dimension first: a grouped one needs the rows of all its groups still in place.
    for axis, dim in reversed(list(enumerate(dims))):
        if dim is None or (mask := kept[dim]).all():
            continue
        index = torch.from_numpy(mask.nonzero()[-1]).to(tensor.device)
        if dim.ndim == 1:
            result = result.index_select(axis, index)
        else:
            rows = index.view(len(dim), -1).repeat_interleave(len(result) // len(dim), 0)
            result = result.take_along_dim(rows.view(*rows.shape, *[1] * (result.ndim - 2)), 1)
    if result is whole:
        result = whole.clone()
    elif result.stride() != (strides := _strides_like(whole, result.shape)):
        result = result.new_empty_strided(result.shape, strides).copy_(result)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(result, tensor.requires_grad)
    return result


def _strides_like(tensor: Tensor, shape: torch.Size) -> tuple[int, ...]:
    # The stride between channels tells the formats apart even for a 1×1 kernel.
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    last = tensor.ndim in formats and tensor.stride(1) == 1 and tensor.stride(-1) != 1
    layout = formats[tensor.ndim] if last else torch.contiguous_format
    return torch.empty(shape, device="meta", memory_format=layout).stride()
