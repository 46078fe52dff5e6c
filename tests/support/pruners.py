"""A `Pruner` for a model, without a whole run."""

import torch

from amc.graph import trace
from amc.pruning.cuts.channels import Pruner
from amc.pruning.moments import MAX_COLUMNS
from amc.pruning.ranking import rank_by_surgeon
from amc.pruning.statistics import calibrate


def forward(model, batch):
    return model(batch)


def graph_of(model, inputs):
    return trace(model.eval().requires_grad_(False), forward, inputs[:2])


def pruner_for(model, inputs, max_columns=MAX_COLUMNS):
    graph, batches = graph_of(model, inputs), inputs.split(8)
    generator = torch.Generator().manual_seed(0)
    found = calibrate(
        model, graph.layers, forward, batches, len(batches), 2, generator, max_columns
    )
    orders = [rank_by_surgeon(model, group, found.values()) for group in graph.groups]
    return Pruner(model, graph, found, orders)


def relative_error(found, expected):
    return float((found - expected).square().mean() / expected.var())
