"""`amc finetune`: the recovery for longer, on a saved run."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amc import parallel
from amc.data.reading import read_ahead
from amc.data.resizing import Size, image_size, resized
from amc.data.splits import Splits
from amc.envs.adapters import Adapter
from amc.errors import AmcError
from amc.graph.copying import clone
from amc.graph.transient import find_transient
from amc.model.device import fast
from amc.model.traced import TracedModel
from amc.pruning.candidate import Candidate, mask_of
from amc.pruning.evaluator import Chunk
from amc.pruning.statistics import calibrate
from amc.result import PrunedModel, Result
from amc.search.scoring import ERRORS, Scorer, error_of
from amc.search.space import Chain
from amc.settings import Tuning
from amc.storage.run import Run
from amc.training import recipes
from amc.training.augment import warp
from amc.training.loop import Schedule, shareable
from amc.workflows.distillation import Best, distil
from amc.workflows.effort import default_effort, plan_as_before, too_short
from amc.workflows.inputs import open_inputs, split_data
from amc.workflows.request import Inputs, open_request
from amc.workflows.summary import Unseen, kept_widths

CHECKS = 10
"""How often the held-out samples are scored. A short training has only the last check."""
USUAL_SAMPLES, MAX_EPOCHS = 20_000, 100
"""Without a limit, a model of effort 1 is shown this many samples."""
SAVING_SECONDS = 4.0


def finetune(
    path: str | Path | None = None,
    data: Any = None,
    *,
    test_data: Any = None,
    model: str | nn.Module | Adapter | None = None,
    weights: str | Path | None = None,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    **settings: Any,
) -> Result | None:
    """Train the run at `path` further. The other keywords are the fields of `amc.Tuning`.

    `model` and `weights` are the original, as for `amc eval`. `out` and `resume` are as for
    `amc.prune`. Under torchrun, only the first process gets a result.
    """
    given = {"run": path, "data": data, "test_data": test_data, "model": model, "weights": weights}
    with open_request(Tuning, given | settings, out, resume) as request:
        results = request.perform(finetune_run)
        if results and request.run.folder:
            request.run.publish({results[0].label: results[0].save}, results[0].adapter.name)
    return results[0] if results else None


def finetune_run(inputs: Inputs, settings: Tuning, run: Run) -> list[Result]:
    source, task, original = open_inputs(inputs, settings, run)
    plan, split_seed = plan_as_before(source, original, settings.seed)
    task, data = split_data(source, task, original, plan, split_seed, run)
    read_ahead([data.check], run.progress, "read data")
    saved = source.saved
    assert saved is not None
    scorer, size = Scorer.of(Chain([]), original, task, data, None), saved.size
    recipe = _recipe(original, data, settings, run)
    keep = mask_of(original.graph, saved.checkpoint.kept)
    best = _start(saved.pruned, scorer, size, settings, run)
    candidate = replace(Candidate.whole(best.model, original.graph), keep=keep)

    def finished() -> PrunedModel:
        return source.finished(original, replace(candidate, model=best.model), size)

    with run.on_interrupt(lambda: finished().write):
        samples, seed = data.training[: plan.renorm], settings.seed
        statistics = calibrate(original, task.forward, samples, plan.chunk, seed, run.progress)
        schedule = Schedule(_steps(original, data, recipe.batch, settings), run.seconds_left())
        student = candidate, scorer, statistics, size
        steps = distil(*student, recipe, schedule, seed, best, run, "finetune", CHECKS)
        if not best.improved:
            run.progress.note(
                "Fine-tuning did not help on samples that it had not seen: the model stays."
            )
        unseen = Unseen.of(source, task, original, data)
        models = {"pruned": saved.pruned, "finetuned": best.model}
        metrics = unseen.measure(models, run.progress, dict.fromkeys(models, size))
    counts = {"selection": plan.selection, "check": plan.check, "training": len(data.training)}
    counts |= {"batch": recipe.batch, "steps": steps}
    summary = unseen.summary(metrics, kept_widths(original, candidate), counts, run)
    found = vars(finished())
    return [Result(**found, settings=settings, summary=summary, episodes=[], label=settings.label)]


def _start(
    pruned: nn.Module, scorer: Scorer, size: Size | None, settings: Tuning, run: Run
) -> Best:
    """The given model, as the best so far. The deadline is moved up by what measuring will take.

    The original has often learned the held-out samples by heart, and then they say little about
    new ones. So they count both as they are and warped.
    """
    original, task, begun = scorer.evaluator.original, scorer.task, time.monotonic()
    generator, sized, plain = torch.Generator().manual_seed(0), scorer.at(size), scorer.selection
    with parallel.alone():
        warped = [warp(chunk.batch, generator) for chunk in plain if image_size(chunk.batch)]
    chunks = plain + [Chunk(x, task.forward(original.module, x)) for x in warped]

    def errors(model: nn.Module) -> list[float]:
        """The adapter's own metric comes first, and then likeness to the original. Distance alone
        overlooks how sure a classifier is, and divergence hangs on a few samples."""
        outputs = sized.evaluator.run(model, chunks)
        own = error_of(task, "metric", outputs[: len(plain)], plain) if task.own_score else 0.0
        both = math.prod(ERRORS[name](task, outputs, chunks) for name in ("distance", "divergence"))
        return parallel.broadcast([own, 1.0 if math.isnan(both) else math.sqrt(abs(both))])

    find_transient(pruned, task.forward, resized(scorer.data.check[:2].batch(), size))
    model = fast(clone(pruned), original.device, lambda m: sized.task.forward(m, plain[0].batch))
    best = Best(model.requires_grad_(False), errors)
    measured = len(scorer.data.test or scorer.data.check) / scorer.data.plan.chunk / len(chunks)
    measured *= parallel.size()  # they share out these chunks, but each measures whole models
    run.deadline -= 2 * (1 + measured) * (time.monotonic() - begun) + SAVING_SECONDS
    if (left := run.seconds_left()) <= 0 and run.get("finetune") is None:
        raise too_short(2 * ((settings.time_limit or 0) - left))
    return best


def _recipe(original: TracedModel, data: Splits, settings: Tuning, run: Run) -> recipes.Recipe:
    """A resumed run keeps its batch size."""
    plan, unit, most = data.plan, shareable(1), len(data.training)
    usual = plan.chunk if original.device.type == "cpu" else max(plan.batch, 32)
    batch = run.cached("batch", lambda: settings.batch_size or shareable(usual))
    if batch % unit or batch > most:
        raise AmcError(f"the batch size must be a multiple of {unit} up to {most}, not {batch}")
    like = recipes.DEEP if len(original.graph.layers) > recipes.SHALLOW else recipes.LIGHT
    weights = replace(like.weights, labels=recipes.FINETUNE_LABELS)
    return replace(recipes.FINETUNE, weights=weights).with_batch(batch, plan.chunk)


def _steps(original: TracedModel, data: Splits, batch: int, settings: Tuning) -> float:
    epoch = len(data.training) // batch
    if settings.epochs is not None:
        return math.ceil(settings.epochs * epoch)
    usual = math.ceil(USUAL_SAMPLES * default_effort(original) / batch)
    return math.inf if settings.time_limit else min(usual, MAX_EPOCHS * epoch)
