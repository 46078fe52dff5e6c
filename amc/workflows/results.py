"""From the solutions of `amc train` to its results: measured and timed beside their rivals."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from amc.envs.allocation import sensitivity
from amc.model.device import release_memory
from amc.report.summary import Episode, Metrics
from amc.result import Result
from amc.workflows.inputs import Source
from amc.workflows.latency import Sized, runtime_of
from amc.workflows.max_drop import measured_drop, missed_drop
from amc.workflows.pruner import Pruner, Solution
from amc.workflows.summary import Unseen, kept_widths

CURVE = (0.7, 1.4)
"""A single budget gets a curve from the sensitivity rule at these multiples of it."""


def results_of(source: Source, pruner: Pruner, solutions: Sequence[Solution]) -> list[Result]:
    original, settings, data, run = pruner.original, pruner.settings, pruner.scorer.data, pruner.run
    unseen = Unseen.of(source, pruner.scorer.task, original, data)
    tables, curve = _measure(pruner, solutions, unseen)
    for solution in solutions:  # timing needs room for several copies of each model
        solution.rivals.clear()
    release_memory()
    finals = {str(i): (s.candidate.model, s.budget.size) for i, s in enumerate(solutions)}
    seconds, runtime = pruner.timer.time_all(finals)
    for i, (table, solution) in enumerate(zip(tables, solutions, strict=True)):
        for stage, key in (("original", "original"), (solution.stage, str(i))):
            table[stage] = replace(table[stage], latency=seconds.get(key))
    series = {
        "original": [tables[0]["original"]],
        "resolution": [table["resolution"] for table in tables if "resolution" in table],
        "sensitivity": [*(t["sensitivity"] for t in tables if "sensitivity" in t), *curve],
        "AMC": [table[s.stage] for table, s in zip(tables, solutions, strict=True)],
    }

    def result(i: int, solution: Solution, label: str) -> Result:
        drop, missed, model = None, solution.shortfall, solution.candidate.model
        if settings.max_drop is not None:
            drop = measured_drop(pruner, solution, unseen, tables[i])
            missed = missed or (missed_drop(drop, settings.max_drop) if drop else None)
        elif (
            settings.latency
            and not settings.timings
            and runtime == str(runtime_of(settings, original))
        ):
            missed = pruner.timer.missed(
                model, solution.budget, seconds | {"pruned": seconds[str(i)]}
            )
        played = (outcome for outcome in solution.search.outcomes if not outcome.greedy)
        episodes = [
            Episode(o.info["error"], o.info["flops"], o.reward, o.info["widths"]) for o in played
        ]
        effort = replace(data.plan, episodes=len(episodes), recovery_steps=solution.recovery_steps)
        summary = unseen.summary(
            tables[i],
            kept_widths(original, solution.candidate),
            asdict(effort),
            run,
            missed,
            budget=solution.budget.limits,
            runtime=runtime,
            drop=drop,
            baselines=solution.search.baselines,
            curve={name: points for name, points in series.items() if points},
        )
        pruned = source.finished(original, solution.candidate, solution.budget.size)
        return Result(
            **vars(pruned), settings=settings, summary=summary, episodes=episodes, label=label
        )

    return list(map(result, range(len(solutions)), solutions, settings.labels()))


def _measure(
    pruner: Pruner, solutions: Sequence[Solution], unseen: Unseen
) -> tuple[list[dict[str, Metrics]], list[Metrics]]:
    """A table for each solution, and further points of the sensitivity rule's curve."""
    release_memory()
    tables: list[Sized] = []
    for each in solutions:
        alone = pruner.costs.size_alone(each.budget.limits)
        stages = each.rivals | {each.stage: each.candidate.model}
        tables.append({"resolution": (pruner.original.module, alone)} if alone else {})
        tables[-1] |= {name: (model, each.budget.size) for name, model in stages.items()}
    with pruner.run.progress.phase("curve"):
        tables.append(_curve(solutions[0]) if len(solutions) == 1 else {})
    flat = {f"{i} {name}": each for i, table in enumerate(tables) for name, each in table.items()}
    models, sizes = (
        {n: model for n, (model, _) in flat.items()},
        {n: size for n, (_, size) in flat.items()},
    )
    found = unseen.measure(models, pruner.run.progress, sizes, share=True)
    *rows, curve = ({name: found[f"{i} {name}"] for name in t} for i, t in enumerate(tables))
    return [{"original": found["original"], **row} for row in rows], list(curve.values())


def _curve(solution: Solution) -> Sized:
    budget, policies = solution.budget, []
    for factor in CURVE:
        limits = {kind: int(factor * limit) for kind, limit in budget.limits.items()}
        problem = solution.problem.under(budget.with_limits(limits))
        if problem.cost(problem.floor) <= problem.budget < problem.cost(problem.full):
            policies.append(sensitivity(problem))
    return {str(i): (each.model, budget.size) for i, each in enumerate(solution.finish(policies))}
