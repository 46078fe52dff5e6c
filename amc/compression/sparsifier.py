"""From a count of kept weights for each layer to a model, without any training."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn

from amc.compression.layers import LayerWeights
from amc.compression.rounding import Feedback, mean_output, rounded
from amc.copying import clone
from amc.graph import ChannelGraph, Layer
from amc.pruning.pruner import Pruner, Widths
from amc.pruning.refit import Mask, add_to_output
from amc.pruning.statistics import Statistics

CACHE_BYTES = 512 << 20


class Sparsifier(Pruner):
    """A pruner whose widths count weights. Every channel stays."""

    def __init__(
        self,
        model: nn.Module,
        graph: ChannelGraph,
        statistics: dict[Layer, Statistics],
        layers: Sequence[LayerWeights],
    ) -> None:
        super().__init__(model, graph, statistics, [])
        self.layers = layers
        self._feedback = {x: Feedback(s) for x, s in statistics.items() if s.H.dim() == 3}
        # A search returns to the same few counts, so the latest roundings are kept.
        versions = max(CACHE_BYTES // sum(x.weight.nbytes for x in layers), 2)
        self._rounded = [lru_cache(versions)(self._round) for _ in layers]

    def keep(self, widths: Widths) -> Mask:
        return super().keep([])

    def latent(self, x: LayerWeights, kept: int) -> Tensor:
        """What `x.rounding(kept)` turns into the layer's new weights."""
        if x.layer not in self._feedback:
            return x.weight.detach().contiguous().clone()
        return self._feedback[x.layer](x.weight, x.rounding(kept))

    @torch.no_grad()
    def build(self, widths: Widths) -> nn.Module:
        """A layer whose count is 0 is left as it is."""
        model = clone(self.model)
        for x, find, kept in zip(self.layers, self._rounded, widths, strict=True):
            if kept:
                weight, shift = find(x, int(kept))
                model.get_parameter(x.layer.weight).copy_(weight)
                if shift is not None:
                    add_to_output(model, x.layer, shift)
        return model

    def _round(self, x: LayerWeights, kept: int) -> tuple[Tensor, Tensor | None]:
        """The new weight, and the mean that the layer's outputs lose by it."""
        weight = torch.empty_like(x.weight)
        weight.copy_(rounded(self.latent(x, kept), x.rounding(kept)) + 0.0)
        if (found := self.statistics.get(x.layer)) is None:
            return weight, None
        return weight, mean_output(found, x.weight - weight)
