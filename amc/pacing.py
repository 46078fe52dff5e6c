"""The run's clock: how long each phase took and, under a time limit, how long each may take."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from amc.data import Samples
from amc.data.synthetic import STEPS
from amc.envs.subject import Subject
from amc.errors import AmcError
from amc.plan import CHUNK, Plan, default_effort, make_plan
from amc.progress import Progress
from amc.settings import Settings

T = TypeVar("T")
AGENT_SECONDS = 0.1
"""What an episode takes beside its scoring."""
MAX_EPISODES = 1000


class Pace(Progress):
    """Passes progress on, and times the phases that it sees."""

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self.settings, self.progress = settings, progress
        self.start = time.monotonic()
        self.end = self.start + (settings.time_limit or math.inf)
        self.recovery_steps = 0
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def track(self, items: Iterable[T], phase: str, total: int | None = None) -> Iterator[T]:
        start = time.monotonic()
        try:
            yield from self.progress.track(items, phase, total)
        finally:
            self._seconds[phase] += time.monotonic() - start

    def status(self, text: str) -> None:
        self.progress.status(text)

    def note(self, text: str) -> None:
        self.progress.note(text)

    def seconds(self) -> dict[str, float]:
        found = {**self._seconds, "total": time.monotonic() - self.start}
        return {phase: round(seconds, 2) for phase, seconds in found.items()}

    def plan(self, subject: Subject, samples: Samples | None, test: Samples | None) -> Plan:
        """The default plan or, under a time limit, the largest whose fixed part fits its share."""
        effort, settings = default_effort(subject.graph), self.settings

        def plan_for(effort: float) -> Plan:
            size = None if samples is None else len(samples)
            return make_plan(effort, len(subject.graph.groups), size, settings.episodes)

        self._plan = plan = plan_for(effort)
        self._probes = len(subject.graph.groups)
        if settings.time_limit is None:
            return plan
        tracing, sample = time.monotonic() - self.start, _time_a_sample(subject, samples)
        share = (0.3 if settings.recover else 0.5) * (1.5 if samples is None else 1)
        for step in range(64):
            self._plan = plan = plan_for(effort * 8 / 1.2**step)
            # In passes of one sample through the original.
            preparing = 4 * STEPS * plan.synthetic + 2 * plan.calibration + 3 * plan.gradient
            preparing += 2 * plan.reward + self._probes * plan.probe
            building = 5 * plan.selection + 4 * plan.renorm
            measuring = 4 * (plan.check if test is None else len(test)) + 2 * plan.selection + 100
            self._building = building * sample + tracing / 2
            self._measuring = measuring * sample + 1
            fixed = preparing * sample + self._building
            if fixed <= share * (self.end - time.monotonic() - self._measuring):
                return plan
        needed = time.monotonic() - self.start + 2 * fixed + self._measuring
        if needed > settings.time_limit:
            raise AmcError(
                f"the time limit is too short: this run needs {math.ceil(needed * 1.1)} s"
            )
        return plan

    def search(self) -> tuple[int, float]:
        """How many episodes to plan for, and the `time.monotonic` at which to stop regardless."""
        plan, now = self._plan, time.monotonic()
        if self.settings.time_limit is None:
            return plan.episodes, math.inf
        left = self.end - now - self._building - self._measuring
        if self.settings.episodes:
            return plan.episodes, now + left
        left *= 0.3 if self.settings.recover else 1
        each = self._seconds["probe"] / self._probes * plan.episode / plan.probe + AGENT_SECONDS
        return int(min(max(left / each, 1), MAX_EPISODES)), now + left

    def recovery_schedule(self) -> Iterator[float]:
        """The share of the recovery that is done, for each of its steps."""
        if self.settings.time_limit is None:
            self.recovery_steps = steps = self._plan.recovery_steps
            yield from (step / steps for step in self.track(range(steps), "recover"))
            return
        start = time.monotonic()
        length = max(self.end - self._measuring - start, 1e-9)
        for percent in self.track(range(1, 101), "recover"):
            while (done := (time.monotonic() - start) / length) < percent / 100:
                self.recovery_steps += 1
                yield done


def _time_a_sample(subject: Subject, samples: Samples | None) -> float:
    samples = samples or Samples.of(subject.adapter.example(None))
    batch = samples[[0] * CHUNK].batch(subject.device)
    times = []
    for _ in range(3):
        start = time.monotonic()
        outputs = subject.adapter.forward(subject.model, batch)
        subject.adapter.divergence(outputs, outputs).tolist()  # waits for a GPU
        times.append(time.monotonic() - start)
    return statistics.median(times) / CHUNK
