"""From a count of kept weights for each layer to a model, without any training."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn

from amc.compression.layers import LayerWeights
from amc.compression.rounding import Feedback, Rounding, mean_output, rounded
from amc.graph import ChannelGraph, Layer
from amc.graph.copying import clone
from amc.pruning.cuts.channels import Pruner, Widths
from amc.pruning.refit import Mask, add_to_output
from amc.pruning.statistics import Statistics

CACHE_BYTES = 512 << 20
PASSES, SURPLUS = 3, 1.15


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

    def settle(self, x: LayerWeights, kept: int) -> tuple[Tensor, Rounding]:
        """Latent weights, and the rounding that turns them into about `kept` nonzero ones."""
        if x.layer not in self._feedback:
            return x.weight, x.rounding(kept)
        asked = kept
        for _ in range(PASSES):  # Feedback widens the weights, so more of them pass a threshold.
            latent = self._feedback[x.layer](x.weight, rounding := x.rounding(asked))
            if (found := int((latent.abs() > rounding.threshold).sum())) <= SURPLUS * kept:
                break
            asked = max(asked * kept // found, 1)
        return latent, rounding

    def release(self) -> None:
        """Free what only `settle` and `build` need, which is several times the model."""
        self._feedback.clear()
        self._rounded.clear()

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
        weight.copy_(rounded(*self.settle(x, kept)) + 0.0)
        if (found := self.statistics.get(x.layer)) is None:
            return weight, None
        return weight, mean_output(found, x.weight - weight)
