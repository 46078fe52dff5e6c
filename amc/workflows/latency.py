"""Time pruned models beside the original, and hold them to a latency budget."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from statistics import median

from torch import nn

from amc.cost.budgets import Budget
from amc.cost.latency import Runtime, time_together
from amc.cost.units import amount
from amc.data import Forward
from amc.data.resizing import Size, resized
from amc.envs.allocation import sensitivity
from amc.envs.problem import Policy, Problem
from amc.errors import AmcError, WorkerLost
from amc.model.traced import TracedModel
from amc.progress import Progress
from amc.settings import Settings

Sized = dict[str, tuple[nn.Module, Size | None]]
"""Models by name, each with its input size."""

ROUNDS = 4
"""The search for the widest model within a limit ends after these, once any model is within it."""
RETIMINGS, NOISE = 2, 0.03
LOWEST, AIM = 0.95, 0.985
"""These are shares of a latency limit. A model below the first leaves accuracy unspent."""


def runtime_of(settings: Settings, original: TracedModel) -> Runtime:
    return Runtime(settings.runtime, settings.threads, settings.batch, str(original.device))


@dataclass(frozen=True, eq=False)
class Timer:
    original: TracedModel
    forward: Forward
    settings: Settings
    predicted: int | None
    """The original's nanoseconds by the latency model, if there is one."""
    progress: Progress

    def time_all(self, models: Sized) -> tuple[dict[str, float], str]:
        """The seconds of "original" and of each model, and what they were timed on.

        PyTorch times a model that ONNX Runtime cannot run. If that fails too, none is timed.
        """
        asked = runtime_of(self.settings, self.original)
        for runtime in dict.fromkeys([asked, replace(asked, name="torch")]):
            try:
                return self._time(runtime, models), str(runtime)
            except WorkerLost:
                raise
            except AmcError as error:
                self.progress.note(f"Not timed ({runtime}): {error}")
        return {}, ""

    def confirm(
        self, policy: Policy, problem: Problem, budget: Budget, build: Callable[[Policy], nn.Module]
    ) -> Policy:
        """`policy`, cut or widened until the model is timed at just within its limit.

        If no model is, the narrowest is returned.
        """
        within = None
        for done in count(1):
            if (share := self._share(build(policy), budget)) <= 1:
                if share >= LOWEST or within is not None:
                    return policy
                within = policy
            # Where cuts save less time than they promise, each further round cuts deeper.
            aim = AIM * 0.9 ** max(done - ROUNDS + 1, 0) / share
            corrected = budget.with_limits({"latency": int(budget.costs["latency"](policy) * aim)})
            moved = sensitivity(problem.under(corrected), policy)
            if (moved == policy).all() or (done >= ROUNDS and within is not None):
                break
            policy = moved
        return policy if within is None else within

    def missed(self, model: nn.Module, budget: Budget, seconds: dict[str, float]) -> str | None:
        """How the finished model misses its limit, if it does. `seconds` has its first timing.

        One slow timing may be the machine's fault, so it is repeated.
        """
        shares = [self._share(model, budget, seconds)]
        shares += [self._share(model, budget) for _ in range(RETIMINGS * (shares[0] > 1 + NOISE))]
        if (share := median(shares)) <= 1 + NOISE:
            return None
        limit = amount("latency", budget.limits["latency"])
        return f"The model misses its latency budget of {limit}: it takes {share - 1:.0%} longer."

    def _share(
        self, model: nn.Module, budget: Budget, seconds: dict[str, float] | None = None
    ) -> float:
        """The model's time over its limit. A fraction of the original's moves with that time."""
        runtime, limit = runtime_of(self.settings, self.original), budget.limits["latency"]
        seconds = seconds or self._time(runtime, {"pruned": (model, budget.size)})
        absolute = any(each["latency"].amount == limit for each in self.settings.budgets())
        scale = 1e9 if absolute else (self.predicted or 0) / seconds["original"]
        return seconds["pruned"] * scale / limit

    def _time(self, runtime: Runtime, models: Sized) -> dict[str, float]:
        everyone: Sized = {"original": (self.original.module, None), **models}
        given = {
            n: (model, resized(self.original.example, size))
            for n, (model, size) in everyone.items()
        }
        return time_together(runtime, self.forward, given, self.progress)
