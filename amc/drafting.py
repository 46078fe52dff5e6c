"""One model for one budget: choose its widths, build it, verify it, recover."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from amc.agents.search import Outcome
from amc.cost.model import Limits
from amc.envs.allocation import sensitivity, uniform
from amc.envs.preparation import ModelProblem, Prepared
from amc.envs.problem import Policy
from amc.pacing import Pace
from amc.recovery import recover
from amc.selection import Builder, build_all, carry_over, explore, finalists, race, shortlist
from amc.speed import confirm_latency

BASELINE_EPISODES = 3


@dataclass(frozen=True)
class Search:
    outcomes: Sequence[Outcome] = ()
    baselines: dict[str, float] = field(default_factory=dict)
    """The rules' errors, measured as an episode's is."""


@dataclass(frozen=True, eq=False)
class Draft:
    problem: ModelProblem
    widths: Policy
    models: dict[str, nn.Module]
    """By stage, as in `Summary.models`."""
    build: Builder
    """The refit that they were built by."""
    search: Search
    recovery_steps: int

    @property
    def model(self) -> nn.Module:
        return list(self.models.values())[-1]


class Drafter:
    """The agent searches under the first budget that it gets. Later ones use what it learned."""

    def __init__(self, prepared: Prepared, pace: Pace) -> None:
        self.prepared, self.pace = prepared, pace
        self.search = Search()

    def draft(self, limits: Limits) -> Draft:
        prepared, settings, watch = self.prepared, self.prepared.settings, self.pace.watch
        subject, problem = prepared.subject, prepared.problem(limits)
        selection = prepared.selection
        if problem.view.size:
            selection = problem.evaluator.chunks(prepared.splits.selection)

        policies = {"uniform": uniform(problem), "sensitivity": sensitivity(problem)}
        if problem.cost(problem.full) <= problem.budget:  # the smaller input is enough
            widths, policies = problem.full, {}
        elif settings.agent in policies:
            widths = policies[settings.agent]
        else:
            entrants = finalists(problem, self._episodes(problem, policies), settings.cold_start)
            widths = race(problem, entrants, selection, watch)
        if "latency" in limits and not settings.timings:
            widths = confirm_latency(problem, widths, settings, watch)
        models, build = build_all(problem, policies | {"pruned": widths}, selection, watch)
        for model in models.values() if problem.view.size else ():
            prepared.temper(model, problem.view)

        keep = prepared.pruner.keep(widths)
        subject.graph.verify(subject.model, models["pruned"], keep[:-1])
        if settings.recover:
            models["recovered"] = recover(prepared, problem, models["pruned"], keep, self.pace)
        self.pace.drafts_left -= 1
        return Draft(problem, widths, models, build, self.search, self.pace.recovery_steps)

    def _episodes(self, problem: ModelProblem, rules: dict[str, Policy]) -> list[Outcome]:
        settings = self.prepared.settings
        if self.search.outcomes and not settings.cold_start:
            return carry_over(problem, shortlist(self.search.outcomes), settings.seed)
        outcomes = explore(problem, *self.pace.search(), settings, self.pace.watch)
        self.search = Search(outcomes)
        for name, policy in rules.items():
            rng = np.random.default_rng(settings.seed)
            errors = [problem.score(policy, rng).error for _ in range(BASELINE_EPISODES)]
            self.search.baselines[name] = float(np.mean(errors))
        return shortlist(outcomes)
