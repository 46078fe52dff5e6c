"""Refit layer by layer on what the pruned model itself computes, so each makes up for those before.

This halves the error of a model that pruning has left close to the original. Where the damage is
larger, least squares cannot undo it and the plain refit does better, so callers compare the two.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amc import parallel
from amc.data import Forward
from amc.graph import Layer
from amc.model.traced import TracedModel
from amc.pruning.batch_norm import MAX_GAIN
from amc.pruning.candidate import Candidate
from amc.pruning.hooks import Call, LayerHook, pick
from amc.pruning.refit import add_to_output, with_ridge
from amc.pruning.statistics import DAMPING, MAX_COLUMNS

ROWS = 24_000
MIN_ROWS = 256
SHRINKAGE = 0.5
ADDITIONS = {torch.add, Tensor.add, Tensor.add_}


@dataclass
class _Trail:
    """A layer's output, followed through its batch norm."""

    index: tuple[Layer, int]
    """The layer, and how many calls of it came before."""
    call: Call
    tensor: Tensor
    version: int
    redo: Callable[[], Tensor]


class _Follow(LayerHook):
    """Calls `reach(trail, None)` after each layer, and `reach(trail, other)` if its output is about
    to be added to `other`, as at the end of a residual branch."""

    def __init__(
        self,
        model: nn.Module,
        layers: Iterable[Layer],
        reach: Callable[[_Trail, Tensor | None], None],
    ) -> None:
        super().__init__(model, layers, self._start)
        self.reach = reach
        self.trails: deque[_Trail] = deque(maxlen=2)  # a branch, and its shortcut's own layer
        self.calls: Counter[Layer] = Counter()

    def _start(self, call: Call) -> Tensor:
        trail = _Trail((call.layer, self.calls[call.layer]), call, call.run(), 0, call.run)
        self.calls[call.layer] += 1
        self.reach(trail, None)
        trail.version = trail.tensor._version
        self.trails.append(trail)
        return trail.tensor

    def __exit__(self, *args: Any) -> None:
        self.trails.clear()
        super().__exit__(*args)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def intact(trail: _Trail, x: object) -> bool:
            return x is trail.tensor and trail.tensor._version == trail.version

        for trail in self.trails:
            if func is F.batch_norm and trail.call.layer.norm and intact(trail, args[0]):
                # Not a closure over `trail`: that cycle would keep every activation alive.
                trail.redo = partial(_normed, trail.call.run, args[1:], kwargs or {})
                trail.tensor = func(*args, **kwargs or {})
                trail.version = trail.tensor._version
                return trail.tensor
            if func in ADDITIONS and len(args) == 2 and not kwargs:
                other = args[args[0] is trail.tensor]
                alike = isinstance(other, Tensor) and other.shape == trail.tensor.shape
                if alike and any(intact(trail, x) for x in args):
                    self.reach(trail, other)
                    self.trails.clear()
                    break
        return super().__torch_function__(func, types, args, kwargs)


def _normed(run: Callable[[], Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    return F.batch_norm(run(), *args, **kwargs)


@torch.no_grad()
def refit_in_sequence(
    original: TracedModel, candidate: Candidate, forward: Forward, batch: Any
) -> None:
    """Fit each of the candidate's layers on `batch`, to give what the original's gives there.

    The last layer of a residual branch is fitted to the sum, so it also mends the shortcut. Each
    of several processes has an equal part of the samples as its `batch`.
    """
    model, keep = candidate.model, candidate.keep
    layers = [x for x in original.graph.layers if x.kind != "transposed" and (x.bias or x.norm)]
    generator = torch.Generator().manual_seed(0)
    targets: dict[tuple[Layer, int], tuple[Tensor, Tensor, bool]] = {}

    def record(trail: _Trail, other: Tensor | None) -> None:
        rows = trail.call.rows(trail.tensor if other is None else trail.tensor + other)
        positions = pick(len(rows), ROWS // parallel.size(), generator)
        kept = np.flatnonzero(keep[trail.call.layer.outputs])
        targets[trail.index] = positions, rows[positions][:, kept], other is not None

    def fit(trail: _Trail, other: Tensor | None) -> None:
        positions, wanted, summed = targets[trail.index]
        if summed != (other is not None) or sum(parallel.gather(len(positions))) < MIN_ROWS:
            return
        found = trail.call.rows(trail.tensor)[positions]
        if other is None:
            _regress(model, trail.call, positions, wanted - found)
            _match_spread(model, trail.call, trail.call.rows(trail.redo())[positions], wanted)
        else:
            error = wanted - found - trail.call.rows(other)[positions]
            _regress(model, trail.call, positions, error * _inverse_gain(model, trail.call.layer))
        trail.tensor.copy_(trail.redo())

    with _Follow(original.module, layers, record):
        forward(original.module, batch)
    with _Follow(model, layers, fit):
        forward(model, batch)


def _regress(model: nn.Module, call: Call, positions: Tensor, error: Tensor) -> None:
    """Change the layer so that its output moves by `error`, as far as its inputs explain that."""
    weight, shift = call.arguments["weight"], parallel.mean(error.mean(0))
    if call.layer.groups == 1 and weight[0].numel() <= MAX_COLUMNS:
        x = call.arguments["input"]
        X = call.rows(x)[positions] if call.layer.kind == "linear" else call.patches(x, positions)
        mean = parallel.mean(X.mean(0))
        X -= mean
        H, rows = parallel.sum(X.mT @ X), len(X) * parallel.size()
        floor = 1e-6 * H.diagonal().mean().clamp(min=1e-12)
        H.diagonal().mul_(1 + DAMPING + SHRINKAGE * len(H) / rows).add_(floor)
        L = torch.linalg.cholesky(with_ridge(H, weight.flatten(1)))
        change = torch.cholesky_solve(parallel.sum(X.mT @ error), L).mT
        weight += change.reshape(weight.shape)
        shift -= change @ mean
    add_to_output(model, call.layer, shift)


def _match_spread(model: nn.Module, call: Call, found: Tensor, wanted: Tensor) -> None:
    """Least squares shrinks each output towards its mean, which would starve the activation."""
    layer, weight = call.layer, call.arguments["weight"]
    mean, before, after = parallel.mean(torch.stack([found.mean(0), wanted.var(0), found.var(0)]))
    gain = ((before + 1e-12) / (after + 1e-12)).sqrt().clamp(1 / MAX_GAIN, MAX_GAIN)
    weight *= gain.view(-1, *[1] * (weight.dim() - 1))
    bias = model.get_parameter(layer.bias) if layer.bias else 0
    add_to_output(model, layer, (1 - gain) * (mean - bias))


def _inverse_gain(model: nn.Module, layer: Layer) -> Tensor | float:
    """Of the layer's batch norm, damped where that all but silences a channel."""
    if layer.norm is None:
        return 1.0
    norm: Any = model.get_submodule(layer.norm)
    gain = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    return gain / (gain**2 + 1e-4 * gain.square().median() + 1e-20)
