"""A model's outputs, beside the original's and beside the labels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from amc.pruning.distance import Pool, alone, distance

if TYPE_CHECKING:
    from amc.envs.adapters import Adapter


def output_distance(adapter: Adapter, outputs: Any, reference: Any, pool: Pool = alone) -> Tensor:
    if adapter.is_logits(reference):  # Softmax ignores a sample's mean logit.
        outputs, reference = (x - x.mean(1, keepdim=True) for x in (outputs, reference))
    return distance(outputs, reference, pool)


def class_labels(adapter: Adapter, outputs: Any, batch: Any) -> Tensor | None:
    """The batch's labels, if they can be indices of the outputs' classes."""
    labels = adapter.labels(batch)
    if labels is None or not adapter.is_logits(outputs):
        return None
    return labels if 0 <= labels.min() <= labels.max() < outputs.shape[1] else None
