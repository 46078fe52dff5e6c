"""Each topology is pruned through, or freezes just what it must, and matches the oracle."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from networks import NETWORKS, conv_bn, shuffle
from oracle import discrepancy, random_keep, randomize
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.shufflenetv2 import InvertedResidual

from amc.cost.model import FlopsCost, ParamsCost
from amc.graph import FIXED, trace


class Net(nn.Module):
    """A network from its `forward` and its attributes."""

    def __init__(self, run, **attributes):
        super().__init__()
        self.run = run
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.run(self, x)


def conv(inputs, outputs, kernel=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def around(middle, width=16, after=None, **attributes):
    """`a`, then `middle(net, x)` or a module, then the output layer `z`."""
    if isinstance(middle, nn.Module):
        middle, attributes = (lambda m, x: m.b(x)), {"b": middle}
    ends = {"a": conv(3, width), "z": conv(after or width, 4)}
    return Net(lambda m, x: m.z(middle(m, m.a(x).tanh())), **ends, **attributes)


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


def squeeze_excite(m, x):
    return x * m.c(m.b(x.mean((2, 3))).relu()).sigmoid().view(len(x), -1, 1, 1)


def gate(m, x):
    left, right = x.chunk(2, 1)
    return left * right.sigmoid()


def separate_ways(m, x):
    left, right = x.chunk(2, 1)
    return m.b(left) + m.c(right)


def listed_split(m, x):
    left, right = x.split(m.sizes, 1)
    return m.b(left) + m.c(right)


def written_out_norm(m, x):
    x = x - x.mean(1, keepdim=True)
    return x / x.pow(2).mean(1, keepdim=True).sqrt() * m.scale[:, None, None]


def u_net(m, x):
    return torch.cat([x, m.up(m.down(F.max_pool2d(x, 2)).relu())], 1)


def channels_last(m, x):
    return m.b(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def written_into_zeros(m, x):
    out = x.new_zeros(x.shape)
    out[:, :, :2] = x[:, :, 2:]
    return out


def no_grad_block(m, x):
    with torch.no_grad():
        return m.b(x)


def vector(n):
    return nn.Parameter(torch.ones(n))


PRUNED_THROUGH = {
    "residual": lambda: around(lambda m, x: x + m.b(x), b=conv_bn(16, 16, 3)),
    "squeeze_excite": lambda: around(squeeze_excite, b=nn.Linear(16, 8), c=nn.Linear(8, 16)),
    "nested_concatenation": lambda: around(
        lambda m, x: m.n(torch.cat([m.b(x), torch.cat([x, m.c(x)], 1)], -3)),
        after=36,
        b=conv(16, 8),
        c=conv(16, 12),
        n=nn.BatchNorm2d(36),
    ),
    "self_concatenation": lambda: around(lambda m, x: torch.cat([x, -x], 1).relu(), after=32),
    "concatenation_added_to_one_layer": lambda: around(
        lambda m, x: x + torch.cat([m.b(x), m.c(x)], 1), b=conv(16, 6), c=conv(16, 10)
    ),
    "gate_of_two_halves": lambda: around(gate, after=8),
    "glu": lambda: around(nn.GLU(1), after=8),
    "chunks_going_separate_ways": lambda: around(separate_ways, b=conv(8, 16), c=conv(8, 16)),
    "split_by_attribute": lambda: around(
        listed_split, b=conv(5, 16), c=conv(11, 16), sizes=[5, 11]
    ),
    "split_by_half_an_attribute": lambda: around(
        lambda m, x: torch.mul(*x.split(m.total // 2, 1)), after=8, total=16
    ),
    "slice_by_fraction": lambda: around(
        lambda m, x: m.b(x[:, : x.shape[1] // 4]) + m.c(x[:, x.shape[1] // 4 :]),
        b=conv(4, 16),
        c=conv(12, 16),
    ),
    "slice_by_attribute": lambda: around(
        lambda m, x: m.b(x[:, : m.first]) + m.c(x[:, m.first :]),
        b=conv(5, 16),
        c=conv(11, 16),
        first=5,
    ),
    "strided_slices": lambda: around(lambda m, x: x[:, ::2] * x[:, 1::2], after=8),
    "channel_shuffle": lambda: around(
        lambda m, x: m.c(shuffle(m.b(x), 2)), b=conv(16, 16, groups=2), c=conv(16, 16, groups=2)
    ),
    "channel_shuffle_module": lambda: around(nn.ChannelShuffle(4)),
    "grouped_convolution": lambda: around(conv(16, 24, 3, groups=4), after=24),
    "grouped_convolution_of_a_concatenation": lambda: around(
        lambda m, x: m.c(torch.cat([x, m.b(x)], 1)), b=conv(16, 8), c=conv(24, 16, groups=2)
    ),
    "depthwise_multiplier": lambda: around(conv(16, 48, 3, groups=16), after=48),
    "fixed_blur": lambda: around(timm.layers.BlurPool2d(16)),
    "flatten_into_linear": lambda: Net(
        lambda m, x: m.z(m.a(x).relu().view(len(x), -1)), a=conv(3, 8), z=nn.Linear(128, 4)
    ),
    "linear_viewed_as_feature_map": lambda: Net(
        lambda m, x: m.z(m.a(x.flatten(1)).view(len(x), -1, 5, 5)),
        a=nn.Linear(48, 100),
        z=conv(4, 2, 3),
    ),
    "unflatten": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(48, 100), nn.Unflatten(1, (4, 5, 5)), conv(4, 2, 3)
    ),
    "u_net": lambda: around(u_net, after=24, down=conv(16, 12), up=nn.ConvTranspose2d(12, 8, 2, 2)),
    "grouped_transposed": lambda: around(nn.ConvTranspose2d(16, 12, 2, 2, groups=2), after=12),
    "depthwise_transposed": lambda: around(nn.ConvTranspose2d(16, 16, 2, 2, groups=16)),
    "unpooling": lambda: around(
        lambda m, x: F.max_unpool2d(m.b(F.max_pool2d(x, 2)), F.max_pool2d_with_indices(x, 2)[1], 2),
        b=conv(16, 16),
    ),
    "grid_sample": lambda: around(
        lambda m, x: F.grid_sample(x, m.grid.type_as(x), align_corners=True),
        grid=torch.rand(2, 3, 3, 2),
    ),
    "pixel_shuffle": lambda: around(nn.PixelShuffle(2), width=32, after=8),
    "pixel_unshuffle": lambda: around(nn.PixelUnshuffle(2), after=64),
    "module_used_twice": lambda: around(lambda m, x: m.b(m.b(x)), b=conv_bn(16, 16)),
    "module_shared_by_two_branches": lambda: around(
        lambda m, x: torch.cat([m.c(x), m.c(m.b(x))], 1), b=conv(16, 16), c=conv(16, 8, groups=2)
    ),
    "group_norm": lambda: around(nn.GroupNorm(4, 16)),
    "group_norm_of_single_channels": lambda: around(nn.GroupNorm(16, 16)),
    "instance_norm": lambda: around(nn.InstanceNorm2d(16, affine=True)),
    "layer_norm": lambda: around(channels_last, b=nn.LayerNorm(16)),
    "layer_norm_of_a_whole_map": lambda: around(nn.LayerNorm([16, 4, 4], elementwise_affine=False)),
    "written_out_norm": lambda: around(written_out_norm, scale=vector(16)),
    "layer_scale": lambda: around(
        lambda m, x: x + m.b(x) * m.scale.view(1, -1, 1, 1), b=conv(16, 16), scale=vector(16)
    ),
    "prelu": lambda: around(nn.Sequential(nn.PReLU(16), nn.PReLU())),
    "written_into_zeros": lambda: around(written_into_zeros),
    "no_grad_block": lambda: around(no_grad_block, b=conv(16, 16)),
    "tuple_and_dict_outputs": lambda: Net(
        lambda m, x: (m.y(x := m.a(x)), {"boxes": [m.z(x)], "masks": None}),
        a=conv(3, 16),
        y=conv(16, 8),
        z=conv(16, 12),
    ),
}


@pytest.mark.parametrize("name", PRUNED_THROUGH)
def test_pruned_through(name):
    graph = check(PRUNED_THROUGH[name]())
    assert graph.groups
    assert frozen(graph) == {}


def literal_split(m, x):
    left, right = x.split([4, 12], 1)
    return m.b(left) + m.c(right)


def asserted(m, x):
    assert x.shape[1] == 16
    return x.relu()


def standardised(m, x):
    weight = m.b.weight - m.b.weight.mean((1, 2, 3), keepdim=True)
    return m.c(F.conv2d(x, weight))


def tied():
    model = around(lambda m, x: m.d(m.c(m.b(x))), b=conv(16, 16), c=conv(16, 16), d=conv(16, 16))
    model.c.weight = model.b.weight
    return model


def then_free(step, after=16, **attributes):
    """`step` may freeze `a`, but never the layer `free` that follows."""
    return around(lambda m, x: m.free(step(m, x)), free=conv(after, 16), **attributes)


FROZEN = {
    "one_output_convolution": (
        lambda: around(lambda m, x: x * m.b(x).sigmoid(), b=conv(16, 1)),
        {"b": 1},
        "single channel",
    ),
    "literal_view": (
        lambda: then_free(lambda m, x: x.view(-1, 16, 2, 8)),
        {"a": 16},
        "view at test_graph_topologies.py",
    ),
    "literal_split": (
        lambda: around(literal_split, b=conv(4, 16), c=conv(12, 16)),
        {"a": 16},
        "split",
    ),
    "literal_slice": (
        lambda: around(lambda m, x: m.b(x[:, :4]) + m.c(x[:, 4:]), b=conv(4, 16), c=conv(12, 16)),
        {"a": 4},
        "fixed bound",
    ),
    "zero_padded_shortcut": (
        lambda: around(
            lambda m, x: m.b(x) + F.pad(x, (0, 0, 0, 0, 4, 4)), after=24, b=conv(16, 24)
        ),
        {"b": 8},
        "pad",
    ),
    "unknown_operator": (lambda: then_free(lambda m, x: x.cummax(1)[0]), {"a": 16}, "no rule"),
    "unknown_operator_with_flops": (
        lambda: then_free(lambda m, x: torch.einsum("nchw,ncvw->nhvw", x, x), after=4),
        {"a": 16},
        "einsum",
    ),
    "softmax_over_channels": (lambda: then_free(lambda m, x: x.softmax(1)), {"a": 16}, "softmax"),
    "sum_over_channels": (
        lambda: then_free(lambda m, x: x - x.sum(1, keepdim=True)),
        {"a": 16},
        "sum",
    ),
    "scaled_by_the_width": (lambda: then_free(lambda m, x: x / x.shape[1]), {"a": 16}, "div"),
    "constant_that_is_no_buffer": (
        lambda: then_free(lambda m, x: x * m.scale, scale=torch.rand(16, 1, 1)),
        {"a": 16},
        "fixed size",
    ),
    "asserted_width": (
        lambda: around(nn.Sequential(Net(asserted), conv(16, 16))),
        {"a": 16},
        "Net needs a fixed size",
    ),
    "added_to_the_input": (
        lambda: Net(lambda m, x: m.z(m.b(x + m.a(x))), a=conv(3, 3), b=conv(3, 8), z=conv(8, 2)),
        {"a": 3},
        "fixed size",
    ),
    "standardised_weight": (
        lambda: around(standardised, b=conv(16, 16, bias=False), c=conv(16, 16)),
        {"a": 16},
        "computed or shared",
    ),
    "parametrised_weight": (
        lambda: then_free(
            lambda m, x: m.b(x), b=nn.utils.parametrizations.weight_norm(conv(16, 16))
        ),
        {"a": 16},
        "computed or shared",
    ),
    "tied_weights": (tied, {"a": 16, "b": 16}, "computed or shared"),
}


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


def timm_blocks():
    """MixNet's uneven splits, GhostNet's cheap half and ResNeSt's split attention."""
    mixed = timm.layers.MixedConv2d(16, 22, [1, 3, 5])
    ghost = timm.models.ghostnet.GhostModule(22, 31)
    attention = timm.layers.SplitAttn(16, 16)
    return nn.Sequential(conv(3, 16), mixed, ghost, conv(31, 16), attention, conv(16, 2))


LIBRARY = {
    "timm_blocks": timm_blocks,
    "squeezenet": lambda: torchvision.models.squeezenet1_1(num_classes=10),
    "convnext": lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1), num_classes=10),
    "mobilenet_v3": lambda: timm.create_model("mobilenetv3_small_050", num_classes=10),
}


@pytest.mark.parametrize("name", LIBRARY)
def test_library_architectures(name):
    graph = check(LIBRARY[name](), (3, 32, 32), seeds=1)
    narrowest, full = FlopsCost(graph)([[g.widths[end] for g in graph.groups] for end in (0, -1)])
    assert narrowest < 0.3 * full
