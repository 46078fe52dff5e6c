"""From drafts to results: measure and time them beside the original and its other rivals."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from amc import wording
from amc.cost.model import as_one
from amc.data import Samples
from amc.envs.adapters import Adapter
from amc.envs.allocation import sensitivity
from amc.envs.problem import Allocation
from amc.measure import measure
from amc.phases.drafting import Draft, Drafter
from amc.phases.speed import Sized, time_all
from amc.phases.tolerance import measured_drop
from amc.result import Result
from amc.runtime import release_memory
from amc.summary import Episode, Figures, Summary

CURVE = (0.7, 1.4)
"""A single budget gets a curve from the sensitivity rule at these multiples of it."""


def conclude(
    adapter: Adapter, drafter: Drafter, drafts: Sequence[Draft], test: Samples | None
) -> list[Result]:
    prepared, pace = drafter.prepared, drafter.pace
    subject, settings = prepared.subject, prepared.settings
    unseen = prepared.splits.check if test is None else test
    release_memory()
    tables, extras = _measure(drafter, drafts, unseen)
    for draft in drafts:  # timing needs room for several copies of each model
        for stage in list(draft.models)[:-1]:
            del draft.models[stage]
    release_memory()
    finals = {str(i): (draft.model, draft.problem.view.size) for i, draft in enumerate(drafts)}
    seconds, runtime = time_all(subject, finals, pace.watch)
    for i, table in enumerate(tables):
        for stage, key in (("original", "original"), (list(table)[-1], str(i))):
            table[stage] = replace(table[stage], latency=seconds.get(key))
    curve = {
        "original": [tables[0]["original"]],
        "resolution": [table["resolution"] for table in tables if "resolution" in table],
        "sensitivity": [*(t["sensitivity"] for t in tables if "sensitivity" in t), *extras],
        "AMC": [list(table.values())[-1] for table in tables],
    }
    drop = None
    if settings.max_drop is not None:
        quality = wording.quality(curve["AMC"][0])
        before, after = (getattr(curve[name][0], quality) for name in ("original", "AMC"))
        if quality != "divergence":  # or else the test data has nothing to score
            drop = measured_drop(drafter, drafts[0], unseen, before, after)

    results, splits = [], prepared.splits
    everything = splits.check, splits.selection, splits.decision, splits.training
    for draft, table, label in zip(drafts, tables, settings.labels(), strict=True):
        episodes = [
            Episode(o.info["error"], o.info["flops"], o.reward, o.info["widths"])
            for o in draft.search.outcomes
            if not o.greedy
        ]
        spent = replace(pace.plan, episodes=len(episodes), recovery_steps=draft.recovery_steps)
        pruned = replace(draft.finished(), adapter=adapter)
        summary = Summary(
            models=table,
            metric=subject.adapter.metric,
            measured_on="test" if test else "synthetic" if spent.synthetic else "held-out",
            samples=len(unseen.without_skipped()),
            widths={g.name: (len(pruned.kept[g.name]), g.channels) for g in subject.graph.groups},
            frozen=subject.graph.frozen,
            counts={"samples": sum(map(len, everything))}
            | {k: n for k, n in asdict(spent).items() if n},
            seconds=pace.watch.seconds(),
            budget=draft.problem.limits,
            runtime=runtime,
            drop=drop,
            baselines=draft.search.baselines,
            curve={name: points for name, points in curve.items() if points},
            split_seed=settings.seed,
        )
        results.append(
            Result(
                **vars(pruned), settings=settings, summary=summary, episodes=episodes, label=label
            )
        )
    return results


def _measure(
    drafter: Drafter, drafts: Sequence[Draft], unseen: Samples
) -> tuple[list[dict[str, Figures]], list[Figures]]:
    """A table for each draft, and further points of the sensitivity rule's curve."""
    subject, watch = drafter.prepared.subject, drafter.pace.watch
    tables: list[Sized] = []
    for draft in drafts:
        alone = subject.costing.size_alone(draft.problem.limits)
        stages = {name: (model, draft.problem.view.size) for name, model in draft.models.items()}
        tables.append(({"resolution": (subject.model, alone)} if alone else {}) | stages)
    tables.append(_curve(drafts[0], drafter) if len(drafts) == 1 else {})

    flat = {f"{i} {name}": each for i, table in enumerate(tables) for name, each in table.items()}
    models = {name: model for name, (model, _) in flat.items()}
    sizes = {name: size for name, (_, size) in flat.items()}
    found = measure(
        subject.adapter, subject.model, models, unseen, subject.device, watch, sizes, share=True
    )
    *rows, extras = ({name: found[f"{i} {name}"] for name in t} for i, t in enumerate(tables))
    return [{"original": found["original"], **row} for row in rows], list(extras.values())


def _curve(draft: Draft, drafter: Drafter) -> Sized:
    problem, models = draft.problem, Sized()
    costs = problem.subject.costing.costs(problem.view)
    for factor in drafter.pace.watch.track(CURVE, "curve"):
        cost, budget = as_one(costs, {k: int(factor * v) for k, v in problem.limits.items()})
        if cost(problem.floor) <= budget < cost(problem.full):
            widths = sensitivity(Allocation(problem.decisions, cost, budget))
            models[str(factor)] = draft.build(widths), problem.view.size
    return models
