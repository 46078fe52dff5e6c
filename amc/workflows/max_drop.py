"""`max_drop`: the smallest model that loses at most so many points.

A few hundred samples measure a drop of three points to about ±3, but divergence to a few percent.
The drop is close to a power of the divergence, and heavily pruned models show which. So a model's
drop is estimated both ways, directly and from its divergence, and the two are weighed together.

A rare class can be lost whole without moving that drop, so each class has a limit of its own.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from amc import parallel
from amc.data import CHUNK, Samples
from amc.data.resizing import Size
from amc.data.splits import Splits
from amc.envs.allocation import sensitivity
from amc.graph.copying import clone
from amc.model.task import Task, is_table, joined
from amc.model.traced import TracedModel
from amc.progress import Progress
from amc.pruning.evaluator import Chunk
from amc.report.summary import Drop, Metrics
from amc.search.scoring import ERRORS
from amc.workflows.effort import ATTEMPTS
from amc.workflows.pruner import Pruner, Solution
from amc.workflows.summary import Unseen

RUNGS = (0.99, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.14, 0.1, 0.06, 0.03, 0.01, 0)
"""Shares of the cost at which the sensitivity rule is tried, until it has lost `CLEAR` points."""
CLEAR = 20
INFERENCE_ERROR = 0.2
"""The relative standard error of a drop that is inferred from divergence."""
USUAL_GAIN = 0.7
"""The share of the rule's drop that is left after the search and the recovery."""
AIM, CLOSE_ENOUGH = 0.9, 0.7
"""Shares of the allowed drop."""


JACKKNIFE_GROUPS = 100
ENOUGH_OF_A_CLASS, SCANNED = 16, 4
"""How many samples of each class should decide, and how many times the decision set is searched
for those of rare ones."""


def class_limit(allowed: float) -> float:
    """The points that any one class, label or column may lose."""
    return 2 * allowed + 3


@dataclass(frozen=True)
class Comparison:
    """A model beside the original. Without targets, each changed answer counts as lost."""

    points: float
    error: float
    """The standard error of `points`."""
    batches: int
    divergence: float

    @classmethod
    def of(cls, task: Task, results: Iterable[tuple[Any, Chunk]]) -> "Comparison":
        drops, divergences, error = [], [], ERRORS["metric"]
        rows: list[tuple[Tensor, Tensor, Tensor | None]] = []
        for outputs, chunk in results:
            divergences += task.divergence(outputs, chunk.reference).tolist()
            if task.own_score:
                after, before = (error(task, [y], [chunk]) for y in (outputs, chunk.reference))
                drops.append(after - before)
            else:
                found, wanted = (task.kind.answers(y).cpu() for y in (outputs, chunk.reference))
                rows.append((found, wanted, task.targets(outputs, chunk.batch)))
        points, drops = (float(np.mean(drops)), drops) if drops else _jackknife(task, rows)
        variance = np.var(drops, ddof=1) / len(drops) if len(drops) > 1 else 0.25 / len(divergences)
        # One imagined sample that differs (Agresti and Min, 2005): none so far proves little.
        variance += 1 / len(divergences) ** 2
        divergence = float(np.nan_to_num(np.mean(divergences), nan=1e30, posinf=1e30))
        return cls(100 * points, 100 * math.sqrt(variance), len(drops), divergence)

    def bound(self, law: Callable[[float], float]) -> float:
        """The estimated drop plus one standard error. `law` infers a drop from a divergence."""
        inferred = law(self.divergence)
        variance = (INFERENCE_ERROR * inferred) ** 2
        weight = variance / (variance + self.error**2)
        return inferred + weight * (self.points - inferred) + math.sqrt(weight) * self.error


def _jackknife(
    task: Task, rows: Sequence[tuple[Tensor, Tensor, Tensor | None]]
) -> tuple[float, list[float]]:
    """The drop over all the answers, and pseudo-values whose spread gives its standard error.

    Scores such as R² and F1 are no means over samples, so they cannot be taken batch by batch.
    """
    kind, targets = task.kind, joined([row[2] for row in rows])
    found, wanted = torch.cat([row[0] for row in rows]), torch.cat([row[1] for row in rows])

    def drop(kept: Tensor) -> float:
        lost = math.nan
        if targets is not None:
            lost = kind.score(wanted[kept], targets[kept]) - kind.score(found[kept], targets[kept])
        lost = 1 - kind.agreement(found[kept], wanted[kept]) if math.isnan(lost) else lost
        return 1.0 if math.isnan(lost) else lost

    groups = min(JACKKNIFE_GROUPS, len(found))
    group = torch.randperm(len(found), generator=torch.Generator().manual_seed(0)) % groups
    whole = drop(group >= 0)
    return whole, [groups * whole - (groups - 1) * drop(group != g) for g in range(groups)]


def set_aside_rare(original: TracedModel, task: Task, splits: Splits, progress: Progress) -> Splits:
    """Take up to half of each rare class out of training, so that it can be judged on them."""

    def members(samples: Samples) -> Iterator[Tensor | None]:
        for batch in progress.track(samples.batches(CHUNK, original.device), "classes"):
            y = task.forward(original.module, batch)
            yield task.kind.members(y, task.targets(y, batch)) if is_table(y) else None

    first = next(members(splits.decision))
    if first is None or 3 * first.shape[1] > len(splits.training):
        return splits  # there are no classes, or too many to have a few samples of each
    decided = torch.cat([x.cpu() for x in members(splits.decision) if x is not None]).sum(0)
    if (decided >= ENOUGH_OF_A_CLASS).all():
        return splits
    scanned = splits.training[: SCANNED * len(splits.decision)]
    table = torch.cat([x.cpu() for x in members(scanned) if x is not None])
    wanted = torch.minimum(ENOUGH_OF_A_CLASS - decided, (table.sum(0) + 1) // 2).clamp_min(0)
    rows = [
        row for c in decided.argsort() for row in table[:, c].nonzero()[: wanted[c], 0].tolist()
    ]
    return splits.with_rare(parallel.broadcast(list(dict.fromkeys(rows))[: len(splits.decision)]))


def within_drop(pruner: Pruner, allowed: float) -> Solution:
    """The smallest of a few models that stays within the drop. Until one does, each keeps more."""
    scorer, run, task = pruner.scorer, pruner.run, pruner.scorer.task
    kind = "params" if pruner.settings.reward == "params" else "flops"
    chunks, full = scorer.evaluator.chunks(scorer.data.decision), pruner.costs.full[kind]
    rare = scorer.evaluator.chunks(scorer.data.rare) if scorer.data.rare else []
    every, scale = [*chunks, *scorer.selection, *rare], allowed / class_limit(allowed)

    def judge(model: nn.Module, size: Size | None) -> tuple[Comparison, float]:
        """The drop, and the worst class's, which is scaled so that its limit is `allowed` too."""
        outputs = scorer.at(size).evaluator.run(model, every)
        found = Comparison.of(task, zip(outputs, chunks, strict=False))
        return parallel.broadcast((found, scale * _worst_loss(task, outputs, every)))

    costs, rungs, worsts = zip(*_ladder(pruner, kind, judge, allowed), strict=True)
    law = _law(rungs, labelled=task.score((c.reference, c.batch) for c in chunks) is not None)
    inferred = [(1 + INFERENCE_ERROR) * law(rung.divergence) for rung in rungs]
    logs = np.log(np.maximum.accumulate(np.maximum(inferred, worsts)) + 1e-9)
    gain, bounds = USUAL_GAIN if pruner.settings.recover else 1.0, dict[Solution, float]()
    for attempt in count(1):
        limit = int(np.interp(math.log(AIM * allowed / gain), logs, costs))
        tried = [solution.budget.limits[kind] for solution in bounds]
        if not tried:  # version 0.4.0 may have begun the run, with another first budget
            begun = run.numbers(f"widths_{kind}")
            limit = limit if limit in begun else next(iter(begun), limit)
        elif min(bounds.values()) > allowed:
            if max(tried) == full - 1 or run.seconds_left() < 0:
                break
            # Give back a growing share of what was cut, until next to nothing is.
            share = min(0.05 * 2 ** (attempt - 2), 1)
            limit = max(limit, math.ceil(max(tried) + share * (full - 1 - max(tried))))
        elif attempt > ATTEMPTS or any(abs(limit / each - 1) < 0.01 for each in tried):
            break
        solution = pruner.solve({kind: limit})
        found, worst = judge(solution.candidate.model, solution.budget.size)
        bounds[solution] = bound = max(found.bound(law), worst)
        run.progress.note(
            f"At {limit / full:.1%} of the {kind}, the drop is put at up to {found.bound(law):.1f} "
            + (
                f"points, and {worst / scale:.1f} in the worst {task.kind.part}."
                if worst
                else "points."
            )
        )
        if CLOSE_ENOUGH * allowed <= bound <= allowed:
            break
        gain = max(bound, 0.01) / math.exp(np.interp(limit, costs[::-1], logs[::-1]))

    if passed := [solution for solution, bound in bounds.items() if bound <= allowed]:
        return min(passed, key=lambda solution: solution.budget.limits[kind])
    tried_all = "Even the lightest pruning" if max(tried) == full - 1 else "In the time, pruning"
    shortfall = (
        f"{tried_all} was not shown to lose at most {allowed:g} points, and "
        f"{class_limit(allowed):g} in any one {task.kind.part}. This model came closest."
    )
    return replace(min(bounds, key=bounds.__getitem__), shortfall=shortfall)


def measured_drop(
    pruner: Pruner, solution: Solution, unseen: Unseen, table: dict[str, Metrics]
) -> Drop | None:
    """The drop between the table's scores, or else in agreement, with its interval."""
    evaluator, samples, task = pruner.scorer.evaluator, unseen.samples, unseen.task
    before, after, metric = table["original"].score, table[solution.stage].score, task.metric
    if before is None or after is None:
        if not is_table(pruner.scorer.selection[0].reference):
            return None  # the test data has nothing to score
        task = replace(task, has_targets=False, own_score=None)
        metric = task.metric if task.kind.name == "unknown" else "agreement"
    starts = pruner.run.progress.track(range(0, len(samples), evaluator.chunk), "measure")
    chunks = (evaluator.chunks(samples[i : i + evaluator.chunk])[0] for i in starts)
    forward, model = task.at(solution.budget.size).forward, solution.candidate.model
    found = parallel.lead(
        lambda: Comparison.of(task, ((forward(model, c.batch), c) for c in chunks))
    )
    half = (1.96 + 2.4 / max(found.batches - 1, 1)) * found.error  # close to Student's t
    enough = 100 * math.ceil(len(samples) * (1.96 * found.error) ** 2 / 100)
    if before is None or after is None:
        before, after = 1, 1 - found.points / 100
    points = 100 * (before - after)
    low, high = (
        max(points - half, 100 * (before - 1)),
        min(points + half, max(100 * before, points)),
    )
    return Drop(points, low, high, enough if enough > len(samples) else None, metric)


def missed_drop(drop: Drop, allowed: float) -> str | None:
    """How the measured drop is over what was allowed, if it is so by a standard error."""
    if (drop.points + drop.low) / 2 <= allowed:
        return None
    return (
        f"The model loses {drop.points:.1f} points of {drop.metric}, and {allowed:g} were allowed."
    )


def _worst_loss(task: Task, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> float:
    """In points, of any one class, label or column."""
    if not is_table(outputs[0]) or (task.own_score and not task.classifies):
        return 0.0
    targets = task.all_targets((chunk.reference, chunk.batch) for chunk in chunks)
    found, wanted = (torch.cat(list(y)).cpu() for y in (outputs, (c.reference for c in chunks)))
    return 100 * max(task.kind.worst_loss(found, wanted, targets), 0)


def _law(rungs: Sequence[Comparison], labelled: bool) -> Callable[[float], float]:
    """The power law that fits the rungs, with a prior on its exponent.

    Changed answers grow with the root of the divergence. Lost accuracy grows in proportion, because
    the first answers to change are near ties, which were as often wrong as right.
    """
    points, errors, x = np.array([(r.points, r.error, r.divergence + 1e-30) for r in rungs]).T
    powers = np.linspace(0.5, 1, 11)[:, None]
    scales = max(points.sum(), 1) / (x**powers).sum(1, keepdims=True)
    # The rungs share their samples, so together they count for about three.
    misfit = 3 * (((scales * x**powers - points) / errors) ** 2).mean(1)
    best = (misfit + ((powers[:, 0] - (1 if labelled else 0.5)) / 0.25) ** 2).argmin()
    return lambda divergence: float(scales[best, 0] * divergence ** powers[best, 0])


def _ladder(
    pruner: Pruner,
    kind: str,
    judge: Callable[[nn.Module, Size | None], tuple[Comparison, float]],
    allowed: float,
) -> Iterator[tuple[int, Comparison, float]]:
    """Ever cheaper models: first smaller inputs, for as long as they lose little, then pruning."""
    costs, (size, *smaller) = pruner.costs, pruner.costs.sizes

    def compare(model: nn.Module, size: Size | None) -> tuple[Comparison, float]:
        pruner.scorer.scale_logits(model, size)
        return judge(model, size)

    for trial in smaller if kind == "flops" else ():
        found, worst = compare(clone(pruner.original.module), trial)
        if max(found.points, worst) > allowed / 2:
            break
        yield costs.spans(size := trial)[kind].full, found, worst

    span, scorer = costs.spans(size)[kind], pruner.scorer.at(size)
    problem = pruner.pose(pruner.budget({kind: max(span.budget(0.7), span.least)}, size), scorer)
    for share in pruner.run.progress.track(RUNGS, "budget"):
        limit = max(span.budget(share), span.least)
        policy = sensitivity(replace(problem, budget=limit))
        found, worst = compare(
            scorer.evaluator.finish(policy, scorer.recalibration[:1]).model, size
        )
        yield limit, found, worst
        if limit == span.least or found.points > max(CLEAR, 3 * allowed):
            return
