"""Random changes to images. The teacher sees the same ones, so only class labels must follow."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from amc.data.resizing import image_size, is_images
from amc.training.team import ALONE, Team

CROP = 5 / 7
MIN_SIDE = 128
ZOOM = 0.0
MIX = 0.0
CUT = 0.0
COLOUR = 0.0


def augment(
    batch: Any, small: bool, generator: torch.Generator, team: Team = ALONE, shift: float = 1 / 8
) -> Any:
    """Move every image in the batch by up to `shift` of its side, and flip colour ones at random.

    With `small`, large images are cut to half their area instead, which halves the time a step.
    """
    if image_size(batch) is None:
        return batch
    count, channels, *size = next(filter(is_images, tree_leaves(batch))).shape
    count, part = count * team.size, team.part(count * team.size)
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


def warp(batch: Any, generator: torch.Generator, team: Team = ALONE) -> Any:
    """Zoom in or out, stretch, turn a little and tint."""
    if image_size(batch) is None:
        return batch
    count = len(next(filter(is_images, tree_leaves(batch)))) * team.size
    draws = 2 * torch.rand(count, 12, generator=generator)[team.part(count)] - 1

    def transform(x: Tensor) -> Tensor:
        d = draws.to(x)
        if ZOOM:
            linear = (torch.eye(2).to(x) + 0.4 * ZOOM * d[:, :4].view(-1, 2, 2)) * (
                ZOOM * d[:, 4, None, None]
            ).exp()
            x = F.grid_sample(
                x,
                F.affine_grid(F.pad(linear, (0, 1)), list(x.shape), False),
                "bilinear",
                "reflection",
                False,
            )
        if COLOUR and x.shape[1] == 3:
            x = (
                x * (COLOUR * d[:, 5, None, None, None]).exp()
                + COLOUR * (d[:, 6, None] + 0.5 * d[:, 7:10])[..., None, None]
            )
        return x

    return _on_images(transform, batch)


def mix(batch: Any, generator: torch.Generator, team: Team = ALONE) -> tuple[Any, Tensor | None]:
    """Blend each image with its neighbour in the batch. Also gives each one's own share."""
    if (size := image_size(batch)) is None:
        return batch, None
    first = next(filter(is_images, tree_leaves(batch)))
    count = len(first) * team.size
    kind, amount, y, x = (
        torch.rand(count, 4, generator=generator)[team.part(count)]
        .to(first)
        .T[..., None, None, None]
    )
    rows, columns = (torch.linspace(0, 1, side).to(first) for side in size)
    side = (amount / 2).sqrt()
    y, x = y * (1 - side), x * (1 - side)
    box = (rows[:, None] >= y) & (rows[:, None] < y + side) & (columns >= x) & (columns < x + side)
    other = (kind < MIX) * amount / 2 + (kind > 1 - CUT) * box
    blended = _on_images(lambda images: images.lerp(partners(images), other), batch)
    return blended, 1 - other.mean((1, 2, 3))


def partners(x: Tensor) -> Tensor:
    """Samples 0 and 1 change places, then 2 and 3, and so on."""
    return x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def _on_images(transform: Callable[[Tensor], Tensor], batch: Any) -> Any:
    return tree_map(lambda leaf: transform(leaf) if is_images(leaf) else leaf, batch)
