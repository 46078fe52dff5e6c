"""The recorder agrees with `torch.export`, and leaves the caller's tensors real and unchanged."""

from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from support.oracle import random_keep
from torch import nn
from torch.utils.checkpoint import checkpoint

from amc.errors import AmcError
from amc.graph import trace
from amc.graph.capture import capture

IMAGES = torch.ones(2, 3, 4, 4)


def call(model, batch):
    return model(batch)


class Around(nn.Module):
    """`function(inner, x)` between two convolutions."""

    def __init__(self, function, inner=None):
        super().__init__()
        self.function = function
        self.first, self.inner = nn.Conv2d(3, 8, 1), inner or nn.Conv2d(8, 8, 1)
        self.last = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        return self.last(self.function(self.inner, self.first(x)))


def groups(model):
    """The names of the groups, once a sliced model has run."""
    graph = trace(model, call, IMAGES)
    assert graph.slice(model, random_keep(graph, 0)[1])(IMAGES).shape == (2, 2, 4, 4)
    return [group.name for group in graph.groups]


def many_operators(inner, x):
    norm, encoder, lstm = inner
    tokens = encoder(F.relu6(norm(x), inplace=True).flatten(2).transpose(1, 2))
    tokens = tokens + lstm(tokens[:, :2])[0].mean(1, keepdim=True) * torch.arange(8)
    x = torch.einsum("btc,btd->bcd", tokens, tokens).unflatten(2, (2, 4))
    a, b = F.interpolate(x, size=(4, 4), mode="bilinear").chunk(2, 1)
    result = torch.zeros(2, 8, 4, 4)
    result[:, 4:] = a * b.sigmoid()
    return result.unsqueeze_(0).tanh()[0]


@pytest.mark.filterwarnings("ignore")  # export's, about the LSTM's list of weights
@pytest.mark.parametrize("training", [False, True])
def test_operators_are_those_of_torch_export(training):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    inner = nn.ModuleList([nn.BatchNorm2d(8), encoder, nn.LSTM(8, 8, batch_first=True)])
    model = Around(many_operators, inner).train(training)
    with torch.no_grad():
        graph = torch.export.export(model, (IMAGES,), strict=False).graph
    expected = []
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            made = node.meta["val"]
            shapes = [x.shape for x in (made if isinstance(made, list | tuple) else [made])]
            if node.target is torch.ops.aten.lstm.input:  # torch 2.11 gives its states a 4th axis
                shapes = [shape[-3:] for shape in shapes]
            expected.append((node.target.overloadpacket.__name__.rstrip("_"), shapes))
    program = capture(model, call, IMAGES, training)
    program.check()
    found = [(op.name, [value.shape for value in op.outputs]) for op in program.ops]
    assert len(found) > 40
    assert found == [op for op in expected if op[0] != "contiguous"]


def within(context):
    def function(inner, x):
        with context():
            return inner(x).float()

    return function


@pytest.mark.parametrize(
    "function",
    [
        within(torch.no_grad),
        within(partial(torch.profiler.record_function, "block")),
        partial(checkpoint, use_reentrant=False),
    ],
)
def test_blocks_are_traced_through(function):
    assert groups(Around(function)) == ["first", "inner"]


@pytest.mark.parametrize(
    "context",
    [
        torch.enable_grad,
        partial(torch.inference_mode, False),
        partial(torch.autocast, "cpu"),
        partial(torch.autocast, "cpu", enabled=False),
    ],
)
def test_blocks_with_their_own_precision_or_gradients_are_frozen(context):
    with torch.autocast("cpu", enabled=False):  # as in a run
        assert groups(Around(within(context))) == []
        assert groups(Around(call)) == ["first", "inner"]


def test_a_caller_in_inference_mode():
    with torch.inference_mode():
        assert groups(Around(call, nn.BatchNorm2d(8))) == ["first"]
        assert torch.is_inference_mode_enabled()


def test_a_forward_that_takes_a_gradient():
    @torch.enable_grad()
    def force(inner, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(inner(2 * x).square().sum(), x)[0]

    assert groups(Around(force)) == []


def test_a_cache_outside_the_model_holds_real_tensors():
    @cache
    def table(n):
        values = torch.zeros(n)
        values[1:] = torch.arange(1, n)
        return values

    capture(Around(lambda _, x: x * table(4)), call, IMAGES, training=False).check()
    assert table.cache_info().currsize == 1
    assert table(4).tolist() == [0, 1, 2, 3] and not table(4).is_inference()


def test_tensors_outside_the_model_are_not_written_to():
    outside = torch.ones(4)

    def function(inner, x):
        outside.mul_(2)
        outside[0] = 5
        outside.data = outside.data + 1
        torch.from_numpy(array).add_(1)
        return inner(x) * outside

    array = outside.numpy()
    capture(Around(function), call, IMAGES, training=False).check()
    assert outside.tolist() == [1, 1, 1, 1]


def test_sizes_may_come_from_a_constant_tensor():
    sizes = torch.tensor([1, 3])
    model = Around(lambda inner, x: torch.cat(inner(x).split(sizes.tolist(), 2)[::-1], 2))
    assert groups(model) == ["first", "inner"]


@pytest.mark.parametrize("read", [torch.Tensor.sum, lambda flag: flag.numpy().sum()])
def test_a_constant_that_data_is_written_into_is_no_longer_known(read):
    def function(_, x):
        flag = torch.zeros(2)
        flag[0] = x.sum()
        return x if read(flag) > 0 else -x

    with pytest.raises(AmcError, match=r"cannot trace the model at .*test_graph_capture\.py:\d+"):
        trace(Around(function), call, IMAGES)


def test_a_channel_that_the_data_picks_is_frozen():
    def function(inner, x):
        return inner(x) * x[:, x.flatten().argmax() % 8].unsqueeze(1)

    assert groups(Around(function)) == ["inner"]


def test_what_a_branch_of_cond_reads_is_frozen():
    def function(inner, x):
        scale = torch.cond(torch.rand(()) > 0.5, x.sum, x.mean, ())
        return inner(x) * scale

    graph = trace(Around(function), call, IMAGES)
    assert [group.name for group in graph.groups] == ["inner"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_submodule_keeps_its_widths():
    inner = nn.Sequential(nn.Conv2d(8, 8, 1), torch.jit.script(nn.Conv2d(8, 8, 1)))
    assert groups(Around(call, inner)) == ["first"]
