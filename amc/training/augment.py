"""Random crops and flips. The teacher sees the same ones, so no label has to follow them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map

from amc.data.resizing import image_size, is_images

CROP = 5 / 7
MIN_SIDE = 128


def augment(batch: Any, small: bool, generator: torch.Generator) -> Any:
    """Shift every image in the batch by up to an eighth, and flip colour ones at random.

    With `small`, large images are cut to half their area instead, which halves the time a step.
    """
    if image_size(batch) is None:
        return batch
    count, channels, *size = next(filter(is_images, tree_leaves(batch))).shape
    if small and min(size) >= MIN_SIDE:
        pad, crop = 0, [round(side * CROP / 32) * 32 for side in size]
    else:
        pad, crop = min(size) // 8, size
    corners = [
        torch.randint(side + 2 * pad - cut + 1, (count,), generator=generator).tolist()
        for side, cut in zip(size, crop, strict=True)
    ]
    flips = (torch.rand(count, generator=generator) < 0.5 * (channels == 3)).tolist()

    def transform(x: Any) -> Any:
        if not is_images(x):
            return x
        x = F.pad(x, [pad] * 4, "reflect") if pad else x
        cuts = [i[:, y : y + crop[0], z : z + crop[1]] for i, y, z in zip(x, *corners, strict=True)]
        return torch.stack([i.flip(-1) if f else i for i, f in zip(cuts, flips, strict=True)])

    return tree_map(transform, batch)
