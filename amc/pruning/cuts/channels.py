"""Remove whole channels, and refit each layer that loses inputs."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amc import parallel
from amc.cost.model import Costs
from amc.envs.problem import Decision, Policy
from amc.graph import Layer
from amc.graph.slicing import Mask
from amc.progress import Progress
from amc.pruning.candidate import Candidate
from amc.pruning.cuts.base import Cut, CutInputs
from amc.pruning.ranking import Order, rank_by_magnitude, rank_by_surgeon
from amc.pruning.refit import add_to_output, refit

CACHE_BYTES = 256 << 20


class Channels(Cut):
    """There is one decision for each group, whose size is the number of bundles that it keeps."""

    STEP = "orders"

    @classmethod
    def prepare(cls, inputs: CutInputs, progress: Progress) -> list[dict[str, Any]]:
        rank = rank_by_surgeon if inputs.ranking == "surgeon" else rank_by_magnitude
        model, groups = inputs.original.module, inputs.original.graph.groups
        statistics = inputs.statistics.values()
        return parallel.map(lambda g: vars(rank(model, g, statistics)), groups, progress.of("rank"))

    def __init__(self, inputs: CutInputs, prepared: list[dict[str, Any]]) -> None:
        self.model, self.graph = inputs.original.module, inputs.original.graph
        self.statistics, self.orders = inputs.statistics, [Order(**order) for order in prepared]
        self.decisions = [
            Decision.of(group.name, group.producer, legal, [order.loss(width) for width in legal])
            for group, legal, order in zip(
                self.graph.groups, inputs.widths, self.orders, strict=True
            )
        ]
        self._refits: OrderedDict[tuple[Layer, bytes], tuple[Tensor, Tensor]] = OrderedDict()

    def costs(self, before: Costs) -> Costs:
        """The cost model is in terms of these widths already."""
        return before

    def keep(self, widths: Policy) -> Mask:
        keep = np.ones(self.graph.bundles + 1, bool)
        for order, width in zip(self.orders, widths, strict=True):
            keep[order.bundles[:, width // len(order.bundles) :]] = False
        return keep

    @torch.no_grad()
    def build(self, policy: Policy, before: Candidate) -> Candidate:
        keep = self.keep(policy)
        pruned = self.graph.slice(before.model, keep[:-1])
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
        return Candidate(pruned, policy, keep)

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
