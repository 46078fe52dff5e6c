"""From drafts to results: measure and time them beside the original and its other rivals."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from amc.cost.model import as_one
from amc.data import Samples
from amc.envs.allocation import sensitivity
from amc.envs.problem import Allocation
from amc.model.device import release_memory
from amc.report.summary import Episode, Figures
from amc.result import Result
from amc.workflows.drafting import Draft, Drafter
from amc.workflows.latency import Sized, missed_latency, time_all
from amc.workflows.max_drop import measured_drop, missed_drop
from amc.workflows.summary import Unseen

CURVE = (0.7, 1.4)
"""A single budget gets a curve from the sensitivity rule at these multiples of it."""


def conclude(
    drafter: Drafter, drafts: Sequence[Draft], test: Samples | None, split_seed: int
) -> list[Result]:
    prepared, pace = drafter.prepared, drafter.pace
    subject, settings = prepared.subject, prepared.settings
    unseen = Unseen.of(subject, prepared.splits, test, bool(pace.plan.synthetic))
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
    drop = over = None
    if settings.max_drop is not None:
        scores = [curve[name][0].score for name in ("original", "AMC")]
        drop = measured_drop(drafter, unseen.task, drafts[0], unseen.samples, scores)
        over = missed_drop(drop, settings.max_drop) if drop else None

    results, splits = [], prepared.splits
    everything = splits.check, splits.selection, splits.decision, splits.training
    for i, (draft, table, label) in enumerate(zip(drafts, tables, settings.labels(), strict=True)):
        episodes = [
            Episode(o.info["error"], o.info["flops"], o.reward, o.info["widths"])
            for o in draft.search.outcomes
            if not o.greedy
        ]
        spent = replace(pace.plan, episodes=len(episodes), recovery_steps=draft.recovery_steps)
        pruned = draft.finished()
        slow = None
        if settings.latency and not settings.timings and runtime == str(subject.costing.runtime):
            times = seconds[str(i)], seconds["original"]
            slow = missed_latency(draft.problem, draft.model, times, settings, pace.watch)
        summary = unseen.summary(
            table,
            draft.shortfall or over,
            slow,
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
            split_seed=split_seed,
        )
        results.append(
            Result(
                **vars(drafter.rebased(pruned)),
                settings=settings,
                summary=summary,
                episodes=episodes,
                label=label,
            )
        )
    return results


def _measure(
    drafter: Drafter, drafts: Sequence[Draft], unseen: Unseen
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
    found = unseen.measure(models, watch, sizes, share=True)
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
