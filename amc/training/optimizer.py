"""Adam, with steps that are measured by their effect on each layer's output."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from amc import parallel
from amc.graph.slicing import Mask
from amc.pruning.hooks import by_weight
from amc.pruning.statistics import Consumer, Statistics

BETAS = 0.9, 0.98
DAMPING = 0.1
MAX_BIAS_SPREADS = 4
MAX_VECTOR_WEIGHTS = 2**19
"""Larger fully connected layers are frozen, because they are slow to train and overfit."""


@dataclass(frozen=True)
class _Frame:
    """A parameter moves by `scale * step @ basis.T`, where `step` is Adam's."""

    parameter: nn.Parameter
    scale: Tensor
    basis: Tensor | None = None
    consumer: Consumer | None = None

    @property
    def work(self) -> int:
        """About the multiplications of a step."""
        return self.parameter.numel() * (1 if self.basis is None else len(self.basis))

    def gradient(self) -> Tensor:
        gradient = self.parameter.grad
        assert gradient is not None
        if self.consumer is None or self.basis is None:
            return gradient
        return self.consumer.matrix(gradient) @ self.basis

    def move(self, step: Tensor) -> None:
        step = step * self.scale
        if self.consumer is not None and self.basis is not None:
            step = self.consumer.weight(step @ self.basis.mT, self.parameter.shape)
        self.parameter.add_(step)


class WhitenedAdam:
    """A learning rate of 0.01 changes each layer's output by about 1% of its spread a step.

    A trained network's inputs are strongly correlated and its rows differ widely in scale, so plain
    Adam crawls along most directions. Calibration has already measured both: this runs Adam in
    coordinates where each layer's inputs are white, and needs about half the steps.

    Of several processes, each updates a share of the parameters and hands them to the others.
    """

    def __init__(
        self,
        model: nn.Module,
        statistics: Iterable[Statistics],
        keep: Mask,
        betas: tuple[float, float] = BETAS,
    ) -> None:
        frames = {p: _Frame(p, _scale(model, name)) for name, p in model.named_parameters()}
        by_layer = {s.consumer.layer: s for s in statistics}
        for layer in by_weight(model, by_layer).values():
            s = by_layer[layer]
            weight = model.get_parameter(layer.weight)
            if layer.size == (1, 1) and layer.flops > MAX_VECTOR_WEIGHTS:
                weight.requires_grad_(False)
            if weight.requires_grad and layer.groups == 1 and s.H.dim() == 3:
                frames[weight] = frame = _whitened(weight, s, keep)
                if layer.bias and layer.kind != "transposed":
                    bias = model.get_parameter(layer.bias)
                    frames[bias] = _Frame(bias, _bias_scale(frames[bias].scale, frame))
        self.frames = [frame for frame in frames.values() if frame.parameter.requires_grad]
        self.steps = [
            torch.zeros_like(f.parameter if f.consumer is None else f.consumer.matrix(f.parameter))
            for f in self.frames
        ]
        self.adam = torch.optim.Adam(self.steps, betas=betas, eps=1e-12, foreach=True)
        for step in self.steps:  # Adam would make these only on its first step
            moments = {name: torch.zeros_like(step) for name in ("exp_avg", "exp_avg_sq")}
            self.adam.state[step] = {"step": torch.zeros(()), **moments}
        self.shares = _deal([frame.work for frame in self.frames])

    def tensors(self) -> list[Tensor]:
        """All that the next steps depend on. Of several processes' moments, see `pool`."""
        found = [x for frame in self.frames for x in (frame.scale, frame.basis) if x is not None]
        return found + [x for step in self.steps for x in self.adam.state[step].values()]

    def pool(self) -> None:
        """Bring the moments of the other processes' shares up to date, as for saving them."""
        states = [[self.adam.state[self.steps[i]] for i in share] for share in self.shares]
        for name in ("step", "exp_avg", "exp_avg_sq"):
            parallel.exchange([[state[name] for state in share] for share in states])

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Apply the gradients and clear them."""
        own = [(self.frames[i], self.steps[i]) for i in self.shares[parallel.rank()]]
        for frame, step in own:
            step.grad = None if frame.parameter.grad is None else frame.gradient()
        self.adam.param_groups[0]["lr"] = learning_rate
        self.adam.step()
        for frame, step in own:
            frame.move(step)
            step.zero_()
        parallel.exchange([[self.frames[i].parameter for i in share] for share in self.shares])
        for frame in self.frames:
            frame.parameter.grad = None


def _deal(costs: list[int]) -> list[list[int]]:
    """The items of each process, so that their costs are about equal."""
    shares, loads = [list[int]() for _ in range(parallel.size())], np.zeros(parallel.size())
    for i in np.argsort(costs)[::-1]:
        shares[least := int(loads.argmin())].append(int(i))
        loads[least] += costs[i]
    return shares


@torch.no_grad()
def _whitened(weight: nn.Parameter, statistics: Statistics, keep: Mask) -> _Frame:
    consumer = statistics.consumer
    S = np.flatnonzero(keep[consumer.columns[0]])
    H, mean = statistics.H[0][S][:, S], statistics.mean[0, S]
    W = consumer.matrix(weight)
    spread = ((W @ H) * W).sum(-1, keepdim=True).mean(2, keepdim=True).clamp(min=0).sqrt()
    H = H + mean.outer(mean)
    d = (H.diagonal() + 1e-3 * H.diagonal().mean()).rsqrt()
    values, vectors = torch.linalg.eigh((H * d * d[:, None]).cpu())
    basis = d[:, None] * (vectors * (values.clamp(min=0) + DAMPING).rsqrt()).to(d)
    return _Frame(weight, spread / W.shape[2:].numel() ** 0.5, basis, consumer)


def _bias_scale(usual: Tensor, weight: _Frame) -> Tensor:
    """No more than a few times each output's spread: a price's bias says nothing of a rate's."""
    return usual.minimum(
        MAX_BIAS_SPREADS * weight.scale.flatten() * weight.parameter[0].numel() ** 0.5
    )


@torch.no_grad()
def _scale(model: nn.Module, name: str) -> Tensor:
    """A filter's or a gain's own size; for a bias, that of the weight beside it."""
    owner, _, leaf = name.rpartition(".")
    parameter = model.get_parameter(name)
    gain = getattr(model.get_submodule(owner), "weight", None)
    if leaf == "bias" and isinstance(gain, Tensor) and gain.shape == parameter.shape:
        return gain.abs()
    if parameter.dim() > 1:
        axes = tuple(range(1, parameter.dim()))
        return (
            parameter.square().mean(axes, keepdim=True).sqrt() / (parameter[0].numel() / 9) ** 0.5
        )
    return parameter.square().mean().sqrt() if leaf == "bias" else parameter.abs()
