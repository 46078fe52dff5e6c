"""AMC's fine-grained mode: the env and the agent choose how many weights each layer keeps."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from amc.agents.search import greedy_after, search
from amc.compression.layers import LayerWeights
from amc.compression.target import Target
from amc.data.splits import Splits
from amc.envs.allocation import lower_hull, sensitivity
from amc.envs.problem import Allocation, Decision, Policy
from amc.envs.pruning import ChannelPruningEnv
from amc.envs.rewards import log_params
from amc.envs.warm_start import AroundSensitivity
from amc.model.traced import Traced
from amc.progress import Progress
from amc.pruning.evaluator import Chunk, Evaluator
from amc.search.probing import shape_of
from amc.search.scoring import RotatingScore, episode_sets, error_of
from amc.search.selection import confirm_against_rule, finalists, race, shortlist
from amc.settings import CompressSettings
from amc.workflows.effort import Plan
from amc.workflows.problems import ScoredProblem

EPISODES, LARGE = 80, 4e6
"""A model with more weights than this gets fewer episodes, as each rounds them anew."""
PROBE_SAMPLES = 400
"""For all the layers together."""


def choose_counts(
    subject: Traced,
    evaluator: Evaluator,
    layers: Sequence[LayerWeights],
    target: Target,
    splits: Splits,
    plan: Plan,
    settings: CompressSettings,
    progress: Progress,
) -> Policy:
    """A width here is a count of kept weights, and the cost is in bytes or in weights."""
    allocation = _allocation(layers, target, progress)
    if allocation.cost(allocation.full) <= allocation.budget:
        return allocation.full
    if settings.agent == "threshold":
        return one_threshold(layers, allocation)
    chunks = evaluator.chunks(splits.reward)
    probes = chunks[: max(PROBE_SAMPLES // len(layers) // plan.chunk, 1)]
    allocation = _probe(subject, evaluator, allocation, probes, progress)
    start = sensitivity(allocation)
    if settings.agent == "sensitivity" or len(layers) == 1:
        return start

    error = subject.task.error
    episodes = math.ceil(EPISODES * min(LARGE / target.weights, 1) ** 0.5)
    sets = episode_sets(chunks, plan, error)
    problem = ScoredProblem(
        **vars(allocation),
        score=RotatingScore(subject.task, error, evaluator, sets, start),
        costs={"params": allocation.cost},
        reward=log_params,
        subject=subject,
        evaluator=evaluator,
        error=error,
    )
    env = AroundSensitivity(ChannelPruningEnv(problem))
    with closing(search("ddpg", env, len(layers), episodes, settings.seed, False)) as played:
        outcomes = list(progress.track(played, "search", episodes + len(greedy_after(episodes))))
    entrants = finalists(problem, shortlist(outcomes), cold_start=False)
    winner = race(problem, entrants, evaluator.chunks(splits.selection), progress)
    return confirm_against_rule(problem, winner, splits, plan, progress)


def one_threshold(layers: Sequence[LayerWeights], allocation: Allocation) -> Policy:
    """Keep the weights above the lowest magnitude that meets the budget, in whichever layer."""
    magnitudes = [x.magnitudes.numpy() for x in layers]

    def policy(threshold: np.float32) -> Policy:
        above = [len(each) - each.searchsorted(threshold, "right") for each in magnitudes]
        return np.clip(above, allocation.floor, allocation.full)

    def fits(threshold: np.float32) -> bool:
        return bool(allocation.cost(policy(threshold)) <= allocation.budget)

    thresholds = np.sort(np.concatenate(magnitudes))
    return policy(thresholds[bisect_left(thresholds, True, hi=len(thresholds) - 1, key=fits)])


def _allocation(layers: Sequence[LayerWeights], target: Target, progress: Progress) -> Allocation:
    decisions, costs = [], []
    for x in progress.track(layers, "rank"):
        counts, losses = x.curve()
        prices = np.maximum.accumulate([target.cost(x, kept) for kept in counts.tolist()])
        # Positions cost bits too, so the first weights cut from a dense layer save nothing. Rules
        # look one step ahead, and would empty the other layers rather than take such a step.
        saves = np.diff(prices, append=np.inf) > 0
        costs.append(prices[saves])
        counts, losses = counts[saves], lower_hull(prices[saves], losses[saves])
        shape, touched = shape_of(x.layer), int(costs[-1][-1])
        decisions.append(Decision(x.layer.weight, counts, losses, shape, touched))

    def cost(policies: Policy) -> NDArray[np.int64]:
        each = [np.interp(policies[..., t], d.widths, costs[t]) for t, d in enumerate(decisions)]
        return target.fixed + np.rint(each).astype(np.int64).sum(0)

    budget = target.budget or target.fixed + sum(int(each[-1]) for each in costs)
    return Allocation(decisions, cost, budget)


def _probe(
    subject: Traced,
    evaluator: Evaluator,
    allocation: Allocation,
    chunks: Sequence[Chunk],
    progress: Progress,
) -> Allocation:
    """Scale each layer's losses to the error that it causes alone, at its likely count."""
    likely, decisions = sensitivity(allocation), []
    for t, decision in enumerate(progress.track(allocation.decisions, "probe")):
        # A count that loses next to nothing says nothing about those that do.
        at = min(decision.widths.searchsorted(likely[t]), (decision.losses > 1e-2).sum() - 1)
        policy = np.zeros_like(likely)
        policy[t] = decision.widths[max(at, 0)]
        outputs = evaluator.outputs(policy, chunks)
        error = error_of(subject.task, "distance", outputs, chunks)
        scale = -math.log(max(1 - error, 0.01)) / max(decision.losses[max(at, 0)], 1e-30)
        decisions.append(replace(decision, losses=scale * decision.losses))
    return replace(allocation, decisions=decisions)
