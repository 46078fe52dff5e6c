"""One model for one budget: choose its widths, build it, verify it, recover."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from amc.agents.search import Outcome
from amc.compression.source import Source
from amc.cost.model import Limits
from amc.data.batches import on_device
from amc.data.resizing import resized
from amc.envs.allocation import sensitivity, uniform
from amc.envs.problem import Policy
from amc.exporting.program import portable
from amc.graph import trace
from amc.graph.copying import clone
from amc.graph.transient import find_transient
from amc.model.device import release_memory, restore_like
from amc.pruning.evaluator import Chunk
from amc.pruning.kept import channels_of, compose
from amc.result import Pruned
from amc.search.selection import (
    Builder,
    build_all,
    carry_over,
    confirm_against_rule,
    explore,
    finalists,
    race,
    remembering,
    shortlist,
)
from amc.training.recipes import recover
from amc.workflows.latency import confirm_latency
from amc.workflows.pacing import Pace
from amc.workflows.problems import ModelProblem, Prepared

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
    recovery_steps: int = 0
    shortfall: str | None = None

    @property
    def model(self) -> nn.Module:
        return list(self.models.values())[-1]

    def finished(self) -> Pruned:
        subject, size = self.problem.subject, self.problem.view.size
        model = restore_like(clone(self.model), subject.original)
        kept = channels_of(subject.graph, self.problem.evaluator.pruner.keep(self.widths))
        small, native = list(size) if size else None, subject.costing.native
        return Pruned(model, subject.original, subject.adapter, kept, small, native)


class Drafter:
    """The agent searches under the first budget that it gets. Later ones use what it learned."""

    def __init__(self, prepared: Prepared, pace: Pace, source: Source) -> None:
        self.prepared, self.pace, self.source = prepared, pace, source
        self.search = Search()
        self._best: Callable[[], Draft] | None = None

    def draft(self, limits: Limits) -> Draft:
        prepared, watch = self.prepared, self.pace.watch
        problem = remembering(prepared.problem(limits), prepared.journal)
        selection = prepared.selection
        if problem.view.size:
            selection = problem.evaluator.chunks(prepared.splits.selection)
        rules = {"uniform": uniform(problem), "sensitivity": sensitivity(problem)}
        if problem.cost(problem.full) <= problem.budget:  # the smaller input is enough
            rules = {}

        draft = self._build(problem, rules, self._choose(problem, rules, selection), selection)
        self._best = lambda: draft
        release_memory()
        if prepared.settings.recover:
            keep = prepared.pruner.keep(draft.widths)
            model, steps = recover(
                prepared, problem, draft.model, keep, self.pace.recovery(), watch
            )
            draft = replace(draft, models=draft.models | {"recovered": model}, recovery_steps=steps)
        self.pace.drafts_left = max(self.pace.drafts_left - 1, 1)
        return draft

    def best_so_far(self) -> Callable[[Path], None] | None:
        """What writes the latest draft or, during the first, the best of its episodes."""
        if self._best is None:
            return None
        self.pace.watch.note("Saving the best model so far. Ctrl-C again skips that.")
        return self.rebased(self._best().finished()).write

    def rebased(self, pruned: Pruned) -> Pruned:
        """What was pruned from a run, as a change to that run's own original, so that it loads
        without the run."""
        if (run := self.source.run) is None:
            return pruned
        subject, saved, adapter = self.prepared.subject, run.checkpoint, run.adapter
        native = saved.resolution["original"] if saved.resolution else subject.costing.native
        example = resized(
            on_device(subject.costing.example, "cpu"),
            (native[0], native[1]) if run.size and native else None,
        )
        model = portable(run.unpruned)
        find_transient(model, subject.task.forward, example)
        first = trace(model, subject.task.forward, example, adapter.leave_alone)
        kept = compose(first, saved.kept, subject.graph, pruned.kept)
        size = pruned.resolution or (list(run.size) if run.size else None)
        digest = saved.original_sha256
        return Pruned(
            pruned.model, run.unpruned, adapter, kept, size, native, original_sha256=digest
        )

    def _choose(
        self, problem: ModelProblem, rules: dict[str, Policy], selection: Sequence[Chunk]
    ) -> Policy:
        settings, watch = self.prepared.settings, self.pace.watch
        chosen = rules.get(settings.agent) if rules else problem.full
        carried = bool(self.search.outcomes) and not settings.cold_start
        outcomes: list[Outcome] = []

        def winner() -> Policy:
            if chosen is not None:
                return chosen
            best = outcomes if carried else shortlist(outcomes)
            cold = settings.cold_start and bool(best)
            found = race(problem, finalists(problem, best, cold), selection, watch)
            splits, plan = self.prepared.splits, self.prepared.plan
            return found if cold else confirm_against_rule(problem, found, splits, plan, watch)

        def confirmed() -> Policy:
            timed = "latency" in problem.limits and not settings.timings
            return confirm_latency(problem, winner(), settings, watch) if timed else winner()

        self._best = self._best or (lambda: self._build(problem, {}, winner(), selection))
        if chosen is None and carried:
            outcomes += carry_over(problem, shortlist(self.search.outcomes), settings.seed)
        elif chosen is None:
            self._search(problem, rules, outcomes)
        return self.prepared.journal.keep(f"widths_{problem.name}", confirmed)

    def _search(self, problem: ModelProblem, rules: dict[str, Policy], into: list[Outcome]) -> None:
        settings = self.prepared.settings

        def baseline(policy: Policy) -> float:
            rng = np.random.default_rng(settings.seed)
            errors = [problem.score(policy, rng).error for _ in range(BASELINE_EPISODES)]
            return float(np.mean(errors))

        def search() -> tuple[list[dict[str, Any]], dict[str, float]]:
            episodes, deadline = self.pace.search()
            episodes = self.prepared.journal.keep(f"episodes_{problem.name}", lambda: episodes)
            into.extend(explore(problem, episodes, deadline, settings, self.pace.watch))
            return list(map(vars, into)), {name: baseline(rule) for name, rule in rules.items()}

        played, baselines = self.prepared.journal.keep(f"search_{problem.name}", search)
        into[:] = (Outcome(**each) for each in played)
        self.search = Search(into, baselines)

    def _build(
        self,
        problem: ModelProblem,
        rules: dict[str, Policy],
        widths: Policy,
        selection: Sequence[Chunk],
    ) -> Draft:
        prepared, subject = self.prepared, problem.subject
        models, build = build_all(problem, rules | {"pruned": widths}, selection, self.pace.watch)
        for model in models.values() if problem.view.size else ():
            prepared.temper(model, problem.view)
        subject.graph.verify(subject.model, models["pruned"], prepared.pruner.keep(widths)[:-1])
        return Draft(problem, widths, models, build, self.search)
