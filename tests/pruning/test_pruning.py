"""Statistics, ranking, refit and recalibration, against the same sums done the slow way."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support.networks import conv_bn
from support.oracle import fit_statistics
from support.pruners import forward, graph_of, pruner_for, relative_error
from support.topologies import PRUNED_THROUGH, Net, around, conv
from torch import nn
from torch.nn import functional as F

from amc.data import Samples
from amc.graph import trace
from amc.model.distance import distance
from amc.pruning.batch_norm import watch
from amc.pruning.evaluator import Evaluator
from amc.pruning.folding import Folded
from amc.pruning.hooks import LayerHook
from amc.pruning.moments import MAX_COLUMNS, Moments
from amc.pruning.ranking import rank_by_magnitude, rank_by_surgeon
from amc.pruning.refit import refit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def calls_of(model, inputs):
    calls = []
    with LayerHook(
        model, graph_of(model, inputs).layers, lambda call: calls.append(call) or call.run()
    ):
        model(inputs)
    return calls


CONVOLUTIONS = {
    "stride": lambda: nn.Conv2d(4, 6, 3, 2, 1),
    "dilation": lambda: nn.Conv2d(4, 6, 3, padding=2, dilation=2),
    "unequal_axes": lambda: nn.Conv2d(4, 6, (1, 3), (2, 1), (0, 2), (1, 2)),
    "same": lambda: nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(3, 1)),
    "valid": lambda: nn.Conv2d(4, 6, 3, padding="valid"),
    "reflect": lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"),
    "grouped": lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2),
    "1d": lambda: nn.Conv1d(4, 6, 5, 3, 2),
    "3d": lambda: nn.Conv3d(4, 6, (1, 2, 3), (1, 2, 1), 1),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_is_its_weight_times_its_patches(name):
    layer = CONVOLUTIONS[name]()
    inputs = torch.randn(2, 4, *(9, 8, 5)[: len(layer.kernel_size)])
    (call,) = calls_of(nn.Sequential(layer), inputs)
    expected = layer(inputs).movedim(1, -1).flatten(0, -2)
    positions = torch.randperm(len(expected))
    weight = torch.block_diag(*layer.weight.flatten(1).chunk(layer.groups))
    found = F.linear(call.patches(call.arguments["input"], positions), weight, layer.bias)
    torch.testing.assert_close(found, expected[positions])


@pytest.mark.parametrize(
    ("pool", "seen_through"),
    [
        (lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1), True),
        (lambda x: x.mean((2, 3)), True),
        (lambda x: x.amax((2, 3)), False),
        (lambda x: x.mean((2, 3)).relu(), False),
        (lambda x: x.mean((2, 3)).relu_(), False),
        (lambda x: x.flatten(2).mT.mean(1), None),
    ],
    ids=["adaptive", "mean", "max", "activation", "in_place", "as_many_tokens_as_channels"],
)
def test_a_map_stands_in_for_a_classifiers_input_only_if_it_averages_to_it(pool, seen_through):
    model = Net(lambda m, x: m.z(pool(m.a(x))), a=conv(3, 16), z=nn.Linear(16, 4))
    call = calls_of(model, torch.randn(2, 3, 4, 4))[-1]
    assert seen_through in (None, call.unpooled is not None)
    if call.unpooled is not None:
        torch.testing.assert_close(call.unpooled.flatten(2).mean(2), call.arguments["input"])


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("wide", [False, True])
def test_streamed_moments_are_those_of_all_the_rows(centred, wide, monkeypatch):
    rows = torch.randn(2, 300, 5) @ torch.randn(5, 5) + 1000  # where plain sums cancel in fp32
    moments, others = Moments(4 if wide else 5), Moments(4 if wide else 5)
    for part, owner in zip(rows.split([7, 200, 3, 90], 1), [moments, others] * 2, strict=True):
        owner.add(part)
    parts, total = [(each.count, each.mean) for each in (moments, others)], torch.zeros(2, 1, 5)
    for process in (Moments(4 if wide else 5), others, moments):  # the first has seen no rows
        monkeypatch.setattr("amc.parallel.sum", lambda x, before=total: x.add_(before))
        process.pool(parts)
        total = process.products
    for x, mean, H in zip(rows.double(), *moments.finish(centred, shrinkage=0), strict=True):
        expected = torch.cov(x.T, correction=0) if centred else x.T @ x / len(x)
        expected = expected.diagonal() if wide else expected
        torch.testing.assert_close(mean, x.mean(0).float())
        torch.testing.assert_close(H, expected.float(), rtol=1e-3, atol=1e-3)


def made_up_statistics(model, inputs):
    """Calibration's, with exact covariances of our own in place of its estimates."""

    def covariance(like):
        size = like.shape[-1]
        return torch.cov((torch.randn(size, size) @ torch.randn(size, 4 * size)).double())[None]

    pruner = pruner_for(model, inputs)
    found = [replace(s, H=covariance(s.H), G=covariance(s.G)) for s in pruner.statistics.values()]
    model.double()
    return pruner.graph, found[1:]


def error_after_least_squares(model, statistics, kept_bundles):
    total = 0
    for s in statistics:
        root, W = torch.linalg.cholesky(s.H[0]), model.get_parameter(s.consumer.layer.weight)
        kept = np.isin(s.consumer.layer.inputs, kept_bundles).repeat(W[0, 0].numel())
        x, y = root[kept].T, root.T @ W.flatten(1).T
        residual = y - x @ torch.linalg.lstsq(x, y).solution
        total += float(torch.trace(residual @ s.G[0] @ residual.T))
    return total


def ranked_fork(width):
    """One group that a 1×1 and a 2×2 convolution both read."""
    layers = {"a": conv(3, width), "y": conv(width, 3), "z": conv(width, 4, 2)}
    model = Net(lambda m, x: (m.y(x := m.a(x)), m.z(x)), **layers)
    graph, statistics = made_up_statistics(model, torch.randn(16, 3, 4, 4))
    (group,) = graph.groups
    return model, group, statistics, rank_by_surgeon(model, group, statistics)


def test_the_ranking_is_greedy_least_squares():
    model, group, statistics, order = ranked_fork(10)
    left, removed = set(group.bundles[0]), []
    while left:
        errors = {b: error_after_least_squares(model, statistics, [*left - {b}]) for b in left}
        removed.append(min(errors, key=errors.get))
        left.remove(removed[-1])
    assert order.bundles[0].tolist() == removed[::-1]


def test_a_wide_groups_losses_are_the_errors_of_its_prefixes():
    model, group, statistics, order = ranked_fork(72)
    assert sorted(order.bundles[0]) == sorted(group.bundles[0])
    for width in (1, 8, 40, 71):
        expected = error_after_least_squares(model, statistics, order.bundles[0, :width])
        assert order.loss(width) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("half", "copies"), [(5, 1), (6, 2), (19, 1)])
def test_the_losses_hold_where_half_of_the_channels_are_read_more_often(half, copies):
    def run(m, x):
        x = m.a(x)
        return m.z(torch.cat([x, *[x.chunk(2, 1)[1]] * copies], 1))

    model = Net(run, a=conv(3, 2 * half), z=conv((2 + copies) * half, 4, 2))
    graph, statistics = made_up_statistics(model, torch.randn(16, 3, 4, 4))
    order = rank_by_surgeon(model, *graph.groups, statistics)

    def error(kept):
        return error_after_least_squares(model, statistics, kept)

    everything = order.bundles.ravel()
    for part in order.bundles:
        assert part[-1] == min(part, key=lambda b: error(everything[everything != b]))
    # One bundle of each part goes in a step, and their costs are added as if each went alone.
    alone = [error(everything[everything != b]) for b in order.bundles[:, -1]]
    assert order.losses[-1] == pytest.approx(sum(alone), rel=1e-6)
    left = order.bundles[:, :2].ravel()
    rises = [error(left[left != b]) - error(left) for b in order.bundles[:, 1]]
    assert order.losses[1] == pytest.approx(sum(rises), rel=1e-6)


def test_the_papers_ranking_is_by_outgoing_weights():
    model, group, statistics, _ = ranked_fork(10)
    sums = sum(layer.weight.abs().sum((0, 2, 3)) for layer in (model.y, model.z))
    order = rank_by_magnitude(model, group, statistics)
    assert order.bundles[0].tolist() == group.producer.outputs[(-sums).argsort()].tolist()


def test_the_refit_is_least_squares_with_an_intercept(monkeypatch):
    monkeypatch.setattr("amc.pruning.refit.RIDGE", 0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 5))
    _, (statistics,) = made_up_statistics(model, torch.randn(16, 3))
    x = (torch.randn(100, 8) @ torch.randn(8, 8) + torch.randn(8)).double()
    statistics = replace(statistics, mean=x.mean(0)[None], H=torch.cov(x.T)[None])
    kept = np.array([1, 0, 1, 1, 0, 0, 1, 0], bool)
    weight, shift = refit(model[1].weight, statistics, kept[None])
    best = torch.linalg.lstsq(F.pad(x[:, kept], (0, 1), value=1), x @ model[1].weight.T).solution
    torch.testing.assert_close(weight.squeeze(), best[:-1].T)
    torch.testing.assert_close(shift.squeeze(), best[-1])


READERS = {
    "1x1": lambda: [nn.Conv2d(8, 6, 1)],
    "3x3": lambda: [nn.Conv2d(8, 6, 3)],
    "into_batch_norm": lambda: [nn.Conv2d(8, 6, 3, bias=False), nn.BatchNorm2d(6)],
    "no_bias": lambda: [nn.Conv2d(8, 6, 3, padding=1, bias=False)],
    "grouped": lambda: [nn.Conv2d(8, 6, 3, groups=2)],
    "transposed": lambda: [nn.ConvTranspose2d(8, 6, 2, 2)],
    "transposed_along_one_axis": lambda: [nn.ConvTranspose2d(8, 6, (2, 1), (2, 1))],
    "grouped_transposed": lambda: [nn.ConvTranspose2d(8, 6, 2, 2, groups=2)],
    "flatten": lambda: [nn.Flatten(), nn.Linear(8 * 16, 6)],
    "pool": lambda: [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 6)],
}


@pytest.mark.parametrize("wide", [False, True], ids=["", "very_wide"])
@pytest.mark.parametrize("name", READERS)
def test_duplicated_channels_go_at_no_loss(name, wide):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), *READERS[name]()).requires_grad_(False)
    first, has_intercept = model[0], name != "no_bias" and "transposed" not in name
    nn.init.orthogonal_(first.weight)
    first.weight[[1, 7]] = first.weight[[2, 4]]
    first.bias[[1, 7]] = first.bias[[2, 4]] + 2 * has_intercept
    inputs = torch.randn(512 if name == "flatten" else 128, 8, 4, 4)
    pruned = pruner_for(model, inputs, 8 if wide else MAX_COLUMNS).pruned([6])
    fresh = torch.randn(64, 8, 4, 4)
    assert pruned[0].out_channels == 6
    assert relative_error(pruned(fresh), model(fresh)) < 5e-3


def test_a_constant_channel_is_not_traded_for_a_checkerboard():
    model = nn.Sequential(conv(8, 8), nn.ConvTranspose2d(8, 6, 2, 2)).requires_grad_(False)
    first, inputs = model[0], torch.randn(64, 8, 4, 4)
    first.weight[0], first.bias[0] = 0, 3
    first.weight[1], first.bias[1] = first.weight[2], first.bias[2]
    assert relative_error(pruner_for(model, inputs).pruned([7])(inputs), model(inputs)) < 5e-3


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_dead_and_constant_channels_go_at_no_loss(covariance):
    model = nn.Sequential(conv(8, 8), nn.ReLU(), nn.Conv2d(8, 6, 3)).requires_grad_(False)
    model[0].weight[[0, 3, 5]] = 0
    model[0].bias[[0, 3, 5]] = torch.tensor([-1.0, 0.0, 30.0])
    inputs = torch.randn(64, 8, 4, 4)
    pruner = pruner_for(model, inputs, 4 if covariance == "diagonal" else MAX_COLUMNS)
    assert relative_error(pruner.pruned([5])(inputs), model(inputs)) < 1e-6


def test_a_layer_that_is_wholly_dead_can_be_pruned():
    inputs = torch.randn(16, 3, 4, 4)
    model = around(nn.Sequential(conv(16, 16), nn.ReLU())).requires_grad_(False)
    model.b[0].bias.fill_(-100)
    torch.testing.assert_close(pruner_for(model, inputs).pruned([2, 2])(inputs), model(inputs))


@pytest.mark.parametrize("shape", [(70, 5), (3, 5, 23), (3, 5, 7, 6), (2, 5, 3, 4, 5)])
def test_a_batch_norm_is_watched_with_its_inputs_moments(shape):
    x, seen = torch.randn(shape) + 100, []
    norm = getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(5).eval()
    with watch(norm, [""], lambda _, moments: seen.append(moments)):
        norm(x)
    variance, mean = torch.var_mean(x.double().transpose(0, 1).flatten(1), 1, correction=0)
    torch.testing.assert_close(seen, [torch.stack([mean, variance]).float()])


def evaluator_for(model, inputs):
    pruner = pruner_for(model, inputs)
    evaluator = Evaluator(pruner.original, pruner.build, forward)
    return evaluator, evaluator.chunks(Samples.of(inputs))


@pytest.mark.parametrize("name", ["residual", "nested_concatenation", "module_used_twice"])
def test_full_widths_give_the_original_even_on_unfamiliar_samples(name):
    inputs = torch.randn(24, 3, 4, 4)
    model = fit_statistics(PRUNED_THROUGH[name](), 3 * inputs + 1)
    evaluator, chunks = evaluator_for(model, inputs)
    full = [group.widths[-1] for group in evaluator.original.graph.groups]
    finished = evaluator.finish(full, chunks).model
    for found in torch.cat(evaluator.outputs(full, chunks)), finished(inputs):
        torch.testing.assert_close(found, model(inputs), rtol=1e-4, atol=1e-4)


@pytest.fixture
def chain():
    inputs = torch.randn(32, 3, 8, 8)
    model = nn.Sequential(conv_bn(3, 16, 3), conv_bn(16, 8, 3, relu=False))
    return fit_statistics(model, 2 * inputs + 1), inputs


def test_recalibration_restores_the_originals_moments(chain):
    model, inputs = chain
    evaluator, chunks = evaluator_for(model, inputs)

    def mismatch(outputs, inputs):
        found, wanted = (
            torch.stack(torch.std_mean(y, (0, 2, 3))) for y in (outputs, model(inputs))
        )
        return (found - wanted).abs().max()

    assert mismatch(evaluator.build([6]).model(inputs), inputs) > 0.03
    assert mismatch(evaluator.finish([6], chunks).model(inputs), inputs) < 0.003
    for chunk in chunks:
        assert mismatch(*evaluator.outputs([6], [chunk]), chunk.batch) < 1e-3


@pytest.mark.parametrize("batch", [8, 16, 32])
@pytest.mark.parametrize("count", [32, 29])
def test_many_chunks_score_as_the_model_that_was_finished_on_the_first(chain, batch, count):
    model, inputs = chain
    evaluator, chunks = evaluator_for(model, inputs[:count])
    evaluator = replace(evaluator, batch=batch)
    finished = evaluator.finish([6], chunks[:1]).model
    torch.testing.assert_close(evaluator.outputs([6], chunks), [finished(c.batch) for c in chunks])


class DoubledNorm(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, 2 * self.weight, self.bias)


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm2d, DoubledNorm, partial(nn.BatchNorm2d, affine=False)]
)
def test_folding_changes_neither_outputs_nor_gradients(norm):
    inputs = torch.randn(8, 3, 4, 4)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(), conv_bn(8, 8, 1)).eval()
    for name, tensor in model.state_dict().items():
        if "batches" not in name:
            tensor.uniform_(0.5, 1.5)
    folded = Folded(model, trace(model, lambda m, x: m(x), inputs[:2]).layers)

    @torch.enable_grad()
    def run():
        outputs = model(inputs)
        return outputs, torch.autograd.grad(outputs.square().mean(), list(model.parameters()))

    with folded:
        runs = [run(), run()]
    torch.testing.assert_close(runs, 2 * [run()], rtol=1e-4, atol=1e-4)
    assert len(folded.norms) == (1 if norm is DoubledNorm else 2)


def test_a_candidate_does_not_depend_on_those_before_it(chain):
    model, inputs = chain
    evaluator, chunks = evaluator_for(model, inputs)
    original, first = model(inputs), evaluator.outputs([6], chunks)
    for width in (2, 6, 12):
        evaluator.finish([width], chunks).model[1][0].weight.zero_()
    torch.testing.assert_close(evaluator.outputs([6], chunks), first, rtol=0, atol=0)
    assert torch.equal(model(inputs), original)


def test_the_distance_at_equal_spread_is_one_minus_the_correlation():
    a, b = torch.randn(2, 50, 20)
    a, b = ((x - x.mean()) / x.std() + 5 for x in (a + b, b))
    expected = 1 - torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1]
    torch.testing.assert_close(distance(a, b), expected)
    others = [None, torch.arange(3)]
    torch.testing.assert_close(distance([a, b, *others], [b, b, *others]), expected / 2)


def test_the_distance_resolves_small_differences():
    reference, noise = torch.randn(2, 50, 20)
    assert float(distance(reference + 1e-4 * noise, reference)) == pytest.approx(0.5e-8, rel=0.2)
    assert distance(torch.zeros(4, 2), torch.zeros(4, 2)) == 0
