"""A whole run: examine, prepare, search, select, recover, verify, measure."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from amc.data import Samples
from amc.data.reading import read_ahead
from amc.data.splits import Splits
from amc.envs.adapters import Adapter, resolve
from amc.envs.allocation import sensitivity, uniform
from amc.envs.preparation import ModelProblem, gather, prepare
from amc.envs.problem import Policy
from amc.envs.subject import examine
from amc.measure import measure
from amc.pacing import Pace, TimedPace
from amc.plan import Plan, make_plan
from amc.progress import SILENT, Progress, Stopwatch
from amc.recovery import recover
from amc.result import Result
from amc.runtime import restore_like, working
from amc.selection import build_all, explore, finalists, race
from amc.settings import Settings
from amc.summary import Episode, Summary


def prune(
    model: str | nn.Module | Adapter,
    data: Any = None,
    *,
    test_data: Any = None,
    weights: str | Path | None = None,
    input_size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    **settings: Any,
) -> Result:
    """Prune a copy of `model` to a budget. The other keywords are the fields of `amc.Settings`.

    `data` and `test_data` are each a path, a tensor of inputs, a Dataset or a DataLoader. Without
    `data`, images are synthesised from the model. `test_data` is used only for the final figures.
    """
    checked = Settings(**settings)
    with working(checked.seed, checked.device):
        return run(resolve(model, weights, input_size, mean, std), data, test_data, checked)


def run(
    adapter: Adapter, data: Any, test_data: Any, settings: Settings, progress: Progress = SILENT
) -> Result:
    with working(settings.seed, settings.device):
        watch = Stopwatch(progress)
        samples = adapter.samples(data)
        test = None if test_data is None else adapter.samples(test_data, test=True)
        subject = examine(adapter, samples, settings, test)
        for note in dict.fromkeys(n for s in (samples, test) if s is not None for n in s.notes):
            progress.note(note)
        if settings.time_limit is None:
            pace = Pace(make_plan(subject.graph, samples, settings.episodes), watch)
        else:
            pace = TimedPace(subject, samples, test, settings, watch)

        if test is not None:
            read_ahead([test], watch, "read test data")
        splits = gather(subject, samples, pace.plan, settings.seed, watch)
        if samples is not None:
            read_ahead(_sure_to_be_used(splits, pace.plan, settings), watch, "read data")
        problem = prepare(subject, splits, pace.plan, settings, watch)
        selection = problem.evaluator.chunks(splits.selection)

        policies = {"uniform": uniform(problem), "sensitivity": sensitivity(problem)}
        outcomes = []
        if (widths := policies.get(settings.agent)) is None:
            outcomes = explore(problem, *pace.search(), settings, watch)
            widths = race(
                problem, finalists(problem, outcomes, settings.cold_start), selection, watch
            )
        policies["pruned"] = widths
        models = build_all(problem, policies, selection, watch)

        keep = problem.evaluator.pruner.keep(widths)
        subject.graph.verify(subject.model, models["pruned"], keep[:-1])
        if settings.recover:
            models["recovered"] = recover(
                problem, models["pruned"], keep, splits.training, selection, pace, settings.seed
            )

        unseen = splits.check if test is None else test
        figures = measure(subject.adapter, subject.model, models, unseen, subject.device, watch)

    kept = _kept_channels(problem, widths)
    episodes = [
        Episode(o.info["error"], o.info["flops"], o.reward, o.info["widths"])
        for o in outcomes
        if not o.greedy
    ]
    spent = replace(pace.plan, episodes=len(episodes), recovery_steps=pace.recovery_steps)
    summary = Summary(
        models=figures,
        metric=adapter.metric,
        measured_on="test" if test is not None else "synthetic" if samples is None else "held-out",
        samples=len(unseen),
        widths={g.name: (len(kept[g.name]), g.channels) for g in subject.graph.groups},
        frozen=subject.graph.frozen,
        counts={name: count for name, count in asdict(spent).items() if count},
        seconds=watch.seconds(),
    )
    model = restore_like(list(models.values())[-1], subject.original)
    return Result(model, subject.original, adapter, settings, summary, kept, episodes)


def _sure_to_be_used(splits: Splits, plan: Plan, settings: Settings) -> list[Samples]:
    whole = settings.recover and plan.recovery_steps * plan.chunk >= len(splits.training)
    rest = [splits.training] if whole else [splits.reward, splits.calibration]
    return [splits.check, splits.selection, *rest]


def _kept_channels(problem: ModelProblem, widths: Policy) -> dict[str, list[int]]:
    keep = problem.evaluator.pruner.keep(widths)
    return {
        group.name: np.flatnonzero(
            keep[group.producer.outputs] & np.isin(group.producer.outputs, group.bundles)
        ).tolist()
        for group in problem.subject.graph.groups
    }
