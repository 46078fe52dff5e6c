"""Random changes to images. The teacher sees the same ones, so only class labels must follow."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from amc import parallel
from amc.data.resizing import image_size, is_images

CROP = 5 / 7
MIN_SIDE = 128
ZOOM, SKEW, COLOUR = 0.5, 0.2, 0.4
MIXED = 0.9
"""The share of the images that are mixed."""


def augment(batch: Any, small: bool, generator: torch.Generator, shift: float = 1 / 8) -> Any:
    """Move every image in the batch by up to `shift` of its side, and flip colour ones at random.

    With `small`, large images are cut to half their area instead, which halves the time a step.
    """
    if image_size(batch) is None:
        return batch
    count, channels, *size = next(filter(is_images, tree_leaves(batch))).shape
    count, part = count * parallel.size(), parallel.part(count * parallel.size())
    if small and min(size) >= MIN_SIDE:
        pad, crop = 0, [round(side * CROP / 32) * 32 for side in size]
    else:
        pad, crop = int(min(size) * shift), size
    corners = [
        torch.randint(side + 2 * pad - cut + 1, (count,), generator=generator)[part].tolist()
        for side, cut in zip(size, crop, strict=True)
    ]
    flips = (torch.rand(count, generator=generator) < 0.5 * (channels == 3))[part].tolist()

    def transform(x: Tensor) -> Tensor:
        x = F.pad(x, [pad] * 4, "reflect") if pad else x
        cuts = [i[:, y : y + crop[0], z : z + crop[1]] for i, y, z in zip(x, *corners, strict=True)]
        return torch.stack([i.flip(-1) if f else i for i, f in zip(cuts, flips, strict=True)])

    return _on_images(transform, batch)


def warp(batch: Any, generator: torch.Generator) -> Any:
    """Zoom in or out, stretch and turn a little, and change a colour image's contrast and tint."""
    if (draws := _draws(batch, 10, generator)) is None:
        return batch
    skew, zoom, contrast, brightness, tint = (2 * draws - 1).split([4, 1, 1, 1, 3], 1)
    matrices = torch.eye(2).to(draws) + SKEW * skew.view(-1, 2, 2)
    matrices = F.pad(matrices * (ZOOM * zoom[..., 0]).exp(), (0, 1))

    def transform(x: Tensor) -> Tensor:
        grid = F.affine_grid(matrices, list(x.shape), align_corners=False)
        x = F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
        if x.shape[1] != 3:
            return x
        spread = x.std((1, 2, 3), keepdim=True)
        return x * (COLOUR * contrast).exp() + COLOUR * spread * (brightness + tint / 2)

    return _on_images(transform, batch)


def mix(batch: Any, generator: torch.Generator) -> tuple[Any, Tensor | None]:
    """Blend some images with their partner, and give others a box out of it (mixup and CutMix).

    Also returns the share of each image that is its own, at least a half.
    """
    if (draws := _draws(batch, 4, generator)) is None:
        return batch, None
    kind, amount, top, left = draws.split(1, 1)
    rows, columns = (torch.linspace(0, 1, side).to(draws) for side in image_size(batch) or ())
    side = (amount / 2).sqrt()
    rows, columns = rows[:, None] - top * (1 - side), columns - left * (1 - side)
    box = (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)
    other = (kind < MIXED / 2) * amount / 2 + (kind > 1 - MIXED / 2) * box
    return _on_images(lambda x: x.lerp(partners(x), other), batch), 1 - other.mean((1, 2, 3))


def partners(x: Tensor) -> Tensor:
    """Samples 0 and 1 change places, then 2 and 3, and so on."""
    return x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def _on_images(transform: Callable[[Tensor], Tensor], batch: Any) -> Any:
    return tree_map(lambda leaf: transform(leaf) if is_images(leaf) else leaf, batch)


def _draws(batch: Any, count: int, generator: torch.Generator) -> Tensor | None:
    """Uniform numbers for each image, as (images, count, 1, 1); None if there are no images."""
    if image_size(batch) is None:
        return None
    images = next(filter(is_images, tree_leaves(batch)))
    total = len(images) * parallel.size()
    return torch.rand(total, count, 1, 1, generator=generator)[parallel.part(total)].to(images)
