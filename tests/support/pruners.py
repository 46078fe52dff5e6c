"""The channel cut of a model, without a whole run."""

import numpy as np
import torch

from amc.data import Samples
from amc.graph import trace
from amc.model.traced import TracedModel
from amc.progress import SILENT
from amc.pruning.candidate import Candidate
from amc.pruning.cuts import Channels, CutInputs
from amc.pruning.moments import MAX_COLUMNS
from amc.pruning.sequential import refit_in_sequence
from amc.pruning.statistics import calibrate


def forward(model, batch):
    return model(batch)


def graph_of(model, inputs):
    return trace(model.eval().requires_grad_(False), forward, inputs[:2])


def traced(model, inputs):
    return TracedModel(model, graph_of(model, inputs), torch.device("cpu"), inputs[:2])


class ChannelPruner(Channels):
    """The cut, with shorthands that go from widths to a model."""

    def __init__(self, original, statistics, orders=None):
        inputs = CutInputs(original, statistics, [group.widths for group in original.graph.groups])
        super().__init__(inputs, orders or self.prepare(inputs, SILENT))
        self.original = original

    def candidate(self, widths):
        return self.build(np.array(widths), Candidate.whole(self.model, self.graph))

    def pruned(self, widths):
        return self.candidate(widths).model

    def pruned_in_sequence(self, widths, batch):
        refit_in_sequence(self.original, candidate := self.candidate(widths), forward, batch)
        return candidate.model


def pruner_for(model, inputs, max_columns=MAX_COLUMNS):
    original, samples = traced(model, inputs), Samples.of(inputs)
    found = calibrate(original, forward, samples, 8, 0, with_gradients=16, max_columns=max_columns)
    return ChannelPruner(original, found)


def relative_error(found, expected):
    return float((found - expected).square().mean() / expected.var())
