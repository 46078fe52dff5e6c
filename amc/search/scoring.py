"""From a candidate's outputs to the error in the reward."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from amc import parallel
from amc.cost.budgets import Budget
from amc.data.resizing import Size
from amc.data.splits import Splits
from amc.envs.allocation import sensitivity
from amc.envs.problem import Decision, Policy, Problem, Score
from amc.envs.rewards import Reward
from amc.errors import AmcError
from amc.model.task import Task, is_table
from amc.model.traced import TracedModel
from amc.pruning.candidate import Candidate
from amc.pruning.evaluator import Chunk, Evaluator
from amc.search.space import SearchSpace
from amc.settings import Error

ErrorFunction = Callable[[Task, Sequence[Any], Sequence[Chunk]], float]

NOISY_ERROR_FACTOR = 4
"""How many times more samples an episode gets when its error is not the distance."""


def _distance(task: Task, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> float:
    each = [task.kind.distance(y, c.reference) for y, c in zip(outputs, chunks, strict=True)]
    return float(torch.stack(each).mean())


def _divergence(task: Task, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> float:
    each = [task.divergence(y, c.reference) for y, c in zip(outputs, chunks, strict=True)]
    divergence = float(torch.cat(each).mean())
    return divergence / (1 + divergence)


def _top(k: int, task: Task, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> float:
    """Against the labels or, without any, the original's top class."""
    misses = []
    for y, chunk in zip(outputs, chunks, strict=True):
        logits, labels = task.kind.table(y), task.targets(y, chunk.batch)
        labels = task.kind.answers(chunk.reference) if labels is None else labels
        top = logits.topk(min(k, logits.shape[1])).indices
        misses.append((top != labels[:, None]).all(1))
    return float(torch.cat(misses).float().mean())


def _metric(task: Task, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> float:
    """The task's score; without targets, agreement with the original."""
    score = task.score((y, chunk.batch) for y, chunk in zip(outputs, chunks, strict=True))
    if score is None:
        if not is_table(outputs[0]):
            return _distance(task, outputs, chunks)
        score = task.agreement(outputs, [chunk.reference for chunk in chunks])
    elif task.own_score and (score < 0 or score > 1):
        raise AmcError(f"the adapter's score must be between 0 and 1, and it gave {score}")
    # NaN is what a candidate that predicts nothing gets for its precision.
    return 1.0 if math.isnan(score) else 1 - float(score)


ERRORS: dict[Error, ErrorFunction] = {
    "distance": _distance,
    "divergence": _divergence,
    "top1": partial(_top, 1),
    "top5": partial(_top, 5),
    "metric": _metric,
}


def error_of(task: Task, error: Error, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> float:
    """From 0 to 1. A candidate whose outputs overflow is as bad as any."""
    return float(np.clip(np.nan_to_num(ERRORS[error](task, outputs, chunks), nan=1.0), 0, 1))


@dataclass(frozen=True, eq=False)
class Scorer:
    """It judges a space's candidates by one error, on a run's data."""

    task: Task
    error: Error
    evaluator: Evaluator
    data: Splits

    @classmethod
    def of(
        cls,
        space: SearchSpace,
        original: TracedModel,
        task: Task,
        data: Splits,
        error: Error | None,
    ) -> "Scorer":
        evaluator = Evaluator(original, space.build, task.forward, data.plan.chunk, data.plan.batch)
        return cls(task, error or task.error, evaluator, data)

    def at(self, size: Size | None) -> "Scorer":
        """The same, for models that take smaller images. So does the original, in its chunks."""
        if size is None:
            return self
        task = self.task.at(size)
        return replace(self, task=task, evaluator=replace(self.evaluator, forward=task.forward))

    @cached_property
    def reward(self) -> list[Chunk]:
        return self.evaluator.chunks(self.data.reward)

    @cached_property
    def selection(self) -> list[Chunk]:
        return self.evaluator.chunks(self.data.selection)

    @cached_property
    def recalibration(self) -> list[Chunk]:
        return self.evaluator.chunks(self.data.calibration[: self.data.plan.renorm])

    def finish(self, policy: Sequence[int] | Policy) -> Candidate:
        return self.evaluator.finish(np.asarray(policy), self.recalibration)

    def error_of(self, model: nn.Module, chunks: Sequence[Chunk]) -> float:
        outputs = self.evaluator.run(model, chunks)
        return parallel.broadcast(error_of(self.task, self.error, outputs, chunks))

    def scale_logits(self, model: nn.Module, size: Size | None) -> None:
        """Scale the last layer so that class scores spread as the original's do, since a smaller
        input can make a classifier far too sure."""
        if size is None or not self.task.classifies:
            return
        chunks, table = self.selection, self.task.kind.table
        run = partial(self.at(size).evaluator.run, model)
        before, wanted = (table(torch.cat(y)) for y in (run(chunks), [c.reference for c in chunks]))
        last = [layer for layer in self.evaluator.original.graph.layers if layer.flops][-1]
        tensors = [x for name, x in model.named_parameters() if name in (last.weight, last.bias)]
        saved, gain = [x.clone() for x in tensors], wanted.std(1).mean() / before.std(1).mean()
        for tensor in tensors:
            tensor.mul_(gain)
        after = table(run(chunks[:1])[0])
        if not torch.allclose(after, gain * before[: len(after)], 1e-3, 1e-3):
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.copy_(value)

    def problem(self, decisions: Sequence[Decision], budget: Budget, reward: Reward) -> Problem:
        """What the env needs to play for this budget."""
        problem = Problem(decisions, *budget.as_one(), costs=budget.costs, reward=reward)
        score = RotatingScore(self, sensitivity(problem))
        return replace(problem, score=score, build=lambda policy: self.finish(policy).model)


class RotatingScore:
    """It scores each policy on one of several sets of chunks, so that a search cannot overfit one.

    Sets differ in difficulty more than good policies differ in error. So each set's error is
    corrected by how far the `anchor` policy's error on that set is from its mean over all sets.
    """

    def __init__(self, scorer: Scorer, anchor: Policy) -> None:
        chunks, plan, self.scorer = scorer.reward, scorer.data.plan, scorer
        factor = 1 if scorer.error == "distance" else NOISY_ERROR_FACTOR
        size = min(plan.episode // plan.chunk * factor, len(chunks))
        self.sets = [chunks[i : i + size] for i in range(0, len(chunks) - size + 1, size)]
        errors = np.array(parallel.map(lambda each: self._errors(anchor, each)[0], self.sets))
        self.difficulties = errors - errors.mean()

    def __call__(self, policy: Policy, rng: np.random.Generator) -> Score:
        drawn = int(rng.integers(len(self.sets)))
        error, missed = self._errors(policy, self.sets[drawn])
        return Score(float(np.clip(error - self.difficulties[drawn], 0, 1)), 1 - missed)

    def _errors(self, policy: Policy, chunks: Sequence[Chunk]) -> tuple[float, float]:
        task, outputs = self.scorer.task, self.scorer.evaluator.outputs(policy, chunks)
        own = error_of(task, self.scorer.error, outputs, chunks)
        return own, error_of(task, "metric", outputs, chunks)
