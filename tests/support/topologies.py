"""Tiny networks, one for each way in which channels can be wired."""

import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from support.networks import conv_bn, shuffle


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


def read_twice(m, x):
    left, right = x.chunk(2, 1)
    return torch.cat([left, right, right + m.b(right)], 1)


PRUNED_THROUGH = {
    "residual": lambda n=16: around(lambda m, x: x + m.b(x), n, b=conv_bn(n, n, 3)),
    "squeeze_excite": lambda n=16: around(
        squeeze_excite, n, b=nn.Linear(n, n // 2), c=nn.Linear(n // 2, n)
    ),
    "nested_concatenation": lambda n=16: around(
        lambda m, x: m.n(torch.cat([m.b(x), torch.cat([x, m.c(x)], 1)], -3)),
        n,
        n + 20,
        b=conv(n, 8),
        c=conv(n, 12),
        n=nn.BatchNorm2d(n + 20),
    ),
    "self_concatenation": lambda n=16: around(lambda m, x: torch.cat([x, -x], 1).relu(), n, 2 * n),
    "half_read_twice": lambda n=8: around(read_twice, 2 * n, 3 * n, b=conv(n, n)),
    "half_read_three_times": lambda n=8: around(
        lambda m, x: torch.cat([x, (y := x.chunk(2, 1)[1]).relu(), y.square()], 1), 2 * n, 4 * n
    ),
    "concatenation_added_to_one_layer": lambda n=16: around(
        lambda m, x: x + torch.cat([m.b(x), m.c(x)], 1), n, b=conv(n, 6), c=conv(n, n - 6)
    ),
    "gate_of_two_halves": lambda n=8: around(gate, 2 * n, n),
    "glu": lambda n=8: around(nn.GLU(1), 2 * n, n),
    "chunks_going_separate_ways": lambda n=8: around(
        separate_ways, 2 * n, b=conv(n, 2 * n), c=conv(n, 2 * n)
    ),
    "split_by_attribute": lambda n=16: around(
        listed_split, n, b=conv(5, n), c=conv(n - 5, n), sizes=[5, n - 5]
    ),
    "split_by_half_an_attribute": lambda n=8: around(
        lambda m, x: torch.mul(*x.split(m.total // 2, 1)), 2 * n, n, total=2 * n
    ),
    "slice_by_fraction": lambda n=4: around(
        lambda m, x: m.b(x[:, : x.shape[1] // 4]) + m.c(x[:, x.shape[1] // 4 :]),
        4 * n,
        b=conv(n, 4 * n),
        c=conv(3 * n, 4 * n),
    ),
    "slice_by_attribute": lambda n=16: around(
        lambda m, x: m.b(x[:, : m.first]) + m.c(x[:, m.first :]),
        n,
        b=conv(5, n),
        c=conv(n - 5, n),
        first=5,
    ),
    "strided_slices": lambda n=8: around(lambda m, x: x[:, ::2] * x[:, 1::2], 2 * n, n),
    "channel_shuffle": lambda n=8: around(
        lambda m, x: m.c(shuffle(m.b(x), 2)),
        2 * n,
        b=conv(2 * n, 2 * n, groups=2),
        c=conv(2 * n, 2 * n, groups=2),
    ),
    "channel_shuffle_module": lambda n=4: around(nn.ChannelShuffle(4), 4 * n),
    "grouped_convolution": lambda n=4: around(conv(4 * n, 24, 3, groups=4), 4 * n, 24),
    "grouped_convolution_of_a_concatenation": lambda n=8: around(
        lambda m, x: m.c(torch.cat([x, m.b(x)], 1)),
        2 * n,
        b=conv(2 * n, n + n % 2),
        c=conv(3 * n + n % 2, 2 * n, groups=2),
    ),
    "depthwise_multiplier": lambda n=16: around(conv(n, 3 * n, 3, groups=n), n, 3 * n),
    "fixed_blur": lambda n=16: around(timm.layers.BlurPool2d(n), n),
    "flatten_into_linear": lambda n=8: Net(
        lambda m, x: m.z(m.a(x).relu().view(len(x), -1)), a=conv(3, n), z=nn.Linear(16 * n, 4)
    ),
    "linear_viewed_as_feature_map": lambda n=4: Net(
        lambda m, x: m.z(m.a(x.flatten(1)).view(len(x), -1, 5, 5)),
        a=nn.Linear(48, 25 * n),
        z=conv(n, 2, 3),
    ),
    "unflatten": lambda n=4: nn.Sequential(
        nn.Flatten(), nn.Linear(48, 25 * n), nn.Unflatten(1, (n, 5, 5)), conv(n, 2, 3)
    ),
    "u_net": lambda n=16: around(
        u_net, n, n + 8, down=conv(n, n - 4), up=nn.ConvTranspose2d(n - 4, 8, 2, 2)
    ),
    "grouped_transposed": lambda n=8: around(
        nn.ConvTranspose2d(2 * n, 12, 2, 2, groups=2), 2 * n, 12
    ),
    "depthwise_transposed": lambda n=16: around(nn.ConvTranspose2d(n, n, 2, 2, groups=n), n),
    "unpooling": lambda n=16: around(
        lambda m, x: F.max_unpool2d(m.b(F.max_pool2d(x, 2)), F.max_pool2d_with_indices(x, 2)[1], 2),
        n,
        b=conv(n, n),
    ),
    "grid_sample": lambda n=16: around(
        lambda m, x: F.grid_sample(
            x, m.grid.type_as(x).expand(len(x), -1, -1, -1), align_corners=True
        ),
        n,
        grid=torch.rand(1, 3, 3, 2),
    ),
    "pixel_shuffle": lambda n=8: around(nn.PixelShuffle(2), 4 * n, n),
    "pixel_unshuffle": lambda n=16: around(nn.PixelUnshuffle(2), n, 4 * n),
    "module_used_twice": lambda n=16: around(lambda m, x: m.b(m.b(x)), n, b=conv_bn(n, n)),
    "module_shared_by_two_branches": lambda n=8: around(
        lambda m, x: torch.cat([m.c(x), m.c(m.b(x))], 1),
        2 * n,
        16,
        b=conv(2 * n, 2 * n),
        c=conv(2 * n, 8, groups=2),
    ),
    "group_norm": lambda n=4: around(nn.GroupNorm(4, 4 * n), 4 * n),
    "group_norm_of_single_channels": lambda n=16: around(nn.GroupNorm(n, n), n),
    "instance_norm": lambda n=16: around(nn.InstanceNorm2d(n, affine=True), n),
    "layer_norm": lambda n=16: around(channels_last, n, b=nn.LayerNorm(n)),
    "layer_norm_of_a_whole_map": lambda n=16: around(
        nn.LayerNorm([n, 4, 4], elementwise_affine=False), n
    ),
    "written_out_norm": lambda n=16: around(written_out_norm, n, scale=vector(n)),
    "layer_scale": lambda n=16: around(
        lambda m, x: x + m.b(x) * m.scale.view(1, -1, 1, 1), n, b=conv(n, n), scale=vector(n)
    ),
    "prelu": lambda n=16: around(nn.Sequential(nn.PReLU(n), nn.PReLU()), n),
    "written_into_zeros": lambda n=16: around(written_into_zeros, n),
    "no_grad_block": lambda n=16: around(no_grad_block, n, b=conv(n, n)),
    "tuple_and_dict_outputs": lambda n=16: Net(
        lambda m, x: (m.y(x := m.a(x)), {"boxes": [m.z(x)], "masks": None}),
        a=conv(3, n),
        y=conv(n, 8),
        z=conv(n, 12),
    ),
}
"""Each takes any `n` from 7 up, which sets its widths."""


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
        "view at topologies.py",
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
