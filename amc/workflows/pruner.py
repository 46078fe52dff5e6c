"""One model for one budget: pose the problem, choose a policy, build the model, recover."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from amc.agents.search import Outcome
from amc.cost.budgets import Budget, CostModel
from amc.cost.model import Limits
from amc.data.resizing import Size
from amc.data.splits import Splits
from amc.envs.allocation import sensitivity, uniform
from amc.envs.problem import Decision, Policy, Problem
from amc.envs.rewards import log_flops, log_params, mnasnet
from amc.graph import Layer
from amc.model.device import release_memory
from amc.model.task import Task
from amc.model.traced import TracedModel
from amc.pruning.candidate import Candidate
from amc.pruning.cuts import CUTS, CutInputs
from amc.pruning.statistics import MAX_COLUMNS, Statistics, calibrate, consumers
from amc.search.probing import CUT_TRIALS, probe
from amc.search.scoring import Scorer
from amc.search.selection import carry_over, select, shortlist
from amc.search.space import Chain
from amc.settings import Settings
from amc.storage.run import Run
from amc.training.loop import Schedule
from amc.workflows.distillation import recover
from amc.workflows.effort import ATTEMPTS
from amc.workflows.episodes import Effort, Search, search_once
from amc.workflows.latency import Timer


@dataclass(frozen=True, eq=False)
class Solution:
    """The model for one budget, and how it came about."""

    budget: Budget
    problem: Problem
    candidate: Candidate
    rivals: dict[str, nn.Module]
    """The rules' models, and the candidate before its recovery, as in `Summary.models`."""
    stage: str
    """The candidate's own name there."""
    finish: Callable[[Sequence[Policy]], list[Candidate]]
    """The refit that they were all built by."""
    search: Search
    recovery_steps: int = 0
    shortfall: str | None = None


class Pruner:
    """It holds all that the budgets share: the statistics, the cuts, and the first one's search."""

    def __init__(
        self,
        original: TracedModel,
        task: Task,
        data: Splits,
        costs: CostModel,
        settings: Settings,
        run: Run,
        name: str = "",
    ) -> None:
        self.original, self.costs, self.settings = original, costs, settings
        self.run, self.name = run, name
        self.statistics = _calibrate(original, task.at(costs.sizes[0]), data, settings.seed, run)
        inputs = CutInputs(original, self.statistics, costs.widths, settings.ranking)
        prepared = (
            run.cached(c.STEP, partial(c.prepare, inputs, run.progress)) for c in CUTS.values()
        )
        self.space = Chain([cut(inputs, x) for cut, x in zip(CUTS.values(), prepared, strict=True)])
        self.scorer = Scorer.of(self.space, original, task, data, settings.error)
        predicted = costs.full.get("latency")
        self.timer = Timer(original, task.forward, settings, predicted, run.progress)
        self.search = Search()
        self.best_so_far: Callable[[], Solution] | None = None
        self._budgets_left = len(settings.budgets()) or ATTEMPTS

    def solve(self, limits: Limits) -> Solution:
        settings, run = self.settings, self.run
        budget = self.budget(limits, self.best_size(limits))
        scorer = self.scorer.at(budget.size)
        problem = self.pose(budget, scorer)
        rules = {"uniform": uniform(problem), "sensitivity": sensitivity(problem)}
        if problem.cost(problem.full) <= problem.budget:  # the smaller input is enough
            rules = {}
        policy = self._choose(problem, budget, scorer, rules)
        solution = self._build(problem, budget, scorer, rules | {"pruned": policy})
        self.best_so_far = lambda: solution
        release_memory()
        if settings.recover:
            solution = self._recover(solution, run.seconds_left() / self._budgets_left)
        self._budgets_left = max(self._budgets_left - 1, 1)
        return solution

    def budget(self, limits: Limits, size: Size | None) -> Budget:
        return Budget(limits, self.space.costs(self.costs.at(size)), size)

    def pose(self, budget: Budget, scorer: Scorer) -> Problem:
        """The problem that the env gets. `scorer` is at the budget's input size."""
        rewards = {"flops": log_flops, "params": log_params}
        reward = rewards.get(self.settings.reward) or partial(mnasnet, budget.limits["latency"])
        return scorer.problem(self._probe(budget, scorer), budget, reward)

    def best_size(self, limits: Limits) -> Size | None:
        """The input size at which the sensitivity rule stays closest to the original."""
        if len(sizes := self.costs.sizes_within(limits)) == 1:
            return sizes[0]
        middle, data = sizes[len(sizes) // 2], self.scorer.data
        decisions = self._probe(self.budget(limits, middle), self.scorer.at(middle))

        def error(size: Size | None) -> float:
            policy = sensitivity(Problem(decisions, *self.budget(limits, size).as_one()))
            evaluator = self.scorer.at(size).evaluator
            model = evaluator.finish(policy, evaluator.chunks(data.reward[: data.plan.probe])).model
            self.scorer.scale_logits(model, size)
            return self.scorer.at(size).error_of(model, self.scorer.selection)

        return min(self.run.progress.track(sizes, "resolution"), key=error)

    def _probe(self, budget: Budget, scorer: Scorer) -> list[Decision]:
        plan, progress = scorer.data.plan, self.run.progress
        chunks = scorer.reward[: plan.probe // plan.chunk]
        probing = partial(probe, self.space.decisions, budget, scorer, chunks, CUT_TRIALS, progress)
        found = self.run.cached(
            f"probes_{budget.name}_{len(chunks)}", lambda: list(map(vars, probing()))
        )
        return [Decision(**each) for each in found]

    def _choose(
        self, problem: Problem, budget: Budget, scorer: Scorer, rules: dict[str, Policy]
    ) -> Policy:
        """The agent searches under the first budget. Later ones use what it learned there."""
        settings, progress = self.settings, self.run.progress
        chosen = rules.get(settings.agent) if rules else problem.full
        carried, outcomes = bool(self.search.outcomes) and not settings.cold_start, list[Outcome]()

        def winner() -> Policy:
            if chosen is not None:
                return chosen
            best = outcomes if carried else shortlist(outcomes)
            return select(problem, best, scorer, progress, settings.cold_start)

        def confirmed() -> Policy:
            if "latency" not in budget.limits or settings.timings:
                return winner()
            return self.timer.confirm(
                winner(), problem, budget, lambda p: scorer.evaluator.build(p).model
            )

        if self.best_so_far is None:
            self.best_so_far = lambda: self._build(problem, budget, scorer, {"pruned": winner()})
        if chosen is None and carried:
            outcomes += carry_over(problem, shortlist(self.search.outcomes), settings.seed)
        elif chosen is None:
            shares = self._budgets_left if settings.cold_start else 1
            effort = Effort(settings, scorer.data.plan.episodes, shares)
            given = problem, budget.name, rules, effort, self.run, self.name
            self.search = search_once(*given, outcomes)
        return self.run.cached(f"widths_{budget.name}", confirmed)

    def _build(
        self, problem: Problem, budget: Budget, scorer: Scorer, policies: dict[str, Policy]
    ) -> Solution:
        """A model for each policy, all by the refit that does better for the last."""
        data, (*rules, policy) = scorer.data, policies.values()
        refits: list[Callable[[Sequence[Policy]], list[Candidate]]] = [
            lambda each: list(map(scorer.finish, each))
        ]
        if samples := data.calibration[: data.plan.sequential]:
            refits.append(partial(scorer.evaluator.finish_in_sequence, samples=samples))
        with self.run.progress.phase("build"):
            built = {refit: refit([policy])[0] for refit in refits}
            finish = min(
                built, key=lambda refit: scorer.error_of(built[refit].model, scorer.selection)
            )
            candidates = [*finish(rules), candidate := built[finish]]
        for each in candidates:
            self.scorer.scale_logits(each.model, budget.size)
        rivals = {name: each.model for name, each in zip(policies, candidates[:-1], strict=False)}
        candidate.verify(self.original)
        return Solution(budget, problem, candidate, rivals, "pruned", finish, self.search)

    def _recover(self, solution: Solution, seconds: float) -> Solution:
        """Under a time limit, recovery takes all of `seconds`."""
        budget, before = solution.budget, solution.candidate
        steps = self.scorer.data.plan.recovery_steps if seconds == math.inf else math.inf
        schedule, name = Schedule(steps, max(seconds, 1e-9)), f"recover_{budget.name}"
        given = before, self.scorer, self.statistics, budget.size, schedule
        model, done = recover(*given, self.settings.seed, self.run, name)
        after, rivals = replace(before, model=model), solution.rivals | {"pruned": before.model}
        return replace(
            solution, candidate=after, rivals=rivals, stage="recovered", recovery_steps=done
        )


def _calibrate(
    original: TracedModel, task: Task, data: Splits, seed: int, run: Run
) -> dict[Layer, Statistics]:
    def moments() -> dict[str, list[torch.Tensor]]:
        backward = data.plan.gradient * original.differentiable
        given = original, task.standardised, data.calibration, data.plan.chunk, seed, run.progress
        return {layer.weight: s.tensors() for layer, s in calibrate(*given, backward).items()}

    kept = run.cached("statistics", moments)
    return {
        layer: Statistics(consumer, *(x.to(original.device) for x in kept[layer.weight]))
        for layer, consumer in consumers(
            original.module, original.graph.layers, MAX_COLUMNS
        ).items()
        if layer.weight in kept
    }
