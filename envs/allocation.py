"""Rules that share a budget out among the decisions without scoring anything."""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from amc.envs.problem import Policy, Problem


def cuts(problem: Problem) -> tuple[Policy, NDArray[np.float64]]:
    """Cut greedily by estimated error per unit of cost, from the whole model down to the floor.

    Returns the policy after each cut, and the *price* of reaching it: the highest such rate so far.
    """
    policies, rates = zip(*_cutting(problem, problem.full), strict=True)
    return np.array(policies), np.maximum.accumulate(rates)


def spend(problem: Problem, policy: Policy) -> Policy:
    """Give unspent budget back, step by step, to the decision that gains most for its cost."""
    while True:
        candidates, rates, costs = _moves(problem, policy, +1)
        rates[costs > problem.budget] = np.nan
        if np.isnan(rates).all():
            return policy
        policy = candidates[np.nanargmax(rates)]


def first_within(problem: Problem, policies: Policy) -> int:
    """The first of ever cheaper `policies` that meets the budget, or else the last."""
    found = bisect_left(policies, True, key=lambda row: bool(problem.cost(row) <= problem.budget))
    return min(found, len(policies) - 1)


def sensitivity(problem: Problem, start: Policy | None = None) -> Policy:
    """Cut the whole model, or `start`, wherever it should hurt least, until the budget is met."""
    for policy, _ in _cutting(problem, problem.full if start is None else start):
        if problem.cost(policy) <= problem.budget:
            break
    return spend(problem, policy)


def uniform(problem: Problem) -> Policy:
    """Keep the same fraction everywhere, as nearly as the legal widths allow."""
    fractions = np.linspace(1, 0, 1001)
    policies = np.stack([nearest(d.widths, fractions) for d in problem.decisions], 1)
    return spend(problem, policies[first_within(problem, policies)])


def nearest(widths: NDArray[np.int64], kept: NDArray[np.float64] | float) -> NDArray[np.int64]:
    """The legal width nearest to each fraction kept."""
    return widths[np.abs(np.subtract.outer(kept * widths[-1], widths)).argmin(-1)]


def lower_hull(costs: NDArray[np.int64], losses: NDArray[np.float64]) -> NDArray[np.float64]:
    """The highest convex curve under `losses`, where greedy cuts are optimal. Costs must rise."""

    def slope(a: int, b: int) -> float:
        return float((losses[b] - losses[a]) / (costs[b] - costs[a]))

    hull: list[int] = []
    for i in range(len(costs)):
        while len(hull) > 1 and slope(hull[-2], hull[-1]) >= slope(hull[-1], i):
            hull.pop()
        hull.append(i)
    return np.interp(costs, costs[hull], losses[hull])


def _cutting(problem: Problem, policy: Policy) -> Iterator[tuple[Policy, float]]:
    yield policy, 0.0
    while True:
        candidates, rates, _ = _moves(problem, policy, -1)
        if np.isnan(rates).all():
            return
        best = np.nanargmin(rates)
        policy = candidates[best]
        yield policy, rates[best]


def _moves(
    problem: Problem, policy: Policy, step: int
) -> tuple[Policy, NDArray[np.float64], NDArray[np.int64]]:
    """Each decision moved by one legal width: the policies, their change of error per unit of
    cost (NaN where there is no such width), and their costs."""
    candidates = np.tile(policy, (len(policy), 1))
    changes = np.full(len(policy), np.nan)
    for i, decision in enumerate(problem.decisions):
        at = decision.widths.searchsorted(policy[i])
        if 0 <= at + step < len(decision.widths):
            candidates[i, i] = decision.widths[at + step]
            changes[i] = abs(decision.losses[at + step] - decision.losses[at])
    costs = problem.cost(candidates)
    return candidates, changes / np.maximum(abs(costs - problem.cost(policy)), 1e-9), costs
