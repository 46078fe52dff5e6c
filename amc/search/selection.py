"""The one search: an agent plays, and its best policies compete on fresh samples."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from amc import parallel
from amc.agents.search import Env, Outcome, greedy_after, replay, search
from amc.envs.allocation import sensitivity
from amc.envs.problem import Policy, Problem
from amc.envs.pruning import ChannelPruningEnv
from amc.envs.warm_start import AroundSensitivity
from amc.progress import Progress
from amc.pruning.evaluator import Chunk
from amc.search.scoring import Scorer, error_of

BEST_EPISODES = 6
FEWEST_FRESH = 64
SIGNIFICANT, PLAIN = 1.5, 3.5
"""In standard errors: a lead that counts, and one at which no more samples are needed."""


def play(
    problem: Problem,
    episodes: int,
    seed: int,
    progress: Progress,
    agent: str = "ddpg",
    cold_start: bool = False,
    log: Path | None = None,
) -> Iterator[Outcome]:
    """The agent's episodes. Unless it starts cold, it explores around the sensitivity rule."""

    def make_env() -> Env:
        env = ChannelPruningEnv(problem)
        return env if cold_start else AroundSensitivity(env)

    least = 1.0
    played = search(agent, make_env, len(problem.decisions), episodes, seed, cold_start, log)
    with closing(played):
        for outcome in progress.track(played, "search", episodes + len(greedy_after(episodes))):
            yield outcome
            least = min(least, outcome.info["error"])
            progress.status(f"best error {least:.4f}")


def shortlist(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The agent's greedy episodes, and its best."""
    best = sorted(outcomes, key=lambda outcome: -outcome.reward)[:BEST_EPISODES]
    return [*(outcome for outcome in outcomes if outcome.greedy), *best]


def carry_over(problem: Problem, outcomes: Sequence[Outcome], seed: int) -> list[Outcome]:
    """Play episodes of another budget under this one. Their actions say which groups are more
    fragile than they seem, which holds at any budget."""
    env = AroundSensitivity(ChannelPruningEnv(problem))
    return parallel.map(lambda outcome: replay(outcome, env, seed), outcomes)


def select(
    problem: Problem,
    outcomes: Sequence[Outcome],
    scorer: Scorer,
    progress: Progress,
    cold_start: bool = False,
) -> Policy:
    """The best policy of these episodes, or the rule that the agent started from."""
    rule, cold = sensitivity(problem), cold_start and bool(outcomes)
    entrants = [outcome.info["widths"] for outcome in outcomes] + [rule.tolist()] * (not cold)
    policies = [np.array(widths) for widths in dict.fromkeys(map(tuple, entrants))]
    winner = successive_halving(policies, scorer, scorer.selection, progress)
    if cold or (winner == rule).all() or beats(winner, rule, scorer, progress):
        return winner
    return rule


def successive_halving(
    policies: Sequence[Policy], scorer: Scorer, chunks: Sequence[Chunk], progress: Progress
) -> Policy:
    """Each round drops the worse half of the policies, and doubles the samples."""
    outputs: dict[int, list[Any]] = {i: [] for i in range(len(policies))}
    for left in progress.track(range(math.ceil(math.log2(len(policies))) - 1, -1, -1), "select"):
        seen = chunks[: math.ceil(len(chunks) / 2**left)]
        if fresh := seen[len(next(iter(outputs.values()))) :]:
            trials = [(policies[i], fresh) for i in outputs]
            found = parallel.map(lambda trial: scorer.evaluator.outputs(*trial), trials)
            for known, new in zip(outputs.values(), found, strict=True):
                known += new
        errors = {i: error_of(scorer.task, scorer.error, y, seen) for i, y in outputs.items()}
        best = parallel.broadcast(sorted(errors, key=errors.__getitem__)[: 2**left])
        outputs = {i: outputs[i] for i in best}
    return policies[next(iter(outputs))]


def beats(winner: Policy, rule: Policy, scorer: Scorer, progress: Progress) -> bool:
    """Whether `winner` is better than `rule` on samples that played no part in choosing it.

    The best of many candidates on a few samples is partly lucky. It must lead significantly in the
    search's error, and must not trail in divergence.
    """
    models, plan = [scorer.finish(policy).model for policy in (rule, winner)], scorer.data.plan
    # The training samples start with those of the reward, and then those of the calibration.
    fresh = scorer.data.training[: plan.reward - 1 : -1][: plan.fresh]

    def lead(start: int) -> list[float]:
        chunks = scorer.evaluator.chunks(fresh[start : start + plan.chunk])
        theirs, ours = (scorer.evaluator.run(model, chunks) for model in models)
        return [
            error_of(scorer.task, error, theirs, chunks)
            - error_of(scorer.task, error, ours, chunks)
            for error in (scorer.error, "divergence")
        ]

    starts, leads = range(0, len(fresh) - plan.chunk + 1, plan.chunk), list[list[float]]()
    for done in progress.track(range(0, len(starts), parallel.size()), "confirm"):
        leads += parallel.map(lead, starts[done : done + parallel.size()])
        if len(leads) * plan.chunk >= FEWEST_FRESH and abs(_z_scores(leads)).min() > PLAIN:
            break
    in_error, in_divergence = _z_scores(leads)
    return bool(in_error > SIGNIFICANT and in_divergence > 0)


def _z_scores(rows: list[list[float]]) -> np.ndarray:
    """Each column's mean, in standard errors."""
    spread = np.std(rows, 0, ddof=1) if len(rows) > 1 else np.inf
    return np.mean(rows, 0) * len(rows) ** 0.5 / (spread + 1e-12)
