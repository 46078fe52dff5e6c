"""`amc compress`: calibrate, choose each layer's sparsity, prune, quantize, retrain, pack."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amc.compression.fitting import fit_spacing, starting_counts
from amc.compression.layers import equalise
from amc.compression.result import Compressed
from amc.compression.retraining import Effort, Retraining
from amc.compression.source import Source
from amc.compression.sparsity import Sparsifier
from amc.compression.surgery import Held
from amc.compression.target import Target
from amc.data.reading import passing_over_bad, read_ahead
from amc.data.splits import Splits
from amc.envs.adapters import Adapter
from amc.errors import AmcError
from amc.model.device import restore_like, working
from amc.model.traced import Traced, examine_model, settled
from amc.progress import SILENT, Progress, Stopwatch
from amc.pruning.evaluator import Evaluator
from amc.pruning.statistics import calibrate
from amc.search.scoring import error_of
from amc.settings import SIGNS, CompressSettings, Settings, names_code
from amc.training.distil import Teacher
from amc.workflows.effort import Plan, make_plan, plan_as_before
from amc.workflows.problems import gather
from amc.workflows.saved import open_source, run_path
from amc.workflows.sparsity import choose_counts
from amc.workflows.summary import Unseen

MAX_COLUMNS = 4608
"""The widest full covariance: 3×3 filters on 512 channels hold most of a ResNet's weights."""


def compress(
    source: str | Path | nn.Module | Adapter,
    data: Any = None,
    *,
    test_data: Any = None,
    model: str | nn.Module | Adapter | None = None,
    weights: str | Path | None = None,
    input_size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    progress: Progress = SILENT,
    **settings: Any,
) -> Compressed:
    """Make a small file of a model, or of the run at a path. The model gets no faster.

    The other keywords are the fields of `amc.CompressSettings`. `data`, `test_data` and the
    preprocessing are as for `amc.prune`. A run of your own class also needs that as `model`.
    """
    checked, watch = CompressSettings(**settings), Stopwatch(progress)
    with working(checked.seed, checked.device):
        if (path := run_path(source)) is None and model is not None:
            raise AmcError("`model` goes with a run, and the first argument is not one")
        opened = open_source(path, model if path else source, weights, input_size, mean, std)
        no_weights = names_code(source) and weights is None
        return _run(opened, path, data, test_data, checked, watch, no_weights)


def _run(
    source: Source,
    path: Path | None,
    data: Any,
    test_data: Any,
    settings: CompressSettings,
    watch: Stopwatch,
    no_weights: bool,
) -> Compressed:
    samples = source.samples(data, watch)
    test = source.samples(test_data, watch, test=True)
    trains = settings.epochs != 0
    subject = examine_model(
        source.adapter, samples, settings.device, test, watch, trains, build=lambda: source.model
    )
    adapter, graph = subject.adapter, subject.graph
    target = Target(source, subject.model, graph.layers, settings)
    if test is not None:
        read_ahead([test], watch, "read test data")
    plan, seed = make_plan(graph, samples, Settings()), settings.seed
    if path and samples:
        plan, seed = plan_as_before(path, graph, samples)
    splits = gather(subject, samples, plan, seed, watch)
    subject = settled(subject, splits, test, watch, no_weights)
    read_ahead([splits.check, splits.selection, splits.reward], watch, "read data")
    effort = Effort.of(subject, target, len(splits.training), settings.epochs)
    # The agent judges candidates as they are, which says little of what surgery makes of them.
    agent = settings.agent or ("sensitivity" if effort.surgery_steps else "ddpg")
    settings = replace(settings, agent=agent)

    model = _stages(subject, target, splits, plan, effort, settings, watch)
    content = source.pack(model)
    if target.in_bytes and len(content) > (target.budget or math.inf):
        raise AmcError(f"{target.budget:,} bytes are out of reach: {len(content):,} are needed")
    unseen = Unseen.of(subject, splits, test, bool(plan.synthetic))
    figures = unseen.measure({"compressed": model}, watch)
    if source.size:
        figures = {name: replace(f, resolution=list(source.size)) for name, f in figures.items()}
    counts = asdict(effort) | {"synthetic": plan.synthetic}
    summary = unseen.summary(
        figures,
        widths=target.nonzero(model),
        frozen={},
        counts={name: int(count) for name, count in counts.items() if count},
        seconds=watch.seconds(),
    )
    model = restore_like(model, subject.original)
    return Compressed(model, content, adapter.name, settings, source.original_bytes, summary)


def _stages(
    subject: Traced,
    target: Target,
    splits: Splits,
    plan: Plan,
    effort: Effort,
    settings: CompressSettings,
    progress: Progress,
) -> nn.Module:
    task = subject.task
    sparsifier = _prepare(subject, target, splits, plan, settings, progress)
    layers = sparsifier.layers
    evaluator = Evaluator(sparsifier, task.forward, plan.chunk, plan.batch)
    counts = choose_counts(subject, evaluator, layers, target, splits, plan, settings, progress)
    with progress.phase("build"):
        first = starting_counts(sparsifier, target, counts.tolist(), effort.gradual)
        model = evaluator.finish(first, evaluator.chunks(splits.calibration[: plan.renorm]))
        held = [Held(x, *sparsifier.settle(x, k)) for x, k in zip(layers, first, strict=True)]
        sparsifier.release()

    teacher = Teacher(task, subject.model, subject.graph.layers, subject.differentiable)
    samples = passing_over_bad(splits.training, progress)
    retraining = Retraining(
        teacher, sparsifier.statistics, samples, target, effort, settings, progress
    )
    if target.surgery:
        model = retraining.prune(model, held, counts.tolist())
        if settings.quantize == "none":
            return model
        held = fit_spacing(model, target)
    models = retraining.quantize(model, held)
    if effort.relearns or len(models) == 1:  # what labels teach may well depart from the original
        return models[-1]
    chunks = evaluator.chunks(splits.selection)
    outputs = ([task.forward(model, chunk.batch) for chunk in chunks] for model in models)
    before, after = (error_of(task, task.error, each, chunks) for each in outputs)
    if after > before:
        progress.note("Retraining did not help on samples that it had not seen, so it was undone.")
    return models[after <= before]


def _prepare(
    subject: Traced,
    target: Target,
    splits: Splits,
    plan: Plan,
    settings: CompressSettings,
    progress: Progress,
) -> Sparsifier:
    model, total = subject.model, plan.calibration // plan.chunk
    for layer in target.chosen:
        if settings.quantize in SIGNS or layer.depthwise:
            equalise(model, layer)
    batches = splits.calibration.batches(plan.chunk, subject.device)
    statistics = calibrate(
        model,
        target.chosen,
        subject.task.forward,
        progress.track(batches, "calibrate", total),
        total,
        with_gradients=0,
        generator=torch.Generator().manual_seed(settings.seed),
        max_columns=MAX_COLUMNS,
    )
    return Sparsifier(model, subject.graph, statistics, target.layers(model))
