"""Choose the widths: let the agent search, race its finalists on fresh samples, build the best."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
from torch import nn

from amc.agents.search import Outcome, greedy_after, replay, search
from amc.data.splits import Splits
from amc.envs.allocation import sensitivity
from amc.envs.problem import Policy, Problem, Score
from amc.envs.pruning import ChannelPruningEnv
from amc.envs.warm_start import AroundSensitivity
from amc.progress import Progress
from amc.pruning.evaluator import Chunk
from amc.search.scoring import error_of
from amc.settings import Settings
from amc.storage.files import free_path
from amc.storage.journal import Journal
from amc.workflows.effort import Plan
from amc.workflows.problems import ModelProblem, ScoredProblem

Builder = Callable[[Policy], nn.Module]

BEST_EPISODES = 6
FEWEST_FRESH = 64
SIGNIFICANT, PLAIN = 1.5, 3.5
"""In standard errors: a lead that counts, and one at which no more samples are needed."""


def explore(
    problem: ModelProblem, episodes: int, deadline: float, settings: Settings, progress: Progress
) -> Iterator[Outcome]:
    """The agent's episodes, cut short if `time.monotonic` passes `deadline`."""
    env, log = ChannelPruningEnv(problem), None
    if settings.tensorboard:
        log = free_path(Path(settings.tensorboard, problem.subject.adapter.name).expanduser())
    played = search(
        settings.agent,
        env if settings.cold_start else AroundSensitivity(env),
        len(problem.decisions),
        episodes,
        settings.seed,
        settings.cold_start,
        log,
    )
    least = 1.0
    with closing(played):
        for outcome in progress.track(played, "search", episodes + len(greedy_after(episodes))):
            yield outcome
            least = min(least, outcome.info["error"])
            progress.status(f"best error {least:.4f}")
            if time.monotonic() > deadline:
                break


def remembering(problem: ModelProblem, journal: Journal) -> ModelProblem:
    """The same problem with its scores kept, so that an agent can catch up without them."""
    name = f"scores_{problem.name}"
    known = journal.get(name) or {}

    def remembered(policy: Policy, rng: np.random.Generator) -> Score:
        key = hashlib.sha256(f"{policy.tolist()} {rng.bit_generator.state}".encode()).hexdigest()
        if key not in known:
            known[key] = astuple(problem.score(policy, rng)), rng.bit_generator.state
            if journal.due():
                journal.put(name, known)
        found, rng.bit_generator.state = known[key]
        return Score(*found)

    return replace(problem, score=remembered)


def shortlist(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The agent's greedy episodes, and its best."""
    best = sorted(outcomes, key=lambda outcome: -outcome.reward)[:BEST_EPISODES]
    return [*(outcome for outcome in outcomes if outcome.greedy), *best]


def carry_over(problem: ModelProblem, outcomes: Sequence[Outcome], seed: int) -> list[Outcome]:
    """Episodes of another budget, played under this one. Their actions say which groups are more
    fragile than they seem, which holds at any budget."""
    env = AroundSensitivity(ChannelPruningEnv(problem))
    return [replay(outcome, env, seed) for outcome in outcomes]


def finalists(problem: Problem, outcomes: Sequence[Outcome], cold_start: bool) -> list[Policy]:
    """The policies of these episodes, and the rule that the agent started from."""
    chosen = [outcome.info["widths"] for outcome in outcomes]
    chosen += [] if cold_start else [sensitivity(problem).tolist()]
    return [np.array(widths) for widths in dict.fromkeys(map(tuple, chosen))]


def race(
    problem: ScoredProblem, policies: Sequence[Policy], chunks: Sequence[Chunk], progress: Progress
) -> Policy:
    """Successive halving: each round drops the worse half and doubles the samples."""
    task, rounds = problem.subject.task, math.ceil(math.log2(len(policies)))
    outputs: dict[int, list[object]] = {i: [] for i in range(len(policies))}
    for left in progress.track(range(rounds - 1, -1, -1), "select"):
        seen = chunks[: math.ceil(len(chunks) / 2**left)]
        if fresh := seen[len(next(iter(outputs.values()))) :]:
            trials = problem.evaluator.each((policies[i], fresh) for i in outputs)
            for known, found in zip(outputs.values(), trials, strict=True):
                known += found
        errors = {i: error_of(task, problem.error, y, seen) for i, y in outputs.items()}
        outputs = {i: outputs[i] for i in sorted(errors, key=errors.__getitem__)[: 2**left]}
    return policies[next(iter(outputs))]


def confirm_against_rule(
    problem: ScoredProblem, winner: Policy, splits: Splits, plan: Plan, progress: Progress
) -> Policy:
    """`winner` if it beats the sensitivity rule on samples that played no part in choosing it.

    The best of many candidates on a few samples is partly lucky. It must lead significantly in the
    search's error, and must not trail in divergence.
    """
    rule, evaluator, task = sensitivity(problem), problem.evaluator, problem.subject.task
    if (winner == rule).all():
        return rule
    renorm = evaluator.chunks(splits.calibration[: plan.renorm])
    models = [evaluator.finish(policy, renorm) for policy in (rule, winner)]
    # The training samples start with those of the reward, and then those of the calibration.
    fresh = splits.training[: plan.reward - 1 : -1][: plan.fresh]
    leads: list[list[float]] = []
    for start in progress.track(range(0, len(fresh) - plan.chunk + 1, plan.chunk), "confirm"):
        chunks = evaluator.chunks(fresh[start : start + plan.chunk])
        outputs = [[evaluator.forward(model, chunks[0].batch)] for model in models]
        errors = [
            [error_of(task, e, y, chunks) for e in (problem.error, "divergence")] for y in outputs
        ]
        leads.append(np.subtract(errors[0], errors[1]).tolist())
        if start + plan.chunk >= FEWEST_FRESH and abs(_z_scores(leads)).min() > PLAIN:
            break
    in_error, in_divergence = _z_scores(leads)
    return winner if in_error > SIGNIFICANT and in_divergence > 0 else rule


def _z_scores(rows: list[list[float]]) -> np.ndarray:
    """Each column's mean, in standard errors."""
    spread = np.std(rows, 0, ddof=1) if len(rows) > 1 else np.inf
    return np.mean(rows, 0) * len(rows) ** 0.5 / (spread + 1e-12)


def build_all(
    problem: ModelProblem, policies: dict[str, Policy], chunks: Sequence[Chunk], progress: Progress
) -> tuple[dict[str, nn.Module], Builder]:
    """A model for each policy, all by the refit that does better for the last; and that refit."""
    builders: list[Builder] = [problem.build]
    builders += [problem.build_in_sequence] if problem.sequential else []
    models = {}
    for name in progress.track(list(reversed(policies)), "build"):
        built = {build: build(policies[name]) for build in builders}
        if len(builders) > 1:
            builders = [min(built, key=lambda build: problem.error_of(built[build], chunks))]
        models[name] = built[builders[0]]
    return {name: models[name] for name in policies}, builders[0]
