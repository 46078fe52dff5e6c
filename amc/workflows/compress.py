"""`amc compress`: calibrate, choose each layer's sparsity, prune, quantize, retrain, pack."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from amc import parallel
from amc.compression.fitting import fit_spacing, starting_counts
from amc.compression.layers import equalise
from amc.compression.retraining import Retraining, RetrainingPlan
from amc.compression.sparsity import WeightSparsity
from amc.compression.surgery import LatentWeights
from amc.compression.target import Target
from amc.cost.budgets import Budget
from amc.data.reading import passing_over_bad, read_ahead
from amc.data.splits import Splits
from amc.envs.adapters import Adapter
from amc.envs.allocation import sensitivity
from amc.envs.problem import Policy, Problem
from amc.envs.rewards import log_params
from amc.errors import AmcError
from amc.graph.flops import count_params
from amc.model.device import restore_like
from amc.model.task import Task
from amc.model.traced import TracedModel
from amc.progress import SILENT, Progress
from amc.pruning.statistics import calibrate
from amc.result import Compressed
from amc.search.probing import SPARSITY_TRIALS, probe
from amc.search.scoring import Scorer
from amc.search.selection import play, select, shortlist
from amc.settings import SIGNS, CompressSettings
from amc.storage.run import Run
from amc.workflows.effort import plan_as_before
from amc.workflows.inputs import open_inputs, run_path, split_data
from amc.workflows.request import Inputs, open_request
from amc.workflows.summary import Unseen

MAX_COLUMNS = 4608
"""The widest full covariance: 3×3 filters on 512 channels hold most of a ResNet's weights."""
EPISODES, LARGE = 80, 4e6
"""A model with more weights than this gets fewer episodes, as each rounds them anew."""
PROBE_SAMPLES = 400
"""The probes of all the layers share these."""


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
) -> Any:
    """Make a small file of a model, or of the run at a path. The model gets no faster.

    The other keywords are the fields of `amc.CompressSettings`. `data`, `test_data` and the
    preprocessing are as for `amc.prune`. A run of your own class also needs that as `model`.
    Returns an `amc.Compressed`; under torchrun, only in the first process.
    """
    if (path := run_path(source)) is None and model is not None:
        raise AmcError("`model` goes with a run, and the first argument is not one")
    inputs = Inputs(
        path, model if path else source, weights, data, test_data, input_size, mean, std
    )
    with open_request(CompressSettings, vars(inputs) | settings) as request:
        return request.perform(compress_model, progress)


def compress_model(inputs: Inputs, settings: CompressSettings, run: Run) -> Compressed:
    source, task, original = open_inputs(inputs, settings, run, trains=settings.epochs != 0)
    whole = 4 * count_params(source.saved.unpruned if source.saved else source.model)
    target = Target(original, source.adapter.leave_alone, source.pack, whole, settings)
    task, data = split_data(
        source, task, original, *plan_as_before(source, original, settings.seed), run
    )
    read_ahead([data.check, data.selection, data.reward], run.progress, "read data")
    plan = RetrainingPlan.of(original, target, len(data.training), settings.epochs)
    # The agent judges candidates as they are, which says little of what surgery makes of them.
    agent = settings.agent or ("sensitivity" if plan.surgery_steps else "ddpg")
    settings = replace(settings, agent=agent)

    space = _calibrate(original, task, data, target, settings, run.progress)
    scorer = Scorer.of(space, original, task, data, None)
    counts = _choose(space, scorer, settings, run.progress)
    samples = passing_over_bad(data.training, run.progress)
    retraining = Retraining(
        original, task, space.statistics, samples, target, plan, settings, run.progress
    )
    model = _retrain(space, scorer, counts.tolist(), retraining)

    content = parallel.lead(lambda: source.pack(model))
    if target.in_bytes and len(content) > (target.budget or math.inf):
        raise AmcError(f"{target.budget:,} bytes are out of reach: {len(content):,} are needed")
    unseen = Unseen.of(source, task, original, data)
    metrics = unseen.measure({"compressed": model}, run.progress)
    effort = asdict(plan) | {"synthetic": data.plan.synthetic}
    summary = unseen.summary(metrics, target.nonzero(model), effort, run, frozen={})
    return Compressed(
        restore_like(model, source.model), content, source.adapter.name, settings, whole, summary
    )


def _calibrate(
    original: TracedModel,
    task: Task,
    data: Splits,
    target: Target,
    settings: CompressSettings,
    progress: Progress,
) -> WeightSparsity:
    for layer in target.chosen:
        if settings.quantize in SIGNS or layer.depthwise:
            equalise(original.module, layer)
    given = original, task.forward, data.calibration, data.plan.chunk, settings.seed, progress
    statistics = calibrate(*given, layers=target.chosen, max_columns=MAX_COLUMNS)
    return WeightSparsity(original.module, statistics, target, progress)


def _choose(
    space: WeightSparsity, scorer: Scorer, settings: CompressSettings, progress: Progress
) -> Policy:
    """How many weights each layer keeps."""
    target, layers = space.target, len(space.decisions)
    whole = target.fixed + int(space.touched.sum())
    budget = Budget({"params": target.budget or whole}, space.costs({}))
    problem = Problem(space.decisions, *budget.as_one())
    if whole <= problem.budget:
        return problem.full
    if settings.agent == "threshold":
        return space.by_one_threshold(problem)
    chunks = scorer.reward[: max(PROBE_SAMPLES // layers // scorer.data.plan.chunk, 1)]
    decisions = probe(space.decisions, budget, scorer, chunks, SPARSITY_TRIALS, progress)
    if settings.agent == "sensitivity" or layers == 1:
        return sensitivity(replace(problem, decisions=decisions))
    problem = scorer.problem(decisions, budget, log_params)
    episodes = math.ceil(EPISODES * min(LARGE / target.weights, 1) ** 0.5)
    outcomes = list(play(problem, episodes, settings.seed, progress))
    return select(problem, shortlist(outcomes), scorer, progress)


def _retrain(
    space: WeightSparsity, scorer: Scorer, counts: list[int], retraining: Retraining
) -> nn.Module:
    """Prune to these counts, by surgery if that is needed, and then quantize."""
    target, plan, progress = space.target, retraining.plan, retraining.progress
    with progress.phase("build"):
        first = starting_counts(space, target, counts, plan.gradual)
        model = scorer.finish(np.array(first)).model
        latents = [
            LatentWeights(x, *space.settle(x, k)) for x, k in zip(space.layers, first, strict=True)
        ]
        space.release()
    if target.surgery:
        model = retraining.prune(model, latents, counts)
        if target.quantize == "none":
            return model
        latents = fit_spacing(model, target)
    models = retraining.quantize(model, latents)
    if plan.relearns or len(models) == 1:  # what labels teach may well depart from the original
        return models[-1]
    before, after = (scorer.error_of(model, scorer.selection) for model in models)
    if after > before:
        progress.note("Retraining did not help on samples that it had not seen, so it was undone.")
    return models[after <= before]
