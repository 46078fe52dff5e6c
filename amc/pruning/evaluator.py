"""Run candidates beside the original, on chunks of samples whose reference is computed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from amc.data import Forward, Samples
from amc.pruning.batch_norm import Moments, Renorm, watch
from amc.pruning.cuts.channels import Pruner, Widths
from amc.pruning.folding import Folded
from amc.workflows.effort import CHUNK


@dataclass(frozen=True, eq=False)
class Chunk:
    """A batch, and what the original makes of it."""

    batch: Any
    reference: Any
    moments: list[Moments]
    """What each batch norm received, in the order in which they ran."""


Trial = tuple[Widths, Sequence[Chunk]]


class Evaluator:
    """Builds a candidate and recalibrates it in the same pass that gives its outputs."""

    def __init__(
        self, pruner: Pruner, forward: Forward, chunk: int = CHUNK, batch: int = CHUNK
    ) -> None:
        self.chunk, self.batch = chunk, batch
        self.pruner = pruner
        self.forward = forward
        self._norms = {layer.norm: layer.outputs for layer in pruner.graph.layers if layer.norm}

    @torch.no_grad()
    def chunks(self, samples: Samples) -> list[Chunk]:
        """The samples, resident on the model's device."""
        model, chunks = self.pruner.model, []
        for batch in samples.batches(self.chunk, next(model.parameters()).device):
            moments: list[Moments] = []
            with watch(model, self._norms, lambda _, found: moments.append(found)):  # noqa: B023
                chunks.append(Chunk(batch, self.forward(model, batch), moments))
        return chunks

    @torch.no_grad()
    def outputs(self, widths: Widths, chunks: Sequence[Chunk]) -> list[Any]:
        """The candidate's outputs for each chunk, with its batch norms matched on the first."""
        model, norms = self._build(widths)
        if len(chunks) == 1:
            return [self._run(model, norms, chunks[0])]
        with Folded(model, self.pruner.graph.layers):
            outputs, step = [self._run(model, norms, chunks[0])], self.batch // self.chunk
            for start in range(1, len(chunks), step):
                outputs += self._run_together(model, chunks[start : start + step])
            return outputs

    def each(self, trials: Iterable[Trial]) -> Iterator[list[Any]]:
        """The `outputs` of candidates that do not depend on each other, in order."""
        return (self.outputs(widths, chunks) for widths, chunks in trials)

    def finish(self, widths: Widths, chunks: Iterable[Chunk]) -> nn.Module:
        """The candidate as a model of its own, with its batch norms matched on all `chunks`."""
        model, norms = self._build(widths)
        for chunk in chunks:
            self._run(model, norms, chunk)
        for norm in norms.values():
            norm.settle()
        return model

    def _build(self, widths: Widths) -> tuple[nn.Module, dict[str, Renorm]]:
        original, keep = self.pruner.model, self.pruner.keep(widths)
        model = self.pruner.build(widths)
        return model, {
            name: Renorm(model.get_submodule(name), original.get_submodule(name), keep[bundles])
            for name, bundles in self._norms.items()
        }

    @torch.no_grad()
    def _run(self, model: nn.Module, norms: dict[str, Renorm], chunk: Chunk) -> Any:
        wanted = iter(chunk.moments)
        with watch(model, norms, lambda name, found: norms[name].match(found, next(wanted))):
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
