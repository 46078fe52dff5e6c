"""Time pruned models beside the original, and hold them to a latency budget."""

from dataclasses import replace
from itertools import count
from statistics import median

from torch import nn

from amc.cost.latency import Runtime, time_together
from amc.cost.model import as_one
from amc.data.resizing import Size, resized
from amc.envs.allocation import sensitivity
from amc.envs.problem import Allocation, Policy
from amc.errors import AmcError
from amc.model.traced import Subject
from amc.progress import Progress
from amc.report import wording
from amc.settings import Settings
from amc.workflows.problems import ModelProblem

Sized = dict[str, tuple[nn.Module, Size | None]]
"""Models by name, each with its input size."""

ROUNDS = 4
"""Of looking for the widest model within a limit. Until one is within it, there are more."""
RETIMINGS, NOISE = 2, 0.03
LOWEST, AIM = 0.95, 0.985
"""Shares of a latency limit. A model below the first leaves accuracy unspent."""


def time_all(subject: Subject, models: Sized, progress: Progress) -> tuple[dict[str, float], str]:
    """The seconds of "original" and of each model, and what they were timed on.

    PyTorch times a model that ONNX Runtime cannot run. If that fails too, the run is still saved.
    """
    asked = subject.costing.runtime
    for runtime in dict.fromkeys([asked, replace(asked, name="torch")]):
        try:
            return _time(subject, runtime, models, progress), str(runtime)
        except AmcError as error:
            progress.note(f"Not timed ({runtime}): {error}")
    return {}, ""


def confirm_latency(
    problem: ModelProblem, widths: Policy, settings: Settings, progress: Progress
) -> Policy:
    """`widths`, cut or widened until the model is timed at just within its limit.

    If no model is, the narrowest is returned.
    """
    subject, costs = problem.subject, problem.subject.costing.costs(problem.view)
    within = None
    for done in count(1):
        models = {"pruned": (problem.evaluator.pruner.build(widths), problem.view.size)}
        seconds = _time(subject, subject.costing.runtime, models, progress)
        share = _share_of_limit(problem, settings, seconds["pruned"], seconds["original"])
        if share <= 1:
            if share >= LOWEST or within is not None:
                return widths
            within = widths
        # Where cuts save less time than they promise, each further round cuts deeper.
        aim = AIM * 0.9 ** max(done - ROUNDS + 1, 0) / share
        corrected = problem.limits | {"latency": int(costs["latency"](widths) * aim)}
        moved = sensitivity(Allocation(problem.decisions, *as_one(costs, corrected)), widths)
        if (moved == widths).all() or (done >= ROUNDS and within is not None):
            break
        widths = moved
    return widths if within is None else within


def missed_latency(
    problem: ModelProblem,
    model: nn.Module,
    seconds: tuple[float, float],
    settings: Settings,
    progress: Progress,
) -> str | None:
    """How the finished model misses its limit, if it does. `seconds` are its and the original's.

    One slow timing may be the machine's fault, so it is repeated.
    """
    subject, shares = problem.subject, [_share_of_limit(problem, settings, *seconds)]
    for _ in range(RETIMINGS * (shares[0] > 1 + NOISE)):
        models = {"pruned": (model, problem.view.size)}
        again = _time(subject, subject.costing.runtime, models, progress)
        shares.append(_share_of_limit(problem, settings, again["pruned"], again["original"]))
    if (share := median(shares)) <= 1 + NOISE:
        return None
    limit = wording.amount("latency", problem.limits["latency"])
    return f"The model misses its latency budget of {limit}: it takes {share - 1:.0%} longer."


def _share_of_limit(
    problem: ModelProblem, settings: Settings, seconds: float, original: float
) -> float:
    """A limit that was given as a fraction moves with the original's time."""
    limit = problem.limits["latency"]
    absolute = any(each["latency"].amount == limit for each in settings.budgets())
    return (
        seconds * (1e9 if absolute else problem.subject.costing.full["latency"] / original) / limit
    )


def _time(
    subject: Subject, runtime: Runtime, models: Sized, progress: Progress
) -> dict[str, float]:
    everyone: Sized = {"original": (subject.model, None), **models}
    example = subject.costing.example
    given = {name: (model, resized(example, size)) for name, (model, size) in everyone.items()}
    promised = "latency" in subject.costing.full
    return time_together(runtime, subject.task.forward, given, progress, as_exported=promised)
