"""Copy and move any module, with the tensors that it holds as plain attributes."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def clone(model: nn.Module, replaced: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy without autograd history, in which `replaced[id(x)]` stands for `x`."""
    memo = dict(replaced or {})
    for module in model.modules():
        for value in vars(module).values():
            # Most of deepcopy's time would go to the empty tables of hooks.
            if type(value) in (OrderedDict, dict, set) and not value:
                memo[id(value)] = type(value)()
    with _Detaching():
        twin = copy.deepcopy(model, memo)
    for module in twin.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in hooks.items():
                hooks[key] = _rebound(hook, memo)
    return twin


def clone_sharing_parameters(model: nn.Module) -> nn.Module:
    """A cheap copy, for a trial run that must leave nothing on `model`."""
    return clone(model, {id(parameter): parameter for parameter in model.parameters()})


def move(model: nn.Module, device: torch.device | str) -> nn.Module:
    """Like `model.to(device)`, which leaves tensors that are not registered where they are."""
    model.to(device)
    for module in model.modules():
        state = vars(module)
        state |= {name: x.to(device) for name, x in state.items() if isinstance(x, Tensor)}
    return model


class _Detaching(TorchFunctionMode):
    """A mode that lets `deepcopy` take tensors with autograd history, wherever they are."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _rebound(hook: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` shares functions, so a hook that closes over `self` would change the original."""
    if not isinstance(hook, FunctionType) or not hook.__closure__:
        return hook
    cells = list(hook.__closure__)
    for i, cell in enumerate(cells):
        with suppress(KeyError, ValueError):  # it is no part of the model, or the cell is empty
            cells[i] = CellType(memo[id(cell.cell_contents)])
    twin = FunctionType(hook.__code__, hook.__globals__, None, hook.__defaults__, tuple(cells))
    twin.__kwdefaults__ = hook.__kwdefaults__
    vars(twin).update(vars(hook))
    return twin
