"""Refuse a model that is too large to work on, before it has taken long."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amc.errors import AmcError

MAX_OPERATORS = 5000
MAX_CHANNELS = 32_768
BYTES_PER_OUTPUT = 8 * 2 * 4
"""A backward pass keeps two float32 copies of each layer's output, for 8 samples."""


class Bounded(TorchFunctionMode):
    """A mode that stops a forward pass on two samples as soon as the model is past a limit."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.memory = memory_of(torch.device(device))
        self.operators = self.outputs = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, Tensor):
            return result
        self.operators += 1
        if self.operators > MAX_OPERATORS:
            raise AmcError(f"the model runs more than {MAX_OPERATORS:,} operators, the limit")
        if getattr(func, "__name__", "").startswith(("conv", "linear")):
            self.outputs += result.numel() // 2
        if self.memory and self.outputs * BYTES_PER_OUTPUT > self.memory:
            raise AmcError(
                f"on inputs of this size the model needs more than the {self.memory / 1e9:.1f} GB "
                "of memory that there is: give smaller inputs, such as crops"
            )
        return result


def memory_of(device: torch.device) -> int | None:
    """The most bytes that this process could have there; None if that is unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform == "win32":
        return None
    import resource

    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    allowed, _ = resource.getrlimit(resource.RLIMIT_AS)
    return physical if allowed == resource.RLIM_INFINITY else min(physical, allowed)
