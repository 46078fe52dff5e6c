"""`max_drop`: the smallest model that loses at most so many points.

A few hundred samples measure a drop of three points to about ±3, but divergence to a few percent.
The drop is close to a power of the divergence, and heavily pruned models show which. So a model's
drop is estimated both ways, directly and from its divergence, and the two are weighed together.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from amc.copying import clone
from amc.data import Samples
from amc.envs.adapters import Adapter
from amc.envs.allocation import sensitivity
from amc.envs.costing import View
from amc.envs.problem import Allocation
from amc.envs.scoring import ERRORS
from amc.phases.drafting import Draft, Drafter
from amc.phases.pacing import ATTEMPTS
from amc.pruning.evaluator import Chunk
from amc.summary import Drop

RUNGS = (0.99, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.14, 0.1, 0.06, 0.03, 0.01, 0)
"""Shares of the cost at which the sensitivity rule is tried, until it has lost `CLEAR` points."""
CLEAR = 20
INFERENCE_ERROR = 0.2
"""The relative standard error of a drop that is inferred from divergence."""
USUAL_GAIN = 0.7
"""The share of the rule's drop that is left after the search and the recovery."""
AIM, CLOSE_ENOUGH = 0.9, 0.7
"""Shares of the allowed drop."""


@dataclass(frozen=True)
class Comparison:
    """A model beside the original. Without labels, each changed top class counts as lost."""

    points: float
    error: float
    """The standard error of `points`."""
    batches: int
    divergence: float

    @classmethod
    def of(cls, adapter: Adapter, results: Iterable[tuple[Any, Chunk]]) -> "Comparison":
        drops, divergences, error = [], [], ERRORS["metric"]
        for outputs, chunk in results:
            drops.append(
                error(adapter, [outputs], [chunk]) - error(adapter, [chunk.reference], [chunk])
            )
            divergences += adapter.divergence(outputs, chunk.reference).tolist()
        variance = np.var(drops, ddof=1) / len(drops) if len(drops) > 1 else 0.25 / len(divergences)
        # One imagined sample that differs (Agresti and Min, 2005): none so far proves little.
        variance += 1 / len(divergences) ** 2
        divergence = float(np.nan_to_num(np.mean(divergences), nan=1e30, posinf=1e30))
        return cls(100 * float(np.mean(drops)), 100 * math.sqrt(variance), len(drops), divergence)

    def bound(self, law: Callable[[float], float]) -> float:
        """The estimated drop plus one standard error. `law` infers a drop from a divergence."""
        inferred = law(self.divergence)
        variance = (INFERENCE_ERROR * inferred) ** 2
        weight = variance / (variance + self.error**2)
        return inferred + weight * (self.points - inferred) + math.sqrt(weight) * self.error


def within_drop(drafter: Drafter, allowed: float) -> Draft:
    """The smallest of a few drafts that stays within the drop or, if none does, the best."""
    prepared, watch = drafter.prepared, drafter.pace.watch
    adapter, costing = prepared.subject.adapter, prepared.subject.costing
    kind = "params" if prepared.settings.reward == "params" else "flops"
    chunks = prepared.evaluator().chunks(prepared.splits.decision)
    costs, rungs = zip(*_ladder(drafter, kind, chunks, allowed), strict=True)
    law = _law(rungs, labelled=adapter.score((c.reference, c.batch) for c in chunks) is not None)
    expected = np.maximum.accumulate([(1 + INFERENCE_ERROR) * law(r.divergence) for r in rungs])
    logs = np.log(expected + 1e-9)

    gain, bounds = USUAL_GAIN if prepared.settings.recover else 1.0, dict[Draft, float]()
    for _ in range(ATTEMPTS):
        limit = int(np.interp(math.log(AIM * allowed / gain), logs, costs))
        if any(abs(limit / d.problem.limits[kind] - 1) < 0.01 for d in bounds):
            break
        draft = drafter.draft({kind: limit})
        bounds[draft] = bound = _compare(draft.problem.view, draft.model, chunks).bound(law)
        share = limit / costing.full[kind]
        watch.note(f"At {share:.1%} of the {kind}, the drop is put at up to {bound:.1f} points.")
        if CLOSE_ENOUGH * allowed <= bound <= allowed:
            break
        gain = max(bound, 0.01) / math.exp(np.interp(limit, costs[::-1], logs[::-1]))
    if passed := [draft for draft, bound in bounds.items() if bound <= allowed]:
        return min(passed, key=lambda draft: draft.problem.limits[kind])
    watch.note(f"No model was shown to lose at most {allowed:g} points: this one came closest.")
    return min(bounds, key=bounds.__getitem__)


def measured_drop(
    drafter: Drafter, draft: Draft, samples: Samples, before: float, after: float
) -> Drop:
    """The drop between two scores over all the samples, with its interval."""
    evaluator, view = drafter.prepared.evaluator(), draft.problem.view
    starts = drafter.pace.watch.track(range(0, len(samples), evaluator.chunk), "measure")
    chunks = (evaluator.chunks(samples[i : i + evaluator.chunk])[0] for i in starts)
    found = _compare(view, draft.model, chunks)
    half = (1.96 + 2.4 / max(found.batches - 1, 1)) * found.error  # close to Student's t
    enough = 100 * math.ceil(len(samples) * (1.96 * found.error) ** 2 / 100)
    points = 100 * (before - after)
    low, high = max(points - half, 100 * (before - 1)), min(points + half, 100 * before)
    return Drop(points, low, high, enough if enough > len(samples) else None)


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
    drafter: Drafter, kind: str, chunks: list[Chunk], allowed: float
) -> Iterator[tuple[int, Comparison]]:
    """Ever cheaper models: first smaller inputs, for as long as they lose little, then pruning."""
    prepared = drafter.prepared
    costing, (view, *smaller) = prepared.subject.costing, prepared.subject.costing.views

    def compare(view: View, model: nn.Module) -> Comparison:
        if view.size:
            prepared.temper(model, view)
        return _compare(view, model, chunks)

    for candidate in smaller if kind == "flops" else ():
        found = compare(candidate, clone(prepared.subject.model))
        if found.points > allowed / 2:
            break
        view = candidate
        yield costing.spans(view)[kind].full, found
    span = costing.spans(view)[kind]
    problem = prepared.problem({kind: max(span.budget(0.7), span.least)}, view)
    for share in drafter.pace.watch.track(RUNGS, "budget"):
        limit = max(span.budget(share), span.least)
        widths = sensitivity(Allocation(problem.decisions, problem.cost, limit))
        found = compare(view, problem.evaluator.finish(widths, problem.renorm[:1]))
        yield limit, found
        if limit == span.least or found.points > max(CLEAR, 3 * allowed):
            return


def _compare(view: View, model: nn.Module, chunks: Iterable[Chunk]) -> Comparison:
    return Comparison.of(view.adapter, ((view.forward(model, c.batch), c) for c in chunks))
