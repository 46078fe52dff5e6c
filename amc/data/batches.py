"""What a batch is: a tensor, or tuples, lists and dicts of them, with samples first."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map, tree_map_only

from amc.errors import AmcError, first_line

Batch = Any
Forward = Callable[[nn.Module, Batch], Any]
"""A function that runs a model on a batch, as an adapter's `forward` does."""

LABEL_KEYS = ("label", "labels", "target", "targets", "y")


def inputs_of(batch: Batch) -> Any:
    """The part of a batch that by convention goes to the model."""
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key not in LABEL_KEYS}
    return batch[0] if isinstance(batch, tuple | list) else batch


def targets_of(batch: Batch) -> Any:
    """The part of a batch that by convention holds the answers, or None."""
    if isinstance(batch, Mapping):
        return next((batch[key] for key in LABEL_KEYS if key in batch), None)
    return batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def default_forward(model: nn.Module, batch: Batch) -> Any:
    """Call the model as a whole, on the conventional inputs."""
    inputs = inputs_of(batch)
    if not isinstance(batch, Mapping):
        return model(inputs)
    if len(inputs) == 1 and not inputs.keys() & inspect.signature(model.forward).parameters:
        return model(*inputs.values())
    return model(**inputs)


def as_tensors(batch: Batch) -> Batch:
    """The batch with numeric arrays as tensors, and every float tensor detached and in float32."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            # torch takes neither long doubles nor another machine's byte order.
            dtype = np.float32 if leaf.dtype.kind == "f" else leaf.dtype.newbyteorder("=")
            leaf = torch.from_numpy(np.require(leaf, dtype, requirements=["C", "W"]))
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return leaf.detach().float()
        return leaf

    return tree_map(convert, dict(batch) if isinstance(batch, Mapping) else batch)


def on_device(batch: Batch, device: torch.device | str) -> Batch:
    return tree_map_only(Tensor, lambda leaf: leaf.to(device), batch)


def check_finite(batch: Batch, indices: Sequence[int] | np.ndarray) -> None:
    """Refuse NaN and infinity in the inputs. Targets may use them to mean "unknown"."""
    for path, leaf in tree_leaves_with_path(inputs_of(batch)):
        if not (isinstance(leaf, Tensor) and leaf.is_floating_point()) or leaf.sum().isfinite():
            continue
        if len(places := (~leaf.isfinite()).nonzero()):
            if leaf.shape[:1] == (len(indices),):
                sample = f"sample {indices[int(places[0, 0])]}"
            else:
                sample = f"one of samples {', '.join(map(str, indices[:8]))}..."
            raise AmcError(f"the data has NaN or infinity in input{keystr(path)} of {sample}")


def nbytes(tree: Any) -> int:
    """Roughly the memory that a sample or batch holds."""
    return sum(getattr(leaf, "nbytes", 0) + 256 for leaf in tree_leaves(tree))


def to_columns(batch: Batch) -> tuple[Batch, int]:
    """The batch with leaves that can all be indexed by sample, and the number of samples.

    A list with an entry for each sample (file names, or dicts of boxes) becomes one object array.
    """
    batch = as_tensors(batch)
    first = next((leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)), None)
    if first is None or first.ndim == 0:
        raise AmcError(f"a batch must hold tensors with samples first, not {type(batch).__name__}")
    size = len(first)

    def stacked(node: Any) -> bool:
        return isinstance(node, Tensor | np.ndarray) and node.shape[:1] == (size,)

    def ragged(node: Any) -> bool:
        listed = node is not batch and isinstance(node, list | tuple) and len(node) == size
        return listed and not all(map(stacked, node))

    def column(node: Any) -> Any:
        if ragged(node):
            return np.fromiter(node, dtype=object, count=size)
        if node is None or stacked(node):
            return node
        found = f"shape {tuple(node.shape)}" if isinstance(node, Tensor) else type(node).__name__
        raise AmcError(f"every part of a batch of {size} needs {size} entries, but one has {found}")

    return tree_map(column, batch, is_leaf=ragged), size


def take(columns: Batch, indices: np.ndarray) -> Batch:
    """A batch of the given rows of `to_columns`' result."""

    def rows(column: Any) -> Any:
        if isinstance(column, Tensor):
            return column[torch.tensor(indices)]
        return None if column is None else column[indices].tolist()

    return tree_map(rows, columns)


def concatenate(parts: Sequence[Batch]) -> Batch:
    """Join several of `to_columns`' results."""

    def join(*columns: Any) -> Any:
        if isinstance(columns[0], Tensor):
            return torch.cat(columns)
        return None if columns[0] is None else np.concatenate(columns)

    try:
        return tree_map(join, *parts)
    except (RuntimeError, TypeError, ValueError) as error:
        raise AmcError(
            "the batches differ in structure or shape, so they cannot be joined; pass a "
            f"DataLoader with a batch_size and collate_fn ({first_line(error)})"
        ) from error
