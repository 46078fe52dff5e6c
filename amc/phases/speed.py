"""Time pruned models beside the original, and hold them to a latency budget."""

from dataclasses import replace

from torch import nn

from amc import wording
from amc.cost.model import as_one
from amc.data.resizing import Size, resized
from amc.envs.allocation import sensitivity
from amc.envs.preparation import ModelProblem
from amc.envs.problem import Allocation, Policy
from amc.envs.subject import Subject
from amc.errors import AmcError
from amc.latency import Runtime, time_together
from amc.progress import Progress
from amc.settings import Settings

Sized = dict[str, tuple[nn.Module, Size | None]]
"""Models by name, each with its input size."""

ROUNDS = 4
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
    """`widths`, cut or widened until the model is timed at just within its limit."""
    subject, costs = problem.subject, problem.subject.costing.costs(problem.view)
    limit, within = problem.limits["latency"], None
    absolute = any(each["latency"].amount == limit for each in settings.budgets())
    for _ in range(ROUNDS):
        model = problem.evaluator.pruner.build(widths)
        models = {"pruned": (model, problem.view.size)}
        seconds = _time(subject, subject.costing.runtime, models, progress)
        scale = 1e9 if absolute else subject.costing.full["latency"] / seconds["original"]
        share = seconds["pruned"] * scale / limit
        if share <= 1:
            if share >= LOWEST or within is not None:
                return widths
            within = widths
        corrected = problem.limits | {"latency": int(costs["latency"](widths) * AIM / share)}
        moved = sensitivity(Allocation(problem.decisions, *as_one(costs, corrected)), widths)
        if (moved == widths).all():
            break
        widths = moved
    if within is None:
        over = f"{share - 1:.0%} over {wording.amount('latency', limit)}"
        progress.note(f"The latency budget may be missed: the last timing was {over}.")
    return widths if within is None else within


def _time(
    subject: Subject, runtime: Runtime, models: Sized, progress: Progress
) -> dict[str, float]:
    everyone: Sized = {"original": (subject.model, None), **models}
    example = subject.costing.example
    given = {name: (model, resized(example, size)) for name, (model, size) in everyone.items()}
    promised = "latency" in subject.costing.full
    return time_together(runtime, subject.adapter.forward, given, progress, as_exported=promised)
