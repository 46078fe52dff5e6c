"""Batch-norm recalibration against the original.

Pruning and refitting shift and shrink what each batch norm receives. Resetting its statistics to
the data's would be right only for many samples, distributed as in training. Instead, each is set
so that its output has the mean and variance that the original's has *on the same samples*. That
leaves an unpruned model exactly as it was, and works on a chunk of eight, or on synthetic images.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Moments = Tensor
"""The mean and the variance of each channel: (2, channels)."""

MIN_VALUES = 64
"""With fewer values a channel, as after global pooling, a chunk's moments are mostly noise."""
MAX_GAIN = 4.0
LINES = 14


def lines(x: Tensor) -> Tensor:
    """A few evenly spaced lines of a large feature map, which are enough for its moments."""
    step = x.shape[2] // LINES if x.dim() > 3 else 1
    return x[:, :, step // 2 :: step].clone() if step > 1 else x


def _moments(x: Tensor) -> Moments:
    """`torch.var_mean` takes twenty times as long on a CPU."""
    axes = 0, *range(2, x.dim())
    mean = x.mean(axes, keepdim=True)
    return torch.stack([mean.flatten(), (x - mean).square_().mean(axes)])


@contextmanager
def watch(model: nn.Module, norms: Iterable[str], see: Callable[[str, Moments], None]) -> Iterator:
    """Call `see` with the moments of each named batch norm's input, before it runs."""

    def hook(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        if x.numel() >= MIN_VALUES * x.shape[1]:
            see(name, _moments(lines(x)))

    hooks = [model.get_submodule(n).register_forward_pre_hook(partial(hook, n)) for n in norms]
    try:
        yield
    finally:
        for handle in hooks:
            handle.remove()


class Recalibration:
    """Keeps a pruned batch norm's output like that of the `kept` channels of the original's."""

    def __init__(self, norm: Any, original: Any, kept: NDArray[np.bool_]) -> None:
        self.norm = norm
        self.kept = torch.as_tensor(np.flatnonzero(kept), device=norm.running_mean.device)
        self.trained = torch.stack([original.running_mean, original.running_var])[:, self.kept]
        self.seen: list[tuple[Moments, Moments]] = []

    def match(self, found: Moments, wanted: Moments) -> None:
        """Set the statistics for a chunk that gives this norm `found` and the original `wanted`."""
        wanted = wanted.index_select(1, self.kept)
        self.seen.append((found, wanted))
        self._set(found, wanted)

    def average(self, seen: list[tuple[Moments, Moments]]) -> None:
        """Set the statistics for all the chunks that these moments are of."""
        if seen:
            self._set(*(torch.stack(side).mean(0) for side in zip(*seen, strict=True)))

    def _set(self, found: Moments, wanted: Moments) -> None:
        eps, (mean, variance) = self.norm.eps, self.trained
        ratio = ((found[1] + eps) / (wanted[1] + eps)).clamp(MAX_GAIN**-2, MAX_GAIN**2)
        self.norm.running_mean.copy_(found[0] - (wanted[0] - mean) * ratio.sqrt())
        self.norm.running_var.copy_(((variance + eps) * ratio - eps).clamp(min=0))
