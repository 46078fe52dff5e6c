"""From a width for each group to a smaller, refitted model."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from amc.graph import ChannelGraph, Layer
from amc.pruning.ranking import Order
from amc.pruning.refit import Mask, add_to_output, refit
from amc.pruning.statistics import Statistics

Widths = Iterable[int]
CACHE_BYTES = 256 << 20


class Pruner:
    """Holds all that does not depend on the widths."""

    def __init__(
        self,
        model: nn.Module,
        graph: ChannelGraph,
        statistics: dict[Layer, Statistics],
        orders: Sequence[Order],
    ) -> None:
        self.model = model
        self.graph = graph
        self.statistics = statistics
        self.orders = orders
        self._refits: OrderedDict[tuple[Layer, bytes], tuple[Tensor, Tensor]] = OrderedDict()

    def keep(self, widths: Widths) -> Mask:
        """Which bundles stay. One more entry at the end, always true, answers for `FIXED`."""
        keep = np.ones(self.graph.bundles + 1, bool)
        for order, width in zip(self.orders, widths, strict=True):
            keep[order.bundles[:, width // len(order.bundles) :]] = False
        return keep

    @torch.no_grad()
    def build(self, widths: Widths) -> nn.Module:
        """A sliced copy of the model, with each layer that lost inputs refitted."""
        keep = self.keep(widths)
        pruned = self.graph.slice(self.model, keep[:-1])
        for layer, statistics in self.statistics.items():
            columns = keep[statistics.consumer.columns]
            alive = columns.any(1)
            if columns[alive].all():
                continue
            matrices, shifts = self._refit(layer, columns)
            rows = keep[layer.outputs].reshape(layer.groups, -1)[alive]
            index = np.nonzero(rows)
            matrices = matrices[index].unflatten(0, (len(rows), -1))
            weight = pruned.get_parameter(layer.weight)
            weight.copy_(statistics.consumer.weight(matrices, weight.shape))
            add_to_output(pruned, layer, shifts[index])
        return pruned

    def _refit(self, layer: Layer, columns: Mask) -> tuple[Tensor, Tensor]:
        """A search returns to the same few widths, so the latest refits are kept."""
        key = layer, columns.tobytes()
        if key not in self._refits:
            weight = self.model.get_parameter(layer.weight)
            self._refits[key] = refit(weight, self.statistics[layer], columns)
        self._refits.move_to_end(key)
        result = self._refits[key]
        while sum(matrices.nbytes for matrices, _ in self._refits.values()) > CACHE_BYTES:
            self._refits.popitem(last=False)
        return result
