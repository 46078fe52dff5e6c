"""Run candidates beside the original, on chunks of samples whose reference is computed once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from amc.data import Samples
from amc.plan import CHUNK
from amc.pruning.pruner import Pruner, Widths
from amc.pruning.renorm import Moments, Renorm, watch
from amc.pruning.statistics import Forward


@dataclass(frozen=True, eq=False)
class Chunk:
    """A batch, and what the original makes of it."""

    batch: Any
    reference: Any
    moments: list[Moments]
    """What each batch norm received, in the order in which they ran."""


class Evaluator:
    """Builds a candidate and recalibrates it in the same pass that gives its outputs."""

    def __init__(self, pruner: Pruner, forward: Forward, chunk: int = CHUNK) -> None:
        self.chunk = chunk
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

    def outputs(self, widths: Widths, chunks: Iterable[Chunk]) -> list[Any]:
        """The candidate's outputs for each chunk, with its batch norms matched on that chunk."""
        model, norms = self._build(widths)
        return [self._run(model, norms, chunk) for chunk in chunks]

    def finish(self, widths: Widths, chunks: Iterable[Chunk]) -> nn.Module:
        """The candidate as a model of its own, with its batch norms matched on all `chunks`."""
        model, norms = self._build(widths)
        for chunk in chunks:
            self._run(model, norms, chunk)
        for norm in norms.values():
            norm.settle()
        return model

    def _build(self, widths: Widths) -> tuple[nn.Module, dict[str, Renorm]]:
        original, model, keep = (
            self.pruner.model,
            self.pruner.build(widths),
            self.pruner.keep(widths),
        )
        return model, {
            name: Renorm(model.get_submodule(name), original.get_submodule(name), keep[bundles])
            for name, bundles in self._norms.items()
        }

    @torch.no_grad()
    def _run(self, model: nn.Module, norms: dict[str, Renorm], chunk: Chunk) -> Any:
        wanted = iter(chunk.moments)
        with watch(model, norms, lambda name, found: norms[name].match(found, next(wanted))):
            return self.forward(model, chunk.batch)
