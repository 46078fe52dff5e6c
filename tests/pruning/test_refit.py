"""The refit where taps count as rows, and where inputs are all but silent."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.pruners import ChannelPruner, pruner_for, relative_error
from torch import nn
from torch.nn import functional as F

from amc.compression.rounding import mean_output
from amc.pruning.statistics import Statistics

WIDTH = 6
READERS = {
    "one_pixel": (lambda: nn.ConvTranspose2d(WIDTH, 2, 3), (1, 1)),
    "small_map": (lambda: nn.ConvTranspose2d(WIDTH, 2, 3), (2, 3)),
    "padded": (lambda: nn.ConvTranspose2d(WIDTH, 2, 3, padding=1), (5, 4)),
    "strided": (lambda: nn.ConvTranspose2d(WIDTH, 2, 4, 2, 1), (3, 3)),
    "gaps": (lambda: nn.ConvTranspose2d(WIDTH, 2, 1, 2, output_padding=1), (3, 3)),
    "unequal_axes": (
        lambda: nn.ConvTranspose2d(WIDTH, 2, (3, 2), (2, 1), (1, 0), (1, 0), dilation=(1, 3)),
        (3, 2),
    ),
    "grouped": (lambda: nn.ConvTranspose2d(WIDTH, 4, 3, 2, 1, 1, groups=2, dilation=2), (2, 2)),
    "1d": (lambda: nn.ConvTranspose1d(WIDTH, 2, 5, 3, 2), (4,)),
    "3d": (lambda: nn.ConvTranspose3d(WIDTH, 2, (1, 2, 3), (1, 2, 1)), (2, 2, 2)),
    "wide": (lambda: nn.Conv2d(WIDTH, 2, 3, padding=1), (2, 3)),
    "wide_on_one_pixel": (lambda: nn.Conv2d(WIDTH, 2, 3, padding=1), (1, 1)),
    "wide_strided": (lambda: nn.Conv2d(WIDTH, 4, 3, 2, 2, 2, groups=2), (5, 4)),
    "wide_same": (lambda: nn.Conv1d(WIDTH, 2, 4, padding="same"), (3,)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=READERS)
def reader(request):
    """Correlated channels with large means, white across positions, and a layer that reads them."""
    build, size = READERS[request.param]
    first = getattr(nn, f"Conv{len(size)}d")(WIDTH, WIDTH, 1)
    model = nn.Sequential(first, build()).requires_grad_(False)
    first.bias.uniform_(0.5, 2)
    model[1].weight.uniform_(-0.3, 1)
    inputs = torch.randn(1024, WIDTH, *size)
    return pruner_for(model, inputs[:256], max_columns=WIDTH), inputs


def least_squares_error(pruned, wanted, inputs):
    """The least that any weight and bias of the last layer can give."""
    last, x = copy.deepcopy(pruned[1]), pruned[0](inputs)
    count = sum(parameter.numel() for parameter in last.parameters())
    effects = []
    for unit in torch.eye(count):
        nn.utils.vector_to_parameters(unit, last.parameters())
        effects.append(last(x).flatten())
    design, wanted = torch.stack(effects, 1).double(), wanted.flatten().double()
    best = torch.linalg.pinv(design.T @ design, hermitian=True) @ (design.T @ wanted)
    return float((design @ best - wanted).square().mean())


pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def test_the_refit_is_least_squares_over_all_positions(reader, monkeypatch):
    monkeypatch.setattr("amc.pruning.refit.RIDGE", 0)
    pruner, inputs = reader
    layer, wanted = pruner.graph.layers[1], pruner.model(inputs)
    x = pruner.model[0](inputs).transpose(0, 1).flatten(1).chunk(layer.groups)
    undamped = torch.stack([torch.cov(rows) for rows in x])
    pruner.statistics[layer] = replace(pruner.statistics[layer], H=undamped)
    pruned = pruner.pruned([4])
    error = float(F.mse_loss(pruned(inputs), wanted))
    assert error == pytest.approx(least_squares_error(pruned, wanted, inputs), rel=0.02)


def test_the_refit_keeps_each_outputs_mean(reader):
    pruner, inputs = reader
    difference = pruner.pruned([2])(inputs[:256]) - pruner.model(inputs[:256])
    assert difference.transpose(0, 1).flatten(1).mean(1).abs().max() < 1e-4


def test_the_mean_output_of_some_weights_is_that_of_a_layer_with_them(reader):
    pruner, inputs = reader
    model = pruner.model
    found = mean_output(pruner.statistics[pruner.graph.layers[1]], model[1].weight)
    expected = model(inputs[:256]).transpose(0, 1).flatten(1).mean(1) - model[1].bias
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fields", [3, 5], ids=["from_an_old_run", "whole"])
@pytest.mark.parametrize(("stride", "size"), [(1, 1), (1, 5), (2, 3)])
def test_constant_channels_before_a_transposed_convolution_go_at_no_loss(stride, size, fields):
    model = nn.Sequential(nn.Conv2d(8, 14, 1), nn.ConvTranspose2d(14, 1, 3, stride))
    model.requires_grad_(False)
    model[0].weight[::2], model[0].bias[:] = 0, 1
    model[1].weight.abs_()
    inputs = torch.randn(128, 8, size, size)
    pruner = pruner_for(model, inputs)
    for layer, s in pruner.statistics.items():
        pruner.statistics[layer] = Statistics(s.consumer, *s.tensors()[:fields])
    wanted = model(inputs)
    assert F.mse_loss(pruner.pruned([8])(inputs), wanted) < 0.03 * wanted.var(0).mean()


def without_the_last_channel(model, inputs):
    """Both refits of a model with one group."""
    found = pruner_for(model, inputs)
    bundles = found.graph.groups[0].producer.outputs[None]
    order = {"bundles": bundles, "losses": np.zeros(bundles.size)}
    pruner, widths = ChannelPruner(found.original, found.statistics, [order]), [bundles.size - 1]
    return pruner.pruned(widths), pruner.pruned_in_sequence(widths, inputs)


def test_a_sample_that_wakes_a_silent_channel_does_not_blow_the_model_up():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)).requires_grad_(False)
    model[0].weight.copy_(torch.eye(8))
    model[0].bias.zero_()
    inputs = torch.randn(512, 8)
    inputs[:, 0] = -1
    inputs[inputs[:, 7].topk(5).indices, 0] = 0.02  # a flicker, just when the last one is large
    rare = torch.randn(16, 8)
    rare[:, 0] = 3
    for pruned in without_the_last_channel(model, inputs):
        assert (pruned(rare) - model(rare)).abs().max() < 0.5 * model(rare).abs().max()


@pytest.mark.parametrize("scale", [0.02, 1, 50])
def test_a_channel_on_another_scale_still_stands_in_for_its_twin(scale):
    model = nn.Sequential(nn.Linear(7, 8, bias=False), nn.Linear(8, 5)).requires_grad_(False)
    model[0].weight.copy_(torch.eye(7)[[*range(7), 0]])
    model[0].weight[0] *= scale
    model[1].weight[:, 0] /= scale
    inputs = torch.randn(512, 7)
    for pruned in without_the_last_channel(model, inputs):
        assert relative_error(pruned(inputs), model(inputs)) < 1e-3
