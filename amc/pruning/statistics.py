"""Calibration: stream samples through the original and keep second moments, never activations."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from amc import parallel
from amc.data import Forward, Samples
from amc.errors import AmcError
from amc.graph.channels import Ids, Layer
from amc.model.traced import TracedModel
from amc.progress import SILENT, Progress
from amc.pruning.hooks import Call, LayerHook, pick
from amc.pruning.moments import MAX_COLUMNS, Moments

ROWS_PER_COLUMN = 16
MIN_ROWS = 8192
DAMPING = 1e-2
SHRINKAGE = 0.1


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
    def of(cls, layer: Layer, weight: Tensor, max_columns: int) -> "Consumer":
        taps = weight.shape[2:].numel()
        if layer.kind == "linear" and len(layer.inputs) > max_columns:
            changes = np.flatnonzero(np.diff(layer.inputs)) + 1
            taps = int(np.gcd.reduce([*changes, len(layer.inputs)]))
        narrow = weight[0].numel() <= max_columns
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
        if self.layer.kind == "transposed":
            weight = weight.transpose(1, 2)
        return weight.reshape(shape)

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
    tap_means: Tensor | None = None
    """Where taps count as rows: each one's own mean input, as (groups, taps, columns)."""
    overlap: Tensor | None = None
    """For such a convolution: how often two taps both read the input. See `Call.coverage`."""

    def __post_init__(self) -> None:
        # Unfinished runs of 0.4.0 do not say what the taps cover, so no mean goes to the bias.
        if self.consumer.layer.kind == "transposed" and self.overlap is None:
            vars(self).update(H=self._with_mean(1), mean=torch.zeros_like(self.mean))

    def tensors(self) -> list[Tensor]:
        """The fields after `consumer`, for a run to keep."""
        return [
            x for x in (self.mean, self.H, self.G, self.tap_means, self.overlap) if x is not None
        ]

    @property
    def row_means(self) -> Tensor:
        """The mean input for each tap of `Consumer.matrix`, as (groups, taps or 1, columns)."""
        return self.mean[:, None] if self.tap_means is None else self.tap_means

    @property
    def curvature(self) -> Tensor:
        """H, plus the share of the mean that taps spread unevenly, so that no bias can take it."""
        if self.overlap is None or not (covered := self.overlap.diagonal()).any():
            return self.H
        return self._with_mean(1 - float(covered.square().sum() / covered.sum()))

    @cached_property
    def patterns(self) -> tuple[Tensor, Tensor]:
        """Eigenvalues and vectors of the covariance of which taps read the input, relative to how
        often each does. They are the stripes and borders that a constant input leaves."""
        assert self.overlap is not None
        overlap = self.overlap.cpu().double()
        covered = overlap.diagonal()
        scale = torch.where(covered > 0, covered.rsqrt(), 0)[:, None]
        values, vectors = torch.linalg.eigh((overlap - covered.outer(covered)) * scale * scale.mT)
        return (values * (values > 1e-5)).to(self.H), (scale * vectors).to(self.H)

    def _with_mean(self, share: float) -> Tensor:
        squares = share * self.mean.square()
        if self.H.dim() == 2:
            return self.H + squares
        outer = share * self.mean[:, :, None] * self.mean[:, None]
        return self.H + outer + (DAMPING * squares).diag_embed()


def consumers(model: nn.Module, layers: Iterable[Layer], max_columns: int) -> dict[Layer, Consumer]:
    return {
        layer: Consumer.of(layer, model.get_parameter(layer.weight), max_columns)
        for layer in layers
        if layer.flops and not layer.depthwise
    }


Sums = dict[tuple[str, str], Moments]
"""By a layer's weight, and "inputs", "gradients", "tap_means" or "overlap"."""


class _Calibration:
    """Sums over any of `total` batches, of which the first `with_gradients` also run backward."""

    def __init__(
        self,
        model: nn.Module,
        layers: Iterable[Layer],
        forward: Forward,
        total: int,
        with_gradients: int,
        generator: torch.Generator,
        max_columns: int,
    ) -> None:
        self.model, self.forward, self.generator = model, forward, generator
        self.total, self.with_gradients = total, with_gradients
        self.found = consumers(model, layers, max_columns)
        self.sums: Sums = defaultdict(partial(Moments, max_columns))

    def add(self, step: int, batch: Any) -> None:
        handle = torch.zeros((), requires_grad=True)

        def attach(x: Tensor) -> Tensor:
            """So that a block that runs again in the backward, untapped, saves the same tensors."""
            return x + handle if x.is_floating_point() else x

        with torch.set_grad_enabled(step < self.with_gradients):
            with LayerHook(self.model, self.found, partial(self._visit, handle)):
                outputs = self.forward(self.model, tree_map_only(Tensor, attach, batch))
            if step < self.with_gradients:
                (handle + _project(outputs, self.generator)).backward(inputs=[handle])

    def pool(self) -> None:
        """Add up the sums of all the processes, some of which may have seen no gradient."""
        own = {key: (moments.count, moments.mean) for key, moments in self.sums.items()}
        everyone = parallel.gather(own)
        for key in sorted({key for each in everyone for key in each}):
            self.sums[key].pool([each[key] for each in everyone if key in each])

    def finish(self) -> dict[Layer, Statistics]:
        statistics = {}
        for layer, consumer in self.found.items():
            if not (x := self.sums.pop((layer.weight, "inputs"), Moments())).count:
                continue
            centred = _takes_a_mean(layer)
            mean, H = x.finish(centred, DAMPING + SHRINKAGE * consumer.columns.shape[1] / x.count)
            if not H.isfinite().all():
                raise AmcError(f"NaN or infinity reaches {layer.weight} on the calibration samples")
            if (gradients := self.sums.pop((layer.weight, "gradients"), Moments())).count:
                # Outputs in unlike units, such as a price and a rate, differ by many powers of ten.
                _, G = gradients.finish(centred=False, shrinkage=0.3, floor=1e-18)
            else:  # No gradient reaches the outputs from here, so every row counts the same.
                G = H.new_ones(layer.groups, len(layer.outputs) // layer.groups)
            by_tap = {
                name: self.sums.pop((layer.weight, name)).mean.view(shape)
                for name, shape in (
                    ("tap_means", (layer.groups, consumer.taps, -1)),
                    ("overlap", (consumer.taps, -1)),
                )
                if (layer.weight, name) in self.sums
            }
            statistics[layer] = Statistics(consumer, mean * centred, H, G, **by_tap)
        return statistics

    def _visit(self, handle: Tensor, call: Call) -> Tensor:
        consumer, output = self.found[call.layer], call.run()
        quota = math.ceil(max(MIN_ROWS, ROWS_PER_COLUMN * consumer.columns.shape[1]) / self.total)
        with torch.no_grad():
            rows = _input_rows(consumer, call, output, quota, self.generator)
            self.sums[call.layer.weight, "inputs"].add(consumer.by_group(rows))
            for name, value in _by_tap(consumer, call, output).items():
                self.sums[call.layer.weight, name].add(value.reshape(-1, 1, 1))
        if not torch.is_grad_enabled():
            return output

        def record(gradient: Tensor) -> None:
            rows = call.rows(gradient)
            chosen = pick(len(rows), math.ceil(MIN_ROWS / self.with_gradients), self.generator)
            # Scaled so that the mean over rows is the sum over positions, as in the error.
            self.sums[call.layer.weight, "gradients"].add(
                consumer.by_group(rows[chosen].nan_to_num(0, 0, 0) * len(rows) ** 0.5)
            )

        output = output if output.requires_grad else output + handle
        output.register_hook(record)
        # The copy keeps an in-place activation from moving the hook behind itself.
        return output.clone()


def calibrate(
    original: TracedModel,
    forward: Forward,
    samples: Samples,
    chunk: int,
    seed: int,
    progress: Progress = SILENT,
    with_gradients: int = 0,
    layers: Iterable[Layer] | None = None,
    max_columns: int = MAX_COLUMNS,
) -> dict[Layer, Statistics]:
    """The statistics of `layers`, by default all. The first `with_gradients` samples also run
    backward. Each process takes a share of the batches."""
    total, layers = len(samples) // chunk, layers or original.graph.layers
    generator = torch.Generator().manual_seed(seed + parallel.rank())
    sums = _Calibration(
        original.module, layers, forward, total, with_gradients // chunk, generator, max_columns
    )
    for step in progress.track(range(parallel.rank(), total, parallel.size()), "calibrate"):
        sums.add(step, samples[step * chunk : (step + 1) * chunk].batch(original.device))
    if parallel.size() > 1:
        sums.pool()
    return sums.finish()


def _takes_a_mean(layer: Layer) -> bool:
    return layer.bias is not None or layer.norm is not None


def _by_tap(consumer: Consumer, call: Call, output: Tensor) -> dict[str, Tensor]:
    """One call's `Statistics.tap_means` and `Statistics.overlap`, where the layer has them."""
    if consumer.unfolded or not _takes_a_mean(call.layer):
        return {}
    if call.layer.kind == "linear":
        means = call.rows(call.arguments["input"]).mean(0).view(-1, consumer.taps)
        return {"tap_means": consumer.by_group(means.mT)}
    means, overlap = call.coverage(output)
    return {"tap_means": consumer.by_group(means.mT), "overlap": overlap}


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
