"""The stages of `amc compress`, each against a slow and plain version of itself."""

import numpy as np
import pytest
import torch
from support.pruners import traced
from torch import nn

from amc.compression.layers import LayerWeights, equalise
from amc.compression.packed import packed_bytes
from amc.compression.rounding import DAMPING, Feedback, Rounding, rounded, to_half
from amc.compression.surgery import LatentWeights, Surgery
from amc.data import Samples
from amc.graph import trace
from amc.pruning.statistics import calibrate


def call(model, batch):
    return model(batch)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def alone(module, example, form="float"):
    """A model of this one layer, with seeded weights."""
    model = nn.Sequential(module).eval().requires_grad_(False)
    module.weight.copy_(randn(*module.weight.shape, seed=1))
    [layer] = trace(model, call, example).layers
    return model, LayerWeights(layer, module.weight, form, retrained=False)


@pytest.fixture(scope="module")
def linear():
    """With correlated inputs, and more of them than a block."""
    inputs = randn(512, 20) @ randn(20, 100, seed=2) + 0.3 * randn(512, 100, seed=3)
    return *alone(nn.Linear(100, 200, bias=False), inputs[:2], "codebook"), inputs


@torch.no_grad()
def statistics(model, x, inputs):
    original, samples = traced(model, inputs), Samples.of(inputs)
    return calibrate(original, call, samples, len(inputs), 0, layers=[x.layer])[x.layer]


def test_feedback_is_the_optimal_brain_surgeons_update(linear):
    model, x, inputs = linear
    found, rounding = statistics(model, x, inputs), x.rounding(x.count // 2)
    H = found.H[0].double() + DAMPING * found.H[0].diagonal().mean() * torch.eye(100)
    W, inverse = x.weight.double(), H.inverse()
    for j in H.diagonal().argsort(descending=True):
        error = W[:, j] - rounded(W[:, j].float(), rounding)
        W -= torch.outer(error / inverse[j, j], inverse[j])
        inverse -= torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    Q = rounded(Feedback(found)(x.weight, rounding), rounding)
    assert torch.isclose(Q, W.float(), atol=1e-4).float().mean() > 0.98  # a tie may go either way


@pytest.mark.parametrize("groups", [1, 2])
def test_feedback_beats_rounding_to_the_nearest(groups):
    inputs = randn(64, 8, 1, 1) + 0.2 * randn(64, 8, 6, 6, seed=2)
    model, x = alone(nn.Conv2d(8, 6, 3, groups=groups, bias=False), inputs[:2], "codebook")
    rounding = x.rounding(int(0.7 * x.count))
    latent = Feedback(statistics(model, x, inputs))(x.weight, rounding)
    fed, nearest = (
        torch.conv2d(inputs, rounded(each, rounding) - x.weight, groups=groups).square().mean()
        for each in (latent, x.weight)
    )
    assert fed < 0.4 * nearest


@pytest.mark.parametrize("density", [0.05, 0.5, 0.9])
def test_the_estimate_of_bytes_is_near_the_files(linear, density):
    x = linear[1]
    kept = int(density * x.count)
    weight = rounded(x.weight, x.rounding(kept)) + 0.0
    assert weight.count_nonzero() == kept
    assert x.bytes(kept) == pytest.approx(packed_bytes(weight), rel=0.08)


def test_ternary_weights_keep_the_share_that_is_best_for_a_gaussian(linear):
    x = LayerWeights(linear[1].layer, linear[1].weight, "ternary", retrained=False)
    counts, losses = x.curve()
    assert counts[-1] / x.count == pytest.approx(0.54, abs=0.04)  # Max, 1960
    assert 1 - np.exp(-losses[-1]) == pytest.approx(0.19, abs=0.01)


def test_a_weight_between_the_two_thresholds_stays_as_it_is(linear):
    weights = LatentWeights(linear[1], torch.tensor([[1.0, 0.1, 3.0]]), Rounding(0.5))
    weights.latent[0, 1] = 1.1
    weights.revise(2, splice=True)
    assert weights.mask.tolist() == [[True, False, True]]
    weights.latent[0, 1] = 1.3
    weights.revise(2, splice=True)
    assert weights.mask.tolist() == [[False, True, True]]


@pytest.mark.parametrize("splice", [True, False])
def test_only_splicing_brings_a_wrongly_cut_connection_back(splice):
    inputs, wanted = randn(256, 4), torch.tensor([[2.0, 0.0, 0.0, -2.0]])
    model, x = alone(nn.Linear(4, 1, bias=False), inputs[:2])
    weights = LatentWeights(x, torch.tensor([[1.0, 1.0, 0.1, 0.1]]), Rounding(0.5))
    surgery = Surgery(model, [weights], {}, splice, latent_rate=1.0)
    for step in range(200):
        (model(inputs) - inputs @ wanted.T).square().mean().backward()
        surgery.step(0.1 * (1 - step / 200))
        surgery.revise([2])
    assert model[0].weight.count_nonzero() == 2
    assert torch.allclose(model[0].weight, wanted, atol=0.05) == splice


def test_a_binary_weight_is_clipped_and_so_can_change_its_sign():
    inputs, wanted = randn(256, 4), torch.tensor([[1.0, -1.0, 1.0, -1.0]])
    model, x = alone(nn.Linear(4, 1, bias=False), inputs[:2], "binary")
    signs = Rounding(-1.0, torch.tensor([-1.0, 1.0]))
    surgery = Surgery(
        model, [LatentWeights(x, torch.full((1, 4), 1e6), signs)], {}, True, latent_rate=1.0
    )
    for _ in range(50):
        (model(inputs) - inputs @ wanted.T).square().mean().backward()
        surgery.step(0.05)
        surgery.revise([4])
    assert torch.equal(model[0].weight.sign(), wanted)


def test_the_largest_weights_of_a_large_layer_keep_centroids_of_their_own(linear):
    weight = randn(400, 1000)
    weight[0, :10] = torch.arange(10.0, 30.0, 2)
    x = LayerWeights(linear[1].layer, weight, "codebook", retrained=False)
    assert (rounded(weight, x.rounding(x.count // 2)) - weight)[0, :10].abs().max() < 0.1


@pytest.mark.parametrize("form", ["codebook", "ternary"])
def test_centroids_get_the_gradient_that_autograd_gives(linear, form):
    x = LayerWeights(linear[1].layer, linear[1].weight, form, retrained=False)
    weights, gradient = LatentWeights(x, x.weight, x.rounding(x.count // 2)), randn(200, 100)
    centroids = weights.centroids.clone().requires_grad_()
    members = (weights.weight()[..., None] == weights.centroids).float()
    (members @ centroids * gradient).sum().backward()
    assert torch.allclose(weights.pooled(gradient), centroids.grad, atol=1e-2)


def test_equalising_filters_changes_no_output():
    inputs = randn(8, 3, 6, 6)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval().requires_grad_(False)
    model[0].weight.copy_(randn(4, 3, 3, 3) * torch.tensor([1, 10, 0.1, 0]).view(4, 1, 1, 1))
    model[1].running_var.copy_(torch.tensor([1, 100, 1e-2, 0]))
    model[1].running_mean.copy_(randn(4))
    before = model(inputs)
    equalise(model, trace(model, call, inputs[:2]).layers[0])
    sizes = model[0].weight.abs().mean((1, 2, 3))
    assert torch.allclose(sizes[:3], sizes[0])
    assert torch.allclose(model(inputs), before, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("values", [[1.0, 1e6], [1e-9, 3e-9]])
def test_what_float16_cannot_hold_stays_float32(values):
    assert torch.equal(to_half(torch.tensor(values)), torch.tensor(values))
