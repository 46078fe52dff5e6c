"""How far each phase may go: by the plan's counts or, under a time limit, by the clock."""

import math
import statistics
import time
from dataclasses import asdict

from amc.data import Samples
from amc.errors import AmcError
from amc.model.traced import Subject
from amc.progress import Stopwatch
from amc.pruning.synthetic import STEPS
from amc.settings import Settings
from amc.storage.journal import Journal
from amc.training.loop import Schedule
from amc.workflows.effort import CHUNK, Plan, make_plan

PREPARING_SHARE = SEARCH_SHARE = 0.3
AGENT_SECONDS = 0.1
"""What an episode takes beside its scoring."""
MAX_EPISODES = 1000
ATTEMPTS = 3
"""The drafts that `max_drop` plans for. It makes more only if none has passed."""


class Pace:
    """Follows a plan."""

    def __init__(self, plan: Plan, settings: Settings, watch: Stopwatch) -> None:
        self.plan, self.settings, self.watch = plan, settings, watch
        self.drafts_left = len(settings.budgets()) or ATTEMPTS

    def search(self) -> tuple[int, float]:
        """How many episodes to plan for, and the `time.monotonic` at which to stop regardless."""
        return self.plan.episodes, math.inf

    def recovery(self) -> Schedule:
        return Schedule(steps=self.plan.recovery_steps)

    def has_time_for_a_draft(self) -> bool:
        return True


class TimedPace(Pace):
    """Takes the largest plan whose fixed part fits its share of the limit. The search and the
    recovery then fill what is left."""

    def __init__(
        self,
        subject: Subject,
        samples: Samples | None,
        test: Samples | None,
        settings: Settings,
        watch: Stopwatch,
        journal: Journal,
    ) -> None:
        assert settings.time_limit is not None
        self.groups, models = len(subject.graph.groups), len(settings.budgets())
        drafts, views = models or ATTEMPTS, len(subject.costing.views)
        self.end = watch.start + settings.time_limit
        tracing, sample = watch.phases["trace"] / views, _time_a_sample(subject, samples)
        timing = 2 * tracing + 1 + 6 * settings.batch * sample  # of one model, with its conversion
        share = PREPARING_SHARE + 0.2 * (not settings.recover) + 0.15 * (samples is None)
        plans = (make_plan(subject.graph, samples, settings, 8 / 1.2**step) for step in range(48))
        for plan in [Plan(**kept)] if (kept := journal.get("plan")) else plans:
            # In passes of one sample through the original.
            preparing = 4 * STEPS * plan.synthetic + 2 * plan.calibration + 3 * plan.gradient
            preparing += 7 * plan.decision
            posing = 2 * plan.reward + self.groups * plan.probe + plan.renorm
            posing += (views - 1) * (plan.selection + 2 * plan.probe)
            building = 5 * plan.selection + 5 * plan.renorm + 16 * plan.sequential + plan.decision
            building += 2 * min(plan.fresh, len(samples) if samples else plan.synthetic)
            measuring = (3 + 3 * max(models, 1)) * (len(test) if test else plan.check)
            measuring += 2 * plan.selection + 2 * plan.renorm + 100 * max(models, 1)
            self.building = building * sample + tracing / 2 + 6 * timing * bool(settings.latency)
            self.drafting = posing * sample + self.building
            self.measuring = measuring * sample + (1 + max(models, 1)) * timing + 1
            self.measuring += 5 * tracing * bool(settings.latency)  # for the `resolution` row
            fixed, left = preparing * sample + drafts * self.drafting, self._left(self.measuring)
            if fixed <= share * left:
                break
        if fixed > max(share, 0.5) * left and not kept:
            needed = math.ceil(1.1 * (settings.time_limit - left + 2 * fixed))
            raise AmcError(f"the time limit is too short: this run needs {needed} s")
        journal.keep("plan", lambda: asdict(plan))
        super().__init__(plan, settings, watch)

    def search(self) -> tuple[int, float]:
        plan, left = self.plan, self._unclaimed() - self.building
        left /= self.drafts_left if self.settings.cold_start else 1
        if self.settings.episodes:
            return plan.episodes, time.monotonic() + left
        left *= SEARCH_SHARE if self.settings.recover else 1
        probes = self.groups * max(self.watch.rounds["probe"], 1)
        each = self.watch.phases["probe"] / probes * plan.episode / plan.probe + AGENT_SECONDS
        return int(min(max(left / each, 1), MAX_EPISODES)), time.monotonic() + left

    def recovery(self) -> Schedule:
        return Schedule(seconds=max(self._unclaimed() / self.drafts_left, 1e-9))

    def has_time_for_a_draft(self) -> bool:
        return self._left(self.measuring) > self.drafting

    def _unclaimed(self) -> float:
        """The time that the later drafts' fixed part and the final measuring leave."""
        return self._left(self.measuring + (self.drafts_left - 1) * self.drafting)

    def _left(self, reserved: float) -> float:
        return self.end - time.monotonic() - reserved


def _time_a_sample(subject: Subject, samples: Samples | None) -> float:
    samples = samples or Samples.of(subject.adapter.example(None))
    batch = samples[[0] * CHUNK].batch(subject.device)
    times = []
    for _ in range(3):
        start = time.monotonic()
        outputs = subject.task.forward(subject.model, batch)
        subject.task.divergence(outputs, outputs).tolist()  # waits for a GPU
        times.append(time.monotonic() - start)
    return statistics.median(times) / CHUNK
