"""Count a real model's cost by running it. FLOPs are multiply-accumulates a sample."""

import warnings
from typing import Any

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from amc.copying import clone
from amc.data import Forward


def count_flops(model: nn.Module, forward: Forward, batch: Any) -> int:
    """Convolutions and matrix products in eval mode, by `torch.utils.flop_counter`."""
    call = _Call(model, forward)
    fused_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counter = FlopCounterMode(
        display=False,
        custom_mapping={fused_attention: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)},
    )
    # Any function mode keeps `nn.MultiheadAttention` off its fast path, which the counter misses.
    with torch.no_grad(), BaseTorchFunctionMode(), counter:
        call(batch)
    return counter.get_total_flops() // (2 * _samples(batch))


def thop_flops(model: nn.Module, forward: Forward, batch: Any) -> int | None:
    """thop's count, which includes batch norm and misses attention; None where thop fails."""
    call = _Call(model, forward)
    with warnings.catch_warnings(action="ignore"):  # thop calls its own deprecated functions
        from thop.profile import profile, register_hooks

        # thop looks rules up by exact type, so it would count a subclass of Conv2d as free.
        inherited = {
            type(module): register_hooks[base]
            for module in call.modules()
            for base in reversed(type(module).__mro__)
            if base in register_hooks
        }
        try:
            total, _ = profile(call, (batch,), custom_ops=inherited, verbose=False)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError):
            return None  # its hooks assume one positional tensor in and one tensor out
    return round(total / _samples(batch))


def count_params(model: nn.Module) -> int:
    """Parameters, trainable or not; a tied weight counts once."""
    return sum(parameter.numel() for parameter in model.parameters())


class _Call(nn.Module):
    """A copy of the model that takes a batch, for the counters to hang their hooks on."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model = clone(model).requires_grad_(False)
        self.call = forward
        self.eval()

    def forward(self, batch: Any) -> Any:
        return self.call(self.model, batch)


def _samples(batch: Any) -> int:
    return next(len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))
