"""Recovery: train the pruned model to follow the original, inside as well as at its outputs."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointError

from amc.copying import clone
from amc.data import Samples
from amc.data.resizing import Size, output_shapes, resized
from amc.plan import CHUNK
from amc.pruning.distance import distance
from amc.pruning.folding import Folded
from amc.pruning.pruner import Pruner
from amc.pruning.refit import Mask
from amc.pruning.renorm import lines
from amc.pruning.statistics import Forward
from amc.pruning.tap import Call, Tap
from amc.runtime import set_format
from amc.training.augment import augment
from amc.training.optimizer import WhitenedAdam

RATE = 5e-3
WARM_UP_STEPS = 10
TRIAL_STEPS, TOLERATED_RISE, BACK_OFF = (10, 20, 30, 40, 60), 1.06, 0.65
"""A deep or lightly pruned model has less to gain than the steps' noise costs it. So the rate backs
off while the error on one fixed batch stands above where it started."""
FEATURE_WEIGHT = 20.0
MAX_VECTOR_WEIGHTS = 2**19
"""A larger layer that sees one vector a sample is not trained: it is slow, and overfits."""
SMALL_UNTIL = 0.9
"""The last part of the schedule runs at full size, so that the model settles on that."""


@torch.enable_grad()
def distil(
    pruned: nn.Module,
    pruner: Pruner,
    keep: Mask,
    forward: Forward,
    output_loss: Callable[[Any, Any], Tensor],
    samples: Samples,
    schedule: Iterable[float],
    seed: int,
    size: int = CHUNK,
    resolution: Size | None = None,
) -> nn.Module:
    """A trained copy of `pruned`. `schedule` gives, for each step, the share that is done.

    Both models stay in eval mode: batches are too small for batch norm's own statistics. With
    `resolution`, the copy gets images of that size, and follows the outputs for full-size ones.
    """
    student, teacher = clone(pruned).requires_grad_(), pruner.model
    device = next(student.parameters()).device
    # torch 2.14 corrupts the heap in the backward of a strided 1×1 convolution on the CPU, when it
    # is channels-last and has fewer inputs than a vector register holds.
    plain = device.type == "cpu" and any(
        x.kernel == 1 < x.stride and student.get_parameter(x.weight).shape[1] < 16
        for x in pruner.graph.layers
    )
    if plain:
        set_format(student, torch.contiguous_format)
    for layer in pruner.statistics:
        if layer.size == (1, 1) and layer.flops > MAX_VECTOR_WEIGHTS:
            student.get_parameter(layer.weight).requires_grad_(False)
    optimizer = WhitenedAdam(student, pruner.statistics.values(), keep)
    # What a widening layer reads is a narrow summary, such as a residual stream: cheap to compare.
    layers = [x for x in pruner.statistics if len(x.inputs) <= len(x.outputs)]
    layers += list(pruner.statistics)[-1:]
    kept = {x: torch.as_tensor(np.flatnonzero(keep[x.inputs]), device=device) for x in layers}
    folded = {model: Folded(model, pruner.graph.layers) for model in (student, teacher)}

    def run(model: nn.Module, batch: Any) -> tuple[Any, list[Tensor]]:
        features = []

        def visit(call: Call) -> Tensor:
            if call.unpooled is not None:
                x = call.unpooled.movedim(1, -1)
            elif call.layer.kind == "linear":
                x = call.arguments["input"]
            else:
                x = lines(call.arguments["input"]).movedim(1, -1)
            features.append(x.index_select(-1, kept[call.layer]) if model is teacher else x)
            return call.run()

        with folded[model], Tap(model, layers, visit):
            return forward(model, batch), features

    generator = torch.Generator().manual_seed(seed)
    crops = augment(samples[:2].batch(device), True, generator)
    small = not resolution and output_shapes(partial(forward, teacher), crops) is not None
    batches = _shuffled(samples, size, device, generator)

    @torch.no_grad()
    def lesson(done: float) -> tuple[Any, Any, list[Tensor]]:
        batch = augment(next(batches), small and done < SMALL_UNTIL, generator)
        if plain:
            batch = tree_map_only(Tensor, Tensor.contiguous, batch)
        shrunk = resized(batch, resolution)
        reference, wanted = run(teacher, shrunk)
        return shrunk, run(teacher, batch)[0] if resolution else reference, wanted

    def loss(batch: Any, reference: Any, wanted: list[Tensor]) -> Tensor:
        outputs, found = run(student, batch)
        return output_loss(outputs, reference) + FEATURE_WEIGHT * distance(found, wanted)

    trial, reference, wanted = lesson(0)

    @torch.no_grad()
    def trial_error() -> float:
        return float(distance(run(student, trial)[1], wanted))

    rate, tolerated = RATE, TOLERATED_RISE * trial_error()
    try:
        loss(trial, reference, wanted).backward()
    except CheckpointError:  # the model runs blocks again in its backward, where nothing is folded
        folded[student] = Folded(student, [])
    student.zero_grad()
    for step, done in enumerate(schedule, 1):
        loss(*lesson(done)).backward()
        optimizer.step(rate * min(step / WARM_UP_STEPS, 1) * (1 - done))
        if step in TRIAL_STEPS and trial_error() > tolerated:
            rate *= BACK_OFF
    return student.requires_grad_(False)


def _shuffled(
    samples: Samples, size: int, device: torch.device, generator: torch.Generator
) -> Iterator[Any]:
    while True:
        order = torch.randperm(len(samples), generator=generator)
        yield from samples[order[: len(order) // size * size]].batches(size, device)
