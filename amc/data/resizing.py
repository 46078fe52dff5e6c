"""The images in a batch, and the same batch at another resolution."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from amc.data.batches import Batch

Size = tuple[int, int]


def is_images(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() == 4 and leaf.is_floating_point()


def image_size(batch: Batch) -> Size | None:
    """The height and width that all of the batch's images share."""
    sizes = {(leaf.shape[2], leaf.shape[3]) for leaf in tree_leaves(batch) if is_images(leaf)}
    return sizes.pop() if len(sizes) == 1 else None


def resized(batch: Batch, size: Size | None) -> Batch:
    """The whole of each image, resampled as Pillow would. None leaves the batch as it is."""

    def resize(leaf: Any) -> Any:
        if not is_images(leaf) or leaf.shape[2:] == size:
            return leaf
        return F.interpolate(leaf, size, mode="bicubic", antialias=True)

    return batch if size is None else tree_map(resize, batch)


def output_shapes(run: Callable[[Batch], Any], batch: Batch) -> list[torch.Size] | None:
    """None if the model does not take the batch."""
    try:
        with torch.no_grad():
            outputs = run(batch)
    except Exception:  # a model may refuse another input size in any way
        return None
    return [leaf.shape for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
