"""From a candidate's outputs to the error in the reward."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from amc.envs.adapters import Adapter
from amc.envs.problem import Policy, Score
from amc.errors import AmcError
from amc.outputs import class_labels, output_distance
from amc.plan import Plan
from amc.pruning.evaluator import Chunk, Evaluator
from amc.settings import Error

ErrorFunction = Callable[[Adapter, Sequence[Any], Sequence[Chunk]], float]

NOISY_ERROR_FACTOR = 4
"""How many times more samples an episode gets when its error is not the distance."""


def _distance(adapter: Adapter, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> float:
    each = [output_distance(adapter, y, c.reference) for y, c in zip(outputs, chunks, strict=True)]
    return float(torch.stack(each).mean())


def _divergence(adapter: Adapter, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> float:
    each = [adapter.divergence(y, c.reference) for y, c in zip(outputs, chunks, strict=True)]
    divergence = float(torch.cat(each).mean())
    return divergence / (1 + divergence)


def _top(k: int, adapter: Adapter, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> float:
    """Against the labels or, without any, the original's top class."""
    misses = []
    for logits, chunk in zip(outputs, chunks, strict=True):
        labels = class_labels(adapter, logits, chunk.batch)
        labels = chunk.reference.argmax(1) if labels is None else labels
        top = logits.topk(min(k, logits.shape[1])).indices
        misses.append((top != labels[:, None]).all(1))
    return float(torch.cat(misses).float().mean())


def _metric(adapter: Adapter, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> float:
    """The adapter's score; without labels, agreement with the original."""
    score = adapter.score((y, chunk.batch) for y, chunk in zip(outputs, chunks, strict=True))
    if score is not None:
        if math.isnan(score):  # such as the precision of a candidate that predicts nothing
            return 1.0
        if not 0 <= score <= 1:
            raise AmcError(f"the adapter's score must be between 0 and 1, and it gave {score}")
        return 1 - float(score)
    fallback = partial(_top, 1) if adapter.is_logits(chunks[0].reference) else _distance
    return fallback(adapter, outputs, chunks)


ERRORS: dict[Error, ErrorFunction] = {
    "distance": _distance,
    "divergence": _divergence,
    "top1": partial(_top, 1),
    "top5": partial(_top, 5),
    "metric": _metric,
}


def default_error(adapter: Adapter) -> Error:
    """What the adapter's author chose to judge by, if anything."""
    if type(adapter).score is not Adapter.score:
        return "metric"
    return "distance" if type(adapter).divergence is Adapter.divergence else "divergence"


def score(adapter: Adapter, error: Error, outputs: Sequence[Any], chunks: Sequence[Chunk]) -> Score:
    # A candidate whose outputs overflow is as bad as any.
    found = np.nan_to_num(ERRORS[error](adapter, outputs, chunks), nan=1.0)
    return Score(float(np.clip(found, 0, 1)), 1 - _metric(adapter, outputs, chunks))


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
        adapter: Adapter,
        error: Error,
        evaluator: Evaluator,
        sets: Sequence[Sequence[Chunk]],
        anchor: Policy,
    ) -> None:
        self.adapter, self.error, self.evaluator, self.sets = adapter, error, evaluator, sets
        found = zip(evaluator.each((anchor, chunks) for chunks in sets), sets, strict=True)
        errors = np.array([score(adapter, error, y, chunks).error for y, chunks in found])
        self.difficulties = errors - errors.mean()

    def __call__(self, policy: Policy, rng: np.random.Generator) -> Score:
        drawn = int(rng.integers(len(self.sets)))
        chunks = self.sets[drawn]
        raw = score(self.adapter, self.error, self.evaluator.outputs(policy, chunks), chunks)
        return Score(float(np.clip(raw.error - self.difficulties[drawn], 0, 1)), raw.accuracy)
