"""Run a model in eval mode with each batch norm folded into the convolution before it."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from amc.graph.channels import Layer
from amc.pruning.hooks import CONVOLUTIONS, by_weight


class Folded(TorchFunctionMode):
    """Saves a pass over every activation, forward and backward. The model itself is not changed.

    The first run under this mode is a plain one, which shows the norms that simply apply their own
    tensors. Later runs fold those. Folded weights are kept unless they need gradients.
    """

    def __init__(self, model: nn.Module, layers: Iterable[Layer]) -> None:
        super().__init__()
        self.candidates: dict[int, Any] = {
            key: model.get_submodule(layer.norm)
            for key, layer in by_weight(model, layers).items()
            if layer.norm
        }
        self.norms: dict[int, Any] = {}
        self.kept: dict[int, tuple[Tensor, Tensor]] = {}
        self.pending: dict[int, tuple[int, bool]] = {}
        """By a norm's running mean: the weight that ran before it, and whether it was folded."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in CONVOLUTIONS and len(args) > 2 and (key := id(args[1])) in self.candidates:
            self.pending[id(self.candidates[key].running_mean)] = key, key in self.norms
            if key in self.norms:
                args = args[0], *(self.kept.get(key) or self._fold(*args[1:3])), *args[3:]
        elif func is F.batch_norm and id(args[1]) in self.pending:
            key, folded = self.pending.pop(id(args[1]))
            if folded:
                return args[0]
            norm = self.candidates[key]
            own = args[2] is norm.running_var and kwargs["eps"] == norm.eps
            own &= kwargs["weight"] is norm.weight and kwargs["bias"] is norm.bias
            if own and not kwargs["training"]:
                self.norms[key] = norm
        return func(*args, **kwargs)

    def _fold(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        norm = self.norms[id(weight)]
        gain = torch.rsqrt(norm.running_var + norm.eps)
        gain = gain if norm.weight is None else gain * norm.weight
        shift = gain * (-norm.running_mean if bias is None else bias - norm.running_mean)
        shift = shift if norm.bias is None else shift + norm.bias
        folded = weight * gain.view(-1, *[1] * (weight.dim() - 1)), shift
        if not any(x is not None and x.requires_grad for x in (weight, bias, *norm.parameters())):
            self.kept[id(weight)] = folded
        return folded
