"""The model to work on, traced and checked before any slow work starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from amc.data import CHUNK, Batch, Samples
from amc.data.batches import on_device
from amc.errors import AmcError, users_code
from amc.graph import ChannelGraph, trace
from amc.graph.bounds import Bounded
from amc.graph.copying import clone, clone_sharing_parameters
from amc.graph.transient import find_transient
from amc.model.device import fast, portable
from amc.model.task import Task
from amc.progress import SILENT, Progress

SCORE_SAMPLES = 32
REFERENCE_WORK = 8.2e8


@dataclass(frozen=True, eq=False)
class TracedModel:
    module: nn.Module
    """A working copy: float32, in eval mode, on `device`."""
    graph: ChannelGraph
    device: torch.device
    example: Batch
    """The two samples that it was traced on."""
    differentiable: bool = True
    """Whether gradients come back from the outputs. In-place decoding, as in YOLO, stops them."""

    @property
    def speed(self) -> float:
        """About how many times as fast as MobileNetV2 it is. Moving activations takes time too."""
        layers = self.graph.layers
        activations = sum(len(x.outputs) * math.prod(x.size) / x.stride**2 for x in layers)
        return REFERENCE_WORK / (sum(term.flops for term in self.graph.terms) + 75 * activations)


def trace_model(
    model: nn.Module,
    task: Task,
    example: Batch,
    device: torch.device,
    leave_alone: Sequence[str] = (),
    needs_gradients: bool = False,
    progress: Progress = SILENT,
) -> TracedModel:
    """Trace a copy of `model`. Raises `AmcError` if it does not work on the example."""
    _check_weights(model)
    module = portable(model)
    _check_outputs(task, clone_sharing_parameters(module), example, device)
    find_transient(module, task.forward, example)
    differentiable = _differentiable(task, module, example, needs_gradients)
    with progress.phase("trace"):
        graph = trace(module, task.forward, example, leave_alone)
    example = on_device(example, device)
    fast(module, device, lambda model: task.forward(model, example))
    with users_code(f"running the model on {device} (--device chooses)"):
        task.forward(module, example)
    return TracedModel(module, graph, device, example, differentiable)


@torch.no_grad()
def check_score(task: Task, model: nn.Module, samples: Samples, device: torch.device | str) -> None:
    """Try an adapter's own `score` on samples from all over the data, which may be sorted."""
    if not task.own_score:
        return
    trial = samples[np.linspace(0, len(samples) - 1, SCORE_SAMPLES, dtype=int)]
    results = ((task.forward(model, batch), batch) for batch in trial.batches(CHUNK, device))
    with users_code("the adapter's score"):
        score = task.score(results)
        if score is not None and not 0 <= float(score) <= 1:
            raise AmcError(
                f"the adapter's score must be between 0 and 1, and it gave {float(score):g} "
                f"on {len(trial)} samples"
            )


def _check_weights(model: nn.Module) -> None:
    """Infinity belongs in some buffers, such as an attention's mask."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in model.state_dict().items():
        if not isinstance(tensor, torch.Tensor) or tensor.sum().isfinite():
            continue
        if tensor.isnan().any():
            raise AmcError(f"the model's {name} holds NaN")
        if (name in parameters or ".running_" in name) and tensor.isinf().any():
            raise AmcError(f"the model's {name} holds infinity")


def _check_outputs(task: Task, model: nn.Module, example: Any, device: torch.device) -> None:
    with users_code("running the model on the data"):
        with Bounded(device):
            outputs = task.forward(model, example)
        divergence = task.divergence(outputs, outputs)
    if getattr(divergence, "ndim", None) != 1:
        raise AmcError("the adapter's divergence must give a tensor with one value for each sample")
    if not divergence.isfinite().all():
        place = _first_not_finite(task, model, example) or "the adapter's forward or divergence"
        raise AmcError(f"NaN or infinity comes out of {place} on the first two samples")


def _first_not_finite(task: Task, model: nn.Module, batch: Any) -> str | None:
    places = []

    def see(name: str, _module: nn.Module, _inputs: Any, outputs: Any) -> None:
        if any(torch.is_tensor(x) and not x.isfinite().all() for x in tree_leaves(outputs)):
            places.append(f"the model's {name or 'forward'}")

    twin = clone(model)
    for name, module in twin.named_modules():
        module.register_forward_hook(partial(see, name))
    task.forward(twin, batch)
    return next(iter(places), None)


@torch.enable_grad()
def _differentiable(task: Task, model: nn.Module, example: Any, needed: bool) -> bool:
    outputs = task.forward(model.requires_grad_(), example)
    sums = [leaf.sum() for leaf in tree_leaves(outputs) if getattr(leaf, "requires_grad", False)]
    if not sums and needed:
        raise AmcError(
            "training needs gradients, and the model's outputs have none: "
            "take no_grad or detach out of its forward, or skip the training "
            "(train --no-recover, compress --epochs 0)"
        )
    try:
        torch.autograd.backward(sums)
    except RuntimeError:
        return False
    finally:
        model.requires_grad_(False).zero_grad()
    return bool(sums)
