"""Each topology is pruned through, or freezes just what it must, and matches the oracle."""

import numpy as np
import pytest
import timm
import torch
from support.networks import NETWORKS
from support.oracle import discrepancy, random_keep, randomize
from support.topologies import FROZEN, LIBRARY, PRUNED_THROUGH, Net, around, conv
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.shufflenetv2 import InvertedResidual

from amc.cost.model import FlopsCost, ParamsCost
from amc.graph import FIXED, trace


def check(model, shape=(3, 4, 4), train=False, seeds=6):
    """Trace, and test random policies and the narrowest against the oracle and the counter."""
    inputs = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).double()
    randomize(model, inputs)
    graph = trace(model, lambda model, batch: model(batch), inputs)
    cost, params = FlopsCost(graph), ParamsCost(graph, model)
    bundles = [bundle for group in graph.groups for bundle in group.bundles.ravel()]
    assert sorted(bundles) == list(range(graph.bundles))

    narrowest = np.zeros(graph.bundles, bool)
    for group in graph.groups:
        narrowest[group.bundles[:, -group.widths[0] // len(group.bundles) :]] = True
    policies = [random_keep(graph, seed) for seed in range(seeds)]
    for widths, keep in [*policies, ([group.widths[0] for group in graph.groups], narrowest)]:
        pruned = graph.slice(model.train(train), keep)
        assert discrepancy(model, pruned, inputs) < 1e-9
        math_attention = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
        with FlopCounterMode(display=False) as counter, math_attention:
            pruned.eval()(inputs)
        assert cost(widths) == counter.get_total_flops() // 4
        assert params(widths) == sum(parameter.numel() for parameter in pruned.parameters())
    graph.verify(model, pruned, keep)
    return graph


def frozen(graph):
    """How many output channels each layer but the last must keep."""
    counts = {
        layer.weight.removesuffix(".weight"): int((layer.outputs == FIXED).sum())
        for layer in graph.layers
    }
    assert {name for name, count in counts.items() if count} == set(graph.frozen)
    outputs = {name for name, reason in graph.frozen.items() if reason == "the model's output"}
    return {name: count for name, count in counts.items() if count and name not in outputs}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", PRUNED_THROUGH)
def test_pruned_through(name):
    graph = check(PRUNED_THROUGH[name]())
    assert graph.groups
    assert frozen(graph) == {}


@pytest.mark.parametrize("name", FROZEN)
def test_freezes_the_least(name):
    build, expected, reason = FROZEN[name]
    graph = check(build())
    assert graph.groups
    assert frozen(graph) == expected
    assert all(reason in graph.frozen[layer] for layer in expected)


def test_the_oracle_notices_a_shuffle_that_runs_with_the_wrong_wiring():
    inputs = torch.randn(2, 3, 4, 4).double()
    model = randomize(around(nn.ChannelShuffle(2)), inputs)
    pruned = around(nn.ChannelShuffle(2), width=8).double()
    shuffled = [0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15]
    for kept, right in ([0, 1, 2, 3, 8, 9, 10, 11], True), ([0, 1, 2, 3, 12, 13, 14, 15], False):
        pruned.a.weight.data, pruned.a.bias.data = model.a.weight[kept], model.a.bias[kept]
        pruned.z.weight.data = model.z.weight[:, sorted(shuffled[i] for i in kept)]
        pruned.z.bias = model.z.bias
        assert (discrepancy(model, pruned, inputs) < 1e-9) == right


@pytest.mark.parametrize("n", [1, 3])
def test_other_ranks(n):
    kind, norm, pool = (getattr(nn, f"{name}{n}d") for name in ("Conv", "BatchNorm", "MaxPool"))
    model = nn.Sequential(kind(3, 8, 3), norm(8), pool(2), kind(8, 8, 1, groups=2), kind(8, 2, 1))
    assert frozen(check(model, (3, *[6] * n))) == {}


def test_branch_that_runs_only_in_training():
    def run(m, x):
        x = m.a(x)
        return (m.z(x), m.aux(x)) if m.training else m.z(x)

    model = Net(run, a=conv(3, 16), z=conv(16, 4), aux=nn.Sequential(conv(16, 8), conv(8, 4)))
    graph = check(model, train=True)
    assert [group.name for group in graph.groups] == ["a"]
    assert [layer.flops for layer in graph.layers] == [16 * 3 * 16, 16 * 16 * 4, 0, 0]


@pytest.mark.parametrize("fused", [True, False])
def test_transformer_mlps_and_heads(fused):
    model = timm.models.VisionTransformer(8, 4, embed_dim=32, depth=1, num_heads=4, num_classes=5)
    model.blocks[0].attn.fused_attn = fused
    graph = check(model, (3, 8, 8))
    assert frozen(graph) == {}
    assert {group.name: group.widths[-1] for group in graph.groups} == {
        "patch_embed.proj": 32,
        "blocks.0.attn.qkv": 4,
        "blocks.0.mlp.fc1": 128,
    }


def test_pytorchs_own_transformer_layer():
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    graph = check(nn.Sequential(nn.Linear(3, 16), block, nn.Linear(16, 2)), (5, 3))
    assert [group.name for group in graph.groups] == ["1.linear1"]


def test_shufflenet_v2_stage():
    units = InvertedResidual(8, 32, 2), InvertedResidual(32, 32, 1), InvertedResidual(32, 32, 1)
    assert frozen(check(nn.Sequential(conv(3, 8), *units, conv(32, 2)))) == {}


@pytest.mark.parametrize("name", NETWORKS)
def test_published_blocks(name):
    graph = check(NETWORKS[name](), (3, 16, 16))
    narrowest, full = FlopsCost(graph)([[g.widths[end] for g in graph.groups] for end in (0, -1)])
    assert narrowest < 0.3 * full


@pytest.mark.parametrize("name", LIBRARY)
def test_library_architectures(name):
    graph = check(LIBRARY[name](), (3, 32, 32), seeds=1)
    narrowest, full = FlopsCost(graph)([[g.widths[end] for g in graph.groups] for end in (0, -1)])
    assert narrowest < 0.3 * full
