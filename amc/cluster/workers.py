"""This process as the only worker."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from amc.data import Forward
from amc.graph import Layer
from amc.pruning.cuts.channels import Pruner
from amc.pruning.evaluator import Evaluator
from amc.pruning.statistics import Statistics, calibrate


class Workers:
    """This process alone."""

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
        return calibrate(model, layers, forward, batches, total, with_gradients, generator)

    def evaluator(self, pruner: Pruner, forward: Forward, chunk: int, batch: int) -> Evaluator:
        return Evaluator(pruner, forward, chunk, batch)
