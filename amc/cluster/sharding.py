"""Calibration and scoring, cut into jobs for a pool."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

from amc.cluster.pool import Job, Parcel, Pool
from amc.cluster.workers import Workers
from amc.data.batches import Forward, inputs_of, nbytes
from amc.graph import Layer
from amc.pruning.cuts.channels import Pruner, Widths
from amc.pruning.evaluator import Chunk, Evaluator, Trial
from amc.pruning.statistics import Calibration, Draws, Statistics, Sums

SHARD_BYTES = 64 << 20
"""Of calibration samples in one job, so that memory does not grow with the data."""
TRIP = 0.5
"""What sending a candidate out and its outputs back costs, in chunks."""


class RayWorkers(Workers):
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._sent: WeakKeyDictionary[Pruner | Chunk, Parcel] = WeakKeyDictionary()

    def calibrate(
        self,
        model: nn.Module,
        layers: Iterable[Layer],
        forward: Forward,
        batches: Iterable[Any],
        total: int,
        with_gradients: int,
        generator: torch.Generator,
    ) -> dict[Layer, Statistics]:
        blank = partial(Calibration, model, list(layers), forward, total, with_gradients)
        calibration, setup, steps = blank(), self.pool.send(blank), enumerate(batches)
        shards = self._shards(calibration, islice(steps, total), generator)
        jobs = (Job(_calibrate, [setup, self.pool.send(shard)]) for shard in shards)
        for sums in self.pool.map(jobs, _device(model)):
            calibration.merge(sums)
        for step, batch in steps:  # reading to the end is what closes a progress bar
            calibration.add(step, batch, Draws(generator))
        return calibration.finish()

    def evaluator(self, pruner: Pruner, forward: Forward, chunk: int, batch: int) -> Evaluator:
        return ShardedEvaluator(self, pruner, forward, chunk, batch)

    def parcel(self, item: Pruner | Chunk) -> Parcel:
        if item not in self._sent:
            bare = item
            if isinstance(item, Pruner):  # without its cache of refits
                bare = Pruner(item.model, item.graph, item.statistics, item.orders)
            self._sent[item] = self.pool.send(bare)
        return self._sent[item]

    def _shards(
        self, calibration: Calibration, steps: Iterable[tuple[int, Any]], generator: torch.Generator
    ) -> Iterator[list["Step"]]:
        """Runs of batches, each batch with the state that `generator` would be in for it.

        The first batch of each shape runs here, which shows what such a batch draws. For the
        others those draws are only repeated, so that workers sample the rows that one process does.
        """
        known: dict[object, list[Callable[..., Tensor]]] = {}
        shard: list[Step] = []
        total, backward = calibration.total, calibration.with_gradients
        for step, batch in steps:
            shapes = tuple(x.shape for x in tree_leaves(inputs_of(batch)) if torch.is_tensor(x))
            if (kind := (step < backward, shapes)) in known:
                shard.append((step, batch, generator.get_state()))
                for draw in known[kind]:
                    draw(generator=generator)
            else:
                calibration.add(step, batch, draws := Draws(generator))
                known[kind] = draws.log
            # Batches that run backward take three times as long, so they are shared out apart.
            alike = backward if step < backward else total - backward
            full = len(shard) >= (alike - 1) / self.pool.crew.count or nbytes(shard) > SHARD_BYTES
            if shard and (full or step + 1 == backward):
                yield shard
                shard = []
        if shard:
            yield shard


class ShardedEvaluator(Evaluator):
    """Each worker with a share of a candidate's chunks builds it and matches it on the first."""

    def __init__(
        self, workers: RayWorkers, pruner: Pruner, forward: Forward, chunk: int, batch: int
    ) -> None:
        super().__init__(pruner, forward, chunk, batch)
        self.workers, self.pool = workers, workers.pool

    def outputs(self, widths: Widths, chunks: Sequence[Chunk]) -> list[Any]:
        if self.pool.closed or not self._pays(len(chunks)):
            return super().outputs(widths, chunks)
        return next(self._spread([(widths, chunks)]))

    def each(self, trials: Iterable[Trial]) -> Iterator[list[Any]]:
        trials = list(trials)
        return super().each(trials) if self.pool.closed or len(trials) < 2 else self._spread(trials)

    def _pays(self, chunks: int) -> bool:
        """Whether the workers would finish one candidate sooner than this process."""
        crew = self.pool.crew
        slowness = torch.get_num_threads() / crew.threads if crew.device == "cpu" else 1
        return slowness * (1 + math.ceil((chunks - 1) / crew.count)) + TRIP < chunks

    def _spread(self, trials: Sequence[Trial]) -> Iterator[list[Any]]:
        """Whole candidates while there are enough to go round, as that repeats no work."""
        parts = max(self.pool.crew.count // len(trials), 1)
        jobs = [self._jobs(widths, chunks, parts) for widths, chunks in trials]
        results = self.pool.map(chain(*jobs), _device(self.pruner.model))
        for (_, chunks), own in zip(trials, jobs, strict=True):
            first, *others = islice(results, len(own))
            found = chain(first, *(outputs[1:] for outputs in others))
            yield [
                tree_unflatten(leaves, tree_structure(chunk.reference))
                for leaves, chunk in zip(found, chunks, strict=True)
            ]

    def _jobs(self, widths: Widths, chunks: Sequence[Chunk], parts: int) -> list[Job]:
        first, *rest = map(self.workers.parcel, chunks)
        shared = [self.workers.parcel(self.pruner), self._forward, first]
        function = partial(_outputs, list(widths), self.chunk, self.batch)
        size = max(math.ceil(len(rest) / parts), 1)
        return [Job(function, shared + rest[i : i + size]) for i in range(0, len(rest) or 1, size)]

    @cached_property
    def _forward(self) -> Parcel:
        return self.pool.send(self.forward)


Step = tuple[int, Any, Tensor]
"""A batch's number, the batch, and the generator's state before it."""


def _calibrate(blank: Callable[[], Calibration], shard: list[Step]) -> Sums:
    calibration = blank()
    for step, batch, state in shard:
        calibration.add(step, batch, Draws(torch.Generator().set_state(state)))
    return calibration.sums


def _outputs(
    widths: Widths, chunk: int, batch: int, pruner: Pruner, forward: Forward, *chunks: Chunk
) -> list[list[Any]]:
    """Only the leaves: a copy of a user's class that came back would overwrite the original."""
    return [
        tree_leaves(y) for y in Evaluator(pruner, forward, chunk, batch).outputs(widths, chunks)
    ]


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
