"""Copy and move any module, with the tensors that it holds as plain attributes."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn


def clone(model: nn.Module, replaced: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, in which `replaced[id(x)]` stands for `x`."""
    memo = dict(replaced or {})
    for module in model.modules():
        for value in vars(module).values():
            if type(value) in (OrderedDict, dict, set):
                if not value:  # most of deepcopy's time would go to the empty tables of hooks
                    memo[id(value)] = type(value)()
            elif isinstance(value, Tensor) and not value.is_leaf and id(value) not in memo:
                memo[id(value)] = value.detach().clone()  # deepcopy refuses weight_norm's weight
    return copy.deepcopy(model, memo)


def move(model: nn.Module, device: torch.device | str) -> nn.Module:
    """Like `model.to(device)`, which leaves tensors that are not registered where they are."""
    model.to(device)
    for module in model.modules():
        state = vars(module)
        state |= {name: x.to(device) for name, x in state.items() if isinstance(x, Tensor)}
    return model
