"""The model to be pruned: built, traced and checked before any slow work starts."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from amc.artifacts.journal import NO_JOURNAL, Journal
from amc.blame import users_code
from amc.copying import clone, move
from amc.data import MIN_SAMPLES, Samples
from amc.data.batches import on_device
from amc.data.classes import chance_error, guessing, misnumbered
from amc.data.synthetic import batch_norms
from amc.envs.adapters import Adapter, Build
from amc.envs.adapters.probabilities import giving_logits
from amc.envs.costing import Costing
from amc.envs.scoring import default_error
from amc.errors import AmcError
from amc.graph import ChannelGraph, trace
from amc.graph.bounds import Bounded
from amc.latency import Runtime
from amc.outputs import class_labels
from amc.plan import CHUNK
from amc.progress import SILENT, Progress
from amc.runtime import fast, pick_device, set_format
from amc.settings import Settings

SANITY_SAMPLES = 128
FEW_CLASSES = 16
"""With more, those samples have too few of each class to show two that are swapped."""
SCORE_SAMPLES = 32


@dataclass(frozen=True, eq=False)
class Traced:
    adapter: Adapter
    original: nn.Module
    """As the adapter built it. It is never changed or run."""
    model: nn.Module
    """The working copy: float32, in eval mode, on `device`."""
    device: torch.device
    graph: ChannelGraph
    differentiable: bool
    """Whether gradients come back from the outputs. In-place decoding, as in YOLO, stops them."""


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
    adapter, model, graph = traced.adapter, traced.model, traced.graph
    if not graph.groups:
        reason = next((f": {name}: {why}" for name, why in graph.frozen.items()), "")
        raise AmcError(f"the model has no channels that can be pruned{reason}")
    example = on_device(adapter.example(samples), traced.device)
    if not adapter.is_logits(adapter.forward(model, example)):
        if settings.error in ("top1", "top5"):
            raise AmcError(
                f"the {settings.error} error needs a model whose outputs are class scores"
            )
        if settings.max_drop and default_error(adapter) != "metric":
            raise AmcError("--max-drop needs class scores, or an adapter with a score of its own")
    runtime = Runtime(settings.runtime, settings.threads, settings.batch, str(traced.device))
    costing = Costing(adapter, model, example, graph, settings, runtime, progress, journal)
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
    adapter = _sparing_batches(adapter)
    example = adapter.example(samples)
    _check_outputs(adapter, model, example, device)
    if test is not None:
        with users_code("running the model on the test data"):
            adapter.forward(model, adapter.example(test))
    differentiable = _differentiable(adapter, model, example, needs_gradients)

    with progress.phase("trace"):
        graph = trace(model, adapter.forward, example, adapter.leave_alone)
    adapter = giving_logits(adapter, model, example)
    example = on_device(example, device)
    fast(model, device, lambda model: adapter.forward(model, example))
    with users_code(f"running the model on {device} (--device chooses)"):
        adapter.forward(model, example)
    for given in (samples or Samples.of(adapter.example(None)), test):
        if given is not None:
            check_score(adapter, model, given, device)
    return Traced(adapter, original, model, device, graph, differentiable)


def check_above_chance(subject: Traced, samples: Samples) -> None:
    """Stop if a classifier's answers do not fit the labels: what it is fed must be wrong."""
    adapter, labels, answers = subject.adapter, list[int](), list[int]()
    for batch in samples[:SANITY_SAMPLES].batches(CHUNK, subject.device):
        with users_code(f"running the model on a batch of {CHUNK}"):
            outputs = adapter.forward(subject.model, batch)
        if (given := class_labels(adapter, outputs, batch)) is None:
            return
        labels += given.tolist()
        answers += outputs.argmax(1).tolist()
        classes, accuracy = outputs.shape[1], np.equal(labels, answers).mean()
        clear = 1 / classes + 0.2 + 4 * chance_error(classes, len(labels))
        if classes > FEW_CLASSES and accuracy > clear:
            return
    if how := guessing(labels, answers, classes):
        raise AmcError(
            f"the original {how}: check that the weights are trained, the preprocessing "
            "(input size, mean, std) is the model's, and the labels are its classes"
        )
    if how := misnumbered(labels, answers):
        raise AmcError(
            f"the original {how}: the labels are not numbered as its classes are; "
            "class folders must sort in the model's order"
        )


@torch.no_grad()
def check_score(
    adapter: Adapter, model: nn.Module, samples: Samples, device: torch.device | str
) -> None:
    """Try an adapter's own `score` on samples from all over the data, which may be sorted."""
    if default_error(adapter) != "metric":
        return
    trial = samples[np.linspace(0, len(samples) - 1, SCORE_SAMPLES, dtype=int)]
    results = ((adapter.forward(model, batch), batch) for batch in trial.batches(CHUNK, device))
    with users_code("the adapter's score"):
        score = adapter.score(results)
        if score is not None and not 0 <= float(score) <= 1:
            raise AmcError(
                f"the adapter's score must be between 0 and 1, and it gave {float(score):g} "
                f"on {len(trial)} samples"
            )


def _sparing_batches(adapter: Adapter) -> Adapter:
    """Batches are used many times, so a model that changes its input in place gets a copy."""
    sparing = copy.copy(adapter)
    vars(sparing)["forward"] = lambda model, batch: adapter.forward(
        model, tree_map_only(torch.Tensor, torch.clone, batch)
    )
    return sparing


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


def _check_outputs(adapter: Adapter, model: nn.Module, example: Any, device: torch.device) -> None:
    with users_code("running the model on the data"):
        with Bounded(device):
            outputs = adapter.forward(model, example)
        divergence = adapter.divergence(outputs, outputs)
    if getattr(divergence, "ndim", None) != 1:
        raise AmcError("the adapter's divergence must give a tensor with one value for each sample")
    if not divergence.isfinite().all():
        place = _first_not_finite(adapter, model, example) or "the adapter's forward or divergence"
        raise AmcError(f"NaN or infinity comes out of {place} on the first two samples")


def _first_not_finite(adapter: Adapter, model: nn.Module, batch: Any) -> str | None:
    places = []

    def see(name: str, _module: nn.Module, _inputs: Any, outputs: Any) -> None:
        if any(torch.is_tensor(x) and not x.isfinite().all() for x in tree_leaves(outputs)):
            places.append(f"the model's {name or 'forward'}")

    twin = clone(model)
    for name, module in twin.named_modules():
        module.register_forward_hook(partial(see, name))
    adapter.forward(twin, batch)
    return next(iter(places), None)


@torch.enable_grad()
def _differentiable(adapter: Adapter, model: nn.Module, example: Any, needed: bool) -> bool:
    outputs = adapter.forward(model.requires_grad_(), example)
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
