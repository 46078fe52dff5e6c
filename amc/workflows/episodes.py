"""The agent's search within a run: it keeps to the time limit, and can be resumed."""

import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from amc import parallel
from amc.agents.search import Outcome
from amc.envs.problem import Policy, Problem, Score
from amc.search.selection import play
from amc.settings import Settings
from amc.storage.files import free_path
from amc.storage.run import Run

BASELINE_EPISODES = 3
SEARCH_SHARE, MAX_EPISODES = 0.3, 1000
"""Under a time limit, the search gets this share of what is left, or twice it without recovery."""
AGENT_SECONDS = 0.1
"""An episode takes this long beside its scoring."""


@dataclass(frozen=True)
class Search:
    outcomes: Sequence[Outcome] = ()
    baselines: dict[str, float] = field(default_factory=dict)
    """The rules' errors, measured as an episode's is."""


@dataclass(frozen=True)
class Effort:
    settings: Settings
    episodes: int
    """As many as the plan has, where no time limit decides."""
    searches: int
    """This many share the time that is left."""

    def within(self, seconds: float, seconds_an_episode: float) -> tuple[int, float]:
        """How many episodes to plan for, and after how many seconds to stop regardless."""
        share = SEARCH_SHARE * (1 if self.settings.recover and not self.settings.episodes else 2)
        seconds *= share / self.searches
        if self.settings.episodes or seconds == math.inf:
            return self.episodes, seconds
        return int(min(max(seconds / seconds_an_episode, 1), MAX_EPISODES)), seconds


def search_once(
    problem: Problem,
    budget: str,
    rules: dict[str, Policy],
    effort: Effort,
    run: Run,
    model: str,
    outcomes: list[Outcome],
) -> Search:
    """Search, unless the run has done so. `outcomes` fills meanwhile, for the sake of Ctrl-C."""
    settings = effort.settings
    known, new = run.get(f"scores_{budget}") or {}, dict[str, Any]()

    def remembered(policy: Policy, rng: np.random.Generator) -> Score:
        """Scores are kept, so that a resumed agent can catch up without computing them."""
        key = hashlib.sha256(f"{policy.tolist()} {rng.bit_generator.state}".encode()).hexdigest()
        if key not in known:
            known[key] = new[key] = astuple(problem.score(policy, rng)), rng.bit_generator.state
        found, rng.bit_generator.state = known[key]
        return Score(*found)

    def baseline(policy: Policy) -> float:
        rng = np.random.default_rng(settings.seed)
        return float(np.mean([remembered(policy, rng).error for _ in range(BASELINE_EPISODES)]))

    def search() -> tuple[list[dict[str, Any]], dict[str, float]]:
        start = time.monotonic()
        baselines = dict(zip(rules, parallel.map(baseline, list(rules.values())), strict=True))
        each = parallel.broadcast((time.monotonic() - start) / max(len(new), 1) + AGENT_SECONDS)
        planned, seconds = effort.within(run.seconds_left(), each / parallel.size())
        episodes = run.cached(f"episodes_{budget}", lambda: planned)
        reserved, log = run.seconds_left() - seconds, None
        if settings.tensorboard and parallel.rank() == 0:
            log = free_path(Path(settings.tensorboard, model).expanduser())
        options = run.progress, settings.agent, settings.cold_start, log
        for outcome in play(replace(problem, score=remembered), episodes, settings.seed, *options):
            outcomes.append(outcome)
            if run.due():
                for scores in parallel.gather(new):
                    known.update(scores)
                new.clear()
                run.put(f"scores_{budget}", known)
            if run.seconds_left() < reserved:
                break
        return list(map(vars, outcomes)), baselines

    played, baselines = run.cached(f"search_{budget}", search)
    outcomes[:] = (Outcome(**each) for each in played)
    return Search(outcomes, baselines)
