"""Run candidates beside the original, on chunks of samples whose reference is computed once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from amc import parallel
from amc.data import CHUNK, Forward, Samples
from amc.envs.problem import Policy
from amc.model.traced import TracedModel
from amc.pruning.batch_norm import Moments, Recalibration, watch
from amc.pruning.candidate import Candidate
from amc.pruning.folding import Folded
from amc.pruning.sequential import refit_in_sequence


@dataclass(frozen=True, eq=False)
class Chunk:
    """A batch, and what the original makes of it."""

    batch: Any
    reference: Any
    moments: dict[str, list[Moments]] = field(default_factory=dict)
    """What each batch norm received in each of its calls, by the norm's name."""


@dataclass(frozen=True, eq=False)
class Evaluator:
    """It builds a candidate and recalibrates it in the same pass that gives its outputs."""

    original: TracedModel
    cut: Callable[[Policy, Candidate], Candidate]
    """A search space's `build`."""
    forward: Forward
    chunk: int = CHUNK
    batch: int = CHUNK

    def build(self, policy: Policy) -> Candidate:
        """The candidate before its batch norms are recalibrated."""
        return self.cut(policy, Candidate.whole(self.original.module, self.original.graph))

    @torch.no_grad()
    def chunks(self, samples: Samples) -> list[Chunk]:
        """The samples, resident on the model's device."""
        model, norms = self.original.module, [x.norm for x in self.original.graph.layers if x.norm]
        batches = list(samples.batches(self.chunk, self.original.device))

        def run(batch: Any) -> tuple[Any, dict[str, list[Moments]]]:
            moments = defaultdict(list)
            with watch(model, norms, lambda name, found: moments[name].append(found)):
                return self.forward(model, batch), moments

        return [Chunk(x, *y) for x, y in zip(batches, parallel.map(run, batches), strict=True)]

    def run(self, model: nn.Module, chunks: Sequence[Chunk]) -> list[Any]:
        """A finished model's outputs for each chunk."""
        return parallel.map(lambda chunk: self.forward(model, chunk.batch), chunks)

    @torch.no_grad()
    def outputs(self, policy: Policy, chunks: Sequence[Chunk]) -> list[Any]:
        """The candidate's outputs for each chunk, with its batch norms matched on the first."""
        candidate = self.build(policy)
        model, norms = candidate.model, self._recalibrations(candidate)
        if len(chunks) == 1:
            return [self._match(model, norms, chunks[0])]
        with Folded(model, self.original.graph.layers):
            outputs, step = [self._match(model, norms, chunks[0])], self.batch // self.chunk
            for start in range(1, len(chunks), step):
                outputs += self._run_together(model, chunks[start : start + step])
            return outputs

    def finish(self, policy: Policy, chunks: Sequence[Chunk]) -> Candidate:
        """The candidate, with its batch norms matched on all `chunks`."""
        norms = self._recalibrations(candidate := self.build(policy))
        for chunk in chunks[parallel.rank() :: parallel.size()]:
            self._match(candidate.model, norms, chunk)
        everyone = parallel.gather({name: norm.seen for name, norm in norms.items()})
        for name, norm in norms.items():
            norm.average([pair for each in everyone for pair in each[name]])
        return candidate

    def finish_in_sequence(self, policies: Sequence[Policy], samples: Samples) -> list[Candidate]:
        """The candidates, by a slower refit that is better for light pruning."""
        rows = np.arange(max(len(samples) // parallel.size(), 2) * parallel.size()) % len(samples)
        batch = samples[rows[parallel.part(len(rows))]].batch(self.original.device)
        for candidate in (candidates := list(map(self.build, policies))):
            refit_in_sequence(self.original, candidate, self.forward, batch)
        return candidates

    def _recalibrations(self, candidate: Candidate) -> dict[str, Recalibration]:
        """One for each of the original's batch norms that the candidate has too."""
        ours, theirs = (dict(x.named_modules()) for x in (candidate.model, self.original.module))
        return {
            x.norm: Recalibration(ours[x.norm], theirs[x.norm], candidate.keep[x.outputs])
            for x in self.original.graph.layers
            if x.norm and type(ours.get(x.norm)) is type(theirs[x.norm])
        }

    @torch.no_grad()
    def _match(self, model: nn.Module, norms: dict[str, Recalibration], chunk: Chunk) -> Any:
        wanted = {name: iter(calls) for name, calls in chunk.moments.items()}
        with watch(model, norms, lambda name, found: norms[name].match(found, next(wanted[name]))):
            return self.forward(model, chunk.batch)

    def _run_together(self, model: nn.Module, chunks: Sequence[Chunk]) -> list[Any]:
        """Each chunk's outputs, from one batch if they can be joined: that is a fifth quicker."""
        leaves = (tree_leaves((chunk.batch, chunk.reference)) for chunk in chunks)
        shapes = {tuple(x.shape if torch.is_tensor(x) else () for x in each) for each in leaves}
        batches, size = [chunk.batch for chunk in chunks], self.chunk
        if len(shapes) == 1 and all(shape[:1] == (size,) for shape in shapes.pop()):
            joined = self.forward(model, tree_map(lambda *x: torch.cat(x), *batches))
            if all(len(x) == len(chunks) * size for x in tree_leaves(joined)):
                parts = (slice(i * size, (i + 1) * size) for i in range(len(chunks)))
                return [tree_map(itemgetter(part), joined) for part in parts]
        return [self.forward(model, batch) for batch in batches]
