"""Count a real model's cost by running it. FLOPs are multiply-accumulates a sample."""

import re
import warnings
from collections.abc import Callable, Container, Iterable
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count
from torch.utils.weak import WeakTensorKeyDictionary

from amc.data import Forward
from amc.graph.copying import clone


def count_flops(model: nn.Module, forward: Forward, batch: Any) -> int:
    """Count in eval mode, with `torch.utils.flop_counter` and formulas for what it misses."""
    call = _Call(model, forward)
    fused_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counter = FlopCounterMode(
        display=False,
        custom_mapping={fused_attention: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)},
    )
    remainder = Remainder(call, counter.flop_registry)
    # Any function mode keeps `nn.MultiheadAttention` off its fast path, which the counter misses.
    with torch.no_grad(), BaseTorchFunctionMode(), remainder, counter:
        call(batch)
    return (counter.get_total_flops() // 2 + remainder.total) // _samples(batch)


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
    """The number of parameters, trainable or not. A tied weight counts once."""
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
    return next(len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))


def _recurrent(x: Tensor, weights: Iterable[Tensor]) -> int:
    """Each step of each sequence meets each matrix once, in any layer or direction."""
    return prod(x.shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim == 2)


def _trilinear(_: Tensor, *args: Any) -> int:
    """The arguments are three operands, then the axes at which each one is unsqueezed."""
    shapes = [list(operand.shape) for operand in args[:3]]
    for shape, axes in zip(shapes, args[3:6], strict=True):
        for axis in sorted(axes):
            shape.insert(axis, 1)
    return prod(torch.broadcast_shapes(*shapes))


# Each takes the operator's first result, then its arguments. The counter has the products of
# matrices that are not in place, to which `einsum`, `tensordot`, cells and unfused RNNs come down.
_OPERATORS: dict[str, Callable[..., int]] = {
    "dot vdot mv": lambda y, a, *_: a.numel(),
    "addmv": lambda y, bias, a, *_: a.numel(),
    "addmm addbmm baddbmm _addmm_activation": lambda y, bias, a, b, *_: a.numel() * b.shape[-1],
    "_int_mm _cdist_forward _euclidean_dist": lambda y, a, *_: y.numel() * a.shape[-1],
    "_trilinear": _trilinear,
    "conv_tbc": lambda y, x, weight, *_: y.numel() * prod(weight.shape[:2]),
    "deform_conv2d": lambda y, x, weight, *_: y.numel() * prod(weight.shape[1:]),
    "mkldnn_rnn_layer": lambda y, x, w_ih, w_hh, *_: _recurrent(x, [w_ih, w_hh]),
    "_cudnn_rnn miopen_rnn": lambda y, x, weights, *_: _recurrent(x, weights),
    "_lstm_mps": lambda y, x, state, weights, *_: _recurrent(x, weights),
}
_FORMULAS = {name: formula for names, formula in _OPERATORS.items() for name in names.split()}
# PyTorch's norms, lookups, copies and losses, and its element-wise operators that lack the tag.
_NO_PRODUCTS = re.compile(
    r"norm|embedding|index|gather|scatter|take|put|grid_sampler|bucketize|searchsorted|pool|pad"
    r"|cat|stack|copy|fill|where|_as$|loss|entropy|relu|floor_divide|rsub|bernoulli|_cell$|assert"
)


class Remainder(TorchDispatchMode):
    """A mode that sums in `total` the multiply-accumulates of operators outside `counted`."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, counted: Container[Any]) -> None:
        super().__init__()
        self.counted, self.total = counted, 0
        self.weights = WeakTensorKeyDictionary()
        """The parameters and buffers, and whatever is computed from them alone."""
        self.weights.update(dict.fromkeys([*model.parameters(), *model.buffers()]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        if not outputs or isinstance(func, torch._ops.HigherOrderOperator):
            return result
        weights = [x for x in inputs if x in self.weights]
        constant = bool(weights) and len(weights) == len(inputs)
        if constant:
            self.weights.update(dict.fromkeys(outputs))
        if func.overloadpacket in self.counted or torch.Tag.pointwise in func.tags:
            return result
        name, builtin = func.overloadpacket.__name__.removesuffix("_"), func.namespace == "aten"
        if name in _FORMULAS and func.namespace in ("aten", "torchvision"):
            self.total += _FORMULAS[name](outputs[0], *args)
        elif weights and not constant and not (builtin and _NO_PRODUCTS.search(name)):
            self.total += _estimate(weights, max(outputs, key=Tensor.numel))
        return result


def _estimate(weights: list[Tensor], y: Tensor) -> int:
    """Count as for a layer: each number in `y` takes a row of each weight. Biases are free."""
    total = 0
    for weight in [weight for weight in weights if weight.ndim > 1] or weights:
        rows = next((n for n in weight.shape if n > 1 and n in y.shape[1:]), None)
        # Where no axis of the result runs over its rows, each position meets all of the weight.
        rows = rows or (y.shape[1] if y.ndim > 1 else 1)
        total += y.numel() * weight.numel() // max(min(rows, weight.numel()), 1)
    return total


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
