"""A classifier that ends in a softmax is judged and trained by the logits behind it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from amc.envs.adapters.base import Adapter

FLOOR = 1e-30
"""Smaller probabilities count as this one, so that the logarithm's gradient stays finite."""


def giving_logits(adapter: Adapter, model: nn.Module, example: Any) -> Adapter:
    """`adapter` or, if the model's outputs are probabilities, a copy whose `forward` gives logits.

    This is settled once, for every model that the copy runs. No model is changed, and the user's
    own `score` and `divergence` still get probabilities.
    """
    # Sigmoids add up to 1 too, for as long as the model is sure of one class.
    faint = tree_map_only(Tensor, lambda x: x / 10 if x.is_floating_point() else x.clone(), example)
    for batch in (example, faint):
        outputs = adapter.forward(model, batch)
        if not adapter.is_logits(outputs) or not _are_probabilities(outputs):
            return adapter
    twin = copy.copy(adapter)
    vars(twin)["forward"] = lambda model, batch: _logits(adapter.forward(model, batch))
    vars(twin)["score"] = lambda results: adapter.score((y.softmax(1), b) for y, b in results)
    if type(adapter).divergence is not Adapter.divergence:
        vars(twin)["divergence"] = lambda a, b: adapter.divergence(a.softmax(1), b.softmax(1))
    return twin


def _are_probabilities(outputs: Tensor) -> bool:
    return bool(torch.all(outputs >= 0) and torch.all((outputs.sum(1) - 1).abs() < 1e-4))


def _logits(probabilities: Tensor) -> Tensor:
    """Centred, since softmax has lost each sample's mean logit."""
    logs = probabilities.float().clamp_min(FLOOR).log()
    return logs - logs.mean(1, keepdim=True)
