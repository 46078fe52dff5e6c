"""How far each phase may go: by the plan's counts or, under a time limit, by the clock."""

import math
import statistics
import time
from collections.abc import Iterator

from amc.data import Samples
from amc.data.synthetic import STEPS
from amc.envs.subject import Subject
from amc.errors import AmcError
from amc.plan import CHUNK, Plan, make_plan
from amc.progress import Stopwatch
from amc.settings import Settings

PREPARING_SHARE = SEARCH_SHARE = 0.3
AGENT_SECONDS = 0.1
"""What an episode takes beside its scoring."""
MAX_EPISODES = 1000


class Pace:
    """Follows a plan."""

    def __init__(self, plan: Plan, watch: Stopwatch) -> None:
        self.plan, self.watch = plan, watch
        self.recovery_steps = 0

    def search(self) -> tuple[int, float]:
        """How many episodes to plan for, and the `time.monotonic` at which to stop regardless."""
        return self.plan.episodes, math.inf

    def recovery(self) -> Iterator[float]:
        """The share of the recovery that is done, for each of its steps."""
        self.recovery_steps = steps = self.plan.recovery_steps
        return (step / steps for step in self.watch.track(range(steps), "recover"))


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
    ) -> None:
        assert settings.time_limit is not None
        self.settings, self.groups = settings, len(subject.graph.groups)
        self.end = watch.start + settings.time_limit
        tracing, sample = time.monotonic() - watch.start, _time_a_sample(subject, samples)
        share = PREPARING_SHARE + 0.2 * (not settings.recover) + 0.15 * (samples is None)
        for boost in (8 / 1.2**step for step in range(48)):
            plan = make_plan(subject.graph, samples, settings.episodes, boost)
            # In passes of one sample through the original.
            preparing = 4 * STEPS * plan.synthetic + 2 * plan.calibration + 3 * plan.gradient
            preparing += 2 * plan.reward + self.groups * plan.probe
            measuring = 5 * (plan.check if test is None else len(test)) + 2 * plan.selection + 100
            self.building = (
                5 * plan.selection + 4 * plan.renorm + 16 * plan.sequential
            ) * sample + tracing / 2
            self.measuring = measuring * sample + 1
            fixed, left = preparing * sample + self.building, self._left(self.measuring)
            if fixed <= share * left:
                break
        if fixed > max(share, 0.5) * left:
            needed = math.ceil(1.1 * (settings.time_limit - left + 2 * fixed))
            raise AmcError(f"the time limit is too short: this run needs {needed} s")
        super().__init__(plan, watch)

    def search(self) -> tuple[int, float]:
        plan, left = self.plan, self._left(self.building + self.measuring)
        if self.settings.episodes:
            return plan.episodes, time.monotonic() + left
        left *= SEARCH_SHARE if self.settings.recover else 1
        each = self.watch.phases["probe"] / self.groups * plan.episode / plan.probe + AGENT_SECONDS
        return int(min(max(left / each, 1), MAX_EPISODES)), time.monotonic() + left

    def recovery(self) -> Iterator[float]:
        start, length = time.monotonic(), max(self._left(self.measuring), 1e-9)
        for percent in self.watch.track(range(1, 101), "recover"):
            while (done := (time.monotonic() - start) / length) < percent / 100:
                self.recovery_steps += 1
                yield done

    def _left(self, reserved: float) -> float:
        return self.end - time.monotonic() - reserved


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
