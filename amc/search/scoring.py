"""From a candidate's outputs to the error in the reward."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from amc.envs.problem import Policy, Score
from amc.errors import AmcError
from amc.model.task import Task, is_table
from amc.pruning.evaluator import Chunk, Evaluator
from amc.settings import Error
from amc.workflows.effort import Plan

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


def episode_sets(chunks: Sequence[Chunk], plan: Plan, error: Error) -> list[Sequence[Chunk]]:
    """The reward samples, in sets of as many as one episode is scored on."""
    factor = 1 if error == "distance" else NOISY_ERROR_FACTOR
    size = min(plan.episode // plan.chunk * factor, len(chunks))
    return [chunks[i : i + size] for i in range(0, len(chunks) - size + 1, size)]


class RotatingScore:
    """Scores each policy on one of several sets of chunks, so that a search cannot overfit one.

    Sets differ in difficulty more than good policies differ in error. So each set's error is
    corrected by how far the `anchor` policy's error on that set is from its mean over all sets.
    """

    def __init__(
        self,
        task: Task,
        error: Error,
        evaluator: Evaluator,
        sets: Sequence[Sequence[Chunk]],
        anchor: Policy,
    ) -> None:
        self.task, self.error, self.evaluator, self.sets = task, error, evaluator, sets
        found = zip(evaluator.each((anchor, chunks) for chunks in sets), sets, strict=True)
        errors = np.array([error_of(task, error, y, chunks) for y, chunks in found])
        self.difficulties = errors - errors.mean()

    def __call__(self, policy: Policy, rng: np.random.Generator) -> Score:
        drawn = int(rng.integers(len(self.sets)))
        chunks = self.sets[drawn]
        outputs = self.evaluator.outputs(policy, chunks)
        error = error_of(self.task, self.error, outputs, chunks) - self.difficulties[drawn]
        accuracy = 1 - error_of(self.task, "metric", outputs, chunks)
        return Score(float(np.clip(error, 0, 1)), accuracy)
