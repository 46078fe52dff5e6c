"""Calibration: stream samples through the original and keep second moments, never activations."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from amc.graph.channels import Ids, Layer
from amc.pruning.tap import Call, Tap, pick

Forward = Callable[[nn.Module, Any], Any]

MAX_COLUMNS = 2560
"""The widest full covariance. Time grows with its cube, and the samples needed with its size."""
ROWS_PER_COLUMN = 16
MIN_ROWS = 8192
DAMPING = 1e-2
SHRINKAGE = 0.1


class Moments:
    """The running mean and covariance of rows (groups, samples, columns)."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, rows: Tensor) -> None:
        if not self.count:
            groups, _, columns = rows.shape
            # Summing around a first guess at the mean keeps fp32 from cancelling.
            self.origin = rows.mean(1, keepdim=True)
            self.sum = torch.zeros_like(self.origin)
            self.full = columns <= MAX_COLUMNS
            self.products = rows.new_zeros(groups, columns if self.full else 1, columns)
        rows = rows - self.origin
        self.count += rows.shape[1]
        self.sum += rows.sum(1, keepdim=True)
        if self.full:
            self.products.baddbmm_(rows.mT, rows)
        else:
            self.products += rows.square().sum(1, keepdim=True)

    def finish(self, centred: bool, shrinkage: float) -> tuple[Tensor, Tensor]:
        """The mean (groups, columns) and the covariance, its diagonal raised by `shrinkage`.

        The covariance is (groups, columns, columns), or only its diagonal, (groups, columns),
        above `MAX_COLUMNS`.
        """
        offset = self.sum / self.count
        mean = self.origin + offset

        def outer(row: Tensor) -> Tensor:
            return row.mT * row if self.full else row * row

        H = self.products / self.count - outer(offset)
        if not centred:
            H += outer(mean)
        diagonal = H.diagonal(dim1=1, dim2=2) if self.full else H[:, 0]
        # Dead channels have zero or slightly negative variance: damp relative to the mean too.
        floor = 1e-6 * diagonal.mean().clamp(min=1e-12)
        diagonal.clamp_(min=0).mul_(1 + shrinkage).add_(floor)
        return mean[:, 0], H if self.full else diagonal


@dataclass(frozen=True, eq=False)
class Consumer:
    """A layer that mixes its input channels, as the matrix product `y = W x` for each group.

    The columns of W are the inputs under the kernel. Where those are too many, or the layer is
    transposed, the kernel's positions (or a flattened map's) count as further rows instead, so
    that one covariance between channels serves them all.
    """

    layer: Layer
    taps: int
    """How many weights one output has for one input channel."""
    unfolded: bool

    @classmethod
    def of(cls, layer: Layer, weight: Tensor) -> "Consumer":
        taps = weight.shape[2:].numel()
        if layer.kind == "linear" and len(layer.inputs) > MAX_COLUMNS:
            changes = np.flatnonzero(np.diff(layer.inputs)) + 1
            taps = int(np.gcd.reduce([*changes, len(layer.inputs)]))
        narrow = weight[0].numel() <= MAX_COLUMNS
        return cls(layer, taps, layer.kind != "transposed" and narrow)

    @property
    def columns(self) -> Ids:
        """The bundle of each column, as (groups, columns)."""
        bundles = self.layer.inputs
        if self.layer.kind == "linear":
            bundles = bundles[:: self.taps]
        return bundles.repeat(self.taps if self.unfolded else 1).reshape(self.layer.groups, -1)

    def matrix(self, weight: Tensor) -> Tensor:
        """`weight` as (groups, outputs, taps that count as rows, columns)."""
        weight = weight.unflatten(0, (self.layer.groups, -1))
        if self.layer.kind == "transposed":
            weight = weight.transpose(1, 2)
        weight = weight.reshape(*weight.shape[:2], -1, 1 if self.unfolded else self.taps)
        return weight.mT

    def weight(self, matrix: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `matrix`, for a weight that now has the given shape."""
        weight = matrix.mT
        return (weight.transpose(1, 2) if self.layer.kind == "transposed" else weight).reshape(
            shape
        )

    def by_group(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (self.layer.groups, -1)).transpose(0, 1)


@dataclass(frozen=True, eq=False)
class Statistics:
    """What calibration learned about one consumer."""

    consumer: Consumer
    mean: Tensor
    """Of the inputs; zero where no bias or batch norm could take up a lost mean."""
    H: Tensor
    """The inputs' covariance, damped. See `Moments.finish`."""
    G: Tensor
    """How much the model's outputs depend on the layer's: the gradients' second moment."""


def consumers(model: nn.Module, layers: Iterable[Layer]) -> dict[Layer, Consumer]:
    return {
        layer: Consumer.of(layer, model.get_parameter(layer.weight))
        for layer in layers
        if layer.flops and not layer.depthwise
    }


def calibrate(
    model: nn.Module,
    layers: Iterable[Layer],
    forward: Forward,
    batches: Iterable[Any],
    total: int,
    with_gradients: int,
    generator: torch.Generator,
) -> dict[Layer, Statistics]:
    """Statistics over `total` batches; the first `with_gradients` of them also run backward."""
    found = consumers(model, layers)
    inputs = {layer: Moments() for layer in found}
    gradients = {layer: Moments() for layer in found}
    handle = torch.zeros((), requires_grad=True)

    def visit(call: Call) -> Tensor:
        consumer, output = found[call.layer], call.run()
        quota = math.ceil(max(MIN_ROWS, ROWS_PER_COLUMN * consumer.columns.shape[1]) / total)
        with torch.no_grad():
            rows = _input_rows(consumer, call, output, quota, generator)
            inputs[call.layer].add(consumer.by_group(rows))
        if not torch.is_grad_enabled():
            return output

        def record(gradient: Tensor) -> None:
            rows = call.rows(gradient)
            chosen = pick(len(rows), math.ceil(MIN_ROWS / with_gradients), generator)
            # Scaled so that the mean over rows is the sum over positions, as in the error.
            gradients[call.layer].add(
                consumer.by_group(rows[chosen].nan_to_num(0, 0, 0) * len(rows) ** 0.5)
            )

        output = output if output.requires_grad else output + handle
        output.register_hook(record)
        # The copy keeps an in-place activation from moving the hook behind itself.
        return output.clone()

    def attach(x: Tensor) -> Tensor:
        """So that a block that runs again in the backward, untapped, saves the same tensors."""
        return x + handle if x.is_floating_point() else x

    for step, batch in enumerate(batches):
        with torch.set_grad_enabled(step < with_gradients):
            with Tap(model, found, visit):
                outputs = forward(model, tree_map_only(Tensor, attach, batch))
            if step < with_gradients:
                (handle + _project(outputs, generator)).backward(inputs=[handle])

    statistics = {}
    for layer, consumer in found.items():
        if not (x := inputs.pop(layer)).count:
            continue
        # A strided transposed convolution would lose a different mean at each position.
        strided = layer.kind == "transposed" and layer.stride > 1
        centred = (layer.bias is not None or layer.norm is not None) and not strided
        mean, H = x.finish(centred, DAMPING + SHRINKAGE * consumer.columns.shape[1] / x.count)
        if gradients[layer].count:
            _, G = gradients.pop(layer).finish(centred=False, shrinkage=0.3)
        else:  # No gradient reaches the outputs from here, so every row counts the same.
            G = H.new_ones(layer.groups, len(layer.outputs) // layer.groups)
        statistics[layer] = Statistics(consumer, mean * centred, H, G)
    return statistics


def _input_rows(
    consumer: Consumer, call: Call, output: Tensor, quota: int, generator: torch.Generator
) -> Tensor:
    x = call.arguments["input"]
    if call.unpooled is not None and consumer.taps == 1:
        # A classifier sees one row an image, too few to tell what is redundant. It is linear,
        # so it may as well have run at each position before the pooling.
        rows = _stress_means(call.unpooled).movedim(1, -1).flatten(0, -2)
    elif call.layer.kind == "linear":
        rows = call.rows(x).unflatten(1, (-1, consumer.taps)).mT.flatten(0, 1)
    elif consumer.unfolded:
        positions = output.numel() // len(call.layer.outputs)
        return call.patches(_stress_means(x), pick(positions, quota, generator))
    else:
        rows = call.rows(_stress_means(x))
    return rows[pick(len(rows), quota, generator)]


def _stress_means(x: Tensor) -> Tensor:
    """Double what sets each sample's average apart: an error that all its positions share
    survives the pooling that averages the others away."""
    means = x.mean(tuple(range(2, x.dim())), keepdim=True)
    return x + (means - means.mean(0))


def _project(outputs: Any, generator: torch.Generator) -> Tensor | int:
    """The outputs along a random direction. Its squared gradient estimates the curvature of their
    squared error, each output relative to its spread."""
    leaves = [leaf for leaf in tree_leaves(outputs) if getattr(leaf, "requires_grad", False)]
    return sum(
        (leaf * torch.randn(leaf.shape, generator=generator).to(leaf)).sum()
        / (leaf.detach().std(correction=0).clamp(min=1e-12) * leaf.numel() ** 0.5)
        for leaf in leaves
    )
