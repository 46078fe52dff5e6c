"""The model to be pruned: built, traced and checked before any slow work starts."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from amc.cost.budgets import Costing
from amc.cost.latency import Runtime
from amc.data import MIN_SAMPLES, Samples
from amc.data.batches import on_device
from amc.data.splits import Splits
from amc.envs.adapters import Adapter, Build, task_of
from amc.errors import AmcError, users_code
from amc.graph import ChannelGraph, trace
from amc.graph.bounds import Bounded
from amc.graph.copying import clone, clone_sharing_parameters, move
from amc.graph.transient import find_transient
from amc.model.checks import at_initial_values, settle_and_check
from amc.model.device import fast, pick_device, set_format
from amc.model.task import Task, is_table
from amc.progress import SILENT, Progress
from amc.pruning.synthetic import batch_norms
from amc.settings import Settings
from amc.storage.journal import NO_JOURNAL, Journal
from amc.workflows.effort import CHUNK

T = TypeVar("T", bound="Traced")
SCORE_SAMPLES = 32


@dataclass(frozen=True, eq=False)
class Traced:
    adapter: Adapter
    task: Task
    original: nn.Module
    """As the adapter built it. It is never changed or run."""
    model: nn.Module
    """The working copy: float32, in eval mode, on `device`."""
    device: torch.device
    graph: ChannelGraph
    differentiable: bool
    """Whether gradients come back from the outputs. In-place decoding, as in YOLO, stops them."""
    test_task: Task | None = field(default=None, kw_only=True)
    """For the figures on the test data, whose targets may say more than the run's own data."""
    untrained: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class Subject(Traced):
    costing: Costing


def examine(
    adapter: Adapter,
    samples: Samples | None,
    settings: Settings,
    test: Samples | None = None,
    progress: Progress = SILENT,
    journal: Journal = NO_JOURNAL,
    build: Build | None = None,
) -> Subject:
    """Raise `AmcError` if the model, the samples or the budget will not do."""
    if samples is None and settings.max_drop is not None:
        raise AmcError("--max-drop is judged on real samples: give --data")
    traced = examine_model(
        adapter, samples, settings.device, test, progress, settings.recover, build
    )
    task, model, graph = traced.task, traced.model, traced.graph
    if not graph.groups:
        reason = next((f": {name}: {why}" for name, why in graph.frozen.items()), "")
        raise AmcError(f"the model has no channels that can be pruned{reason}")
    example = on_device(adapter.example(samples), traced.device)
    outputs = task.forward(model, example)
    if settings.error in ("top1", "top5"):
        if not adapter.is_logits(outputs):
            raise AmcError(
                f"the {settings.error} error needs a model whose outputs are class scores"
            )
        traced = replace(traced, task=replace(task, is_logits=adapter.is_logits))
    if settings.max_drop and not (is_table(outputs) or task.own_score):
        raise AmcError(
            "--max-drop needs one row of outputs a sample, or an adapter with a score of its own"
        )
    runtime = Runtime(settings.runtime, settings.threads, settings.batch, str(traced.device))
    costing = Costing(
        task.forward,
        adapter.leave_alone,
        model,
        example,
        graph,
        settings,
        runtime,
        progress,
        journal,
    )
    return Subject(**vars(traced), costing=costing)


def examine_model(
    adapter: Adapter,
    samples: Samples | None,
    device_name: str | None,
    test: Samples | None = None,
    progress: Progress = SILENT,
    needs_gradients: bool = True,
    build: Build | None = None,
) -> Traced:
    """The part of `examine` that needs no budget. The model may have no groups."""
    device = pick_device(device_name)
    if samples is not None and len(samples) < MIN_SAMPLES:
        raise AmcError(
            f"a run needs at least {MIN_SAMPLES} samples, and the data has {len(samples)}"
        )
    original = (build or adapter.build)()
    _check_weights(original)
    model = move(clone(original), "cpu").float().eval().requires_grad_(False)
    set_format(model, torch.contiguous_format)  # the format in which every operator works
    if samples is None:
        batch_norms(model)
    task, example = task_of(adapter), adapter.example(samples)
    _check_outputs(task, clone_sharing_parameters(model), example, device)
    find_transient(model, task.forward, example)
    if test is not None:
        with users_code("running the model on the test data"):
            task.forward(model, adapter.example(test))
    differentiable = _differentiable(task, model, example, needs_gradients)
    with progress.phase("trace"):
        graph = trace(model, task.forward, example, adapter.leave_alone)

    example = on_device(example, device)
    fast(model, device, lambda model: task.forward(model, example))
    with users_code(f"running the model on {device} (--device chooses)"):
        task.forward(model, example)
    for given in (samples or Samples.of(adapter.example(None)), test):
        if given is not None:
            check_score(task, model, given, device)
    return Traced(adapter, task, original, model, device, graph, differentiable)


def settled(
    subject: T, splits: Splits, test: Samples | None, progress: Progress, no_weights: bool = False
) -> T:
    """With its task settled. Raises if the samples, or `test`, cannot be the model's.

    `no_weights` says that the model was named by its code alone, so they may have been forgotten.
    """
    given, model, device = subject.task, subject.model, subject.device
    samples = splits.training[: len(splits.reward) + len(splits.calibration)]
    found = settle_and_check(given, model, samples, device, "data", progress)
    if no_weights and (found.untrained or (found.one_answer and at_initial_values(model))):
        name = subject.adapter.source["model"]
        raise AmcError(f"{name} gives a model that was never trained: give --weights")
    subject = replace(subject, task=found.task, untrained=found.untrained)
    if test is not None:
        tested = settle_and_check(given, model, test, device, "test data", progress)
        same = type(tested.task.kind) is type(found.task.kind)
        if same or (tested.labelled and not found.labelled):
            return replace(subject, test_task=tested.task)
    return subject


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
